"""The words and the language model that a run's beam search uses."""

from pathlib import Path

from asr.config import Config
from asr.decoding.lm.loading import open_lm
from asr.decoding.matching import spellable, vocabulary_of
from asr.decoding.vocabulary import Vocabulary
from asr.runs.training_text import TrainingText
from asr.support.errors import InputError
from asr.support.log import log_once
from asr.text import Preprocessor


def lm_file(config: Config, run: Path, saved: TrainingText) -> Path | None:
    if config.decode.lm:
        return Path(config.decode.lm)
    if not (order := config.decode.lm_order):
        return None
    if saved.lm_order != order:
        raise InputError(f"{run} holds no {order}-gram. Make one with asr.lm, and give it as --lm.")
    return run / "lm.arpa"


def open_vocabulary(
    config: Config,
    run: Path,
    saved: TrainingText,
    preprocessor: Preprocessor,
    lm_path: Path | None,
    is_temporary: bool = False,
) -> Vocabulary:
    closed = config.decode.lexicon
    if lm_path:
        lm, segmented = open_lm(lm_path, is_temporary), saved.is_segmented(preprocessor)
        vocabulary = vocabulary_of(lm, str(lm_path), preprocessor, saved.counts, closed, segmented)
    else:
        words = spellable(preprocessor.lexicon or saved.counts, preprocessor) if closed else {}
        vocabulary = Vocabulary(words, None, closed)
    if closed and not vocabulary.num_words:
        raise InputError(
            f"decode.lexicon: {run} lists no words that it can write. Give data.lexicon, or a "
            "model of words as --lm."
        )
    if vocabulary.scores_words and not closed and not config.decode.spelling_weight:
        log_once(
            "With decode.spelling_weight 0, long unknown words cost no more than short ones, which "
            "glues words together. Try --spelling_weight 1 --unknown_score 0, or --tune."
        )
    return vocabulary
