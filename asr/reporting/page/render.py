"""Render the HTML report: compare the runs, draw the plots as SVG, and fill the template."""

import contextlib
import io
import json
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from asr.config.load import flatten
from asr.reporting import Record, comparison, lines
from asr.reporting.page import RunReport, SplitErrors, Transitions, fill
from asr.reporting.timing import PHASES, fallbacks
from asr.support.errors import InputError
from asr.text import normalised

_STYLE: Any = {
    "svg.fonttype": "none",  # Text stays text, so that the browser's fonts draw any script.
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
}
_MAX_TICKS = 64
_MAX_RANKS = 16
_CHANGED = 3


def render(runs: Sequence[RunReport]) -> str:
    bests = [run.best for run in runs if run.best]
    return fill(
        "page.html",
        runs=runs,
        differences=_differences(runs),
        comparisons=list(_comparisons(runs)),
        as_interval=comparison.as_interval,
        verdict=comparison.verdict,
        curves=curves(runs),
        timing=timing_bars(runs),
        fallbacks=fallbacks,
        heat_map=heat_map,
        colour=colour,
        remarks=_remarks,
        headline_of=normalised.headline_of,
        is_normalised=normalised.is_headline,
        validation_differs=len({best.get("data") for best in bests} - {None}) > 1,
        # Where a third of the words are wrong, their letters show better what happened.
        by_characters=min((best["validation"]["wer"] for best in bests), default=0) > 100 / 3,
    )


def _remarks(split: SplitErrors) -> list[str]:
    """List what a reader must know about an evaluation's scores."""
    whose = [] if split.weights == "best" else [lines.WEIGHTS_PHRASES[split.weights]]
    style = ["without case and punctuation"] if (split.analysis or {}).get("is_normalised") else []
    return whose + style + lines.caveats(split.analysis or {})


def _differences(runs: Sequence[RunReport]) -> dict[str, list[str]]:
    configs = [
        {key: json.dumps(value, ensure_ascii=False) for key, value in flatten(run.config)}
        for run in runs
    ]
    keys = dict.fromkeys(key for config in configs for key in config if key != "model.architecture")
    rows = {key: [config.get(key, "") for config in configs] for key in keys}
    return {key: values for key, values in rows.items() if len(set(values)) > 1}


def _comparisons(runs: Sequence[RunReport]) -> Iterator[dict[str, Any]]:
    """Compare each evaluation with that of the first run that has a split of the same name.

    `result` is their comparison, or `reason` says why there is none.
    """
    firsts: dict[str, tuple[int, SplitErrors]] = {}
    for number, run in enumerate(runs):
        for split in run.splits:
            if not split.evaluation:
                continue
            first, baseline = firsts.setdefault(split.name, (number, split))
            if first != number and (folder := baseline.evaluation):
                pair = {"split": split.name, "first": first, "second": number}
                pair |= {"first_remarks": _remarks(baseline), "second_remarks": _remarks(split)}
                try:
                    yield pair | {"result": comparison.compare(folder, split.evaluation, _CHANGED)}
                except InputError as error:
                    yield pair | {"reason": str(error)}


def colour(number: int) -> str:
    # The strong shades of the palette first, then the pale ones.
    shade = 2 * (number % 10) + number // 10 % 2
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab20"](shade))


def curves(runs: Sequence[RunReport]) -> list[tuple[str, str]]:
    """Draw the learning curves, and return each plot's title and SVG."""
    titles = {"loss": "Loss", "cer": "CER (%)", "wer": "WER (%)", "learning_rate": "Learning rate"}
    titles |= {name: name for run in runs for name in run.config["evaluation"]["metrics"]}
    plots = []
    for key, title in titles.items():
        with _drawing((5.2, 3.0), svg := io.StringIO()) as axes:
            for number, run in enumerate(runs):
                for part, style in [("train", ":"), ("validation", "-")]:
                    if points := _points(run.records, part, key):
                        axes.plot(
                            *zip(*points),
                            "-" if key == "learning_rate" else style,
                            color=colour(number),
                            marker="." if len(points) < 15 else "",
                        )
            axes.set(title=title, xlabel="updates")
            axes.set_xlim(left=-0.02 * axes.get_xlim()[1])
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            axes.grid(alpha=0.25)
            if key in ("loss", "cer", "wer"):
                _use_log_scale_if_wide(axes)
        plots.append((title, svg.getvalue()))
    return plots


def timing_bars(runs: Sequence[RunReport]) -> str | None:
    """Draw a bar for each rank, which shows the mean step in its run's last epoch."""
    bars = []
    for run in runs:
        # If there are many ranks, show those that wait least, since they hold the others up.
        ranks = sorted(enumerate(run.ranks), key=lambda pair: pair[1]["phases"]["wait"]["mean_ms"])
        name = run.name if len(run.name) < 40 else f"…{run.name[-38:]}"
        bars += [(f"{name}, rank {n}", rank["phases"]) for n, rank in sorted(ranks[:_MAX_RANKS])]
    if not bars:
        return None
    with _drawing((10.4, 0.9 + 0.28 * len(bars)), svg := io.StringIO()) as axes:
        left = np.zeros(len(bars))
        for number, phase in enumerate(PHASES):
            widths = np.array([phases[phase]["mean_ms"] for _, phases in bars])
            shade = matplotlib.colormaps["Set3"](number)
            axes.barh(range(len(bars)), widths, left=left, label=phase, color=shade)
            left += widths
        axes.set_yticks(range(len(bars)), [name for name, _ in bars])
        axes.set(xlabel="milliseconds a step", ylim=(len(bars) - 0.4, -0.6))
        axes.figure.legend(loc="outside upper center", ncols=len(PHASES), frameon=False)
    return svg.getvalue()


def heat_map(transitions: Transitions) -> str:
    names, scores = transitions
    # One move, such as garbage's loop, often dwarfs the rest.
    limit = float(np.percentile(np.abs(np.nan_to_num(scores)), 99)) or 1.0
    with _drawing((6.4, 5.4), svg := io.StringIO()) as axes:
        image = axes.imshow(scores.T, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="none")
        axes.figure.colorbar(image, label="score", extend="both")
        axes.set(xlabel="to", ylabel="from")
        if len(names) <= _MAX_TICKS:
            rotation = 90 if max(map(len, names)) > 2 else 0
            axes.set_xticks(range(len(names)), names, rotation=rotation)
            axes.set_yticks(range(len(names)), names)
    return svg.getvalue()


def _points(records: Sequence[Record], part: str, key: str) -> list[tuple[int, float]]:
    records = [record for record in records if record.get(part)]
    if key == "learning_rate":
        return [(record["updates"], record[key]) for record in records if part == "train"]
    if part == "train":  # Epochs and intervals of steps average differently, so one kind is drawn.
        kinds = ([row for row in records if row["event"] == kind] for kind in ("epoch", "step"))
        records = max(kinds, key=len)
    return [(row["updates"], row[part][key]) for row in records if row[part].get(key) is not None]


def _use_log_scale_if_wide(axes: Axes) -> None:
    values = [value for line in axes.lines for value in np.asarray(line.get_ydata()) if value > 0]
    if values and max(values) > 8 * min(values):
        axes.set_yscale("log")
        decades = np.log10(max(values) / min(values))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 3.5 else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())


@contextlib.contextmanager
def _drawing(size: tuple[float, float], svg: io.StringIO) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(size, layout="constrained")
        yield figure.add_subplot()
        figure.savefig(svg, format="svg", metadata={"Date": None})
