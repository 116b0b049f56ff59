"""Find the words of a known text in a recording of any length, where either may have more.

Anchors cut both into pieces of about half a minute, and each piece is searched with gaps allowed.
"""

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.alignment.anchors import find_anchors
from asr.alignment.emissions import RecordingEmissions, as_letters
from asr.alignment.gaps import MOST_REGRET, GapCosts, SpelledLattice, states_with_gaps
from asr.alignment.known_text import KnownWord, known_words
from asr.criteria import Criterion
from asr.criteria.lattice import NONE, best_states
from asr.decoding.hypothesis import Hypothesis, seconds_at
from asr.decoding.paths import Labels
from asr.decoding.words import Letter, letters_of
from asr.support.errors import InputError
from asr.tasks.frames import FrameTask
from asr.tasks.rnnt import TransducerTask
from asr.tasks.task import Task
from asr.text import WORDSEP, Preprocessor

# Costs are in nats. A token decoded in a gap, and a skipped token of the text, cost this much
# times the root of its letters: a longer piece must not be cheaper to ignore than to account for.
_EXTRA_TOKEN, _SKIPPED_TOKEN = 1.6, 1.4
# Each end of a gap costs one of these. For word times, a doubtful word is better kept than lost.
# For training on the words, it is better lost.
LENIENT_EDGE_COST, STRICT_EDGE_COST = 10.0, 1.0
_INSIDE_SENTENCE, _NO_PAUSE = 2.0, 3.0  # An end costs this much more there.
_PAUSE_SECONDS = 0.25

_PIECE_SECONDS, _PIECE_LETTERS, _CONTEXT_WORDS = 30, 500, 3
# Between two anchors, only this much at each end is searched.
_END_SECONDS, _END_LETTERS = 90, 1500


class Timing(NamedTuple):
    start: float  # Seconds.
    end: float
    confidence: float  # The probability of its least certain token.


class Match(NamedTuple):
    timings: list[Timing | None]  # For each word; None if it was not found.
    regrets: ndarray  # For each frame, in nats; NaN where the text does not account for it.


class _Cut(NamedTuple):
    frame: int
    word: int


