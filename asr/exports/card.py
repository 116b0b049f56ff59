"""A model card of a run's data and scores. It names no path of the machine that it was made on."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from asr.config import Config
from asr.reporting.records import Record, best_validation, read_records
from asr.support.files import read_json

_USAGE = """```python
from transformers import pipeline

recognizer = pipeline("automatic-speech-recognition", "PATH_OR_NAME")
print(recognizer("speech.wav")["text"])
```"""


def model_card(run: Path, config: Config, best: bool) -> str:
    base = config.model["name"]
    is_on_hub = bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", base)) and not Path(base).exists()
    header = {"library_name": "transformers", "pipeline_tag": "automatic-speech-recognition"}
    header |= {"base_model": base} if is_on_hub else {}
    header |= {"language": config.data.text.language} if config.data.text.language else {}
    records = read_records(run)
    epochs = [record for record in records if record["event"] == "epoch"]
    parts = [
        f"---\n{yaml.safe_dump(header | {'metrics': ['cer', 'wer']})}---",
        f"# {_plain(run.resolve().name)}",
        f"A CTC speech recogniser for audio at {config.data.sample_rate:,} Hz, made from "
        f"{_plain(base if is_on_hub else Path(base).name)}.",
        _USAGE,
        "## Data",
        _training(config, epochs)
        if epochs
        else "It has its base model's weights, untrained since.",
        "## Scores",
        _table([*_validation(config, records if best else epochs, best), *_evaluations(run)]),
    ]
    return "\n\n".join(parts) + "\n"


def _training(config: Config, epochs: list[Record]) -> str:
    corpora = (_plain(Path(corpus.data_path).name) for corpus in (config.data, *config.data.mix))
    last, text = epochs[-1], config.data.text
    return (
        f"It was trained on {', '.join(corpora)} for {last['epoch']:,} epochs of "
        f"{last['train']['utterances']:,} utterances. The transcripts "
        f"{'were put in lower case' if text.fold_case else 'kept their case'}, and "
        f"{'lost' if text.remove_punctuation else 'kept'} their punctuation."
    )


def _validation(config: Config, records: list[Record], best: bool) -> Iterator[list[str]]:
    if found := best_validation(records if best else records[-1:]):
        name = Path(config.data.data_path).name
        yield _row(name, f"validation, in epoch {found['epoch']}", found["validation"])


def _evaluations(run: Path) -> Iterator[list[str]]:
    for path in sorted(run.glob("eval/*/summary.json")):
        data = (summary := read_json(path)).get("data", {})
        yield _row(Path(data.get("path", "")).name, data.get("split", path.parent.name), summary)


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
