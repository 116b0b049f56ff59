"""A folder that transformers' pipeline loads, with a model card that names no local path."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy import ndarray

from asr.config import Config
from asr.exports.base import Export, SourceRun, Transcriber, difference, noise
from asr.models.pretrained.hub import quiet_transformers
from asr.models.registry import model_entry
from asr.reporting import EvaluationFolder, Record
from asr.reporting.lines import caveats
from asr.runs.run import Run
from asr.runs.scores import RunScores
from asr.support.errors import InputError
from asr.support.files import as_json, read_json
from asr.support.imports import import_extra
from asr.text import WORDSEP
from asr.text.normalise import as_words, is_punctuation
from asr.text.scripts import TAG

FORMAT_VERSION = 1
_USAGE = """```python
from transformers import pipeline

recognizer = pipeline("automatic-speech-recognition", "PATH_OR_NAME")
print(recognizer("speech.wav")["text"])
```"""


class TransformersFolder(Export):
    runtime, main_file = "transformers", "model.safetensors"

    def __init__(self, source: SourceRun) -> None:
        super().__init__(source)
        self._model = model_entry(source.config).for_transformers(source.task.model)
        criterion = source.task.criterion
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
        with quiet_transformers():
            self._model.save_pretrained(folder)
        raw_audio = model_entry(source.config).raw_audio()
        self._library.Wav2Vec2FeatureExtractor(
            sampling_rate=source.sample_rate,
            do_normalize=bool(raw_audio and raw_audio.normalise),
            return_attention_mask=config.feat_extract_norm == "layer",
        ).save_pretrained(folder)
        self._write_tokenizer(folder)
        source.write_search(folder)
        card = model_card(source.run, source.weights)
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
        with quiet_transformers():
            return self._library.pipeline("automatic-speech-recognition", str(folder), device="cpu")

    def _write_tokenizer(self, folder: Path) -> None:
        """It makes a space only of a token that is all separator, so pieces hold their own."""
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


def model_card(run: Run, weights: str) -> str:
    """`weights` is the fingerprint of the exported ones. Only their scores are shown."""
    config, base = run.config, run.config.model["name"]
    is_on_hub = bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", base)) and not Path(base).exists()
    header = {"library_name": "transformers", "pipeline_tag": "automatic-speech-recognition"}
    header |= {"base_model": base} if is_on_hub else {}
    header |= {"language": config.data.text.language} if config.data.text.language else {}
    scores = RunScores(run.folder)
    parts = [
        f"---\n{yaml.safe_dump(header | {'metrics': ['cer', 'wer']})}---",
        f"# {_plain(run.folder.path.resolve().name)}",
        f"A CTC speech recogniser for audio at {config.data.sample_rate:,} Hz, made from "
        f"{_plain(base if is_on_hub else Path(base).name)}.",
        _USAGE,
        "## Data",
        _training(run, scores.records),
        "## Scores",
        _table([*_validation(config, scores.validation(weights)), *_evaluations(run, weights)]),
    ]
    return "\n\n".join(parts) + "\n"


def _training(run: Run, records: list[Record]) -> str:
    config, words = run.config, run.text.counts
    if not (records or words):
        return "It has its base model's weights, untrained since."
    corpora = (_plain(Path(corpus.data_path).name) for corpus in (config.data, *config.data.mix))
    amounts = [
        f" for {record['epoch']:,} epochs of {record['train']['utterances']:,} utterances"
        for record in records
        if record["event"] == "epoch"
    ]
    sentence = f"It was trained on {', '.join(corpora)}{''.join(amounts[-1:])}."
    return f"{sentence} {_style_of(TAG.sub('', ' '.join(words)))}" if words else sentence


def _style_of(text: str) -> str:
    """What the training text has. An apostrophe or a hyphen within a word is no punctuation."""
    kinds = {"upper": str.isupper, "lower": str.islower}
    cases = [name for name, is_of_case in kinds.items() if any(map(is_of_case, set(text)))]
    case = {0: "no case", 1: f"only {''.join(cases)} case", 2: "upper and lower case"}[len(cases)]
    marks = set(re.sub(r"['’]|\b-\b", "", text))
    has_punctuation = any(map(is_punctuation, marks))
    return f"Its transcripts have {case}, and {'' if has_punctuation else 'no '}punctuation."


def _validation(config: Config, found: Record | None) -> Iterator[list[str]]:
    if found and not config.data.train_on_validation:
        when = f", in epoch {found['epoch']}" if found["epoch"] else ""
        yield _row(Path(config.data.data_path).name, f"validation{when}", found["validation"])


def _evaluations(run: Run, weights: str) -> Iterator[list[str]]:
    for folder in sorted(run.folder.evaluations.glob("*/")):
        path = EvaluationFolder(folder).summary
        if path.exists() and (summary := read_json(path)).get("weights") == weights:
            split = ", ".join([summary["data"]["split"], *caveats(summary)])
            yield _row(Path(summary["data"]["path"]).name, split, summary)


def _row(corpus: str, split: str, scores: dict[str, Any]) -> list[str]:
    decoder = "Beam search, which the pipeline does not do" if "decode" in scores else "Best path"
    rates = (f"{scores[rate]:.2f}" for rate in ("cer", "wer"))
    return [_plain(corpus), _plain(split), f"{scores['utterances']:,}", decoder, *rates]


def _table(rows: list[list[str]]) -> str:
    if not rows:
        return "It has not been scored."
    heading = ["Corpus", "Split", "Utterances", "Decoder", "CER %", "WER %"]
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])


def _plain(text: str) -> str:
    """So that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))
