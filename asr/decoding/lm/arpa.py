"""Read an n-gram model in the ARPA format, as the various toolkits write it."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from asr.support.errors import InputError
from asr.support.files import read_lines

# The words, log10 probability and log10 back-off.
NgramEntry = tuple[tuple[str, ...], float, float]

_COUNT = re.compile(r"ngram\s+(\d+)\s*=\s*(\d+)")
_SECTION = re.compile(r"\\(\d+)-grams:")


def read_entries(path: Path) -> Iterator[NgramEntry]:
    """The n-grams, from the shortest up. Prose may stand before the header."""
    lines = ((number, line.strip()) for number, line in read_lines(path))
    if not any(line.lower() == "\\data\\" for _, line in lines):
        raise InputError(f"{path} has no \\data\\ line. Give an ARPA file or a KenLM binary.")
    stated: dict[int, int] = {}
    found: dict[int, int] = {}
    order = 0
    for number, line in lines:
        if line.lower() == "\\end\\":
            break
        if line[0] == "\\" and (section := _SECTION.fullmatch(line.lower())):
            order = int(section[1])
        elif not order and (count := _COUNT.match(line.lower())):
            stated[int(count[1])] = int(count[2])
        else:
            found[order] = found.get(order, 0) + 1
            yield _parse(line, order, f"{path}, line {number}")
    else:
        raise InputError(f"{path} is cut short: it has no \\end\\ line. Copy it again.")
    for order in stated | found:
        if found.get(order, 0) != stated.get(order, 0):
            raise InputError(
                f"{path} states {stated.get(order, 0):,} {order}-grams and holds "
                f"{found.get(order, 0):,}. Copy it again, or correct its header."
            )


def _parse(line: str, order: int, where: str) -> NgramEntry:
    # Only these part the fields: a word may hold other Unicode spaces.
    probability, *rest = filter(None, line.replace("\t", " ").split(" "))
    try:
        numbers = [float(probability), *map(float, rest[order:]), 0.0]
    except ValueError:
        numbers = []
    if not 0 < order <= len(rest) or len(numbers) not in (2, 3) or any(map(math.isnan, numbers)):
        raise InputError(
            f"{where}: {line[:60]!r} is no {order or 'n'}-gram. Write its log probability, its "
            "words and an optional back-off weight."
        )
    return tuple(rest[:order]), max(numbers[0], -99.0), max(numbers[1], -99.0)
