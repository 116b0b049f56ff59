"""A folder that transformers' pipeline for speech recognition loads."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from asr.exports.base import Export, SourceRun, Transcriber, difference, noise
from asr.exports.card import model_card
from asr.models.registry import model_entry
from asr.support.errors import InputError
from asr.support.files import as_json
from asr.support.imports import import_extra
from asr.text import WORDSEP
from asr.text.normalise import as_words

FORMAT_VERSION = 1


class TransformersFolder(Export):
    runtime, main_file = "transformers", "model.safetensors"

    def __init__(self, source: SourceRun) -> None:
        super().__init__(source)
        self._model = model_entry(source.config).for_transformers(source.system.model)
        criterion = source.system.criterion
        is_blank_last = criterion.silent in (-1, criterion.num_outputs - 1)
        if not (source.has_plain_ctc_paths() and is_blank_last):
            raise InputError(
                "transformers decodes plain CTC, and this run's criterion has transitions, repeat "
                "labels or no blank. Use --format onnx, or train with criterion_type ctc."
            )
        self._library = import_extra("transformers", "transformers", "--format transformers")

    def write(self, folder: Path) -> None:
        source, config = self.source, self._model.config
        config.asr_export_version = FORMAT_VERSION
        self._model.save_pretrained(folder)
        raw_audio = model_entry(source.config).raw_audio()
        self._library.Wav2Vec2FeatureExtractor(
            sampling_rate=source.sample_rate,
            do_normalize=bool(raw_audio and raw_audio.normalise),
            return_attention_mask=config.feat_extract_norm == "layer",
        ).save_pretrained(folder)
        self._write_tokenizer(folder)
        source.write_search(folder)
        card = model_card(source.run, source.config, source.weights)
        (folder / "README.md").write_text(card, encoding="utf-8")
        # safetensors lets only the owner read it, and a server often runs as another user.
        shutil.copymode(folder / "README.md", folder / self.main_file)

    def largest_error(self, folder: Path) -> float:
        pipeline, rate = self._pipeline(folder), self.source.sample_rate
        errors = []
        for seconds in (0.53, 4.207):
            (samples,), _ = noise([seconds], rate)
            inputs = pipeline.feature_extractor(samples, sampling_rate=rate, return_tensors="pt")
            found = pipeline.model(**inputs).logits[0].log_softmax(-1).numpy()
            errors.append(difference(found, self.source.scores(samples)))
        return float(np.max(errors))

    def transcriber(self, folder: Path) -> Transcriber:
        pipeline = self._pipeline(folder)

        def transcribe(samples: ndarray) -> str:
            return as_words(pipeline(samples)["text"])

        return transcribe

    def _pipeline(self, folder: Path) -> Any:
        return self._library.pipeline("automatic-speech-recognition", str(folder), device="cpu")

    def _write_tokenizer(self, folder: Path) -> None:
        """It makes a space only of a token that is all separator, so pieces hold their own."""
        tokens = self.source.preprocessor.tokens
        separator = WORDSEP if "|" in tokens else "|"
        blank = "<blank>" if "<pad>" in tokens else "<pad>"
        names = [separator if token == WORDSEP else token.replace(WORDSEP, " ") for token in tokens]
        vocabulary = {name: number for number, name in enumerate([*names, blank])}
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (path := Path(scratch) / "vocab.json").write_text(as_json(vocabulary), encoding="utf-8")
            self._library.Wav2Vec2CTCTokenizer(
                str(path),
                pad_token=blank,
                word_delimiter_token=separator,
                bos_token=None,
                eos_token=None,
                clean_up_tokenization_spaces=False,
            ).save_pretrained(folder)
