"""The kernels that move a beam from frame to frame. They allocate nothing."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from asr.decoding.text_scores import Rules, end_sentence, end_word, match_hotword, write
from asr.decoding.trie import SEPARATOR
from asr.support.native.jit import inlined, serial

NO_LABEL = -1

# A path this far below a full beam's worst hypothesis is not worth adding to any.
_SLACK = 2.0


class Classes(NamedTuple):
    """What the emissions' classes write."""

    letters: ndarray
    starts: ndarray  # [classes + 1], into `letters`
    separators: ndarray  # How many each class writes.
    silent: int  # Or NO_LABEL.
    num_replabels: int


class Pruning(NamedTuple):
    beam_threshold: float
    token_threshold: float
    blank_threshold: float
    drops_outranked: bool


class Beam(NamedTuple):
    hypotheses: ndarray
    histories: ndarray


class Scratch(NamedTuple):
    """The work of one frame."""

    labels: ndarray  # Those to try, from the best down.
    candidates: Beam
    keys: ndarray  # Each candidate's.
    slots: ndarray  # A hash table of candidates, whose size is a power of two. -1 is empty.
    taken: ndarray  # Each candidate's slot.
    best_ranks: ndarray  # A heap, with the lowest first.


@serial
def start(rules: Rules, beam: Beam) -> None:
    """A text starts as if after a separator."""
    text = beam.hypotheses[0]
    text.label = text.repeatable = NO_LABEL
    match_hotword(rules, text, SEPARATOR)


@serial
def advance(
    rules: Rules,
    classes: Classes,
    pruning: Pruning,
    frames: ndarray,
    transitions: ndarray,
    beam: Beam,
    size: int,
    scratch: Scratch,
    trail: ndarray,
) -> int:
    """Returns the beam's new size. `transitions` are as ASG's, or empty.

    `trail` [frames, beam, 2] gets each hypothesis's label and its parent.
    """
    is_all_silent = False
    for time in range(len(frames)):
        frame = frames[time]
        num_labels = _choose_labels(frame, classes.silent, pruning, scratch.labels)
        is_silent = num_labels == 1 and scratch.labels[0] == classes.silent
        if is_silent and is_all_silent:
            _stay(frame, transitions, beam, size)
        else:
            labels = scratch.labels[:num_labels]
            found = _expand(
                rules, classes, pruning, frame, transitions, beam, size, labels, scratch
            )
            if found > len(beam.hypotheses) and pruning.drops_outranked:
                _drop_outranked(scratch, found)
            if found:
                size = _keep_best(scratch, found, pruning.beam_threshold, beam)
            else:  # The lexicon forbids all that is likely.
                _stay(frame, transitions, beam, size)
            is_all_silent = is_silent and found > 0
        for place in range(size):
            trail[time, place, 0] = beam.hypotheses[place].label
            trail[time, place, 1] = beam.hypotheses[place].parent
    return size


@serial
def finish(rules: Rules, beam: Beam, is_allowed: ndarray) -> None:
    """End each hypothesis's word and sentence."""
    for place in range(len(is_allowed)):
        text, history = beam.hypotheses[place], beam.histories[place]
        text.text = _mixed(text.text, SEPARATOR) if text.in_word else text.text
        is_allowed[place] = end_word(rules, text, history)
        end_sentence(rules, text, history)


@serial
def unwind(trail: ndarray, place: int, path: ndarray) -> int:
    """Fill in the path of the hypothesis at `place`, and return its place before the trail."""
    for time in range(len(trail) - 1, -1, -1):
        path[time], place = trail[time, place, 0], trail[time, place, 1]
    return place


