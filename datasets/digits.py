"""Synthesise spoken digit strings into `data_path` on first use. The splits share no voice."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from asr.data import MissingSplit, Source, Utterance, protocol_classes, read_list
from asr.data.audio.synthesis import DIGITS, SAMPLE_RATE, Voice, speak
from asr.support.files import write_atomically, writing

MAKES_DATA = True

_VOICES = {"train": range(240), "validation": range(240, 260), "test": range(260, 290)}
_UTTERANCES_A_VOICE = 5


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    if name not in _VOICES:
        raise MissingSplit(f"digits has no split {name}. Choose train, validation or test.")
    manifest = source.root / f"{name}.json"
    if not manifest.exists():
        with writing(source.root):
            (source.root / name).mkdir(parents=True, exist_ok=True)
            write_atomically(manifest, "".join(_synthesise(source.root, name)))
    return read_list(source, manifest)


def _synthesise(root: Path, split: str) -> Iterator[str]:
    for number in _VOICES[split]:
        rng = np.random.default_rng(number)
        voice, speaker = Voice.draw(rng), f"voice{number:03}"
        for take in range(_UTTERANCES_A_VOICE):
            words = rng.choice(list(DIGITS), rng.integers(1, 6)).tolist()
            audio = f"{split}/{speaker}-{take}.wav"
            soundfile.write(root / audio, speak(words, voice, rng), SAMPLE_RATE)
            yield json.dumps({"audio": audio, "text": " ".join(words), "speaker": speaker}) + "\n"


Preprocessor, Dataset = protocol_classes(read_split, MAKES_DATA)
