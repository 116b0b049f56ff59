"""Present a split to the loader as one example for each position and epoch."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.config import DataConfig
from asr.data import audio
from asr.data.audio.parquet import RowGroups
from asr.data.batching.plan import Follower, Joins, draw_joins, window_seconds_for
from asr.data.corpus.corpus import Corpus
from asr.data.features.augment import (
    MaskBounds,
    Noise,
    change_speed,
    draw_masks,
    draw_pauses,
    draw_speeds,
    utterance_rng,
)
from asr.data.features.cache import FeatureCache
from asr.data.features.frontend import Frontend, Stage
from asr.data.utterance import Utterance
from asr.support.errors import InputError
from asr.support.files import file_state
from asr.text import Tokenizer
from asr.text.scripts import join_texts


@dataclass
class Example:
    position: int = 0
    id: str = ""
    reference: str = ""
    target: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    inputs: ndarray = field(default_factory=lambda: np.empty(0))  # [samples] or [frames, bins]
    num_frames: int = 0
    seconds: float = 0.0
    masks: list[MaskBounds] = field(default_factory=list)
    second_masks: list[MaskBounds] | None = None  # The masks of the second view, if any.
    error: str | None = None  # Why the example has no inputs.
    is_absent: bool = False  # True if the storage failed to deliver audio that it had at first.
    num_utterances: int = 1  # A join has more than one.
    language: str = ""  # The language that the corpus or the caller gives, if any.


Contents = Mapping[int, bytes | None]  # Encoded audio that has been read ahead, by position.


class Copies(NamedTuple):
    """An epoch's slots: one for each utterance, then one for each further copy of it."""

    positions: ndarray  # The position of each slot's utterance in the corpus.
    numbers: ndarray  # Which copy of that utterance the slot holds, counted from 0.

    @classmethod
    def of(cls, weights: ndarray) -> "Copies":
        further = np.ceil(weights).astype(int) - 1
        firsts = np.arange(len(weights))
        numbers = 1 + np.arange(further.sum()) - np.repeat(further.cumsum() - further, further)
        return cls(np.r_[firsts, np.repeat(firsts, further)], np.r_[np.zeros_like(firsts), numbers])


class Examples(Protocol):
    """The examples of a split. With `copies`, the arrays and `load` are indexed by slot."""

    shards: ndarray | None = None
    row_groups: ndarray | None = None  # The shards that are Parquet row groups, and 0 for others.
    weights: ndarray | None = None
    copies: Copies | None = None
    fingerprint: str
    stage: Stage

    def __len__(self) -> int: ...

    def seconds(self, epoch: int) -> ndarray:
        """Return the lengths that this epoch's batches are planned from."""

    def joins(self, epoch: int) -> Joins | None:
        """Draw the joins of this epoch. Return None if utterances are not joined."""
        return None

    def load(self, position: int, epoch: int, content: bytes | None = None) -> Example:
        """Load one example. `content` is its encoded audio, if `content_of` has returned that."""

    def load_planned(
        self, position: int, followers: Sequence[Follower], epoch: int, contents: Contents
    ) -> list[Example]:
        """Load a row of a batch, which is a join if it has followers."""
        return [self.load(position, epoch, contents.get(position))]

    def count_labels(self, position: int) -> int:
        """Count a target's labels without loading its audio. Return 0 if that is not possible."""
        return 0

    def read_encoded_audio(self, position: int, row_groups: RowGroups) -> bytes | None:
        """Read an utterance's encoded audio from Parquet. Return None if `load` must find it."""
        return None

    def why_absent(self, position: int) -> str | None:
        """Say why an utterance can no longer be read. Return None if it can, or never could."""

    def audio_state(self, position: int) -> object:
        """Return a value that changes whenever the utterance's audio does."""


class _Draw(NamedTuple):
    """The utterance in a slot, and its augmentation in one epoch."""

    position: int
    utterance: Utterance
    rng: random.Random | None
    speed_index: int
    pause_seconds: float


class Member(NamedTuple):
    """One utterance of a join."""

    draw: _Draw
    pause_seconds: float  # The pause before it.
    samples: ndarray


