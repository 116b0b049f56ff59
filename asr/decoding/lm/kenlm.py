"""Read the binary files of KenLM (Heafield, 2011), whose code a kernel cannot call.

A file holds a header, a table for finding words, the n-grams, and then the words as text. The
n-grams are in a hash table for each order ("probing"), or in a trie of bit fields that starts from
an n-gram's last word. A trie's weights may be quantised, and its pointers compressed.
"""

import struct
from pathlib import Path

import numpy as np
from numpy import ndarray

from asr.decoding.lm.ngrams import NgramModel, entries, with_word_before
from asr.support.errors import InputError

MAGIC = b"mmap lm http://kheafield.com/code"

_VERSION_5 = MAGIC + b" format version 5\n\0"
# After the magic: numbers that show the byte order, then the order, the hash tables' slots per
# entry, the model's type, and whether the file has its words.
_HEADER = struct.Struct("<56x3f2I4xQB3xfI?7x")
_BYTE_ORDER_MARKS = (0.0, 1.0, -0.5, 1, 2**32 - 1, 1)
_PROBING, _PROBING_WITH_REST, _TRIE, _QUANTISED, _COMPRESSED, _QUANTISED_AND_COMPRESSED = range(6)


class _Cursor:
    def __init__(self, path: Path) -> None:
        self.content, self.offset = np.asarray(np.memmap(path, mode="r")), 0

    def take(self, size: int) -> ndarray:
        if self.offset + size > len(self.content):
            raise EOFError
        self.offset += size
        return self.content[self.offset - size : self.offset]

    def rows(self, count: int, row: np.dtype) -> ndarray:
        return self.take(count * row.itemsize).view(row)

    def align(self) -> None:
        self.take(-self.offset % 8)


def read_binary(path: Path) -> NgramModel:
    try:
        return _read(path, _Cursor(path))
    except (EOFError, IndexError, OverflowError, ValueError):
        raise InputError(f"{path} is cut short or damaged. Copy or build it again.") from None


def _read(path: Path, file: _Cursor) -> NgramModel:
    header = file.take(_HEADER.size).tobytes()
    *marks, order, slots_per_entry, kind, has_words = _HEADER.unpack(header)
    if not header.startswith(_VERSION_5) or tuple(marks) != _BYTE_ORDER_MARKS or kind > 5:
        raise InputError(
            f"{path} is unfinished, or from an old KenLM or another kind of machine. Give the "
            "ARPA file that it was built from."
        )
    if not has_words:
        raise InputError(f"{path} was built without its words. Build it again without -v.")
    counts = file.rows(order, np.dtype("<u8")).tolist()
    file.align()
    if kind in (_PROBING, _PROBING_WITH_REST):
        unigrams, longer = _read_tables(file, counts, slots_per_entry, kind == _PROBING_WITH_REST)
    else:
        unigrams, longer = _read_trie(file, counts, kind)
    *names, rest = file.content[file.offset :].tobytes().decode(errors="replace").split("\0")
    # The count of a probing file leaves out an <unk> that its ARPA file lacked.
    if rest or names[0] != "<unk>" or len(names) - counts[0] not in (0, 1):
        raise EOFError
    return NgramModel.from_log10(names, order, unigrams[: len(names)], longer)


def _read_tables(
    file: _Cursor, counts: list[int], slots_per_entry: float, has_rest: bool
) -> tuple[ndarray, list[ndarray]]:
    """Read a probing file's hash tables. KenLM uses the sign of a score as a flag."""

    def slots(count: int) -> int:
        return max(count + 1, int(np.float32(slots_per_entry) * np.float32(count)))

    weights = [("score", "<f4"), ("backoff", "<f4"), *[("rest", "<f4")] * has_rest]
    file.take(8 + 12 * slots(counts[0]))
    unigrams, longer = file.rows(counts[0] + 1, np.dtype(weights)), []
    for order, count in enumerate(counts[1:], 2):
        is_highest = order == len(counts)
        row = np.dtype([("key", "<u8"), *(weights[:1] if is_highest else weights)])
        table = file.rows(slots(count), row)
        used = table[table["key"] != 0]
        backoffs = 0 if is_highest else used["backoff"]
        longer.append(entries(used["key"], -abs(used["score"]), backoffs))
    return np.column_stack([-abs(unigrams["score"]), unigrams["backoff"]]), longer


