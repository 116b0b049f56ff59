"""The `transformers` format: a folder for its pipeline, whose model card names no local path."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import yaml

from asr.exports.base import Export, ScorePairs, SourceRun, Transcriber, noise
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
_TABLE_HEAD = "| Corpus | Split | Utterances | Decoder | CER % | WER % |\n" + "| --- " * 6 + "|"


class TransformersFolder(Export):
    runtime, main_file = "transformers", "model.safetensors"

    def __init__(self, source: SourceRun) -> None:
        super().__init__(source)
        self._entry = model_entry(source.run.config)
        self._model = self._entry.for_transformers(source.task.model)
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
        raw_audio = self._entry.raw_audio()
        self._library.Wav2Vec2FeatureExtractor(
            sampling_rate=source.sample_rate,
            do_normalize=bool(raw_audio and raw_audio.normalise),
            return_attention_mask=config.feat_extract_norm == "layer",
        ).save_pretrained(folder)
        self._write_tokenizer(folder)
        source.write_search(folder)
        (folder / "README.md").write_text(_model_card(source), encoding="utf-8")
        # safetensors lets only the owner read it, and a server often runs as another user.
        shutil.copymode(folder / "README.md", folder / self.main_file)

    def score_pairs(self, folder: Path) -> ScorePairs:
        pipeline, rate = self._pipeline(folder), self.source.sample_rate
        for seconds in (0.53, 4.207):
            (samples,), _ = noise([seconds], rate)
            inputs = pipeline.feature_extractor(samples, sampling_rate=rate, return_tensors="pt")
            scores = pipeline.model(**inputs).logits[0].log_softmax(-1).numpy()
            yield scores, self.source.scores(samples)

    def transcriber(self, folder: Path) -> Transcriber:
        pipeline = self._pipeline(folder)
        return lambda samples: as_words(pipeline(samples)["text"])

    def _pipeline(self, folder: Path) -> Any:
        with quiet_transformers():
            return self._library.pipeline("automatic-speech-recognition", str(folder), device="cpu")

    def _write_tokenizer(self, folder: Path) -> None:
        """Put spaces in the pieces, since transformers converts only a separator that is alone."""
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


def _model_card(source: SourceRun) -> str:
    """Write the card's Markdown. It shows only the scores of the exported weights."""
    run, config, base = source.run, source.run.config, source.run.config.model["name"]
    is_on_hub = bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", base)) and not Path(base).exists()
    header = {"library_name": "transformers", "pipeline_tag": "automatic-speech-recognition"}
    header |= {"base_model": base} if is_on_hub else {}
    header |= {"language": config.data.text.language} if config.data.text.language else {}
    scores = RunScores(run.folder)
    parts = [
        f"---\n{yaml.safe_dump(header | {'metrics': ['cer', 'wer']})}---",
        f"# {_escaped(run.folder.path.resolve().name)}",
        f"A CTC speech recogniser for audio at {config.data.sample_rate:,} Hz, made from "
        f"{_escaped(base if is_on_hub else Path(base).name)}.",
        _USAGE,
        "## Data",
        _describe_training(run, scores.records),
        "## Scores",
        _score_table(run, source.weights, scores.validation(source.weights)),
    ]
    return "\n\n".join(parts) + "\n"


def _describe_training(run: Run, records: list[Record]) -> str:
    config, words = run.config, run.text.counts
    if not (records or words):
        return "It has its base model's weights, untrained since."
    corpora = (_escaped(Path(corpus.data_path).name) for corpus in (config.data, *config.data.mix))
    amounts = [
        f" for {record['epoch']:,} epochs of {record['train']['utterances']:,} utterances"
        for record in records
        if record["event"] == "epoch"
    ]
    sentence = f"It was trained on {', '.join(corpora)}{''.join(amounts[-1:])}."
    return f"{sentence} {_describe_style(TAG.sub('', ' '.join(words)))}" if words else sentence


def _describe_style(text: str) -> str:
    """Describe the text's case and punctuation, ignoring apostrophes and hyphens within words."""
    kinds = {"upper": str.isupper, "lower": str.islower}
    cases = [name for name, is_of_case in kinds.items() if any(map(is_of_case, set(text)))]
    case = {0: "no case", 1: f"only {''.join(cases)} case", 2: "upper and lower case"}[len(cases)]
    marks = set(re.sub(r"['’]|\b-\b", "", text))
    has_punctuation = any(map(is_punctuation, marks))
    return f"Its transcripts have {case}, and {'' if has_punctuation else 'no '}punctuation."


def _score_table(run: Run, weights: str, validation: Record | None) -> str:
    rows = []
    if validation and not run.config.data.train_on_validation:
        when = f", in epoch {validation['epoch']}" if validation["epoch"] else ""
        rows.append(_row(run.config.data.data_path, f"validation{when}", validation["validation"]))
    for folder in sorted(run.folder.evaluations.glob("*/")):
        path = EvaluationFolder(folder).summary
        if path.exists() and (summary := read_json(path)).get("weights") == weights:
            split = ", ".join([summary["data"]["split"], *caveats(summary)])
            rows.append(_row(summary["data"]["path"], split, summary))
    return "\n".join([_TABLE_HEAD, *rows]) if rows else "It has not been scored."


def _row(corpus_path: str, split: str, scores: dict[str, Any]) -> str:
    decoder = "Beam search, which the pipeline does not do" if "decode" in scores else "Best path"
    names = f"{_escaped(Path(corpus_path).name)} | {_escaped(split)}"
    rates = f"{scores['cer']:.2f} | {scores['wer']:.2f}"
    return f"| {names} | {scores['utterances']:,} | {decoder} | {rates} |"


def _escaped(text: str) -> str:
    """Escape the text so that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))
