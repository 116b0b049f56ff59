"""Turn recordings into a manifest, on any number of ranks, and continue after a kill."""

import collections
import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from asr.curation.journal import Journal, PartResult
from asr.data import audio
from asr.data.hashing import digest
from asr.data.utterance import Audio, speaker_by_folder
from asr.distributed.device import limit_threads_for_tiny_model, reader_threads
from asr.distributed.group import Group, Stopped
from asr.inference.recognizer import Recognizer
from asr.inference.recordings import check_is_file, find_files
from asr.inference.route import InferenceOptions
from asr.runs.outputs import check_outputs
from asr.runs.run import Run
from asr.support.errors import InputError
from asr.support.files import (
    as_json,
    file_checksum,
    file_state,
    read_lines,
    write_output,
    writing,
)
from asr.support.log import clock, log
from asr.support.parallel import parallel_map
from asr.support.progress import with_progress

_SHORTEST_SECONDS = 0.5
_FAULTS_SHOWN = 20

Counts = collections.defaultdict[str, float]


class Part(NamedTuple):
    """A recording, or a stretch of one, that is processed whole or not at all."""

    path: str  # Absolute.
    name: str  # What the ids of its utterances start with.
    speaker: str
    seconds: float  # The length of the whole recording.
    key: str  # A hash of all that the part's result depends on.
    number: int = 0
    num_parts: int = 1


@dataclass(frozen=True, kw_only=True)
class ManifestOptions(InferenceOptions):
    files: Sequence[str]
    output: Path
    min_score: float
    max_seconds: float


