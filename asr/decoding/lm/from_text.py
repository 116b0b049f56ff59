"""Estimate a language model for a run, from text files, its transcripts or both."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from asr.decoding.lm import units
from asr.decoding.lm.arpa import as_arpa
from asr.decoding.lm.estimate import Estimate, estimate
from asr.decoding.lm.ngrams import MARKERS
from asr.support import defaults
from asr.support.errors import InputError, shortlist
from asr.support.files import read_lines, write_output
from asr.support.log import log
from asr.support.progress import with_progress
from asr.text import WORDSEP, Preprocessor
from asr.text.fitting import TextFitter
from asr.text.pieces import train_pieces

_USUAL_ORDERS = {"words": 3, "pieces": 4, "characters": 6}
_PIECE_SAMPLE = 200_000  # Sentences.
_GZIP = 16 + zlib.MAX_WBITS


@dataclass(frozen=True)
class LmOptions:
    """Holds the flags of `asr.lm`."""

    unit: str | None = None
    order: int | None = None
    num_pieces: int | None = None
    prune: Sequence[int] = (0,)
    text_weight: float | None = None
    reads_files: bool = False  # True if any text is from outside the corpus.


def lines_of(paths: Sequence[Path]) -> Iterator[str]:
    """Check that every file opens and has text, and then return an iterator over all lines."""
    for path in paths:
        if not path.is_fifo() and not next(read_lines(path), None):
            raise InputError(f"{path} holds no text. Write a sentence on each line.")
    return (line for path in paths for _, line in read_lines(path))


def estimate_lm(
    texts: list[Iterable[str]],
    validation: Iterable[str],
    tokenizer: Callable[[], Preprocessor],
    options: LmOptions,
) -> tuple[Estimate, str]:
    """Return the model and its unit. If there are two texts, the second is the transcripts.

    `tokenizer` is lazy: a word model of the transcripts needs no tokens, which may not exist yet.
    """
    fitter = TextFitter(tokenizer()) if options.reads_files else None
    if fitter:
        texts = [filter(None, map(fitter.fit, text)) for text in texts]
        validation = map(fitter.fit, validation)
    unit, first = (options.unit, iter(texts[0])) if options.unit else units.detect_unit(texts[0])
    sample = list(itertools.islice(first, _PIECE_SAMPLE if unit == "pieces" else 1))
    if not sample:
        raise InputError("The text has no words to estimate a language model from.")
    cut: units.Cutter = str.split
    if unit != "words":
        cut = _cutter(unit, sample, options.num_pieces, tokenizer())
    counted = with_progress(itertools.chain(sample, first), "Counting sentences", None)
    model = estimate(
        [map(cut, text) for text in (counted, *texts[1:])],
        options.order or _USUAL_ORDERS[unit],
        options.prune,
        map(cut, validation),
        options.text_weight,
    )
    if fitter:
        _log_unspellable(model, unit, fitter)
    return model, unit


def write_lm(path: Path, model: Estimate) -> None:
    parts = with_progress(as_arpa(model), f"Writing parts of {path.name}", None)
    write_output(path, _gzipped(parts) if path.suffix.lower() == ".gz" else parts)


def describe(model: Estimate, unit: str, is_mixed: bool) -> str:
    sizes = ", ".join(f"{size:,} {order}-grams" for order, size in enumerate(model.sizes, 1))
    lines = [f"It is of {unit}, with {sizes}."]
    if is_mixed:
        lines += [f"The text has weight {model.weight:.2f}, and the transcripts the rest."]
    if model.fit:
        perplexity, count, unknown = model.fit
        share = unknown / max(count, 1)
        lines += [
            f"On validation it lacks {unknown:,} of {count:,} {unit} ({share:.1%}), and its "
            f"perplexity on the others is {perplexity:.1f}."
        ]
    return "\n".join(lines)


def _cutter(
    unit: str, sample: list[str], num_pieces: int | None, tokenizer: Preprocessor
) -> units.Cutter:
    """Return a function that cuts a text into characters or pieces, as the tokens write it."""
    space = " " if WORDSEP in "".join(tokenizer.tokens) else ""

    def written(text: str) -> str:
        return tokenizer.reference(text).replace(" ", space)

    cut: units.Cutter = units.characters
    if unit == "pieces":
        pieces = tokenizer.pieces
        if num_pieces or not pieces:
            pieces = train_pieces(map(written, sample), num_pieces or defaults.NUM_PIECES)
        cut = units.into_pieces(pieces.pieces)
    return lambda text: cut(written(text))


def _log_unspellable(model: Estimate, unit: str, fitter: TextFitter) -> None:
    if recased := sorted(fitter.recased):
        log.info(f"Written in the case of the run's tokens: {shortlist(recased, 10)}.")
    if dropped := sorted(fitter.dropped):
        log.info(f"Left out, since the run's tokens lack them: {' '.join(dropped)}")
    names = model.names[len(MARKERS) :]
    if unknown := [name for name in names if fitter.lacking(fitter.written(name).strip(WORDSEP))]:
        log.warning(
            f"The run's tokens cannot spell {len(unknown):,} of the text's {len(names):,} "
            f"different {unit}, so no search will write them: {shortlist(unknown, 10)}. Write them "
            "as the training texts would, with numbers in words."
        )


def _gzipped(parts: Iterable[str]) -> Iterator[bytes]:
    packer = zlib.compressobj(wbits=_GZIP)
    yield from (packer.compress(part.encode()) for part in parts)
    yield packer.flush()
