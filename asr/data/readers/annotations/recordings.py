"""Turn the annotated recordings of a split into utterances."""

from collections.abc import Iterator
from pathlib import Path

from asr.data.readers.annotations import read_tiers
from asr.data.readers.annotations.channels import channels_of_speakers
from asr.data.readers.annotations.tier import Tier, choose_tiers
from asr.data.readers.source import Source
from asr.data.utterance import Audio, Utterance, speaker_by_folder
from asr.support.errors import InputError, shortlist
from asr.support.imports import import_extra


class AnnotatedRecordings:
    def __init__(self, source: Source, split: str) -> None:
        self._source, self._split = source, split
        self._was_read: dict[str, bool] = {}  # By each tier's name.

    def utterances(self, recording: Path, paths: list[Path]) -> Iterator[Utterance]:
        """Those of one recording, given its annotation files."""
        source = self._source
        tiers, chosen = self._tiers(recording, paths)
        source.depends_on(recording)
        all_speech = (annotation for tier in tiers for annotation in tier.annotations)
        if channels := channels_of_speakers(str(recording), all_speech):
            source.note("Where each speaker has a channel of their own, only that one is read.")
        inside = source.inside_split(recording, self._split)
        for tier in chosen:
            for note in tier.notes:
                source.note(note)
            for start, end, text, speaker, origin in tier.annotations:
                if end <= start:
                    message = "it ends before it starts, or as it does. Correct its times."
                    source.reject(origin, message)
                    continue
                times = f"{round(start * 1000):08}-{round(end * 1000):08}"
                where = Audio(str(recording), start, round(end - start, 6), channels.get(speaker))
                identifier = f"{inside.with_suffix('')}-{tier.name}-{times}"
                speaker = speaker or speaker_by_folder(inside)
                yield Utterance(identifier, where, text, speaker, origin=origin)

    def note_tiers(self) -> None:
        if read := self._was_read:
            taken, left = ([repr(n) for n in read if read[n] is wanted] for wanted in (True, False))
            others = f", and not from {shortlist(left, 20)}. data.tiers chooses" if left else ""
            self._source.note(
                f"The texts of {self._split} are from the tiers {shortlist(taken, 20)}{others}."
            )

    def _tiers(self, recording: Path, paths: list[Path]) -> tuple[list[Tier], list[Tier]]:
        """All of a recording's tiers, and those to read."""
        source = self._source
        for path in paths:
            source.depends_on(path)
            if path.suffix.lower() != ".txt":  # A missing library is no file's fault.
                import_extra("pympi", "annotations", f"Reading {path}")
        try:
            tiers, unread = read_tiers(paths, recording)
            chosen = choose_tiers(tiers, source.config.tiers)
        except InputError as error:
            source.reject(str(recording), str(error))
            return [], []
        if unread:
            source.note(
                f"Beside {tiers[0].path.suffix if tiers else 'other'} files, "
                f"{unread[0].suffix} files of the same name are not read."
            )
        if not any(tier.annotations for tier in chosen):
            source.note(f"{paths[0]} has no annotation with a text, so it gives no utterance.")
        for tier in tiers:
            if tier.annotations:
                self._was_read[tier.name] = self._was_read.get(tier.name, False) or tier in chosen
        return tiers, chosen