class ManifestJob:
    """The base of the jobs that write a manifest. Each rank calls the job with its group."""

    title = ""  # The job's name in the progress bar.

    def __init__(self, run: Run, options: ManifestOptions) -> None:
        if options.min_score > 1:
            raise InputError(f"--min_score is {options.min_score:g}. Give a score from 0 to 1.")
        self.run, self.options, self._journal = run, options, Journal(options.output)
        self._faults: list[str] = []

    def checked(self, whole: Part) -> Part:
        """Add the recording's further inputs to its key. Raise if it is unusable."""
        return whole

    def split(self, whole: Part, done: Container[str]) -> list[Part]:
        """Split a recording into parts. `done` holds the keys of the parts in the journal."""
        return [whole]

    def grouped(self, parts: list[Part]) -> list[list[Part]]:
        """Group the parts that a rank takes at once."""
        return [[part] for part in parts]

    def work(self, parts: Iterator[Part]) -> Iterator[PartResult | InputError]:
        """Yield each part's result in order. This may read `parts` well ahead of the results."""
        raise NotImplementedError

    def left_out(self, counts: Counts) -> Iterator[str]:
        """Describe the input that became no utterance at all."""
        raise NotImplementedError

    def settings(self) -> list[object]:
        return [self.title, self.options.max_seconds]

    def check(self) -> None:
        """Raise any error that would spoil every part."""

    def inputs(self, recordings: Iterable[str]) -> Iterable[Path]:
        """List the further files that are read for these recordings."""
        return ()

    def __call__(self, group: Group) -> None:
        with contextlib.ExitStack() as stack:
            lead = functools.partial(self._prepare, group, stack)
            groups, _ = group.prepare(lead, lambda prepared: self._load(group, prepared[1]))
            self._run(groups, group)

    def _load(self, group: Group, expected: object = None) -> tuple[str, dict[str, str]]:
        """Load the recogniser, and return the hashes of all that decides its results."""
        self.recognizer = Recognizer(self.run, self.options, group.device)
        self.check()
        hashes = self.recognizer.fingerprint(), self.recognizer.input_hashes()
        if expected and hashes != expected:
            raise InputError(f"{self.run.folder} has just changed. Use a copy of it.")
        return hashes

    def _prepare(
        self, group: Group, stack: contextlib.ExitStack
    ) -> tuple[list[list[Part]], object]:
        """Check the input and open the journal. Return the parts to do, and `_load`'s hashes."""
        options = self.options
        if options.output.is_dir():
            raise InputError(f"--output {options.output} is a folder. Name a file in it.")
        files = {os.path.abspath(path): name for path, name in find_files(options.files)}  # noqa: PTH100
        inputs = itertools.chain(options.inputs, files, self.inputs(files))
        check_outputs([options.output], options.overwrite or self._is_own_manifest(files), inputs)
        self._output_state = file_state(str(options.output))
        if not (recordings := self._open_recordings(files)):
            raise InputError(_list_faults(self._faults))
        fingerprint, input_hashes = hashes = self._load(group)
        settings = digest(fingerprint, self.settings())
        stack.enter_context(self._journal.opened(settings, input_hashes, options.overwrite))
        done = self._journal.locations()
        self._parts = [part for whole in recordings for part in self.split(whole, done)]
        groups = [[p for p in parts if p.key not in done] for parts in self.grouped(self._parts)]
        if count := sum(part.key in done for part in self._parts):
            log.info(f"Continuing: {count:,} of {len(self._parts):,} parts are done already.")
        return list(filter(None, groups)), hashes

    def _is_own_manifest(self, files: Container[str]) -> bool:
        """Say whether the output is an earlier try's, unedited, and would lose no recording."""
        output = self.options.output
        if not output.is_file() or self._journal.ledger.edited([output]):
            return False
        listed = {json.loads(line)["audio"] for _, line in read_lines(output)}
        return all(path in files or not Path(path).exists() for path in listed)

    def _open_recordings(self, files: dict[str, Path]) -> list[Part]:
        top = Path(os.path.commonpath([Path(path).parent for path in files]))
        stems = collections.Counter(Path(path).with_suffix("") for path in files if Path(path).name)

        def part_for(path: str) -> Part | InputError:
            try:
                check_is_file(path)
                seconds, inside = audio.probe(Audio(path)).seconds, Path(path).relative_to(top)
                name = inside if stems[Path(path).with_suffix("")] > 1 else inside.with_suffix("")
                speaker = speaker_by_folder(files[path])
                key = digest(path, file_state(path)[:2])
                return self.checked(Part(path, str(name), speaker, seconds, key))
            except InputError as error:
                return error

        results = list(parallel_map(part_for, files, len(files), "Opening the recordings"))
        self._faults = [str(error) for error in results if isinstance(error, InputError)]
        return [part for part in results if isinstance(part, Part)]

    def _run(self, groups: list[list[Part]], group: Group) -> None:
        recognizer, stop = self.recognizer, group.stop
        recognizer.heartbeat = group.heartbeat
        recognizer.num_workers = reader_threads(group.device, group.cores)
        limit_threads_for_tiny_model(group.device, recognizer.num_parameters)
        faults: list[str] = []
        with group.watched():
            with contextlib.suppress(Stopped):
                self._do_share(groups, group, faults)
            if stop.number and group.store:  # The other ranks then take no more.
                group.store.add("manifest/next", len(groups))
            ends = group.all_gather((stop.number, faults))
        if numbers := [number for number, _ in ends if number]:
            log.info("Stopped. The same command continues from here.")
            raise Stopped(numbers[0])
        if group.rank == 0:
            self._finish(self._faults + sorted(fault for _, listed in ends for fault in listed))

    def _do_share(self, groups: list[list[Part]], group: Group, faults: list[str]) -> None:
        """Take the next group whenever this rank has room, so that none waits for a slow rank."""
        take: Callable[[], int] = itertools.count(1).__next__
        if group.store:
            take = functools.partial(group.store.add, "manifest/next", 1)
        total = len(groups)
        taken, ahead = itertools.tee(itertools.takewhile(total.__ge__, iter(take, None)))
        results = self.work(part for number in ahead for part in groups[number - 1])
        next_taken = next(taken, None)
        for number in with_progress(range(1, total + 1), self.title, total, group.rank == 0):
            if number == next_taken:
                group.heartbeat()
                done = {}
                for part, result in zip(groups[number - 1], results):
                    if isinstance(result, PartResult):
                        done[part.key] = result
                    else:
                        named = "" if part.path in str(result) else f"{part.path}: "
                        faults.append(f"{named}{result}")
                self._journal.add(done)
                next_taken = next(taken, None)

    def _finish(self, faults: list[str]) -> None:
        options, counts = self.options, Counts(float)
        if options.output.is_file() and file_state(str(options.output)) != self._output_state:
            raise InputError(
                f"{options.output} has changed while this command ran, and is left alone. Move it "
                "away, and the same command writes the manifest from its finished work."
            )
        write_output(options.output, self._lines(counts))
        if options.output.is_file():
            with writing(self._journal.folder):
                self._journal.ledger.add_checksums([file_checksum(options.output)])
        print(
            f"{options.output} has {counts['kept']:,.0f} utterances: "
            f"{clock(counts['kept_seconds'])} of {clock(counts['seconds'])} of audio."
        )
        for kind, reason in [
            ("unsure", f"with a score below {options.min_score:g}"),
            ("misfit", f"under {_SHORTEST_SECONDS:g} s or over {options.max_seconds:g} s"),
        ]:
            if counts[kind]:
                amount = f"{counts[kind]:,.0f} utterances ({counts[f'{kind}_seconds']:,.1f} s)"
                print(f"Left out: {amount} {reason}.")
        for line in self.left_out(counts):
            print(f"Left out: {line}.")
        if faults:
            again = "Mend or remove them, and the same command does only what is missing."
            raise InputError(f"{_list_faults(faults)}\n{again}")
        if counts["missing"]:
            raise InputError(
                f"{self._journal.folder} lacks some ranks' work. Give all one storage."
            )
        self._journal.remove()

    def _lines(self, counts: Counts) -> Iterator[str]:
        results = self._journal.read(part.key for part in self._parts)
        for part, result in zip(self._parts, results):
            counts["seconds"] += part.seconds / part.num_parts
            if not result:
                counts["missing"] += 1
                continue
            for note in result.notes:
                log.info(f"{part.path}: {note}")
            for name, count in result.counts.items():
                counts[name] += count
            for row in result.rows:
                fits = _SHORTEST_SECONDS <= row["duration"] <= self.options.max_seconds
                is_sure = row["score"] >= self.options.min_score
                kind = "misfit" if not fits else "kept" if is_sure else "unsure"
                counts[kind] += 1
                counts[f"{kind}_seconds"] += row["duration"]
                if kind == "kept":
                    name = f"{part.name}-{round(1000 * row['offset']):08}"
                    speaker = {"speaker": part.speaker} if part.speaker else {}
                    yield as_json({"id": name, "audio": part.path, **row, **speaker})


def _list_faults(faults: list[str]) -> str:
    distinct = list(dict.fromkeys(faults))
    if (more := len(distinct) - _FAULTS_SHOWN) > 0:
        distinct[_FAULTS_SHOWN:] = [f"{more:,} more recordings are faulty."]
    return "\n".join(distinct)
