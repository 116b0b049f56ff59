"""The words and the language model that a run's beam search uses."""

from pathlib import Path

from asr.config import DecodeConfig
from asr.decoding.lm.models import open_lm
from asr.decoding.vocabulary import Vocabulary, match_words, spellable
from asr.runs import training_text
from asr.support.errors import InputError
from asr.text import Preprocessor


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
        words = match_words(lm, str(lm_path), preprocessor, saved.counts)
        return Vocabulary(words, lm, config.lexicon)
    words = spellable(preprocessor.lexicon or saved.counts, preprocessor) if config.lexicon else {}
    if config.lexicon and not words:
        raise InputError(f"decode.lexicon: {run} lists no words. Give --lm or data.lexicon.")
    return Vocabulary(words, None, config.lexicon)
