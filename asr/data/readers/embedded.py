"""The rows of Hugging Face's tables, which hold their own audio: Parquet and Arrow."""

from pathlib import Path
from typing import Any

from asr.data.audio.marks import mark_of_content
from asr.data.corpus.identity import of_whole_recording
from asr.data.readers.columns import as_name, as_seconds, choose_columns, kind_labelled_by
from asr.data.readers.source import Source
from asr.data.utterance import Audio, Utterance
from asr.support.errors import InputError

_ROLES = ("audio", "text", "id", "speaker", "duration", "labelled_by", "split")


class EmbeddedRows:
    """Turns the rows of one file into utterances, in order."""

    def __init__(self, source: Source, path: Path, names: list[str]) -> None:
        layout = choose_columns(names, source, path)
        if "audio" not in layout or "text" not in layout:
            raise InputError(
                f"{path} has the columns {', '.join(names)}. Say in data.columns which "
                "hold the audio and the text."
            )
        self._source, self._path, self._number = source, path, 0
        self.layout = {role: layout[role] for role in _ROLES if role in layout}
        self.columns = list(dict.fromkeys(self.layout.values()))

    def utterance(self, row: dict[str, Any], embedded: Audio | None) -> Utterance | None:
        """`embedded` is where the row's bytes of audio are. A faulty row gives None."""
        self._number += 1
        source, origin = self._source, f"{self._path}, row {self._number}"
        cells = {role: row[column] for role, column in self.layout.items()}
        cell, text = cells["audio"], cells["text"]
        if not isinstance(cell, dict):
            cell = {"bytes" if isinstance(cell, bytes) else "path": cell}
        content, written = cell.get("bytes"), cell.get("path") or ""
        if "array" in cell or isinstance(written, list):
            message = "its audio is an array of samples. Cast that column to datasets.Audio()."
            source.reject(origin, message, "unreadable audio")
        elif text is None or not (content or written):
            source.reject(origin, "its audio or its text is missing. Remove the row.")
        elif not isinstance(text, str):
            source.reject(origin, f"its {self.layout['text']} is no string. Set data.columns.text.")
        elif content and not embedded:
            source.reject(origin, "its file is compressed. Write it again with save_to_disk.")
        else:
            where = embedded if content and embedded else Audio(source.locate(written, self._path))
            return kind_labelled_by(cells.get("labelled_by"))(
                as_name(cells.get("id")) or Path(written).stem,
                where,
                text,
                as_name(cells.get("speaker")),
                as_seconds(cells.get("duration")),
                origin,
                of_whole_recording(mark_of_content(content)) if content else "",
                as_name(cells.get("split")),
            )
        return None
