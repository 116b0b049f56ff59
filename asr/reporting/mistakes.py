"""Format an error analysis as text for a terminal."""

from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from asr.reporting.tables import as_columns

_SHOWN, _MOST_VALUES = 5, 20


def describe(analysis: dict[str, Any]) -> str:
    rate = analysis["headline"]
    units = "words" if rate == "wer" else "characters"
    low, high = analysis[f"{rate}_interval"]
    lines = [
        f"{rate.upper()} {analysis[rate]:.2f}% (95% interval {low:.2f}-{high:.2f}) on "
        f"{analysis[units]:,} {units}: {analysis['substitutions']:,} substitutions, "
        f"{analysis['deletions']:,} deletions, {analysis['insertions']:,} insertions."
    ]
    speakers = sorted(analysis["by_speaker"].items(), key=lambda item: -item[1][rate])
    for title, groups in [
        ("Worst speakers", speakers[:_SHOWN]),
        ("By duration", analysis["by_duration"].items()),
    ]:
        if groups:
            lines.append(f"{title}: " + ", ".join(f"{k} {v[rate]:.1f}%" for k, v in groups))
    for column, values in analysis["by_column"].items():
        lines += [f"By {column}:", _scores_by_value(values, rate)]
    if confusions := analysis["confusions"][:_SHOWN]:
        shown = (
            f"{pair['reference'] or '*'} -> {pair['hypothesis'] or '*'} ({pair['count']})"
            for pair in confusions
        )
        lines.append(f"Commonest confusions: {', '.join(shown)}")
    for row in analysis["worst"][:3]:
        lines += [f"{row['id']}, {row['errors']} wrong:", _aligned(row["alignment"])]
    return "\n".join(lines)


def _scores_by_value(values: dict[str, Any], rate: str) -> str:
    """Tabulate a column's commonest values, in their own order."""
    commonest = sorted(values, key=lambda value: -values[value]["utterances"])[:_MOST_VALUES]
    rows = [
        (f"  {value or '(empty)'}", f"{totals[rate]:.1f}%", f"{totals['utterances']:,} utterances")
        for value, totals in values.items()
        if value in commonest
    ]
    rest = len(values) - len(rows)
    return as_columns(rows, justify="right") + f"\n  analysis.json has {rest:,} more." * (rest > 0)


def describe_hotwords(rates: dict[str, Any]) -> str:
    return (
        f"B-WER {_number(rates['b_wer'], 2)}% on {rates['listed_words']:,} listed words, and U-WER "
        f"{_number(rates['u_wer'], 2)}% on the others."
    )


def describe_confidences(report: dict[str, Any]) -> str:
    calibrated, before = (
        ", ".join(f"{name.upper()} {_number(scores[name], 3)}" for name in ("auc", "nce", "ece"))
        for scores in (report, report["uncalibrated"])
    )
    return (
        f"Confidences of {report['words']:,} words, {report['wrong']:,} of them wrong: "
        f"{calibrated} (uncalibrated {before})."
    )


def _number(value: float | None, places: int) -> str:
    return "-" if value is None else f"{value:.{places}f}"


def _aligned(pairs: Sequence[Sequence[str | None]]) -> str:
    columns = [("  said:", "  heard:", "")]
    for old, new in pairs:
        gap = "*" * cell_len(old or new or "")
        mark = "" if old == new else "I" if old is None else "D" if new is None else "S"
        columns.append((old or gap, new or gap, mark))
    return as_columns(zip(*columns), gap=1)
