"""Write transcripts in the formats that other programs read, to standard output or to files."""

import collections
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console

from asr.reporting import subtitles
from asr.support.defaults import SubtitleStyle
from asr.support.errors import InputError
from asr.support.files import as_json, write_output
from asr.support.log import log
from asr.text.transcripts import LiveTranscript, Transcript

_SPACE = re.compile(r"\s")


class TranscribedFile(NamedTuple):
    path: str
    transcript: Transcript
    name: str = ""  # The recording's name in a CTM.
    style: SubtitleStyle = SubtitleStyle()


def as_json_line(result: TranscribedFile) -> str:
    return as_json({"path": result.path} | _as_row(result.transcript))


def _as_row(transcript: Transcript, with_nbest: bool = True) -> dict[str, object]:
    row: dict[str, object] = {"text": transcript.text}
    row |= transcript.language.as_row() if transcript.language else {}
    row["words"] = [word._asdict() for word in transcript.words]
    if with_nbest and len(transcript.nbest) > 1:
        row["nbest"] = [{"text": text, "score": score} for text, score in transcript.nbest]
    return row


def _cues(result: TranscribedFile) -> list[subtitles.Cue]:
    return subtitles.cues_of(result.transcript, result.style)


def as_ctm(result: TranscribedFile) -> str:
    return "".join(
        f"{result.name} 1 {start:.3f} {end - start:.3f} {word} {confidence:.4f}\n"
        for word, start, end, confidence in result.transcript.words
    )


def as_textgrid(result: TranscribedFile) -> str:
    """Write Praat's long form. Intervals must cover the recording, so pauses get empty ones."""
    intervals, reached = [], 0.0
    for word, start, end, _ in result.transcript.words:
        intervals += [(reached, start, ""), (start, end, word)]
        reached = end
    total = max(result.transcript.seconds, reached)
    intervals.append((reached, total, ""))
    intervals = [(start, end, word) for start, end, word in intervals if word or start < end]
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', ""]
    lines += ["xmin = 0", f"xmax = {total}", "tiers? <exists>", "size = 1", "item []:"]
    tier = ['class = "IntervalTier"', 'name = "words"', "xmin = 0", f"xmax = {total}"]
    tier.append(f"intervals: size = {len(intervals)}")
    for number, (start, end, word) in enumerate(intervals, 1):
        quoted = word.replace('"', '""')
        tier.append(f"intervals [{number}]:")
        tier += [f"    xmin = {start}", f"    xmax = {end}", f'    text = "{quoted}"']
    return "\n".join([*lines, "    item [1]:", *(f"        {line}" for line in tier), ""])


class Format(NamedTuple):
    render: Callable[[TranscribedFile], str]
    suffix: str
    can_share_file: bool  # True if one file can hold several recordings.


FORMATS = {
    "text": Format(lambda result: f"{result.path}\t{result.transcript}\n", ".tsv", True),
    "json": Format(as_json_line, ".json", True),
    "srt": Format(lambda result: subtitles.as_srt(_cues(result)), ".srt", False),
    "vtt": Format(lambda result: subtitles.as_vtt(_cues(result)), ".vtt", False),
    "ctm": Format(as_ctm, ".ctm", True),
    "textgrid": Format(as_textgrid, ".TextGrid", False),
}


class Delivery:
    """Plans the outputs of `files`, each (path, relative name), so that a clash shows early."""

    def __init__(
        self,
        files: Sequence[tuple[str, Path]],
        form: str,
        folder: Path | None,
        style: SubtitleStyle,
    ) -> None:
        self.format, self.paths = FORMATS[form], [path for path, _ in files]
        if not folder and not self.format.can_share_file and len(files) > 1:
            raise InputError(
                f"{form} takes one file for each recording. Give a folder as --output."
            )
        self._folder, self._style = folder, style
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
        """Write each result or report its error, without stopping. Return the exit status."""
        status = num_written = num_words = 0
        for number, result in enumerate(results):
            if isinstance(result, InputError):
                named = "" if self.paths[number] in str(result) else f"{self.paths[number]}: "
                print(f"error: {named}{result}", file=sys.stderr)
                status = 2
                continue
            language = result.transcript.language
            if language and language.source == "detected" and self.format is not FORMATS["json"]:
                log.info(f"{result.path}: the language is detected as {language.code}.")
            rendered = self.format.render(
                result._replace(name=self.names[number], style=self._style)
            )
            # Write UTF-8 in any locale, and keep the bytes of a file name that is not UTF-8.
            content = rendered.encode(errors="surrogateescape")
            if self.targets:
                write_output(last := self.targets[number], content)
                num_written, num_words = num_written + 1, num_words + len(result.transcript.words)
            else:
                _print(content)
        if num_written:
            where = last if num_written == 1 else f"{num_written:,} files in {self._folder}"
            log.info(f"Wrote {where}, with {num_words:,} words.")
        return status


def _recording_names(paths: Sequence[str]) -> list[str]:
    """Name each file by its stem, and add as much of the path as tells equal stems apart."""
    by_stem = collections.defaultdict(list)
    for path in paths:
        by_stem[_SPACE.sub("_", Path(path).stem)].append(path)
    names: dict[str, str] = {}
    for group in by_stem.values():
        files = [Path(os.path.abspath(path)) for path in group]  # noqa: PTH100
        top = os.path.commonpath([file.parent for file in files])
        forms = [file.relative_to(top).with_suffix("") for file in files]
        if len(set(forms)) < len(forms):
            forms = [file.relative_to(top) for file in files]
        names |= {path: _SPACE.sub("_", str(form)) for path, form in zip(group, forms)}
    owners: dict[str, int] = {}
    for number, path in enumerate(paths):
        if (first := owners.setdefault(names[path], number)) != number:
            raise InputError(
                f"{paths[first]} and {path} would both be called {names[path]} in the CTM. "
                "Rename one, or give it once."
            )
    return [names[path] for path in paths]


class LiveRows:
    """Gives a row for each finished utterance of a stream, and for each change of the open one."""

    def __init__(self) -> None:
        self._num_finished, self._open = 0, ("", 0)

    def news(self, transcript: LiveTranscript) -> list[dict[str, object]]:
        finished, partial = transcript.utterances[self._num_finished :], transcript.partial
        num_agreed = transcript.num_final - len(transcript.words) + len(partial.words)
        if not finished and (partial, num_agreed) == self._open:
            return []
        self._num_finished, self._open = len(transcript.utterances), (partial, num_agreed)
        rows = [{"final": True, "num_final": len(each.words)} | _as_row(each) for each in finished]
        if partial or not rows:
            rows.append({"final": False, "num_final": num_agreed} | _as_row(partial, False))
        return rows


class LivePrinter:
    """Prints a line for each finished utterance, and in JSON for each change of the open one."""

    def __init__(self, form: str) -> None:
        self._is_json, self._rows = form == "json", LiveRows()

    def show(self, transcript: LiveTranscript) -> None:
        if not (rows := self._rows.news(transcript)):
            return
        if self._is_json:
            _print("".join(map(as_json, rows)).encode())
            return
        _preview("")
        _print("".join(f"{row['text']}\n" for row in rows if row["final"]).encode())
        _preview(transcript.partial)


def _print(content: bytes) -> None:
    sys.stdout.buffer.write(content)
    sys.stdout.buffer.flush()


def _preview(text: str) -> None:
    """On a terminal, show as much of the text's end as fits one line."""
    if sys.stderr.isatty():
        width = Console(stderr=True).width
        while cell_len(text) >= width:
            text = text[1:]
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
