"""Fill the windows of a model that pads each input to one length, as Whisper does to 30 s."""

import functools
import random
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from asr.data.batching.examples import CorpusExamples, Example, Member
from asr.data.batching.plan import Joins, draw_joins
from asr.text.byte_pieces import ByteTokenizer

_LONGEST_PAUSE_SECONDS = 0.6
_TIMESTAMPED_SHARE = 0.5  # As in Whisper's own training.
_LEAST_CUT_SECONDS = 0.3  # The least that a window holds of an utterance that its end cuts off.
_SPARE_SECONDS = 0.05  # A stated length may be rounded.
_SPARE_TOKENS = 8  # For the tokens around a target, and the start of an utterance that is cut off.


class WindowPlan(NamedTuple):
    most_tokens: int  # The decoder's positions.
    short_share: float  # The share of windows that hold a single utterance.


class WindowExamples(CorpusExamples):
    """Joins utterances of one language until a window's seconds or its tokens run out.

    Half of the windows get a timestamp before and after each utterance. Where there is room, those
    end with the start of a further utterance, of which the target has only the first timestamp.
    That is how Whisper marks the place from which the next window of a long recording must start.
    """

    tokenizer: ByteTokenizer
    load_planned = CorpusExamples.load_joined  # A lone utterance may get timestamps too.

    def __init__(self, plan: WindowPlan, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self.frontend.window_seconds
        self._plan, self._window_seconds = plan, self.frontend.window_seconds

    def joins(self, epoch: int) -> Joins:
        seconds, short, languages = (
            self.seconds(epoch),
            self._plan.short_share,
            self.corpus.languages,
        )
        # A full window loses about half an utterance to the one that no longer fits.
        per_window = max(self._window_seconds / seconds.mean() - 0.5, 1)
        probability = 1 - short / (short + (1 - short) * per_window)
        kinds = [*self._kinds(), languages[self.copies.positions] if self.copies else languages]
        longest = self._window_seconds - _SPARE_SECONDS
        rng = random.Random(f"{self.seed}/{epoch}/windows")
        limits = _LONGEST_PAUSE_SECONDS, self._token_shares
        return draw_joins(self._keys, seconds, kinds, probability, longest, rng, *limits)

    @functools.cached_property
    def _token_shares(self) -> ndarray:
        counts = np.array([self.count_labels(slot) for slot in range(len(self._keys))])
        return (counts + 2) / (self._plan.most_tokens - _SPARE_TOKENS)

    def _join(self, members: list[Member], example: Example, rng: random.Random) -> ndarray:
        clips, pauses = [m.samples for m in members], [m.pause_seconds for m in members]
        rate, tokenizer = self.config.sample_rate, self.tokenizer
        size = round(self._window_seconds * rate)
        room = size - sum(map(len, clips)) - round(sum(pauses) * rate)
        timed = members if rng.random() < _TIMESTAMPED_SHARE else []
        texts = [tokenizer.encode(member.draw.utterance.text).tolist() for member in timed]
        num_tokens = sum(len(text) + 2 for text in texts) + _SPARE_TOKENS
        if not any(texts) or room < 0 or num_tokens > self._plan.most_tokens:
            return self._noise.chain(clips, pauses, rng)[0]

        longest = max((clip for clip, text in zip(clips, texts) if text), key=len)
        if is_cut := len(members) > 1 and _LEAST_CUT_SECONDS * rate < room < len(longest):
            clips, pauses = [*clips, longest[:room]], [*pauses, 0.0]
        samples, ends = self._noise.chain(clips, pauses, rng)

        def timestamp(sample: int) -> int:
            return tokenizer.source.timestamp(min(sample, size) / rate)

        target = []
        for text, clip, end in zip(texts, clips, ends):
            target += [timestamp(end - len(clip)), *text, timestamp(end)] if text else []
        example.target = torch.tensor([*target, timestamp(ends[-2])] if is_cut else target)
        return samples[:size]
