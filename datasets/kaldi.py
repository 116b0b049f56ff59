"""Read Kaldi data directories: `wav.scp`, `text`, and any `segments` and `utt2...` tables."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from asr.data import Audio, MissingSplit, Source, Utterance, protocol_classes
from asr.data.audio import OVERSHOOT_SECONDS
from asr.data.readers.columns import as_seconds
from asr.data.readers.commands import audio_from_command
from asr.support.errors import InputError

Table = dict[str, tuple[int, str]]  # Maps each key to its line number and the rest of its line.


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    folder = source.folder_of(name)
    texts, recordings, segments, speakers, durations, lengths = (
        _read_table(source, folder / file, required=file in ("text", "wav.scp"))
        for file in ("text", "wav.scp", "segments", "utt2spk", "utt2dur", "reco2dur")
    )
    languages = _read_table(source, folder / "utt2lang", required=False)
    by_utterance, by_speaker = (
        {
            column: _read_table(source, folder / f"{unit}2{column}", required=False)
            for column in source.config.score_by
        }
        for unit in ("utt", "spk")
    )
    listing, entries = ("segments", segments) if segments else ("wav.scp", recordings)
    audios: dict[str, Audio | None] = {}

    for identifier, (number, entry) in entries.items():
        origin = f"{folder / listing}, line {number}"
        recording, *times = entry.split() or [""] if segments else [identifier]
        if identifier not in texts:
            source.reject(origin, f"{identifier} has no line in text. Add one.", "missing text")
            continue
        if recording not in recordings:
            source.reject(origin, f"the recording {recording} is not in wav.scp. Add it.")
            continue
        if recording not in audios:
            audios[recording] = _recording(source, folder / "wav.scp", *recordings[recording])
        if (audio := audios[recording]) and segments:
            audio = _segment(source, audio, times, origin)
        elif len(times) > 1 and recording in lengths:
            # Without its audio, a segment can still be held to the recording's stated length.
            end, length = as_seconds(times[1]) or 0, as_seconds(lengths[recording][1]) or math.inf
            if end > length + OVERSHOOT_SECONDS:
                message = (
                    f"the segment ends at {end:g} s in a recording of {length:g} s. Correct it."
                )
                source.reject(origin, message, "bad segment")
        if audio:
            speaker = speakers.get(identifier, (0, ""))[1]
            seconds = as_seconds(durations.get(identifier, (0, ""))[1])
            text, language = texts[identifier][1], languages.get(identifier, (0, ""))[1]
            columns = {
                column: table[key][1]
                for key, tables in [(speaker, by_speaker), (identifier, by_utterance)]
                for column, table in tables.items()
                if key in table
            }
            yield Utterance(
                identifier, audio, text, speaker, seconds, origin, "", "", language, columns
            )

    for identifier, (number, _) in texts.items():
        if identifier not in entries:
            message = f"{identifier} has no line in {listing}. Add one."
            source.reject(f"{folder / 'text'}, line {number}", message)


def _read_table(source: Source, path: Path, required: bool) -> Table:
    source.depends_on(path)
    path = path if path.exists() else path.with_name(f"{path.name}.gz")
    source.depends_on(path)
    if not path.exists():
        if required:
            error = (
                InputError
                if (path.parent / "wav.scp").exists() or (path.parent / "text").exists()
                else MissingSplit
            )
            raise error(f"{path.with_suffix('')} does not exist. Check data.data_path.")
        return {}
    table: Table = {}
    for number, line in source.lines(path):
        key, *rest = line.split(maxsplit=1)
        if key in table:
            message = f"the id {key} is also on line {table[key][0]}. Rename or remove one."
            source.reject(f"{path}, line {number}", message, "duplicate key")
        else:
            table[key] = number, "".join(rest).strip()
    return table


def _recording(source: Source, scp: Path, number: int, entry: str) -> Audio | None:
    if entry.endswith("|"):
        return audio_from_command(entry, source, scp, f"{scp}, line {number}")
    entry = entry.strip('"')
    if in_archive := re.fullmatch(r"(.+):(\d+)", entry):
        archive = source.locate(in_archive[1], scp)
        if Path(archive).is_file():
            return _member(source, archive, int(in_archive[2]), f"{scp}, line {number}")
    return Audio(source.locate(entry, scp))


def _member(source: Source, archive: str, offset: int, origin: str) -> Audio | None:
    """Locate `file.ark:offset`: a WAV file that starts at that byte and states its own size."""
    source.depends_on(Path(archive))
    try:
        with Path(archive).open("rb") as file:
            file.seek(offset)
            header = file.read(8)
    except (OSError, ValueError) as error:
        source.reject(origin, f"{archive} cannot be read at byte {offset}: {error}. Correct it.")
        return None
    if not header.startswith(b"RIFF"):
        message = f"{archive} has no WAV data at byte {offset}. Write the archive with wav-copy."
        source.reject(origin, message, "unreadable audio")
        return None
    return Audio(
        archive, kind="member", place=f"{offset}:{8 + int.from_bytes(header[4:], 'little')}"
    )


def _segment(source: Source, audio: Audio, times: list[str], origin: str) -> Audio | None:
    numbers: list[float | None] = [*map(as_seconds, times), *[None] * (2 - len(times))]
    start, end, *channel = numbers
    if start is None or end is None or len(channel) > 1 or None in channel:
        message = "a segment needs an id, a recording, and a start and an end time in seconds."
        source.reject(origin, message, "bad segment")
        return None
    rest = audio.duration_seconds and audio.duration_seconds - start
    return audio._replace(
        offset_seconds=audio.offset_seconds + start,
        duration_seconds=rest if end == -1 else end - start,
        channel=int(channel[0] or 0) if channel else audio.channel,
    )


Preprocessor, Dataset = protocol_classes(read_split)