class CorpusExamples(Examples):
    """The examples of a corpus of utterances. They are augmented if a seed is given."""

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Tokenizer,
        frontend: Frontend,
        config: DataConfig,
        seed: int | None,
        cache: FeatureCache | None = None,
    ) -> None:
        self.corpus, self.tokenizer, self.frontend = corpus, tokenizer, frontend
        self.config, self.seed, self.cache = config, seed, cache
        self.stage = frontend.cached_stage if cache else Stage.AUDIO
        self._keys = corpus.keys
        self._speeds = [1.0] if seed is None else config.augment.speeds
        self.weights = None if seed is None else corpus.weights
        positions: ndarray | slice = slice(None)
        if self.weights is not None and self.weights.max() > 1:
            positions, numbers = self.copies = Copies.of(self.weights)
            self._keys = self._keys[positions] + (numbers.astype(np.uint64) << np.uint64(32))
            self.weights = (self.weights[positions] - numbers).clip(max=1)
        if corpus.shards.any():
            self.shards = corpus.shards[positions]
            if (row_groups := corpus.row_groups).any():
                self.row_groups = row_groups[positions]
        self.fingerprint = corpus.fingerprint
        self._noise = Noise(config.augment, config.sample_rate)

    def __len__(self) -> int:
        return len(self.corpus)

    def seconds(self, epoch: int) -> ndarray:
        seconds = np.nan_to_num(self.corpus.seconds, nan=1.0)
        if self.copies:
            seconds = seconds[self.copies.positions]
        speed_indices, pauses = self._draw_speeds_and_pauses(self._keys, epoch)
        return seconds / np.array(self._speeds)[speed_indices] + pauses

    def joins(self, epoch: int) -> Joins | None:
        if self.seed is None or not (probability := self.config.augment.join_probability):
            return None
        longest = window_seconds_for(self.frontend, float(self.corpus.seconds.max()))
        longest = min(longest, self.config.max_duration or math.inf)
        rng = random.Random(f"{self.seed}/{epoch}/joins")
        return draw_joins(self._keys, self.seconds(epoch), self._kinds(), probability, longest, rng)

    def _kinds(self) -> list[ndarray]:
        """Return what the utterances of a join must agree in, as arrays by slot."""
        return [kind for kind in (self.shards, self.weights) if kind is not None]

    def _draw_speeds_and_pauses(self, keys: ndarray, epoch: int) -> tuple[ndarray, ndarray]:
        speed_indices, pauses = np.zeros(1, np.intp), np.zeros(1)
        if len(self._speeds) > 1:
            speed_indices = draw_speeds(keys, len(self._speeds), self.seed or 0, epoch)
        if self.seed is not None and self.config.augment.pause_probability:
            pauses = draw_pauses(keys, self.config.augment, self.seed, epoch)
        return speed_indices, pauses

    def count_labels(self, position: int) -> int:
        utterance = self.corpus[self.copies.positions[position] if self.copies else position]
        return len(self.tokenizer.encode(utterance.text))

    def why_absent(self, position: int) -> str | None:
        utterance = self.corpus[position]
        if _was_faulty(utterance):
            return None
        return audio.why_absent(utterance.audio) or self._noise.why_absent(position)

    def audio_state(self, position: int) -> object:
        clip = self.corpus[position].audio
        size_and_time = file_state(clip.source)[:2]
        return size_and_time, clip.offset_seconds, clip.duration_seconds, clip.channel

    def read_encoded_audio(self, position: int, row_groups: RowGroups) -> bytes | None:
        if self.cache or self.row_groups is None or not (shard := int(self.row_groups[position])):
            return None
        clip = self.corpus[self.copies.positions[position] if self.copies else position].audio
        try:
            return row_groups.read_cell(shard, clip.source, clip.place)
        except InputError:  # `load` meets the same fault, and knows how to report it.
            return None

    def load(self, position: int, epoch: int, content: bytes | None = None) -> Example:
        draw = self._draw(position, epoch)
        example = self.example_without_inputs(draw.position, draw.utterance, draw.rng)
        rows = None
        if self.cache and not draw.pause_seconds:
            rows = self.cache.get(draw.position, draw.speed_index)
        if rows is not None:
            example.inputs, example.num_frames = rows, len(rows)
            example.seconds = (draw.utterance.seconds or 0) / self._speeds[draw.speed_index]
        else:
            try:
                samples = self._samples(draw, content)
                if draw.rng and self.config.augment.noise_probability:
                    samples = self._noise.add(samples, draw.rng)
                self._fill_inputs(example, samples)
            except audio.AudioError as error:
                return failed(example, draw.utterance, error)
        return self._with_masks(example, draw.rng)

    def load_planned(
        self, position: int, followers: Sequence[Follower], epoch: int, contents: Contents
    ) -> list[Example]:
        load = self.load_joined if followers else super().load_planned
        return load(position, followers, epoch, contents)

    def load_joined(
        self, position: int, followers: Sequence[Follower], epoch: int, contents: Contents
    ) -> list[Example]:
        """Return the joined example, then a failed one for each utterance that cannot be read."""
        members, failures = [], []
        for slot, pause_seconds in [(position, 0.0), *followers]:
            draw = self._draw(slot, epoch)
            try:
                members.append(Member(draw, pause_seconds, self._samples(draw, contents.get(slot))))
            except audio.AudioError as error:
                example = self.example_without_inputs(draw.position, draw.utterance)
                failures.append(failed(example, draw.utterance, error))
        if not members:
            return failures
        draws = [member.draw for member in members]
        utterances, rng = [draw.utterance for draw in draws], draws[0].rng
        assert rng
        text = join_texts(utterance.text for utterance in utterances)
        name = "+".join(utterance.id for utterance in utterances)
        example = self.example_without_inputs(
            draws[0].position, utterances[0]._replace(id=name, text=text), rng
        )
        example.num_utterances = len(draws)
        try:
            self._fill_inputs(example, self._join(members, example, rng))
        except audio.AudioError as error:  # A recording of noise could not be read.
            return [failed(example, utterances[0], error), *failures]
        return [self._with_masks(example, rng), *failures]

    def _join(self, members: list[Member], example: Example, rng: random.Random) -> ndarray:
        """Return the samples of a join, whose `example` has the text of all its members."""
        _, pauses, clips = zip(*members)
        return self._noise.join(list(clips), list(pauses), rng)

    def example_without_inputs(
        self, position: int, utterance: Utterance, rng: random.Random | None = None
    ) -> Example:
        """Return an example with the utterance's reference and target, and no inputs yet."""
        tokenizer, exponent = self.tokenizer, self.config.subword_sampling
        target = tokenizer.encode(utterance.text, (exponent, rng) if rng and exponent else None)
        reference = tokenizer.reference(utterance.text)
        return Example(position, utterance.id, reference, target, language=utterance.language)

    def _draw(self, slot: int, epoch: int) -> _Draw:
        key, position, copy = self._keys[slot : slot + 1], slot, 0
        if self.copies:
            position, copy = int(self.copies.positions[slot]), self.copies.numbers[slot]
        utterance = self.corpus[position]
        name = f"{utterance.id}/{copy}" if copy else utterance.id
        rng = None if self.seed is None else utterance_rng(self.seed, epoch, name)
        (speed_index,), (pause,) = self._draw_speeds_and_pauses(key, epoch)
        return _Draw(position, utterance, rng, speed_index, float(pause))

    def _samples(self, draw: _Draw, content: bytes | None) -> ndarray:
        samples = audio.load(draw.utterance.audio, self.config.sample_rate, content)
        if self.stage is Stage.STATES:  # Only the process that prepares a job has the encoder.
            message = "its audio was unreadable when the features were cached. Start again."
            raise audio.AudioError(message, is_absent=True)
        samples = change_speed(samples, self._speeds[draw.speed_index])
        if draw.rng and draw.pause_seconds:
            samples = self._noise.with_pause(samples, draw.pause_seconds, draw.rng)
        return samples

    def _fill_inputs(self, example: Example, samples: ndarray) -> None:
        example.seconds = len(samples) / self.config.sample_rate
        example.num_frames = self.frontend.num_frames(len(samples))
        if self.cache:
            example.inputs = self.frontend.to_cache(samples).T.numpy()
        else:
            example.inputs = self.frontend.prepare(samples)

    def _with_masks(self, example: Example, rng: random.Random | None) -> Example:
        if rng:
            augment = self.config.augment
            shape = self.frontend.mask_shape(example.inputs, example.num_frames)
            example.masks = draw_masks(augment, *shape, rng)
            if augment.consistency_weight:
                example.second_masks = draw_masks(augment, *shape, rng)
        return example


def failed(example: Example, utterance: Utterance, error: audio.AudioError) -> Example:
    """Attach the error to the example. Raising it in a worker would show the user a traceback."""
    is_absent = not _was_faulty(utterance) and (
        error.is_absent or bool(audio.why_absent(utterance.audio))
    )
    return replace(example, error=f"{utterance.origin}: {error}", is_absent=is_absent)


def _was_faulty(utterance: Utterance) -> bool:
    return math.isnan(utterance.seconds or 0)
