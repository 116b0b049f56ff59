"""These kernels advance a beam from frame to frame. They allocate nothing."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from asr.decoding.text_scores import Rules, add_letter, end_sentence, end_word, match_hotword
from asr.decoding.trie import SEPARATOR
from asr.support.native.jit import inlined, serial

NO_LABEL = -1

# A path this far below a full beam's worst hypothesis is not worth adding to any.
_SLACK = 2.0


class Classes(NamedTuple):
    """These tables give the letters that each class of the emissions writes."""

    letters: ndarray
    starts: ndarray  # [classes + 1], into `letters`
    separators: ndarray  # The number of separators that each class writes.
    silent: int  # The class that writes nothing, or NO_LABEL.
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
    """These buffers hold the work of one frame."""

    labels: ndarray  # The labels to try, best first.
    candidates: Beam
    keys: ndarray  # Each candidate's hash key.
    slots: ndarray  # A hash table of candidates, whose size is a power of two. -1 is empty.
    slot_of: ndarray  # Each candidate's slot.
    best_ranks: ndarray  # A heap, with the lowest first.


@serial
def start(rules: Rules, beam: Beam) -> None:
    """Start the beam with the empty text, as if it followed a separator."""
    hyp = beam.hypotheses[0]
    hyp.label = hyp.repeatable = NO_LABEL
    match_hotword(rules, hyp, SEPARATOR)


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
    """Advance the beam over `frames`, and return its new size. `transitions` are ASG's, or empty.

    `trail` [frames, beam, 2] receives each hypothesis's label and its parent.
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
            count = _expand(
                rules, classes, pruning, frame, transitions, beam, size, labels, scratch
            )
            if count > len(beam.hypotheses) and pruning.drops_outranked:
                _drop_outranked(scratch, count)
            if count:
                size = _keep_best(scratch, count, pruning.beam_threshold, beam)
            else:  # The lexicon forbids all that is likely.
                _stay(frame, transitions, beam, size)
            is_all_silent = is_silent and count > 0
        for index in range(size):
            trail[time, index, 0] = beam.hypotheses[index].label
            trail[time, index, 1] = beam.hypotheses[index].parent
    return size


@serial
def finish(rules: Rules, beam: Beam, is_allowed: ndarray) -> None:
    """End each hypothesis's word and sentence."""
    for index in range(len(is_allowed)):
        hyp, history = beam.hypotheses[index], beam.histories[index]
        hyp.text = _mix_hash(hyp.text, SEPARATOR) if hyp.in_word else hyp.text
        is_allowed[index] = end_word(rules, hyp, history)
        end_sentence(rules, hyp, history)


@serial
def unwind(trail: ndarray, index: int, path: ndarray) -> int:
    """Fill in the path of the hypothesis at `index`, and return its index before the trail."""
    for time in range(len(trail) - 1, -1, -1):
        path[time], index = trail[time, index, 0], trail[time, index, 1]
    return index


@inlined
def _choose_labels(frame: ndarray, silent: int, pruning: Pruning, labels: ndarray) -> int:
    """Write the likeliest classes and the silent one, which always has room. Return the count."""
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
def _insert_sorted(labels: ndarray, index: int, label: int, frame: ndarray) -> None:
    while index and frame[labels[index - 1]] < frame[label]:
        labels[index] = labels[index - 1]
        index -= 1
    labels[index] = label


@inlined
def _stay(frame: ndarray, transitions: ndarray, beam: Beam, size: int) -> None:
    for index in range(size):
        hyp = beam.hypotheses[index]
        label = max(hyp.label, 0)
        hyp.paths += frame[label] + _transition(transitions, hyp.label, label)
        hyp.label, hyp.parent = label, index


@inlined
def _transition(transitions: ndarray, before: int, label: int) -> float:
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
    """Extend each hypothesis with each label, and return the number of candidates."""
    candidates, histories = scratch.candidates
    count, floor = 0, -np.inf
    scratch.best_ranks[:] = -np.inf
    for label in labels:
        gain, ends_words = _max_gain(rules, classes, label)
        for parent in range(size):
            before = beam.hypotheses[parent]
            paths = before.paths + frame[label] + _transition(transitions, before.label, label)
            outlook = before.settled + before.pending + (0 if ends_words else before.lookahead)
            if not paths + outlook + gain >= floor:
                continue
            first, last, times, repeatable = _letters_written(classes, before, label)
            text_hash = _hash_after(before, classes.letters[first:last], times)
            key = _mix_hash(text_hash, (label << 32) + repeatable + 2)
            slot = _slot(scratch, key)
            if scratch.slots[slot] >= 0:
                _add_paths(candidates[scratch.slots[slot]], paths, parent)
                continue

            candidates[count] = before
            new, history, is_allowed = candidates[count], histories[count], True
            for back in range(len(history)):
                history[back] = beam.histories[parent, back]
            for _ in range(times):
                for index in range(first, last):
                    letter = classes.letters[index]
                    is_allowed = is_allowed and add_letter(rules, new, history, letter)
            new.text, new.label, new.repeatable, new.parent = text_hash, label, repeatable, parent
            new.paths = new.best_path = paths
            if is_allowed and _rank(new) >= floor:
                scratch.slots[slot], scratch.keys[count], scratch.slot_of[count] = count, key, slot
                count += 1
                _push_if_higher(scratch.best_ranks, _rank(new))
                floor = max(
                    floor, _rank(new) - pruning.beam_threshold, scratch.best_ranks[0] - _SLACK
                )
    for index in range(count):
        scratch.slots[scratch.slot_of[index]] = -1
    return count


