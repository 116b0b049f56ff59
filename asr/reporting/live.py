"""Print a stream's transcript while it grows."""

import sys

from rich.cells import cell_len
from rich.console import Console

from asr.support.files import as_json
from asr.text.transcripts import LiveTranscript, Transcript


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
