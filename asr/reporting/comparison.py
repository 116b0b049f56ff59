"""Compare two systems' transcripts of the same utterances."""

import json
import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from rapidfuzz.distance import Levenshtein

from asr.reporting import EvaluationFolder
from asr.reporting.lines import WEIGHTS_PHRASES, caveats
from asr.reporting.tables import as_columns
from asr.support.errors import InputError, shortlist
from asr.support.files import read_json, read_lines
from asr.text.mistakes import SPLITTERS, Row
from asr.text.normalised import differ_in_style, normaliser_for
from asr.text.scripts import has_words
from asr.text.significance import FEWEST_BLOCKS, paired_bootstrap

FORMAT_VERSION = 1

# Returns the text that a file or a folder of another system has for each of these ids.
OtherReader = Callable[[Path, Collection[str]], dict[str, str]]

_TRN_SPEAKER = re.compile(r"\(([^\s()-]+)-[^\s()]*\)\s*$")


def files_of(folder: Path) -> tuple[Path, Path, Path]:
    """Locate an evaluation's transcripts, speakers and summary. `folder` may be the transcripts."""
    files = EvaluationFolder(folder.parent if folder.is_file() else folder)
    return folder if folder.is_file() else files.hypotheses, files.reference_trn, files.summary


def read_evaluation(folder: Path) -> dict[str, Row]:
    """Read each utterance's `reference`, `hypothesis` and `speaker`, by its id."""
    path, trn, _ = files_of(folder)
    if not path.is_file():
        inside = [str(file.parent) for file in sorted(folder.glob(f"*/*/{path.name}"))]
        raise InputError(
            f"{folder} holds no hypotheses.jsonl. Give a folder that asr.evaluate wrote"
            + (f", such as {shortlist(inside)}." if inside else ".")
        )
    rows: dict[str, Row] = {}
    for number, line in read_lines(path):
        try:
            row = json.loads(line)
            texts = {key: " ".join(row[key].split()) for key in ("reference", "hypothesis")}
            name, speaker = str(row["id"]), str(row.get("speaker") or "")
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise InputError(
                f"{path}, line {number}: it must be a JSON object with id, reference and "
                "hypothesis. Evaluate again."
            ) from None
        if name in rows:
            raise InputError(f"{path}, line {number}: the id {name} is used twice. Rename one.")
        rows[name] = texts | {"speaker": speaker}
    if not rows:
        raise InputError(f"{path} holds no utterances. Evaluate again.")
    # sclite's file has the same rows, and names their speakers.
    matches = [_TRN_SPEAKER.search(line) for _, line in read_lines(trn)] if trn.is_file() else []
    for row, match in zip(rows.values(), matches if len(matches) == len(rows) else []):
        if match and match[1] != "all":
            row["speaker"] = row["speaker"] or match[1]
    return rows


def _read_basis(folder: Path) -> dict[str, Any]:
    """Read which weights and data were scored. Transcripts from elsewhere have no summary."""
    transcripts, _, path = files_of(folder)
    has_summary = transcripts == EvaluationFolder(transcripts.parent).hypotheses
    summary = read_json(path) if has_summary and path.is_file() else {}
    try:
        basis = {key: summary.get(key) for key in ("weights", "tuned_on_this_data", "trained_on")}
        basis["language"] = summary.get("normalised", {}).get("language")
        return basis | {"content": summary.get("data", {}).get("content")}
    except AttributeError:
        raise InputError(f"{path} is no summary of an evaluation. Evaluate again.") from None


def is_evaluation(path: Path) -> bool:
    """Say whether this holds references too. Otherwise it has another system's transcripts."""
    transcripts = files_of(path)[0]
    if not path.is_file():
        return transcripts.exists() or not any(path.glob("*.txt")) or any(path.glob("*.checkpoint"))
    first_line = next(read_lines(path), (0, ""))[1]
    is_ours = '"reference"' in first_line and '"hypothesis"' in first_line
    return is_ours or path == EvaluationFolder(path.parent).hypotheses


def _read_both(
    first: Path, second: Path, read_other: OtherReader | None
) -> tuple[dict[str, Row], dict[str, Row]]:
    if not read_other or (is_evaluation(first) and is_evaluation(second)):
        return read_evaluation(first), read_evaluation(second)
    ours, theirs = (first, second) if is_evaluation(first) else (second, first)
    if not is_evaluation(ours):
        raise InputError(
            f"Neither {first} nor {second} has references. Give a folder that asr.evaluate wrote "
            "as one of them."
        )
    rows = read_evaluation(ours)
    others = {k: rows[k] | {"hypothesis": text} for k, text in read_other(theirs, rows).items()}
    return (rows, others) if ours == first else (others, rows)


def _differ_in_style(old: dict[str, Row], new: dict[str, Row]) -> bool:
    """Say whether the references differ, or a side's hypotheses are in another style than they."""
    references = [row["reference"] for row in old.values()]
    return references != [new[name]["reference"] for name in old] or any(
        differ_in_style(references, (row["hypothesis"] for row in side.values()))
        for side in (old, new)
    )