class Aligner:
    def __init__(self, criterion: Criterion, tokenizer: Preprocessor, labels: Labels) -> None:
        self._criterion, self._tokenizer, self.labels = criterion, tokenizer, labels

    @classmethod
    def of(cls, task: Task) -> "Aligner":
        """Make a task's aligner, which computes on the host."""
        if isinstance(task, TransducerTask) and task.head.ctc:
            return cls(task.ctc, task.tokenizer, Labels.of(task.ctc, task.tokenizer.tokens))
        if not isinstance(task, FrameTask):
            raise task.unsupported("Aligning a text")
        return cls(copy.deepcopy(task.criterion).cpu(), task.tokenizer, task.labels)

    def force(self, emissions: RecordingEmissions, words: Sequence[KnownWord]) -> Match:
        """Give every spellable word a time, whatever the recording says."""
        return self._search(emissions, np.arange(len(emissions)), words, None)

    def find(
        self, emissions: RecordingEmissions, words: Sequence[KnownWord], edge_cost: float
    ) -> Match:
        written = functools.cache(self._written)
        letters = [as_letters(written(word.text)) if word.is_spellable else "" for word in words]
        sizes = np.array(list(map(len, letters)), int)
        match = Match([None] * len(words), np.full(len(emissions), np.nan, np.float32))
        pieces = _pieces(emissions, "".join(letters), sizes) if words else ()
        for before, first, last, after in pieces:
            durations = np.diff(emissions.times[before.frame : after.frame])[:, 0]
            frames = before.frame + _near_ends(durations, _END_SECONDS)
            numbers = before.word + _near_ends(sizes[before.word : after.word], _END_LETTERS)
            if not sizes[numbers].any():
                continue
            searched = [words[number] for number in numbers]
            costs = self._gap_costs(emissions, frames, searched, sizes[numbers], edge_cost)
            timings, regrets = self._search(emissions, frames, searched, costs)
            for number, timing in zip(numbers, timings):
                if first.word <= number < last.word:
                    match.timings[number] = timing
            is_inner = (first.frame <= frames) & (frames < last.frame)
            match.regrets[frames[is_inner]] = regrets[is_inner]
        return match

    def loss_regret(self, target: Tensor, hypothesis: Hypothesis) -> float:
        """Return the target's loss less the loss of the model's own hypothesis."""
        assert hypothesis.frames and hypothesis.frames.emissions is not None
        tokens, emissions = hypothesis.tokens.tolist(), hypothesis.frames.emissions
        criterion, tokenizer = self._criterion, self._tokenizer
        decoded = torch.tensor(tokens)
        if tokenizer.grapheme_targets:
            decoded = tokenizer.indices_of(list("".join(tokenizer.tokens[t] for t in tokens)))
        labels = [criterion.pack(row.long()) for row in (target, decoded)]
        twice = torch.from_numpy(np.stack([emissions] * 2))
        lengths = torch.tensor([len(emissions)] * 2)
        given, best = criterion.loss(twice, labels, lengths).tolist()
        # With garbage, a best path need not be one that its own tokens allow.
        return max(given - best, 0) if math.isfinite(best) else given

    def aligned_regret(self, reference: str, emissions: RecordingEmissions) -> float:
        """Return the regret of a recording of several windows, whose loss would not fit in memory.

        It is the regret along the text's alignment, with the most that a token can have for each
        token that only the text or only the speech has.
        """
        words = known_words(reference, self._tokenizer)
        regret, unmatched = 0.0, len(reference) + len(emissions.letters)
        if words and len(emissions):
            timings, regrets = self.find(emissions, words, LENIENT_EDGE_COST)
            unmatched = sum(len(word.text) for word, timing in zip(words, timings) if not timing)
            unmatched += int(np.isnan(regrets[emissions.letter_frames]).sum())
            regret = float(np.nansum(regrets))
        return regret + MOST_REGRET * unmatched / emissions.letters_per_token

    def _gap_costs(
        self,
        emissions: RecordingEmissions,
        frames: ndarray,
        words: list[KnownWord],
        sizes: ndarray,
        edge_cost: float,
    ) -> GapCosts:
        spelled = np.flatnonzero([word.is_spellable for word in words])
        # A word that cannot be spelled is said in a gap, which is then free.
        is_free = np.diff(spelled, prepend=-1, append=len(words)) > 1
        is_inside = np.array([False, *(not words[number].ends_sentence for number in spelled)])
        is_inside[-1] = False
        decoded = emissions.letter_frames.searchsorted([frames, frames + 1])
        # A transducer spells in letters and writes in pieces, so the model's own pace bounds this.
        letters, pace = sizes[spelled].clip(1), emissions.letters_per_token
        units = [len(self._tokenizer.spell(words[number].text)) for number in spelled]
        tokens = np.minimum(units, np.ceil(letters / pace))
        return GapCosts(
            frames=_EXTRA_TOKEN * np.sqrt(decoded[1] - decoded[0]),
            switches=_NO_PAUSE * ~_in_a_pause(emissions, decoded[0]),
            edges=np.where(is_free, 0, edge_cost + _INSIDE_SENTENCE * is_inside),
            words=_SKIPPED_TOKEN * np.sqrt(letters * tokens),
        )

    def _written(self, word: str) -> str:
        return "".join(self._tokenizer.spell(word)).strip(WORDSEP)

    def _spell(self, words: list[KnownWord]) -> tuple[SpelledLattice, ndarray]:
        """Return the words' lattice, and each word's span [words, 2] among its letters."""
        tokenizer = self._tokenizer
        text = "".join(" " * word.spaced + word.text for word in words).lstrip()
        units = [unit for unit in tokenizer.spell(text) if unit in tokenizer.producible]
        written, spans, end = "".join(units), [], 0
        for word in words:
            letters = self._written(word.text)
            start = max(written.find(letters, end), end)
            spans.append((start, end := min(start + len(letters), len(written))))
        lattice = self._criterion.lattice(tokenizer.indices_of(units))
        return SpelledLattice.of(lattice, self.labels), np.array(spans)

    def _search(
        self,
        emissions: RecordingEmissions,
        frames: ndarray,
        words: Sequence[KnownWord],
        costs: GapCosts | None,
    ) -> Match:
        """Align the words to these frames. Without `costs`, no gaps are allowed."""
        spelling, spans = self._spell([word for word in words if word.is_spellable])
        scores = emissions.scores(frames)
        if costs:
            states = states_with_gaps(scores, emissions.path[frames], spelling, spans, costs)
        elif (forced := best_states(*scores, spelling.lattice)) is not None:
            states = np.array(forced)
        else:
            raise InputError(
                "The text is too long for the audio, or is not what it says. Check it."
            )

        path, rows = spelling.lattice.labels[0, states], np.arange(len(frames))
        regrets = scores.frames[rows, emissions.path[frames]] - scores.frames[rows, path]
        regrets = np.where(states == NONE, np.nan, regrets.clip(max=MOST_REGRET))
        log_probabilities, times = scores.log_probabilities()[rows, path], emissions.times[frames]
        letters: dict[int, tuple[int, Letter]] = {}  # By position, with their run's first frame.
        for run in np.split(rows, np.diff(states == NONE).nonzero()[0] + 1):
            if states[run[0]] != NONE:
                tokens = self.labels.hypothesis(path[run], log_probabilities[run], states[run])
                on_run = letters_of(tokens, self.labels.tokens)
                first = int(spelling.before[states[run[0]]])
                letters |= enumerate(zip(itertools.repeat(int(run[0])), on_run), first)

        def timing_of(start: int, end: int) -> Timing | None:
            if start == end or start not in letters or end - 1 not in letters:
                return None
            (offset, first), (_, last) = letters[start], letters[end - 1]
            # A token that also holds the separator belongs to the word whole.
            is_first = start - 1 not in letters or letters[start - 1][1].text == WORDSEP
            is_last = end not in letters or letters[end][1].text == WORDSEP
            begins = offset + (first.token_frames[0] if is_first else first.start)
            ends = offset + (last.token_frames[1] if is_last else last.end)
            weakest = min(letters[at][1].log_probability for at in range(start, end))
            return Timing(*seconds_at(begins, ends, times), round(float(np.exp(weakest)), 4))

        timings = itertools.starmap(timing_of, spans.tolist())
        return Match([next(timings) if word.is_spellable else None for word in words], regrets)


