"""The few sizes that batches are padded to, so that libraries and compiled code reuse plans."""

import math

LONGEST_WINDOW_SECONDS = 40


def rounded_rows(count: int) -> int:
    """Exact up to 16, and from there eight sizes to each doubling."""
    return _round_up(count, significant_bits=4)


def rounded_steps(count: int) -> int:
    """For a length in steps of 8 frames. Most audio is in long utterances, so those round finer."""
    return _round_up(count, significant_bits=4 if count < 128 else 5)


def bucket_steps(count: int) -> int:
    """The padded length of a window in inference, with four sizes to each doubling."""
    return _round_up(count, significant_bits=3)


def window_seconds_for(longest_seconds: float | None) -> float:
    """The most audio that a model gets at once, given its longest training utterance, if known.

    Longer recordings are recognised in windows of this length, and training joins utterances up
    to it.
    """
    return min(max(1.5 * (longest_seconds or 16), 6), LONGEST_WINDOW_SECONDS)


def rounded_seconds(step_seconds: float, longest_seconds: float, rows: int) -> float:
    """The padded audio in a batch once both of its sizes are rounded."""
    steps = math.floor(longest_seconds / step_seconds) + 1
    return rounded_rows(rows) * rounded_steps(steps) * step_seconds


def _round_up(count: int, significant_bits: int) -> int:
    step = 1 << max(count.bit_length() - significant_bits, 0)
    return count + -count % step
