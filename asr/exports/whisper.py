"""Export Whisper for transformers, with all that faster-whisper's converter reads too."""

import shlex
from pathlib import Path
from typing import Any

import torch
from numpy import ndarray

from asr.decoding.writer import without_runaway
from asr.exports.base import ScorePairs, SourceRun, Transcriber, noise
from asr.exports.pipeline import TransformersFolder
from asr.models.pretrained.hub import quiet_transformers
from asr.tasks.seq2seq import Seq2SeqTask
from asr.text.byte_pieces import TIMESTAMP_SECONDS
from asr.text.normalise import as_words, without_invisible
from asr.text.published import PIECES_FILE

_LATEST_FIRST_TIMESTAMP_SECONDS = 1.0  # As in OpenAI's decoder.


class WhisperFolder(TransformersFolder):
    def __init__(self, source: SourceRun) -> None:
        super().__init__(source)
        self._task: Seq2SeqTask = source.task
        self._model.generation_config = self._library.GenerationConfig(**self._generation())

    def _generation(self) -> dict[str, Any]:
        """Return the settings under which the library writes what the run does."""
        prompts, pieces = self._task.prompts, self._task.tokenizer.source
        settings = self._task.model.generation | {
            "suppress_tokens": self._task.writer.suppressed,
            "decoder_start_token_id": pieces.start,
            **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], pieces.end),
            "prev_sot_token_id": pieces.previous,
            "no_timestamps_token_id": pieces.untimed,
            "max_initial_timestamp_index": round(
                _LATEST_FIRST_TIMESTAMP_SECONDS / TIMESTAMP_SECONDS
            ),
            "max_length": prompts.most_tokens,
            "num_beams": 1,  # The pipeline's own default is a beam.
            "return_timestamps": False,
        }
        if prompts.language_tokens:
            settings["lang_to_id"] = {pieces.names[n]: n for n in pieces.languages.values()}
            settings["task_to_id"] = {
                "transcribe": pieces.transcribe,
                "translate": pieces.translate,
            }
            settings["task"] = "transcribe"
        return settings | ({"language": code} if (code := self._language()) else {})

    def _language(self) -> str | None:
        """Return the language that the model is told, which may be a borrowed one."""
        prompts = self._task.prompts
        if not (prompts.language_tokens and (language := prompts.language_of("", ""))):
            return None
        return prompts.tokenizer.names[prompts.token_of(language.code)].strip("<|>")

    def _write_processor(self, folder: Path) -> None:
        library, pieces = self._library, self._task.tokenizer.source
        library.WhisperFeatureExtractor(
            self._model.config.num_mel_bins,
            chunk_length=round(self._task.frontend.window_seconds or 0),
        ).save_pretrained(folder)
        library.WhisperTokenizer(
            tokenizer_object=pieces.library_tokenizer(),
            pad_token=pieces.names[pieces.end],
            extra_special_tokens=pieces.names[pieces.start : pieces.untimed + 1],
            clean_up_tokenization_spaces=False,
        ).save_pretrained(folder)

    def score_pairs(self, folder: Path) -> ScorePairs:
        pipeline, rate, model = self._pipeline(folder), self.source.sample_rate, self._task.model
        tokens = torch.tensor([[*self._task.prompts.prefix(None), 0, 1]])
        (samples,), lengths = noise([2.207], rate)
        inputs = pipeline.feature_extractor(samples, sampling_rate=rate, return_tensors="pt")
        found = pipeline.model(inputs.input_features, decoder_input_ids=tokens).logits
        states, _ = model(torch.from_numpy(samples)[None, None], torch.from_numpy(lengths))
        expected = model.logits(model.read(tokens, states))
        yield found.log_softmax(-1).numpy(), expected.log_softmax(-1).numpy()

    def transcriber(self, folder: Path) -> Transcriber:
        """Cut the library's loops as the run does, since they are no fault of the export."""
        pipeline, rate = self._pipeline(folder), self.source.sample_rate
        end = self._task.tokenizer.source.end

        def transcribe(samples: ndarray) -> str:
            inputs = pipeline.feature_extractor(samples, sampling_rate=rate, return_tensors="pt")
            with quiet_transformers():
                (written,) = pipeline.model.generate(inputs.input_features).tolist()
            frames = round(len(samples) / rate / TIMESTAMP_SECONDS)
            kept = without_runaway([token for token in written if token < end], frames)
            return as_words(without_invisible(pipeline.tokenizer.decode(kept)))

        return transcribe

    def usage(self, folder: Path) -> str:
        source, target = shlex.quote(str(folder)), shlex.quote(f"{folder}-ct2")
        told = f', and give it language="{code}"' if (code := self._language()) else ""
        return (
            f"For faster-whisper, convert it with this command{told}:\n"
            f"ct2-transformers-converter --model {source} --output_dir {target} "
            f"--copy_files {PIECES_FILE} preprocessor_config.json"
        )