def _pieces(
    emissions: RecordingEmissions, text: str, sizes: ndarray
) -> Iterator[tuple[_Cut, _Cut, _Cut, _Cut]]:
    """Yield four cuts per piece: the inner two bound it, and the outer two bound its search."""
    anchors, word_starts = find_anchors(emissions.letters, text), sizes.cumsum() - sizes
    anchors = anchors[np.isin(anchors[:, 1], word_starts)]
    frames = emissions.letter_frames[anchors[:, 0]].tolist()
    cuts = [_Cut(0, 0)]
    for cut in map(_Cut, frames, (word_starts.searchsorted(anchors[:, 1], "right") - 1).tolist()):
        if cut.frame > cuts[-1].frame and cut.word >= cuts[-1].word + _CONTEXT_WORDS:
            cuts.append(cut)
    cuts.append(_Cut(len(emissions), len(sizes)))
    seconds = [emissions.times[min(cut.frame, len(emissions) - 1), 0] for cut in cuts]
    letters = np.r_[word_starts, len(text)][[cut.word for cut in cuts]]

    def are_near(first: int, last: int) -> bool:
        if first < 0 or last == len(cuts):
            return False
        is_short = letters[last] - letters[first] <= _PIECE_LETTERS
        return is_short and seconds[last] - seconds[first] <= _PIECE_SECONDS

    first = 0
    for last in range(1, len(cuts)):
        if not are_near(first, last + 1):
            before = first - 1 if are_near(first - 1, first) else first
            after = last + 1 if are_near(last, last + 1) else last
            yield cuts[before], cuts[first], cuts[last], cuts[after]
            first = last


def _near_ends(sizes: ndarray, limit: float) -> ndarray:
    """Return the indices of the items that lie within `limit` of either end."""
    ends = sizes.cumsum()
    return np.flatnonzero((ends - sizes < limit) | (sizes.sum() - ends < limit))


def _in_a_pause(emissions: RecordingEmissions, following: ndarray) -> ndarray:
    """Return whether a pause comes before each of these decoded letters."""
    frames = emissions.letter_frames[max(following[0] - 1, 0) : following[-1] + 1]
    starts = np.r_[[] if following[0] else [-np.inf], emissions.times[frames, 0], np.inf]
    return np.diff(starts)[following - following[0]] >= _PAUSE_SECONDS
