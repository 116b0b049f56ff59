"""Write the model card of an export for transformers. It names no local path."""

import re
from pathlib import Path
from typing import Any

import yaml

from asr.exports.base import SourceRun
from asr.reporting import EvaluationFolder, Record
from asr.reporting.lines import caveats
from asr.runs.run import Run
from asr.runs.scores import RunScores
from asr.support.files import read_json
from asr.text import normalised
from asr.text.normalise import is_punctuation
from asr.text.scripts import TAG

_USAGE = """```python
from transformers import pipeline

recognizer = pipeline("automatic-speech-recognition", "PATH_OR_NAME")
print(recognizer("speech.wav")["text"])
```"""
_KINDS = {"rnnt": "transducer", "tdt": "TDT", "seq2seq": "Whisper"}
_TABLE_HEAD = "| Corpus | Split | Utterances | Decoder | CER % | WER % |\n" + "| --- " * 6 + "|"


def model_card(source: SourceRun) -> str:
    """Write the card's Markdown. It shows only the scores of the exported weights."""
    run, config, base = source.run, source.run.config, source.run.config.model["name"]
    is_on_hub = bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", base)) and not Path(base).exists()
    header = {"library_name": "transformers", "pipeline_tag": "automatic-speech-recognition"}
    header |= {"base_model": base} if is_on_hub else {}
    header |= {"language": config.data.text.language} if config.data.text.language else {}
    scores = RunScores(run.folder)
    kind = _KINDS.get(config.criterion_type, "CTC")
    parts = [
        f"---\n{yaml.safe_dump(header | {'metrics': ['cer', 'wer']})}---",
        f"# {_escaped(run.folder.path.resolve().name)}",
        f"A {kind} speech recogniser for audio at {config.data.sample_rate:,} Hz, made from "
        f"{_escaped(base if is_on_hub else Path(base).name)}.",
        _USAGE,
        "## Data",
        _describe_training(run, scores.records),
        "## Scores",
        _score_table(run, source.weights, scores.validation(source.weights)),
        _escaped(scores.gain(config, source.weights) or ""),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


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
    split += ", without case and punctuation" * normalised.is_headline(scores)
    scores = normalised.headline_of(scores)
    names = f"{_escaped(Path(corpus_path).name)} | {_escaped(split)}"
    rates = f"{scores['cer']:.2f} | {scores['wer']:.2f}"
    return f"| {names} | {scores['utterances']:,} | {decoder} | {rates} |"


def _escaped(text: str) -> str:
    """Escape the text so that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))
