"""Train a sentencepiece model, or split text into word pieces with one."""

import io
import math
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import sentencepiece

from asr.support.errors import InputError
from asr.text.normalise import as_words

_CANDIDATES = 16


class PieceModel:
    def __init__(self, serialised: bytes) -> None:
        self.serialised = serialised
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=serialised)
        ids = range(self._processor.get_piece_size())
        special = self._processor.is_control, self._processor.is_unknown, self._processor.is_byte
        self._scores = {
            self._processor.id_to_piece(i): self._processor.get_score(i)
            for i in ids
            if not any(is_special(i) for is_special in special)
        }
        self.pieces = list(self._scores)

    @classmethod
    def read(cls, path: Path) -> "PieceModel | None":
        """Load the model in a file, whatever its suffix. Return None if the file is not a model."""
        content = path.read_bytes() if path.is_file() else b""
        # A model starts with a record that holds a record; a piece's score ends in such bytes.
        if content[:1] != b"\n" or content[2:3] != b"\n" or b"\x15" not in content[:64]:
            return None
        try:
            return cls(content)
        except (RuntimeError, OSError):
            raise InputError(f"{path} is a damaged sentencepiece model. Copy it again.") from None

    def encode(self, text: str) -> list[str]:
        """Return the best segmentation. A character that the model lacks is returned unchanged."""
        return self._processor.encode(text, out_type=str)

    def rewrite(self, text: str) -> str:
        """Apply the model's own normaliser, which gives the text that the pieces spell."""
        return as_words(self._processor.normalize(text))

    def sample(self, text: str, exponent: float, rng: random.Random) -> list[str]:
        """Draw each word's pieces from its best segmentations (Kudo, 2018).

        The library's own sampler has one global generator, which cannot be seeded per utterance.
        """
        pieces = []
        for word in text.split():
            try:
                options = self._processor.nbest_encode_as_pieces(word, _CANDIDATES)
            except RuntimeError:
                options = []
            if not options:
                raise InputError(
                    "data.subword_sampling needs a unigram model, and this is not one."
                )
            scores = [sum(self._scores.get(piece, 0.0) for piece in option) for option in options]
            weights = [math.exp(exponent * (score - max(scores))) for score in scores]
            pieces += rng.choices(options, weights)[0]
        return pieces


def train_pieces(
    texts: Iterable[str],
    num_pieces: int,
    algorithm: str = "unigram",
    setting: str = "--num_pieces",
    tags: Sequence[str] = (),
) -> PieceModel:
    """Train a model that covers every character and rewrites none. Each of `tags` is one piece.

    `setting` names the option that gave `num_pieces`, for the error message.
    """
    model = io.BytesIO()
    # A text may have <unk> as a tag, which is also the library's name for what it cannot spell.
    special: dict[str, Any] = (
        {"user_defined_symbols": list(tags), "unk_piece": "<no\x01piece>"} if tags else {}
    )
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            model_type=algorithm,
            vocab_size=num_pieces + 1,  # <unk> takes one entry, and never becomes a token.
            character_coverage=1.0,
            normalization_rule_name="identity",
            max_sentence_length=2**20,
            input_sentence_size=5_000_000,
            bos_id=-1,
            eos_id=-1,
            minloglevel=2,
            **special,
        )
    except RuntimeError as error:
        advice = "Lower" if "too high" in str(error) else "Raise"
        reason = str(error).rpartition("] ")[2].split(". Increase")[0].rstrip(". ")
        raise InputError(
            f"This text cannot give {num_pieces} word pieces. {advice} {setting}. "
            f"sentencepiece, which counts one more, says: {reason}."
        ) from None
    return PieceModel(model.getvalue())
