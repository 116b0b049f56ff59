"""Turn the annotated recordings of a split into utterances."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy import ndarray

from asr.data import audio
from asr.data.readers.annotations import read_tiers
from asr.data.readers.annotations.tier import Annotation, Tier, choose_tiers
from asr.data.readers.source import Source
from asr.data.utterance import Audio, Utterance, speaker_by_folder
from asr.support.errors import InputError, shortlist
from asr.support.imports import import_extra
from asr.support.runs import runs_of

_STEPS_A_SECOND = 20
_EXCERPTS, _LONGEST_STEPS = 8, 60  # How many excerpts are measured for a speaker, and how long.
_LEAST_RATIO = 10  # A speaker's channel must have this many times the power of any other channel.


class AnnotatedRecordings:
    def __init__(self, source: Source, split: str) -> None:
        self._source, self._split = source, split
        self._was_read: dict[str, bool] = {}  # The keys are tier names.

    def utterances(self, recording: Path, paths: list[Path]) -> Iterator[Utterance]:
        """Yield the utterances of one recording from its annotation files."""
        source = self._source
        tiers, chosen = self._tiers(recording, paths)
        source.depends_on(recording)
        all_speech = (annotation for tier in tiers for annotation in tier.annotations)
        if channels := _speaker_channels(str(recording), all_speech):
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
            taken = [repr(name) for name in read if read[name]]
            left = [repr(name) for name in read if not read[name]]
            others = f", and not from {shortlist(left, 20)}. data.tiers chooses" if left else ""
            self._source.note(
                f"The texts of {self._split} are from the tiers {shortlist(taken, 20)}{others}."
            )

    def _tiers(self, recording: Path, paths: list[Path]) -> tuple[list[Tier], list[Tier]]:
        """Return all of a recording's tiers, and the tiers to read."""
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


def _speaker_channels(recording: str, annotations: Iterable[Annotation]) -> dict[str, int]:
    """Map speakers to channels, as in a call. Return {} unless all have one, and not the same."""
    spans = collections.defaultdict(list)
    for start, end, _, speaker, _ in annotations:
        if speaker:
            steps = (round(max(time, 0) * _STEPS_A_SECOND) for time in (start, end))
            spans[speaker].append(slice(*steps))
    try:
        if len(spans) < 2 or (extent := audio.probe(Audio(recording))).channels < 2:
            return {}
        speaking = np.zeros((len(spans), int(extent.seconds * _STEPS_A_SECOND)), bool)
        for row, speaker_spans in zip(speaking, spans.values()):
            for span in speaker_spans:
                row[span] = True
        alone = speaking & (speaking.sum(0) == 1)
        # A speaker who never speaks alone is judged by all of their speech.
        chosen = np.where(alone.any(1, keepdims=True), alone, speaking)
        powers = np.array([_channel_powers(recording, extent.channels, mask) for mask in chosen])
    except audio.AudioError:  # Indexing reports it.
        return {}
    # Each channel has a gain of its own, so it is measured against its loudest speaker.
    shares = powers / powers.max(0).clip(min=1e-12)
    second, first = np.sort(shares)[:, -2:].T
    channels = shares.argmax(1).tolist()
    is_clear = (first > _LEAST_RATIO * second).all() and len(set(channels)) > 1
    return dict(zip(spans, channels)) if is_clear else {}


def _channel_powers(recording: str, num_channels: int, steps: ndarray) -> ndarray:
    """Return each channel's mean power over the longest runs in the mask `steps`."""
    stretches = sorted(runs_of(steps), key=lambda run: run[0] - run[1])[:_EXCERPTS]
    energies, count = np.zeros(num_channels), 0
    for first, stop in stretches:
        start = first / _STEPS_A_SECOND
        seconds = min(stop - first, _LONGEST_STEPS) / _STEPS_A_SECOND
        for channel in range(num_channels):
            samples, _ = audio.decode(Audio(recording, start, seconds, channel))
            energies[channel] += samples.var() * len(samples)
        count += len(samples)
    return energies / max(count, 1)
