"""A model card of a run's data and scores. It names no path of the machine that it was made on."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from asr.config import Config
from asr.reporting.lines import caveats
from asr.reporting.records import Record
from asr.runs import training_text
from asr.runs.results.scores import RunScores
from asr.support.files import read_json
from asr.text.normalise import is_punctuation
from asr.text.tags import TAG

_USAGE = """```python
from transformers import pipeline

recognizer = pipeline("automatic-speech-recognition", "PATH_OR_NAME")
print(recognizer("speech.wav")["text"])
```"""


def model_card(run: Path, config: Config, weights: str) -> str:
    """`weights` is the fingerprint of the exported ones. Only their scores are shown."""
    base = config.model["name"]
    is_on_hub = bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", base)) and not Path(base).exists()
    header = {"library_name": "transformers", "pipeline_tag": "automatic-speech-recognition"}
    header |= {"base_model": base} if is_on_hub else {}
    header |= {"language": config.data.text.language} if config.data.text.language else {}
    scores = RunScores(run)
    parts = [
        f"---\n{yaml.safe_dump(header | {'metrics': ['cer', 'wer']})}---",
        f"# {_plain(run.resolve().name)}",
        f"A CTC speech recogniser for audio at {config.data.sample_rate:,} Hz, made from "
        f"{_plain(base if is_on_hub else Path(base).name)}.",
        _USAGE,
        "## Data",
        _training(run, config, scores.records),
        "## Scores",
        _table([*_validation(config, scores.validation(weights)), *_evaluations(run, weights)]),
    ]
    return "\n\n".join(parts) + "\n"


def _training(run: Path, config: Config, records: list[Record]) -> str:
    words = training_text.load(run).counts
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


def _evaluations(run: Path, weights: str) -> Iterator[list[str]]:
    for path in sorted(run.glob("eval/*/summary.json")):
        if (summary := read_json(path)).get("weights") == weights:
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