def compare(
    first: Path,
    second: Path,
    num_changed: int,
    normalised: bool | None = None,
    language: str | None = None,
    read_other: OtherReader | None = None,
) -> dict[str, Any]:
    """Compare as written, unless `normalised`. With None, normalise if the styles may differ."""
    old, new = _read_both(first, second, read_other)
    if strays := sorted(old.keys() ^ new.keys()):
        raise InputError(
            f"{first} and {second} are not of the same utterances: only one has "
            f"{shortlist(strays)}. Evaluate both on the same split."
        )
    names = sorted(old)
    alike = str if normalised is False else normaliser_for(None).apply
    if others := [n for n in names if alike(old[n]["reference"]) != alike(new[n]["reference"])]:
        raise InputError(
            f"{first} and {second} have different references for {shortlist(others)}, such as "
            f"{old[others[0]]['reference']!r} and {new[others[0]]['reference']!r}. Compare runs "
            "that normalise their text alike."
        )
    scored = {"first": _read_basis(first), "second": _read_basis(second)}
    # The hash of the content covers the references as they are written.
    is_alike = all(old[name]["reference"] == new[name]["reference"] for name in names)
    if is_alike and len({basis["content"] for basis in scored.values()} - {None}) > 1:
        raise InputError(
            f"{first} and {second} have the same ids, but are not of the same audio. Evaluate both "
            "on the same data."
        )
    if normalised is None:
        are_ours = is_evaluation(first) and is_evaluation(second)
        normalised = not are_ours or _differ_in_style(old, new)
    languages = [language, *(basis.pop("language") for basis in scored.values())]
    normaliser = normaliser_for(next(filter(None, languages), None)) if normalised else None
    if normaliser:
        for row in [*old.values(), *new.values()]:
            row |= {key: normaliser.apply(row[key]) for key in ("reference", "hypothesis")}
    references = [old[name]["reference"] for name in names]
    speakers = [old[name]["speaker"] or new[name]["speaker"] for name in names]
    headline = "wer" if has_words(references) else "cer"
    result: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "first": str(first),
        "second": str(second),
        "scored": scored,
        "tuned_on_this_data": any(basis["tuned_on_this_data"] for basis in scored.values()),
        "utterances": len(names),
        "speakers": len(set(speakers) - {""}),
        "headline": headline,
        "normalised": normaliser and normaliser.rules,
    }
    errors = {}
    for rate, split in SPLITTERS.items():
        units = list(map(split, references))
        lengths = list(map(len, units))
        hypotheses = ([split(rows[name]["hypothesis"]) for name in names] for rows in (old, new))
        before, after = (list(map(Levenshtein.distance, units, side)) for side in hypotheses)
        errors[rate] = before, after
        difference = paired_bootstrap(before, after, lengths, speakers)._asdict()
        result[rate] = {
            "first": 100 * sum(before) / max(sum(lengths), 1),
            "second": 100 * sum(after) / max(sum(lengths), 1),
            "difference": difference.pop("value"),
            **difference,
        }
    changes = [
        {"id": name, "change": after - before, "reference": old[name]["reference"]}
        | {"first": old[name]["hypothesis"], "second": new[name]["hypothesis"]}
        for name, before, after in zip(names, *errors[headline])
        if before != after
    ]
    for key, sign in ("better", -1), ("worse", 1):
        changed = [row for row in changes if row["change"] * sign > 0]
        result[f"num_{key}"] = len(changed)
        result[key] = sorted(changed, key=lambda row: -abs(row["change"]))[:num_changed]
    return result


def verdict(rate: dict[str, Any]) -> str:
    if not rate["is_significant"]:
        return "no significant difference"
    return "the second is better" if rate["difference"] < 0 else "the second is worse"


def as_interval(rate: dict[str, Any]) -> str:
    low, high = rate["interval"]
    return f"{low:+.2f} to {high:+.2f}" if math.isfinite(high - low) else "unbounded"


def _remarks(scored: dict[str, Any]) -> str:
    remarks = [WEIGHTS_PHRASES[scored["of"]]] if scored.get("of") else []
    remarks += caveats(scored)
    return f" ({'; '.join(remarks)})" if remarks else ""


def describe(result: dict[str, Any]) -> str:
    headline = result[result["headline"]]
    table = [["", "first", "second", "difference", "95% interval", "p"]]
    for name in sorted(SPLITTERS, key=lambda name: name != result["headline"]):
        rate = result[name]
        numbers = [f"{rate['first']:.2f}", f"{rate['second']:.2f}", f"{rate['difference']:+.2f}"]
        table.append([name.upper(), *numbers, as_interval(rate), f"{rate['p_value']:.4f}"])
    lines = [
        f"first:  {result['first']}{_remarks(result['scored']['first'])}",
        f"second: {result['second']}{_remarks(result['scored']['second'])}",
        as_columns(table, justify="right"),
        f"By {result['headline'].upper()}, at the 5% level: {verdict(headline)}. The bootstrap is "
        f"over {headline['blocks']:,} {headline['resampled']}.",
    ]
    if rules := result["normalised"]:
        english = ", by the rules for English" if rules == "english" else ""
        lines.append(f"Both sides are without case and punctuation{english}.")
    if 0 < result["speakers"] < FEWEST_BLOCKS:
        lines.append(
            f"There are fewer than {FEWEST_BLOCKS} speakers, so this says nothing of other ones."
        )
    lines.append(
        f"Of {result['utterances']:,} utterances, the second has {result['num_better']:,} better "
        f"and {result['num_worse']:,} worse."
    )
    for row in [*result["better"], *result["worse"]]:
        texts = [("  said:", row["reference"]), *((f"  {k}:", row[k]) for k in ("first", "second"))]
        lines += [f"{row['id']}, errors {row['change']:+d}:", as_columns(texts, gap=1)]
    return "\n".join(lines)
