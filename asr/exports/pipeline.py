"""The `transformers` format: a folder for that library's pipeline."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from asr.exports.base import Export, ScorePairs, SourceRun, Transcriber, noise
from asr.exports.model_card import model_card
from asr.models.pretrained.hub import quiet_transformers
from asr.models.registry import model_entry
from asr.support.errors import InputError
from asr.support.files import as_json
from asr.support.imports import import_extra
from asr.text import WORDSEP
from asr.text.published import PublishedTokenizer

FORMAT_VERSION = 1


class TransformersFolder(Export):
    runtime, main_file = "transformers", "model.safetensors"

    def __init__(self, source: SourceRun) -> None:
        super().__init__(source)
        self._entry = model_entry(source.run.config)
        self._library = import_extra("transformers", "transformers", "--format transformers")
        head = source.task.head if source.is_transducer else None
        self._model = self._entry.for_transformers(source.task.model, head)
        if criterion := source.task.criterion:
            is_blank_last = criterion.silent in (-1, criterion.num_outputs - 1)
            if not (source.has_plain_ctc_paths() and is_blank_last):
                raise InputError(
                    "transformers decodes plain CTC, and this run's criterion has transitions, "
                    "repeat labels or no blank. Use --format onnx, or train with criterion_type "
                    "ctc."
                )

    def write(self, folder: Path) -> None:
        self._model.config.asr_export_version = FORMAT_VERSION
        with quiet_transformers():
            self._model.save_pretrained(folder)
            self._write_processor(folder)
        self.source.write_search(folder)
        (folder / "README.md").write_text(model_card(self.source), encoding="utf-8")
        # safetensors lets only the owner read it, and a server often runs as another user.
        shutil.copymode(folder / "README.md", folder / self.main_file)

    def score_pairs(self, folder: Path) -> ScorePairs:
        pipeline, rate = self._pipeline(folder), self.source.sample_rate
        for seconds in (0.53, 4.207):
            (samples,), _ = noise([seconds], rate)
            inputs = pipeline.feature_extractor(samples, sampling_rate=rate, return_tensors="pt")
            expected = self.source.scores(samples)
            if self.source.is_transducer:
                yield self._joiner_scores(pipeline.model, inputs, torch.from_numpy(expected))
            else:
                logits = pipeline.model(**inputs).logits[0, : self._num_frames(pipeline, inputs)]
                yield logits.log_softmax(-1).numpy(), expected

    def _num_frames(self, pipeline: Any, inputs: Any) -> int | None:
        """Return how many of the library's frames are audio, or None if all are."""
        return None

    def _joiner_scores(self, model: Any, inputs: Any, states: torch.Tensor) -> tuple[Any, Any]:
        """Return the library's logits and ours for all frames, at the start and after a label."""
        head, label = self.source.task.head, torch.zeros(1, 1, dtype=torch.long)
        found = model(**inputs, decoder_input_ids=torch.tensor([[head.blank, 0]])).logits[0]
        expected = head.join(states[:, None], head.predict(label, torch.tensor([1])))
        return found[: len(states)].numpy(), torch.cat(expected, 2).numpy()

    def _write_processor(self, folder: Path) -> None:
        raise NotImplementedError

    def transcriber(self, folder: Path) -> Transcriber:
        pipeline = self._pipeline(folder)
        return lambda samples: self.source.as_words(pipeline(samples)["text"])

    def _pipeline(self, folder: Path) -> Any:
        with quiet_transformers():
            return self._library.pipeline("automatic-speech-recognition", str(folder), device="cpu")


class Wav2Vec2Folder(TransformersFolder):
    def _write_processor(self, folder: Path) -> None:
        """Put spaces in the pieces, since transformers converts only a separator that is alone."""
        raw_audio = self._entry.raw_audio()
        self._library.Wav2Vec2FeatureExtractor(
            sampling_rate=self.source.sample_rate,
            do_normalize=bool(raw_audio and raw_audio.normalise),
            return_attention_mask=self._model.config.feat_extract_norm == "layer",
        ).save_pretrained(folder)
        tokens = self.source.tokenizer.tokens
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


class PublishedFolder(TransformersFolder):
    """Parakeet or Granite under its own head, with its word pieces and any added letters."""

    def _num_frames(self, pipeline: Any, inputs: Any) -> int:
        return int(pipeline.model._get_subsampling_output_length(inputs.attention_mask.sum()))

    def _write_processor(self, folder: Path) -> None:
        library, config, ours = self._library, self._model.config, self.source.tokenizer
        assert isinstance(ours, PublishedTokenizer)
        blank, bins = ours.source.names[-1], config.encoder_config.num_mel_bins
        tokenizer = library.ParakeetTokenizer(
            tokenizer_object=ours.source.library_tokenizer(),
            pad_token=blank,
            unk_token=ours.source.content["model"]["unk_token"],
            clean_up_tokenization_spaces=False,
        )
        if config.model_type.startswith("parakeet"):
            try:
                extractor = library.ParakeetFeatureExtractor(bins)
            except ImportError:
                raise InputError(
                    f"transformers {library.__version__} needs librosa for Parakeet's features. "
                    "Upgrade it with: pip install --upgrade transformers"
                ) from None
            kind = config.model_type.removeprefix("parakeet_")
            processor = library.ParakeetProcessor(extractor, tokenizer, blank, kind)
        else:
            import_extra("torchaudio", "granite", "transformers' own features for Granite")
            extractor = library.GraniteSpeech5FeatureExtractor(bins)
            processor = library.GraniteSpeech5Processor(extractor, tokenizer)
        processor.save_pretrained(folder)