def _read_trie(file: _Cursor, counts: list[int], kind: int) -> tuple[ndarray, list[ndarray]]:
    file.take(8 + 8 * counts[0])
    # For each order from 2, the values that quantised scores and back-off weights stand for.
    bins: list[list[ndarray]] = [[] for _ in counts[1:]]
    if kind in (_QUANTISED, _QUANTISED_AND_COMPRESSED):
        widths = file.take(8)[1:3].tolist()
        for order, order_bins in enumerate(bins, 2):
            used = widths[:1] if order == len(counts) else widths
            order_bins += [file.rows(2**width, np.dtype("<f4")) for width in used]
    row = np.dtype([("weights", "<f4", 2), ("pointer", "<i8")])
    unigrams, longer = file.rows(counts[0] + 2, row), []
    keys, pointers = np.arange(counts[0], dtype=np.uint64), unigrams["pointer"][: counts[0] + 1]
    for count, above, order_bins in zip(counts[1:], [*counts[2:], None], bins):
        if pointers[0] != 0 or pointers[-1] != count:
            raise EOFError
        keys = keys.repeat(np.diff(pointers))
        pointer_bits, high_bits = (above or 0).bit_length(), np.zeros(1, np.int64)
        if above is not None and kind in (_COMPRESSED, _QUANTISED_AND_COMPRESSED):
            pointer_bits, high_bits = _read_high_bits(file, count + 1, above)

        # Quantised, the back-off weight comes before the score. A plain score has no sign bit.
        widths = [len(values).bit_length() - 1 for values in order_bins[::-1]]
        widths = widths or ([31] if above is None else [31, 32])
        words, *weights, pointers = _read_fields(
            file, count + 1, [counts[0].bit_length(), *widths, pointer_bits]
        )
        pointers = pointers.astype(np.int64) + high_bits
        if order_bins:
            weights = [values[field[:-1]] for values, field in zip(order_bins, weights[::-1])]
        else:
            weights = [field[:-1].astype(np.uint32).view(np.float32) for field in weights]
            weights[0] = -weights[0]
        keys = with_word_before(keys, words[:-1])
        longer.append(entries(keys, weights[0], 0 if above is None else weights[1]))
    return unigrams["weights"], longer


def _read_high_bits(file: _Cursor, count: int, highest: int) -> tuple[int, ndarray]:
    """Return how many pointer bits each row stores, and the high bits of each pointer.

    Pointers only rise, so the file lists the first row for each value of their high bits.
    """
    start, bits = file.offset, highest.bit_length()
    max_cut = min(bits, int(file.content[start + 1]))
    cut = min(range(max_cut + 1), key=lambda cut: 64 * (highest >> (bits - cut)) - count * cut)
    file.align()
    header_and_rows = file.rows(2 + (highest >> (bits - cut)), np.dtype("<i8"))
    file.offset = start + header_and_rows.nbytes + 7
    values = header_and_rows[1:].searchsorted(np.arange(count), "right") - 1
    return bits - cut, values << (bits - cut)


def _read_fields(file: _Cursor, count: int, widths: list[int]) -> list[ndarray]:
    """Read the columns of `count` rows of bit fields, which eight spare bytes follow."""
    packed = file.take((count * sum(widths) + 7) // 8 + 8)
    from_each_byte: ndarray = np.ndarray(len(packed) - 7, "<u8", packed.data, strides=(1,))
    offsets, columns = np.arange(count, dtype=np.uint64) * np.uint64(sum(widths)), []
    for width in widths:
        columns.append(from_each_byte[offsets >> 3] >> (offsets & 7) & np.uint64(2**width - 1))
        offsets += np.uint64(width)
    return columns
