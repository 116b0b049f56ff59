"""Compare two evaluations of the same utterances."""

import json
import math
import re
from pathlib import Path
from typing import Any

from rapidfuzz.distance import Levenshtein

from asr.reporting.tables import as_columns
from asr.support.errors import InputError, shortlist
from asr.support.files import read_lines
from asr.text.mistakes import Row, Splitter
from asr.text.scripts import has_words
from asr.text.significance import FEWEST_BLOCKS, paired_bootstrap

FORMAT_VERSION = 1

_SPLITTERS: dict[str, Splitter] = {"wer": str.split, "cer": list}
_TRN_SPEAKER = re.compile(r"\(([^\s()-]+)-[^\s()]*\)\s*$")


def read_evaluation(folder: Path) -> dict[str, Row]:
    """Each utterance's `reference`, `hypothesis` and `speaker`, by its id."""
    path = folder if folder.is_file() else folder / "hypotheses.jsonl"
    if not path.is_file():
        inside = [str(found.parent) for found in sorted(folder.glob("eval/*/hypotheses.jsonl"))]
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
        except (AttributeError, LookupError, TypeError, ValueError):
            raise InputError(
                f"{path}, line {number}: it must be a JSON object with id, reference and "
                "hypothesis. Evaluate again."
            ) from None
        if name in rows:
            raise InputError(f"{path}, line {number}: the id {name} is used twice. Rename one.")
        rows[name] = texts | {"speaker": speaker}
    if not rows:
        raise InputError(f"{path} holds no utterances. Evaluate again.")
    _add_speakers(list(rows.values()), path.with_name("reference.trn"))
    return rows


def _add_speakers(rows: list[Row], trn: Path) -> None:
    """sclite's file has the same rows, and names their speakers."""
    found = [_TRN_SPEAKER.search(line) for _, line in read_lines(trn)] if trn.is_file() else []
    for row, match in zip(rows, found if len(found) == len(rows) else []):
        if match and match[1] != "all":
            row["speaker"] = row["speaker"] or match[1]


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
    references = [old[name]["reference"] for name in names]
    speakers = [old[name]["speaker"] or new[name]["speaker"] for name in names]
    headline = "wer" if has_words(references) else "cer"
    found: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "first": str(first),
        "second": str(second),
        "utterances": len(names),
        "speakers": len(set(speakers) - {""}),
        "headline": headline,
    }
    errors = {}
    for rate, split in _SPLITTERS.items():
        said = list(map(split, references))
        lengths = list(map(len, said))
        errors[rate] = before, after = [
            [
                Levenshtein.distance(a, split(rows[name]["hypothesis"]))
                for a, name in zip(said, names)
            ]
            for rows in (old, new)
        ]
        difference = paired_bootstrap(before, after, lengths, speakers)._asdict()
        found[rate] = {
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
        own = [row for row in changes if row["change"] * sign > 0]
        found[f"num_{key}"] = len(own)
        found[key] = sorted(own, key=lambda row: -abs(row["change"]))[:num_changed]
    return found


def verdict(rate: dict[str, Any]) -> str:
    if not rate["is_significant"]:
        return "no significant difference"
    return "the second is better" if rate["difference"] < 0 else "the second is worse"


def as_interval(rate: dict[str, Any]) -> str:
    low, high = rate["interval"]
    return f"{low:+.2f} to {high:+.2f}" if math.isfinite(high - low) else "unbounded"


def describe(found: dict[str, Any]) -> str:
    headline = found[found["headline"]]
    table = [["", "first", "second", "difference", "95% interval", "p"]]
    for name in sorted(_SPLITTERS, key=lambda name: name != found["headline"]):
        rate = found[name]
        numbers = [f"{rate['first']:.2f}", f"{rate['second']:.2f}", f"{rate['difference']:+.2f}"]
        table.append([name.upper(), *numbers, as_interval(rate), f"{rate['p_value']:.4f}"])
    lines = [
        f"first:  {found['first']}",
        f"second: {found['second']}",
        as_columns(table, justify="right"),
        f"By {found['headline'].upper()}, at the 5% level: {verdict(headline)}. The bootstrap is "
        f"over {headline['blocks']:,} {headline['resampled']}.",
    ]
    if 0 < found["speakers"] < FEWEST_BLOCKS:
        lines.append(
            f"There are fewer than {FEWEST_BLOCKS} speakers, so this says nothing of other ones."
        )
    lines.append(
        f"Of {found['utterances']:,} utterances, the second has {found['num_better']:,} better and "
        f"{found['num_worse']:,} worse."
    )
    for row in [*found["better"], *found["worse"]]:
        texts = [("  said:", row["reference"]), *((f"  {k}:", row[k]) for k in ("first", "second"))]
        lines += [f"{row['id']}, errors {row['change']:+d}:", as_columns(texts, gap=1)]
    return "\n".join(lines)
