"""Read what Whisper's decoder needs beside its weights. Older fine-tunings lack parts of it."""

import importlib
import json
from pathlib import Path
from typing import Any

from asr.text.byte_pieces import TIMESTAMP_SECONDS, BytePieces

_ENGLISH_ONLY_TOKENS = 51_864


def generation_config(name: str, pin: dict[str, str]) -> dict[str, Any]:
    find = importlib.import_module("transformers.utils").cached_file
    path = find(name, "generation_config.json", _raise_exceptions_for_missing_entries=False, **pin)
    return json.loads(Path(path).read_bytes()) if path else {}


def generation_settings(given: dict[str, Any], config: Any) -> dict[str, Any]:
    """Take the settings that decoding uses from `given`, or else Whisper's usual ones."""
    layers, heads = range(config.decoder_layers), range(config.decoder_attention_heads)
    usual: dict[str, Any] = {
        "is_multilingual": config.vocab_size != _ENGLISH_ONLY_TOKENS,
        "alignment_heads": [[layer, n] for layer in layers[len(layers) // 2 :] for n in heads],
        "suppress_tokens": [],
        "begin_suppress_tokens": [],
    }
    settings = {key: usual[key] if given.get(key) is None else given[key] for key in usual}
    # A distilled model may still list the heads of its teacher.
    exist = [layer in layers and head in heads for layer, head in settings["alignment_heads"]]
    if not (exist and all(exist)):
        settings["alignment_heads"] = usual["alignment_heads"]
    for key in ("suppress_tokens", "begin_suppress_tokens"):
        settings[key] = [token for token in settings[key] if 0 <= token < config.vocab_size]
    return settings


def byte_pieces(name: str, pin: dict[str, str], num_tokens: int) -> BytePieces:
    tokenizer = importlib.import_module("transformers").WhisperTokenizer.from_pretrained(
        name, **pin
    )
    first = tokenizer.get_vocab()["<|notimestamps|>"] + 1
    lacking = (TIMESTAMP_SECONDS * (n - first) for n in range(len(tokenizer), num_tokens))
    tokenizer.add_tokens([f"<|{seconds:.2f}|>" for seconds in lacking])
    pieces = BytePieces(json.loads(tokenizer.backend_tokenizer.to_str()))
    if len(pieces.names) != num_tokens:
        raise OSError(f"its tokeniser has {len(pieces.names):,} tokens, and not {num_tokens:,}")
    return pieces
