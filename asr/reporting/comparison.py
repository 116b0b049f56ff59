"""Compare two evaluations of the same utterances."""

import json
import math
import re
from pathlib import Path
from typing import Any

from rapidfuzz.distance import Levenshtein

from asr.reporting import EvaluationFolder
from asr.reporting.lines import WEIGHTS_PHRASES, caveats
from asr.reporting.tables import as_columns
from asr.support.errors import InputError, shortlist
from asr.support.files import read_json, read_lines
from asr.text.mistakes import Row, Splitter
from asr.text.scripts import has_words
from asr.text.significance import FEWEST_BLOCKS, paired_bootstrap

FORMAT_VERSION = 1

_SPLITTERS: dict[str, Splitter] = {"wer": str.split, "cer": list}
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
        return basis | {"content": summary.get("data", {}).get("content")}
    except AttributeError:
        raise InputError(f"{path} is no summary of an evaluation. Evaluate again.") from None


def compare(first: Path, second: Path, num_changed: int) -> dict[str, Any]:
    old, new = read_evaluation(first), read_evaluation(second)
    if strays := sorted(old.keys() ^ new.keys()):
        raise InputError(
            f"{first} and {second} are not of the same utterances: only one has "
            f"{shortlist(strays)}. Evaluate both on the same split."
        )
    names = sorted(old)
    if others := [name for name in names if old[name]["reference"] != new[name]["reference"]]:
        raise InputError(
            f"{first} and {second} have different references for {shortlist(others)}, such as "
            f"{old[others[0]]['reference']!r} and {new[others[0]]['reference']!r}. Compare runs "
            "that normalise their text alike."
        )
    scored = {"first": _read_basis(first), "second": _read_basis(second)}
    if len({basis["content"] for basis in scored.values()} - {None}) > 1:
        raise InputError(
            f"{first} and {second} have the same ids, but are not of the same audio. Evaluate both "
            "on the same data."
        )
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
    }
    errors = {}
    for rate, split in _SPLITTERS.items():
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
    for name in sorted(_SPLITTERS, key=lambda name: name != result["headline"]):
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