@inlined
def _choose_labels(frame: ndarray, silent: int, pruning: Pruning, labels: ndarray) -> int:
    """The likeliest classes, and in any case the silent one, for which the last place is kept."""
    count, room, lowest = 0, len(labels) - 1, -np.inf
    if silent != NO_LABEL:
        lowest = frame[silent] - pruning.token_threshold
    for label in range(len(frame)):
        if frame[label] > lowest and label != silent:
            count = min(count + 1, room)
            _insert_sorted(labels, count - 1, label, frame)
            lowest = max(lowest, frame[label] - pruning.token_threshold)
            lowest = max(lowest, frame[labels[count - 1]]) if count == room else lowest
    while count and frame[labels[count - 1]] < lowest:
        count -= 1
    if silent == NO_LABEL:
        return count
    if count and frame[silent] - frame[labels[0]] > pruning.blank_threshold:
        count = 0
    _insert_sorted(labels, count, silent, frame)
    return count + 1


@inlined
def _insert_sorted(labels: ndarray, place: int, label: int, frame: ndarray) -> None:
    while place and frame[labels[place - 1]] < frame[label]:
        labels[place] = labels[place - 1]
        place -= 1
    labels[place] = label


@inlined
def _stay(frame: ndarray, transitions: ndarray, beam: Beam, size: int) -> None:
    for place in range(size):
        text = beam.hypotheses[place]
        label = max(text.label, 0)
        text.paths += frame[label] + _move(transitions, text.label, label)
        text.label, text.parent = label, place


@inlined
def _move(transitions: ndarray, before: int, label: int) -> float:
    if not len(transitions):
        return 0.0
    return transitions[0, label] if before == NO_LABEL else transitions[1 + label, before]


@inlined
def _expand(
    rules: Rules,
    classes: Classes,
    pruning: Pruning,
    frame: ndarray,
    transitions: ndarray,
    beam: Beam,
    size: int,
    labels: ndarray,
    scratch: Scratch,
) -> int:
    """Follow each hypothesis with each label, and return the number of candidates."""
    candidates, histories = scratch.candidates
    count, floor = 0, -np.inf
    scratch.best_ranks[:] = -np.inf
    for label in labels:
        gain, ends_words = _most_gain(rules, classes, label)
        for parent in range(size):
            before = beam.hypotheses[parent]
            paths = before.paths + frame[label] + _move(transitions, before.label, label)
            outlook = before.settled + before.promised + (0 if ends_words else before.lookahead)
            if not paths + outlook + gain >= floor:
                continue
            first, last, times, repeatable = _writing(classes, before, label)
            text = _hash_after(before, classes.letters[first:last], times)
            key = _mixed(text, (label << 32) + repeatable + 2)
            slot = _slot(scratch, key)
            if scratch.slots[slot] >= 0:
                _add_paths(candidates[scratch.slots[slot]], paths, parent)
                continue

            candidates[count] = before
            new, history, is_allowed = candidates[count], histories[count], True
            for back in range(len(history)):
                history[back] = beam.histories[parent, back]
            for _ in range(times):
                for place in range(first, last):
                    is_allowed = is_allowed and write(rules, new, history, classes.letters[place])
            new.text, new.label, new.repeatable, new.parent = text, label, repeatable, parent
            new.paths = new.largest = paths
            if is_allowed and _rank(new) >= floor:
                scratch.slots[slot], scratch.keys[count], scratch.taken[count] = count, key, slot
                count += 1
                _offer(scratch.best_ranks, _rank(new))
                floor = max(
                    floor, _rank(new) - pruning.beam_threshold, scratch.best_ranks[0] - _SLACK
                )
    for place in range(count):
        scratch.slots[scratch.taken[place]] = -1
    return count


@inlined
def _most_gain(rules: Rules, classes: Classes, label: int) -> tuple[float, bool]:
    """The most that a label adds to a text's score, and whether it may end a word or a unit."""
    weights, letters = rules.weights, classes.starts[label + 1] - classes.starts[label]
    if label < classes.num_replabels:
        return np.inf, True
    endings = letters if rules.tables.scores_units else classes.separators[label]
    return letters * weights.hotword_score + endings * max(weights.word_score, 0), endings > 0


