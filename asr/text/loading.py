"""Load the tokeniser that a run keeps, whichever kind it is."""

from pathlib import Path

from asr.config import TextConfig
from asr.support.errors import InputError
from asr.support.files import stored_json
from asr.text.byte_pieces import BytePieces
from asr.text.preprocessor import FORMAT_VERSION, SETTINGS_FILE, Preprocessor
from asr.text.published import PIECES_FILE, PublishedPieces


def load_tokenizer(folder: Path) -> Preprocessor:
    with stored_json(folder / SETTINGS_FILE, FORMAT_VERSION) as saved:
        if published := saved.get("published"):
            path, count = folder / PIECES_FILE, len(saved["tokens"])
            source = (
                BytePieces.read_stored(path, published["letters"])
                if "letters" in published
                else PublishedPieces.read(path, count + 1, blank=count)
            )
            if source.tokens != saved["tokens"]:
                raise InputError(f"{path} is another run's. Copy the run folder again.")
            rules = TextConfig.from_stored(saved["normalisation"])
            return source.tokenizer(rules, published["lower_case"])
    return Preprocessor.load(folder)
