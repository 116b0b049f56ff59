"""Read the ARPA format as the various toolkits write it, and write it."""

import collections
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from asr.decoding.lm.estimate import Estimate
from asr.decoding.lm.ngrams import NO_WORD, NgramModel, entries, keys_of, marker_or_word
from asr.support.errors import InputError, shortlist
from asr.support.files import read_lines
from asr.support.log import log
from asr.support.progress import with_progress

# The words, log10 probability and log10 back-off.
NgramEntry = tuple[list[str], float, float]

_COUNT = re.compile(r"ngram\s+(\d+)\s*=\s*(\d+)")
_SECTION = re.compile(r"\\(\d+)-grams:")
_BATCH = 512  # Many more live objects would keep the garbage collector busy.


def read_arpa(path: Path) -> NgramModel:
    # A word that is no unigram is noted here when it is first looked up.
    numbers: dict[str, int] = collections.defaultdict(lambda: NO_WORD)
    names: list[str] = []
    unigrams: list[tuple[float, float]] = []
    longer, highest = [], 1
    parsed = with_progress(_read_entries(path), f"Reading the n-grams of {path.name}", None)
    for order, section in itertools.groupby(parsed, lambda entry: len(entry[0])):
        highest = max(highest, order)
        while batch := list(itertools.islice(section, _BATCH)):
            ngrams, scores, backoffs = zip(*batch)
            words = itertools.chain.from_iterable(ngrams)
            if order == 1:
                for word in words:
                    numbers[word] = numbers[marker_or_word(word)] = len(names)
                    names.append(word)
                unigrams += zip(scores, backoffs)
            else:
                rows = np.fromiter(map(numbers.__getitem__, words), np.int64).reshape(-1, order)
                longer.append(entries(keys_of(rows), scores, backoffs)[(rows != NO_WORD).all(1)])
    if strays := [word for word, number in numbers.items() if number == NO_WORD]:
        log.warning(f"{path} has no 1-gram of {shortlist(strays)}, so their n-grams are not used.")
    return NgramModel.from_log10(names, highest, np.reshape(unigrams, (-1, 2)), longer)


def as_arpa(estimate: Estimate) -> Iterator[str]:
    """Yield the ARPA file's text in parts, with each order's n-grams sorted."""
    names, sizes = np.array(estimate.names, object), estimate.sizes
    yield "\\data\\\n" + "".join(f"ngram {n}={size}\n" for n, size in enumerate(sizes, 1))
    for order, batches in enumerate(estimate.batches(), 1):
        yield f"\n\\{order}-grams:\n"
        for ngrams, scores, backoffs in batches:
            form, columns = "%.6f\t" + " ".join(["%s"] * order), [scores, *names[ngrams.T]]
            if order < len(sizes):
                form, columns = form + "\t%.6f", [*columns, backoffs]
            yield "\n".join(map(form.__mod__, zip(*(part.tolist() for part in columns)))) + "\n"
    yield "\n\\end\\\n"


def _read_entries(path: Path) -> Iterator[NgramEntry]:
    """Yield the n-grams, shortest first. Prose may come before the header."""
    lines = ((number, line.strip()) for number, line in read_lines(path))
    if not any(line.lower() == "\\data\\" for _, line in lines):
        raise InputError(f"{path} has no \\data\\ line. Give an ARPA file or a KenLM binary.")
    stated: dict[int, int] = {}
    counted: dict[int, int] = collections.defaultdict(int)
    order = 0
    for number, line in lines:
        if line[0] == "\\" and line.lower() == "\\end\\":
            break
        if line[0] == "\\" and (section := _SECTION.fullmatch(line.lower())):
            order = int(section[1])
        elif not order and (count := _COUNT.match(line.lower())):
            stated[int(count[1])] = int(count[2])
        elif entry := _parse(line, order):
            counted[order] += 1
            yield entry
        else:
            raise InputError(
                f"{path}, line {number}: {line[:60]!r} is no {order or 'n'}-gram. Write its log "
                "probability, its words and an optional back-off weight."
            )
    else:
        raise InputError(f"{path} is cut short: it has no \\end\\ line. Copy it again.")
    for order in stated | counted:
        if counted[order] != stated.get(order, 0):
            raise InputError(
                f"{path} states {stated.get(order, 0):,} {order}-grams and holds "
                f"{counted[order]:,}. Copy it again, or correct its header."
            )


def _parse(line: str, order: int) -> NgramEntry | None:
    # Only spaces and tabs separate the fields: a word may hold other Unicode spaces.
    first, *rest = filter(None, line.replace("\t", " ").split(" "))
    if not order or len(rest) - order not in (0, 1):
        return None
    try:
        score, backoff = float(first), float(rest.pop()) if len(rest) > order else 0.0
    except ValueError:
        return None
    if not (score < math.inf and backoff < math.inf):
        return None
    return rest, max(score, -99.0), max(backoff, -99.0)
