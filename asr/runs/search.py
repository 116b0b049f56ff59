"""Set up a run's beam search."""

from pathlib import Path
from typing import NamedTuple

import torch
from numpy import ndarray
from torch import Tensor

from asr.config import DecodeConfig
from asr.criteria import Criterion
from asr.decoding.beam import Labels
from asr.decoding.lm.models import open_lm
from asr.decoding.vocabulary import Vocabulary, match_words, spellable
from asr.runs import training_text
from asr.support.errors import InputError
from asr.text import Preprocessor


class Scored(NamedTuple):
    """One utterance's path scores, on the host."""

    frames: ndarray
    transitions: ndarray | None


@torch.no_grad()
def path_scores(criterion: Criterion, emissions: Tensor, lengths: Tensor) -> list[Scored]:
    frames, transitions = criterion.path_scores(emissions, lengths.to(emissions.device))
    moves = None if transitions is None else transitions.detach().cpu().numpy()
    return [Scored(row[:n].copy(), moves) for row, n in zip(frames.cpu().numpy(), lengths.tolist())]


def labels_of(criterion: Criterion, preprocessor: Preprocessor) -> Labels:
    silent, classes = criterion.silent, criterion.num_outputs
    if classes != criterion.num_replabels + preprocessor.num_tokens + (silent is not None):
        raise InputError(
            f"{type(criterion).__name__} has {classes} classes for {len(preprocessor.tokens)} "
            "tokens. To decode with it, set its `silent` to the class that stands for no token."
        )
    return Labels(preprocessor.tokens, silent and silent % classes, criterion.num_replabels)


def open_vocabulary(
    config: DecodeConfig, run: Path, preprocessor: Preprocessor, lm_path: Path | None = None
) -> Vocabulary:
    """`lm_path` stands in for the run's own n-gram."""
    saved = training_text.load(run)
    if config.lm:
        lm_path = Path(config.lm)
    elif config.lm_order and not lm_path:
        if saved.lm_order != config.lm_order:
            raise InputError(
                f"{run} holds no {config.lm_order}-gram. Make one with asr.lm, and give it as --lm."
            )
        lm_path = run / "lm.arpa"
    if lm_path:
        lm = open_lm(lm_path)
        return Vocabulary(
            match_words(lm, str(lm_path), preprocessor, saved.counts), lm, config.lexicon
        )
    words = spellable(preprocessor.lexicon or saved.counts, preprocessor) if config.lexicon else {}
    if config.lexicon and not words:
        raise InputError(f"decode.lexicon: {run} lists no words. Give --lm or data.lexicon.")
    return Vocabulary(words, None, config.lexicon)
