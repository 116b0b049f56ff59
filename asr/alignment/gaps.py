"""Find the best path through a text's lattice, which the path may leave between words.

Before each word and after the last is a gap. A path in a gap takes frames that the text does not
account for, and may move on to later gaps, past words that are not spoken. All scores are regrets:
how far a frame's class falls below that of the model's own best path, in nats. So hard audio, which
fits no text well, costs no more than easy audio.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.criteria.lattice import NONE, Lattice
from asr.decoding.hypothesis import UtteranceScores
from asr.decoding.paths import Labels
from asr.support.native.jit import scalar, serial

# This caps one frame's regret. Otherwise a name that a confident model gets wrong would be skipped.
MOST_REGRET = 5.0
_EXCESS_SHARE = 0.03  # This much of any excess counts, so a missed word takes its best frames.
_SILENCE_SHARE = 0.95  # A frame in a gap costs at most this share of its regret as silence.

_STAYED, _SKIPPED = NONE, NONE - 1  # How a path came to a gap, if from no state.


class GapCosts(NamedTuple):
    frames: ndarray  # [frames]: the cost of spending that frame in a gap
    switches: ndarray  # [frames]: the cost of entering or leaving a gap just before that frame
    edges: ndarray  # [words + 1]: the cost of entering or leaving that gap
    words: ndarray  # [words]: the cost of skipping that word


class SpelledLattice(NamedTuple):
    """Adds to a lattice the number of letters that are written before and after each state."""

    lattice: Lattice
    before: ndarray
    after: ndarray
    silent: int | None  # The class that writes nothing.

    @classmethod
    def of(cls, lattice: Lattice, labels: Labels) -> "SpelledLattice":
        before: list[int] = []
        after: list[int] = []  # Both are -1 for a state that no path reaches.
        repeatable: list[str] = []
        states = zip(lattice.labels[0].tolist(), lattice.sources[0].T.tolist())
        for state, (label, sources) in enumerate(states):
            source = next((s for s in sources if s not in (NONE, state) and after[s] >= 0), None)
            written, repeat = labels.write(label, "" if source is None else repeatable[source])
            start = 0 if lattice.starts[0, state] else -1 if source is None else after[source]
            before.append(start)
            after.append(start + len(written) if start >= 0 else -1)
            repeatable.append(repeat)
        return cls(lattice, np.array(before), np.array(after), labels.silent)


def states_with_gaps(
    scores: UtteranceScores,
    best: ndarray,
    spelling: SpelledLattice,
    spans: ndarray,
    costs: GapCosts,
) -> ndarray:
    """Return the state of each frame, or NONE in a gap.

    `best` is the model's own path, and `spans` [words, 2] the letters of the spelling in each word.
    """
    labels, sources, starts, ends, _ = (part[0] for part in spelling.lattice)
    arcs, best_moves = np.zeros(sources.shape, np.float32), np.zeros(len(best), np.float32)
    if scores.transitions is not None:
        arcs += scores.transitions[1 + labels, labels[sources]]
        best_moves[1:] = scores.transitions[1 + best[1:], best[:-1]]
    margins = scores.frames - scores.frames[np.arange(len(best)), best][:, None]
    if spelling.silent is not None:  # Or a blank at a word's edge would take in doubtful speech.
        as_silence = -_SILENCE_SHARE * margins[:, spelling.silent].clip(max=0)
        costs = costs._replace(frames=np.minimum(costs.frames, as_silence))
    entries, exits = (_gap_at(counts, spans) for counts in (spelling.before, spelling.after))
    inside, in_gap = np.full((2, len(labels)), -np.inf), np.zeros((2, len(spans) + 1))
    inside[0, starts] = margins[0, labels[starts]].clip(-MOST_REGRET)
    in_gap[0] = -costs.frames[0] - np.r_[0, costs.words.cumsum()]
    # An arc's number, or one beyond the last for a way in from a gap.
    choices = np.zeros((len(best), len(labels)), np.min_scalar_type(len(sources)))
    gap_choices = np.full((len(best), len(spans) + 1), _STAYED, np.int32)
    graph = labels, sources, arcs, entries, exits
    _forward(margins, best_moves, *graph, costs, inside, in_gap, choices, gap_choices)

    last = (len(best) - 1) % 2
    # A path may end on a word's last frame, with the words after it unspoken.
    unspoken = np.r_[costs.words[::-1].cumsum()[::-1], 0]
    closing = np.where(exits == NONE, np.inf, unspoken[exits] + costs.edges[exits])
    finals = inside[last] - np.where(ends, 0, closing)
    state, gap = int(finals.argmax()), NONE
    if in_gap[last, -1] > finals[state]:
        state, gap = NONE, len(spans)
    states = np.full(len(best), NONE)
    for frame in range(len(best) - 1, -1, -1):
        states[frame] = state
        if state == NONE:
            while gap_choices[frame, gap] == _SKIPPED:
                gap -= 1
            state = int(gap_choices[frame, gap])
        elif choices[frame, state] == len(sources):
            state, gap = NONE, entries[state]
        else:
            state = int(sources[choices[frame, state], state])
    return states


def _gap_at(positions: ndarray, spans: ndarray) -> ndarray:
    """Return the gap in which each position of the spelling lies, or NONE inside a word."""
    gaps = spans[:, 0].searchsorted(positions)
    return np.where(np.r_[0, spans[:, 1]][gaps] <= positions, gaps, NONE)


@scalar
def _softened(margin: float) -> float:
    return max(margin, _EXCESS_SHARE * (margin + MOST_REGRET) - MOST_REGRET)


@serial
def _forward(
    margins: ndarray,
    best_moves: ndarray,
    labels: ndarray,
    sources: ndarray,
    arcs: ndarray,
    entries: ndarray,
    exits: ndarray,
    costs: GapCosts,
    inside: ndarray,
    in_gap: ndarray,
    choices: ndarray,
    gap_choices: ndarray,
) -> None:
    """Run the Viterbi recursion. `inside` and `in_gap` have rows for this frame and the last."""
    for frame in range(1, len(margins)):
        now, then = frame % 2, 1 - frame % 2
        for gap in range(len(costs.edges)):
            in_gap[now, gap] = in_gap[then, gap]
        for state in range(len(labels)):
            margin, inside[now, state] = margins[frame, labels[state]], -np.inf
            for arc in range(len(sources)):
                if sources[arc, state] != NONE:
                    step = _softened(margin + arcs[arc, state] - best_moves[frame])
                    score = inside[then, sources[arc, state]] + step
                    if score > inside[now, state]:
                        inside[now, state], choices[frame, state] = score, arc
            gap = entries[state]
            if gap != NONE:
                score = in_gap[then, gap] - costs.edges[gap] - costs.switches[frame]
                score += _softened(margin)
                if score > inside[now, state]:
                    inside[now, state], choices[frame, state] = score, len(sources)
            gap = exits[state]
            if gap != NONE:
                score = inside[then, state] - costs.edges[gap] - costs.switches[frame]
                if score > in_gap[now, gap]:
                    in_gap[now, gap], gap_choices[frame, gap] = score, state
        for gap in range(len(costs.edges)):
            in_gap[now, gap] -= costs.frames[frame]
        for gap in range(1, len(costs.edges)):
            score = in_gap[now, gap - 1] - costs.words[gap - 1]
            if score > in_gap[now, gap]:
                in_gap[now, gap], gap_choices[frame, gap] = score, _SKIPPED
