"""Send each recording's result to standard output, or to a file of its own."""

import collections
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console

from asr.reporting.transcripts import FORMATS, TranscribedFile
from asr.support.errors import InputError
from asr.support.files import as_json, write_output
from asr.support.log import log
from asr.text.transcripts import LiveTranscript, Transcript


class Delivery:
    """Made before the work, so that a clash shows at once. `files` are (path, relative name)."""

    def __init__(self, files: Sequence[tuple[str, Path]], form: str, folder: Path | None) -> None:
        self.format, self.paths = FORMATS[form], [path for path, _ in files]
        if not folder and not self.format.joins and len(files) > 1:
            raise InputError(
                f"{form} takes one file for each recording. Give a folder as --output."
            )
        self._folder = folder
        self.targets = [
            folder / name.with_suffix(self.format.suffix) for _, name in files if folder
        ]
        owners: dict[Path, str] = {}
        for path, target in zip(self.paths, self.targets):
            if owners.setdefault(target, path) != path:
                raise InputError(
                    f"{owners[target]} and {path} would both be written to {target}. Give the "
                    "folder above both, or rename one."
                )
        self.names = _recording_names(self.paths) if form == "ctm" else [""] * len(files)

    def send(self, results: Iterable[TranscribedFile | InputError]) -> int:
        """One fault does not cost the other recordings their results. Return the exit status."""
        status = num_written = num_words = 0
        for number, result in enumerate(results):
            if isinstance(result, InputError):
                named = "" if self.paths[number] in str(result) else f"{self.paths[number]}: "
                print(f"error: {named}{result}", file=sys.stderr)
                status = 2
                continue
            rendered = self.format.render(result._replace(name=self.names[number]))
            # UTF-8 in any locale, and a file's name in the bytes that it has.
            content = rendered.encode(errors="surrogateescape")
            if self.targets:
                write_output(last := self.targets[number], content)
                num_written, num_words = num_written + 1, num_words + len(result.transcript.words)
            else:
                sys.stdout.buffer.write(content)
                sys.stdout.buffer.flush()
        if num_written:
            where = last if num_written == 1 else f"{num_written:,} files in {self._folder}"
            log.info(f"Wrote {where}, with {num_words:,} words.")
        return status


def _recording_names(paths: Sequence[str]) -> list[str]:
    """Each file's stem, or where several share one, as much of the path as tells them apart."""
    by_stem = collections.defaultdict(list)
    for path in paths:
        by_stem[_without_spaces(Path(path).stem)].append(path)
    names: dict[str, str] = {}
    for stem, group in by_stem.items():
        files = [Path(os.path.abspath(path)) for path in group]  # noqa: PTH100
        top = os.path.commonpath([file.parent for file in files])
        forms = [file.relative_to(top).with_suffix("") for file in files]
        if len(set(forms)) < len(forms):
            forms = [file.relative_to(top) for file in files]
        for path, form in zip(group, forms):
            names[path] = _without_spaces(str(form)) if len(group) > 1 else stem
    owners: dict[str, int] = {}
    for number, path in enumerate(paths):
        if (first := owners.setdefault(names[path], number)) != number:
            raise InputError(
                f"{paths[first]} and {path} would both be called {names[path]} in the CTM. "
                "Rename one, or give it once."
            )
    return [names[path] for path in paths]


def _without_spaces(name: str) -> str:
    return re.sub(r"\s", "_", name)


class LivePrinter:
    """Text is a line for each finished utterance. JSON also has each change of the open one."""

    def __init__(self, form: str) -> None:
        self._is_json, self._num_printed, self._partial = form == "json", 0, ""

    def show(self, transcript: LiveTranscript) -> None:
        finished, partial = transcript.utterances[self._num_printed :], transcript.partial
        if not finished and partial == self._partial:
            return
        self._num_printed, self._partial = len(transcript.utterances), partial
        if self._is_json:
            rows = [_as_json_line(utterance, True) for utterance in finished]
            _write("".join(rows) + (_as_json_line(partial, False) if partial or not rows else ""))
            return
        _preview("")
        _write("".join(f"{utterance}\n" for utterance in finished))
        _preview(partial)


def _as_json_line(utterance: Transcript, final: bool) -> str:
    row = {"text": utterance, "final": final, "words": [word._asdict() for word in utterance.words]}
    if final and len(utterance.nbest) > 1:
        row["nbest"] = [{"text": text, "score": score} for text, score in utterance.nbest]
    return as_json(row)


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _preview(text: str) -> None:
    """On a terminal, as much of its end as fits one line."""
    if sys.stderr.isatty():
        width = Console(stderr=True).width
        while cell_len(text) >= width:
            text = text[1:]
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
