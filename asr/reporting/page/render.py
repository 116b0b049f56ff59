"""What the report's template is given."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from asr.config.load import flatten
from asr.reporting import comparison, lines
from asr.reporting.page import RunReport, SplitErrors, fill, plots
from asr.reporting.timing import fallbacks
from asr.support.errors import InputError

_CHANGED = 3


def render(runs: Sequence[RunReport]) -> str:
    return fill(
        "page.html",
        runs=runs,
        differences=_differences(runs),
        comparisons=list(_comparisons(runs)),
        as_interval=comparison.as_interval,
        verdict=comparison.verdict,
        curves=plots.curves(runs),
        timing=plots.timing(runs),
        fallbacks=_fallbacks,
        heat_map=plots.heat_map,
        colour=plots.colour,
        remarks=_remarks,
        validation_differs=len({run.best.get("data") for run in runs if run.best} - {None}) > 1,
        by_characters=_words_say_little(runs),
    )


def _remarks(split: SplitErrors) -> list[str]:
    """What a reader must know of an evaluation's scores."""
    whose = [] if split.weights == "best" else [lines.whose_weights(split.weights)]
    return whose + lines.caveats(split.analysis or {})


def _differences(runs: Sequence[RunReport]) -> dict[str, list[str]]:
    configs = [dict(flatten(run.config)) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key != "model.architecture")
    rows = {
        key: [
            json.dumps(config[key], ensure_ascii=False) if key in config else ""
            for config in configs
        ]
        for key in keys
    }
    return {key: values for key, values in rows.items() if len(set(values)) > 1}


def _comparisons(runs: Sequence[RunReport]) -> Iterator[dict[str, Any]]:
    """Each evaluation beside that of the first run with a split of its name.

    `found` is their comparison, or `reason` says why there is none.
    """
    firsts: dict[str, tuple[int, Path, list[str]]] = {}
    for number, run in enumerate(runs):
        for split in run.splits:
            if not split.evaluation:
                continue
            own = number, split.evaluation, _remarks(split)
            first, folder, remarks = firsts.setdefault(split.name, own)
            if first != number:
                pair = {"split": split.name, "first": first, "second": number}
                pair |= {"first_remarks": remarks, "second_remarks": own[2]}
                try:
                    yield pair | {"found": comparison.compare(folder, split.evaluation, _CHANGED)}
                except InputError as error:
                    yield pair | {"reason": str(error)}


def _words_say_little(runs: Sequence[RunReport]) -> bool:
    """Where a third of the words are wrong, it is their letters that show what happened."""
    bests = filter(None, (run.best for run in runs))
    return min((best["validation"]["wer"] for best in bests), default=0) > 100 / 3


def _fallbacks(run: RunReport) -> list[str]:
    epochs = [record["ranks"] for record in run.records if record.get("ranks")]
    return fallbacks(epochs[-1] if epochs else [])