@inlined
def _writing(classes: Classes, before: Any, label: int) -> tuple[int, int, int, int]:
    """The span of letters that a label writes, how often, and what can be repeated after it."""
    if label == before.label or label == classes.silent:
        return 0, 0, 0, before.repeatable
    if label >= classes.num_replabels:
        repeatable = label if classes.num_replabels else NO_LABEL
        return classes.starts[label], classes.starts[label + 1], 1, repeatable
    if before.repeatable == NO_LABEL:
        return 0, 0, 0, NO_LABEL
    token = before.repeatable
    return classes.starts[token], classes.starts[token + 1], label + 1, NO_LABEL


@inlined
def _hash_after(before: Any, letters: ndarray, times: int) -> Any:
    """A separator counts only where it ends a word."""
    text, in_word = before.text, before.in_word
    for _ in range(times):
        for letter in letters:
            if in_word or letter != SEPARATOR:
                text, in_word = _mixed(text, letter), letter != SEPARATOR
    return text


@inlined
def _mixed(bits: Any, number: int) -> Any:
    bits = (bits ^ np.uint64(number)) * np.uint64(0xBF58476D1CE4E5B9) + np.uint64(1)
    return bits ^ bits >> np.uint64(32)


@inlined
def _slot(scratch: Scratch, key: Any) -> int:
    mask = len(scratch.slots) - 1
    slot: Any = np.int64(key) & mask
    while scratch.slots[slot] >= 0 and scratch.keys[scratch.slots[slot]] != key:
        slot = (slot + 1) & mask
    return slot


@inlined
def _add_paths(text: Any, paths: float, parent: int) -> None:
    high, low = max(text.paths, paths), min(text.paths, paths)
    text.paths = high if low == -np.inf else high + math.log1p(math.exp(low - high))
    if paths > text.largest:
        text.largest, text.parent = paths, parent


@inlined
def _rank(text: Any) -> float:
    return text.paths + text.settled + text.lookahead + text.promised


@inlined
def _drop_outranked(scratch: Scratch, count: int) -> None:
    """Texts that differ only further back than the language model looks have the same future.

    All but the best of them would only crowd other texts out of a full beam.
    """
    candidates, histories = scratch.candidates
    for place in range(count):
        text = candidates[place]
        key = _mixed(np.uint64(text.label), 2 * (text.repeatable + 1) + text.in_word)
        for part in text.word_node, text.unit_node, text.hotword_node:
            key = _mixed(key, part)
        for word in histories[place]:
            key = _mixed(key, word)
        slot = scratch.taken[place] = _slot(scratch, key)
        scratch.keys[place] = key
        if scratch.slots[slot] < 0 or _rank(text) > _rank(candidates[scratch.slots[slot]]):
            scratch.slots[slot] = place
    for place in range(count):
        leader = candidates[scratch.slots[scratch.taken[place]]]
        if _rank(candidates[place]) < _rank(leader):
            candidates[place].paths = -np.inf
    for place in range(count):
        scratch.slots[scratch.taken[place]] = -1


@inlined
def _keep_best(scratch: Scratch, count: int, threshold: float, beam: Beam) -> int:
    candidates, histories = scratch.candidates
    scratch.best_ranks[:] = -np.inf
    best = -np.inf
    for place in range(count):
        _offer(scratch.best_ranks, _rank(candidates[place]))
        best = max(best, _rank(candidates[place]))
    floor, size = max(scratch.best_ranks[0], best - threshold), 0
    ties = len(beam.hypotheses)  # How many of those at the floor there is room for.
    for rank in scratch.best_ranks:
        ties -= rank > floor
    for place in range(count):
        rank = _rank(candidates[place])
        if rank > floor or (rank == floor and ties > 0):
            ties -= rank == floor
            beam.hypotheses[size] = candidates[place]
            for back in range(histories.shape[1]):
                beam.histories[size, back] = histories[place, back]
            size += 1
    return size


@inlined
def _offer(heap: ndarray, rank: float) -> None:
    """Put it in the place of the lowest, if it is higher."""
    if rank <= heap[0]:
        return
    place, below = 0, 1
    while below < len(heap):
        below += below + 1 < len(heap) and heap[below + 1] < heap[below]
        if heap[below] >= rank:
            break
        heap[place], place, below = heap[below], below, 2 * below + 1
    heap[place] = rank