@inlined
def _max_gain(rules: Rules, classes: Classes, label: int) -> tuple[float, bool]:
    """Return the most that a label adds to a score, and whether it may end a word or a unit."""
    weights, letters = rules.weights, classes.starts[label + 1] - classes.starts[label]
    if label < classes.num_replabels:
        return np.inf, True
    endings = letters if rules.tables.scores_units else classes.separators[label]
    return letters * weights.hotword_score + endings * max(weights.word_score, 0), endings > 0


@inlined
def _letters_written(classes: Classes, before: Any, label: int) -> tuple[int, int, int, int]:
    """Return the span of letters that a label writes, how often, and the label to repeat next."""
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
    """Return the text's hash after `letters`. A separator counts only where it ends a word."""
    text_hash, in_word = before.text, before.in_word
    for _ in range(times):
        for letter in letters:
            if in_word or letter != SEPARATOR:
                text_hash, in_word = _mix_hash(text_hash, letter), letter != SEPARATOR
    return text_hash


@inlined
def _mix_hash(bits: Any, number: int) -> Any:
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
def _add_paths(hyp: Any, paths: float, parent: int) -> None:
    high, low = max(hyp.paths, paths), min(hyp.paths, paths)
    hyp.paths = high if low == -np.inf else high + math.log1p(math.exp(low - high))
    if paths > hyp.best_path:
        hyp.best_path, hyp.parent = paths, parent


@inlined
def _rank(hyp: Any) -> float:
    return hyp.paths + hyp.settled + hyp.lookahead + hyp.pending


@inlined
def _drop_outranked(scratch: Scratch, count: int) -> None:
    """Keep only the best of the texts that differ only further back than the language model looks.

    They will all gain the same scores, so the rest would only crowd other texts out of a full beam.
    """
    candidates, histories = scratch.candidates
    for index in range(count):
        hyp = candidates[index]
        key = _mix_hash(np.uint64(hyp.label), 2 * (hyp.repeatable + 1) + hyp.in_word)
        for part in hyp.word_node, hyp.unit_node, hyp.hotword_node:
            key = _mix_hash(key, part)
        for word in histories[index]:
            key = _mix_hash(key, word)
        slot = scratch.slot_of[index] = _slot(scratch, key)
        scratch.keys[index] = key
        if scratch.slots[slot] < 0 or _rank(hyp) > _rank(candidates[scratch.slots[slot]]):
            scratch.slots[slot] = index
    for index in range(count):
        leader = candidates[scratch.slots[scratch.slot_of[index]]]
        if _rank(candidates[index]) < _rank(leader):
            candidates[index].paths = -np.inf
    for index in range(count):
        scratch.slots[scratch.slot_of[index]] = -1


@inlined
def _keep_best(scratch: Scratch, count: int, threshold: float, beam: Beam) -> int:
    candidates, histories = scratch.candidates
    scratch.best_ranks[:] = -np.inf
    best = -np.inf
    for index in range(count):
        _push_if_higher(scratch.best_ranks, _rank(candidates[index]))
        best = max(best, _rank(candidates[index]))
    floor, size = max(scratch.best_ranks[0], best - threshold), 0
    ties = len(beam.hypotheses)  # The beam has room for this many candidates at the floor.
    for rank in scratch.best_ranks:
        ties -= rank > floor
    for index in range(count):
        rank = _rank(candidates[index])
        if rank > floor or (rank == floor and ties > 0):
            ties -= rank == floor
            beam.hypotheses[size] = candidates[index]
            for back in range(histories.shape[1]):
                beam.histories[size, back] = histories[index, back]
            size += 1
    return size


@inlined
def _push_if_higher(heap: ndarray, rank: float) -> None:
    """Replace the heap's lowest rank with `rank`, if that is higher."""
    if rank <= heap[0]:
        return
    index, child = 0, 1
    while child < len(heap):
        child += child + 1 < len(heap) and heap[child + 1] < heap[child]
        if heap[child] >= rank:
            break
        heap[index], index, child = heap[child], child, 2 * child + 1
    heap[index] = rank
