"""Parts of a corpus: by minutes, by split, and by the values of a column."""

import numpy as np
import pytest

from asr.config import DataConfig
from asr.data.corpus.splits import random_subset
from asr.text import mistakes
from tests.helpers import read_json, read_rows, save_ctc_model, write_text


@pytest.mark.parametrize("seed", range(20))
def test_a_subset_fills_its_minutes_and_lies_within_any_larger_one(seed):
    rng, before = np.random.default_rng(seed), False
    seconds = rng.uniform(1, 20, rng.integers(1, 60))
    for minutes in np.sort(rng.uniform(0.01, 12, 4)).tolist():
        config = DataConfig(dataset="auto", data_path=".", minutes={"train": minutes})
        chosen = random_subset(seconds, config, "train", seed)
        assert chosen.sum() == 1 or seconds[chosen].sum() <= 60 * minutes
        assert chosen.all() or seconds[chosen].sum() > 60 * minutes - 20
        assert chosen[before].all() and random_subset(seconds, config, "test", seed).all()
        before = chosen


def test_each_split_has_its_own_limits(project):
    project.train('data.minutes={"train":0.1}', 'data.num_samples={"validation":3}')
    epoch = project.epochs()[0]
    assert 3 < epoch["train"]["utterances"] < 17 and epoch["validation"]["utterances"] == 3
    assert project.evaluate("--split", "test")[0]["utterances"] == 4
    assert "Did you mean train?" in project.train('data.minutes={"trian":1}', status=2)
    assert "data.minutes: it must be a positive number, or" in project.train(
        "data.minutes=0", status=2
    )


def test_a_converted_model_holds_out_what_its_fine_tuning_will(project):
    corpus = project.own_corpus((40, 0, 0))
    (corpus / "validation.json").unlink()
    (corpus / "test.json").unlink()
    project.convert(lambda folder: save_ctc_model(folder, ["<pad>", "|", "a", "b", "c"]))
    summary, _ = project.evaluate("--override", f"data.data_path={corpus}", run="base")
    project.fine_tune(corpus, "optim.max_steps=1")
    assert read_rows(project.folder / "run/metrics.jsonl")[0]["data"] == summary["data"]["content"]


def as_table(folder, rows):
    lines = [f"{row['audio']},{row['text']},{row['accent']}\n" for row in rows]
    return write_text(folder / "list.csv", "audio,text,Accent\n" + "".join(lines))


def as_kaldi(folder, rows):
    for file, key in [("wav.scp", "audio"), ("text", "text"), ("utt2spk", "accent")]:
        lines = [f"u{n} {row[key] or 'nobody'}\n" for n, row in enumerate(rows)]
        write_text(folder / "kaldi" / file, "".join(lines))
    return write_text(folder / "kaldi/spk2accent", "<b> <b>\nnorth north\n").parent


def as_parquet(folder, rows):
    library = pytest.importorskip("pyarrow")
    table = library.Table.from_pylist([row | {"audio": {"path": row["audio"]}} for row in rows])
    pytest.importorskip("pyarrow.parquet").write_table(table, folder / "list.parquet")
    return folder / "list.parquet"


@pytest.mark.parametrize("layout", [as_table, as_kaldi, as_parquet, "shards"])
def test_scores_by_a_column_are_those_of_its_rows(project, learned, layout):
    run, corpus = learned
    rows = [
        {
            "audio": str(corpus / row["audio"]),
            "text": row["text"] + " c" * (n % 3),
            "accent": accent,
        }
        for n, (row, accent) in enumerate(
            zip(read_rows(corpus / "test.json"), ["north", "<b>", ""] * 4)
        )
    ]
    data = (as_table if layout == "shards" else layout)(project.folder, rows)
    if layout == "shards":
        settings = (
            f"data.data_path={data}",
            "data.dataset=auto",
            "data.score_by=accent",
            "data.holdout=0.3",
        )
        flags = "--config", project.config, "--output", project.folder / "shards"
        project.call("pack", *flags, "--override", *settings)
        data = project.folder / "shards"
    _, scored = project.evaluate("--data", data, "--by", "accent", run=run)
    found = read_json(project.folder / "scored/analysis.json")["by_column"]["accent"]
    assert list(found) == ["", "<b>", "north"]
    for value, extra in [("north", 0), ("<b>", 1), ("", 2)]:
        own = [row for row in scored if row["reference"].split().count("c") == extra]
        wrong = sum(mistakes._errors(row, str.split) for row in own)
        assert (found[value]["utterances"], found[value]["word_errors"]) == (4, wrong)
    flags = "--checkpoint_path", run, "--data", data, "--output", project.folder / "other"
    assert "has no column acent." in project.call("evaluate", *flags, "--by", "acent", status=2)


def test_many_different_numbers_are_scored_in_four_ranges():
    row = {"reference": "a", "hypothesis": "a", "speaker": "", "seconds": 1}
    rows = [row | {"columns": {"age": age}} for age in [*map(str, range(5, 25)), ""]]
    found = mistakes.analyse(rows, 1)["by_column"]["age"]
    counts = {value: totals["utterances"] for value, totals in found.items()}
    assert counts == {"": 1, "5 to 9": 5, "10 to 14": 5, "15 to 19": 5, "20 to 24": 5}
