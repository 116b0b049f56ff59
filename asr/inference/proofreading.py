"""Check what a decoder with a language model wrote against the sound, and decode again its faults.

An attention decoder is not bound to the frames. It may write a sentence where no one speaks, repeat
itself until it runs out of tokens, or skip a passage and go on after it. A published transducer may
skip a passage too, or a whole window, which it reads well once that is cut in other places.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from asr.decoding.hypothesis import Passage
from asr.decoding.words import WordFinder
from asr.inference.review import Review, Span
from asr.inference.sound import STEP_SECONDS
from asr.inference.sources import Clip, WindowCutter
from asr.inference.window_encoder import EncodedRow, Row

_MOST_REPEATS = 3  # How often a stretch of audio is decoded again.
_NO_SPEECH, _UNSURE = 0.6, -1.0  # OpenAI's limits on that probability, and on a mean log one.
# Speech that Parakeet reads at a second try has a mean log probability above -0.1, and what it
# writes for music or a breath has one below -0.3.
_UNSURE_TRANSDUCER = -0.2
_SHORTEST_HALVED_SECONDS = 4.0
_LEAST_SKIPPED_SECONDS = 1.0  # So much sound without a word may be speech, and not just a breath.
_LEAST_AFTER_A_LOOP_SECONDS = 0.2  # A loop is known to have cut the text, so a word's length does.
_MARGIN_SECONDS = 0.1  # A word's times may be off by this much.


class Draft(NamedTuple):
    """A clip with what the decoder wrote for it. The passages that hold are added to `kept`."""

    clip: Clip
    passage: Passage
    kept: list[Passage]
    is_whole: bool = False  # True if the clip is all of its recording.
    was_skipped: bool = False  # True if an earlier pass wrote nothing for this clip.
    reviewed: list[Passage] | None = None  # What a review has made of `passage`, if there was one.

    @property
    def is_cut_short(self) -> bool:
        writing = self.passage.hypothesis.writing
        return bool(writing and writing.is_cut_short)


class Proofreader:
    def __init__(self, cutter: WindowCutter, find_words: WordFinder) -> None:
        self._cutter, self._find_words = cutter, find_words

    def settle(self, drafts: list[Draft], encode: Callable[[list[Row]], list[EncodedRow]]) -> None:
        results = [draft.kept for draft in drafts]
        for count in range(_MOST_REPEATS + 1):
            parts = [part for draft in drafts for part in self._check(draft, count < _MOST_REPEATS)]
            rows = encode([part.clip.row for part in parts])
            drafts = [_rewritten(part, row.passage) for part, row in zip(parts, rows)]
        for passages in results:
            passages.sort(key=lambda passage: passage.first_frame)

    def _check(self, draft: Draft, may_repeat: bool) -> list[Draft]:
        """Keep what holds of a draft, and return the parts of its clip to decode again."""
        passage, sound = draft.passage, draft.clip.sound
        assert sound
        review = Review(passage, sound, self._find_words)
        is_lively = review.is_lively()
        may_halve = may_repeat and len(sound.levels) * STEP_SECONDS >= _SHORTEST_HALVED_SECONDS
        if draft.is_cut_short and may_halve and is_lively.any():
            return self._parts(draft, self._halves(draft), draft.was_skipped)

        passages = draft.reviewed
        if passages is None:
            passages = [] if _is_invented(draft) else review.passages(cuts_words=False)
        # Whisper's short recording is taken as the model's makers take it, and as it was trained.
        is_final = not may_repeat or (draft.is_whole and not draft.is_cut_short)
        gaps = [] if is_final else list(self._gaps(draft, passages, is_lively))
        if gaps == [(0, len(passage))]:  # The same audio would give the same silence.
            # A part costs Whisper as much as a whole window, so it is halved only once.
            has_been_tried = draft.was_skipped and passage.hypothesis.writing
            gaps = self._halves(draft) if may_halve and not has_been_tried else []
        edges = passage.first_frame + np.array([0, *itertools.chain(*gaps), len(passage)])
        for part, span in itertools.product(passages, edges.reshape(-1, 2).tolist()):
            draft.kept.extend(filter(len, [part.between(*span)]))
        return self._parts(draft, gaps, was_skipped=True)

    def _gaps(self, draft: Draft, kept: list[Passage], is_lively: np.ndarray) -> Iterator[Span]:
        """Yield the frames between two words, wherever they have sound enough to hide speech."""
        whole, is_cut_short = draft.passage, draft.is_cut_short
        least = _LEAST_AFTER_A_LOOP_SECONDS if is_cut_short else _LEAST_SKIPPED_SECONDS
        margin = round(_MARGIN_SECONDS / whole.frame_seconds)
        edges = [0]
        for part in kept:
            spans = self._find_words(part.hypothesis)[0] + part.first_frame - whole.first_frame
            edges += (spans + np.array([-margin, margin])).ravel().tolist()
        for first, last in zip(edges[::2], [*edges[1::2], len(whole)]):
            steps = (round(max(n, 0) * whole.frame_seconds / STEP_SECONDS) for n in (first, last))
            if is_lively[slice(*steps)].sum() * STEP_SECONDS >= least:
                yield first, last

    def _halves(self, draft: Draft) -> list[Span]:
        """Cut a clip in two, in the likeliest pause of its middle."""
        assert draft.clip.sound
        sound, passage = draft.clip.sound, draft.passage
        seconds = sound.quietest_seconds(len(sound.levels) // 4, 3 * len(sound.levels) // 4)
        middle = round(seconds / passage.frame_seconds)
        return [(0, middle), (middle, len(passage))]

    def _parts(self, draft: Draft, spans: list[Span], was_skipped: bool) -> list[Draft]:
        clips = [clip for span in spans if (clip := self._cutter.part(draft.clip, *span))]
        for clip in clips:  # A short part would tell less of the language than the whole did.
            if writing := draft.passage.hypothesis.writing:
                clip.row.example.language = writing.language.code
        return [Draft(clip, draft.passage, draft.kept, False, was_skipped) for clip in clips]


def _rewritten(part: Draft, passage: Passage) -> Draft:
    """Give a part its own passage, which says how the language of the whole was known."""
    hypothesis, of_whole = passage.hypothesis, part.passage.hypothesis.writing
    if hypothesis.writing and of_whole:
        writing = hypothesis.writing._replace(language=of_whole.language)
        passage = replace(passage, hypothesis=replace(hypothesis, writing=writing))
    return part._replace(passage=passage)


def _is_invented(draft: Draft) -> bool:
    """Judge a whole text. Where one pass has written nothing, either of OpenAI's limits decides."""
    scores = draft.passage.hypothesis.log_probabilities
    if not (writing := draft.passage.hypothesis.writing):
        return not len(scores) or scores.mean() < _UNSURE_TRANSDUCER
    is_unsure = not len(scores) or scores.mean() < _UNSURE
    doubts = writing.no_speech > _NO_SPEECH, is_unsure
    return writing.is_unheard or (any(doubts) if draft.was_skipped else all(doubts))
