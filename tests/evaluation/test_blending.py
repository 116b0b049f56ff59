"""A run's starting weights are its first best, and `asr.average` blends it with them."""

import re

import pytest
import torch

from asr.runs.folder import RunFolder
from asr.runs.lineage import read_trained
from asr.runs.scores import RunScores
from tests.helpers import CONFORMER, read_rows, save_ctc_model, write_corpus, write_rows


@pytest.fixture
def tune(project, learned):
    """Train on from the run that has learned the tones, and return what that printed."""
    run, corpus = learned
    project.config = run / "config.json"

    def tune(*settings, data=corpus, **where):
        usual = f"data.data_path={data}", "optim.epochs=1", 'data.num_samples={"train":12}'
        return project.train("--init_from", run, *usual, *settings, **where)

    return tune


def records(project, run="run"):
    return read_rows(project.folder / run / "metrics.jsonl")


def test_weights_that_training_only_harms_stay_the_best_also_after_a_restore(
    project, learned, tune
):
    output = tune("optim.learning_rate=0.5", "optim.epochs=2", "checkpoint.keep=5")
    first, *later = records(project)
    assert (first["event"], first["epoch"], first["updates"]) == ("validation", 0, 0)
    assert [record["is_best"] for record in (first, *later)] == [True, False, False]
    assert first["validation"] == RunScores(RunFolder(learned[0])).validation()["validation"]
    assert "Training has gained nothing" in output and output.count("Validation Set") == 2
    assert "scored again" not in output
    start = project.weights(learned[0], ".best")
    torch.testing.assert_close(project.weights(ending=".best"), start, rtol=0, atol=0)

    project.rewind("run", "again", 0)
    tune("optim.learning_rate=0.5", "optim.epochs=2", "--restore", run="again", ranks=2)
    assert [(r["updates"], r["is_best"]) for r in records(project, "again")] == [
        (r["updates"], r["is_best"]) for r in records(project)
    ]
    torch.testing.assert_close(project.weights("again", ".best"), start, rtol=0, atol=0)


def test_a_run_from_random_weights_has_no_start_to_measure_or_blend(project):
    assert "Training has" not in project.train("optim.epochs=1")
    assert records(project)[0]["updates"] > 0
    output = project.call(
        "average", "--checkpoint_path", project.folder / "run", "--start", status=2
    )
    assert "has no start.checkpoint" in output


def test_the_log_the_report_and_the_card_give_a_published_heads_gain(project):
    save_ctc_model(project.folder / "source", ["<pad>", "|", "a", "b", "c"])
    model = f'model={{"name":"{project.folder / "source"}","head":"published"}}'
    output = project.train("model_type=pretrained", model, "evaluation.monitor=loss")
    before, *_, after = (record["validation"]["loss"] for record in records(project))
    gain = f"the validation loss from {before:.2f} with the starting weights to {after:.2f}"
    run = project.folder / "run"
    project.call("export", "--checkpoint_path", run, "--format", "transformers")
    card = (run / "export-transformers/README.md").read_text(encoding="utf-8")
    assert gain in output and gain in card
    pytest.importorskip("matplotlib")
    project.call("report", run, "--output", project.folder / "report.html")
    assert gain in (project.folder / "report.html").read_text(encoding="utf-8")


def test_a_blend_has_the_given_share_or_the_best_that_keeps_what_it_must(project, learned, tune):
    other = write_corpus(project.folder / "other", (12, 6, 0), seed=1)
    for path in other.glob("*.json"):  # There a is called b, and b is called a.
        swap = str.maketrans("ab", "ba")
        write_rows(path, [row | {"text": row["text"].translate(swap)} for row in read_rows(path)])
    tune("optim.epochs=8", data=other)
    run, start = project.folder / "run", project.weights(learned[0], ".best")

    def blend(*words):
        flags = "--checkpoint_path", run, "--overwrite", "--disable_cuda"
        return project.call("average", *flags, *words)

    for source in ["--start"], ["--with", learned[0]]:
        blend(*source, "--share", 0.25)
        wanted = {k: 0.25 * v + 0.75 * start[k] for k, v in project.weights(ending=".best").items()}
        torch.testing.assert_close(project.weights("run/blend"), wanted)

    output = blend("--start")
    rows = re.findall(r"^ *([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    losses = {float(share): float(loss) for share, loss in rows}
    assert sorted(losses) == [0, 0.25, 0.5, 0.75, 1]
    chosen = RunScores(RunFolder(run / "blend")).validation()["validation"]["loss"]
    assert chosen == pytest.approx(min(losses.values()), abs=1e-3) and chosen < losses[0]
    assert project.evaluate(run="run/blend")[0]["loss"] == pytest.approx(chosen)
    output = blend("--start", "--keep", learned[1] / "test.json")
    assert "holds 0% of" in output or "holds 25% of" in output


def test_a_blend_knows_all_that_its_runs_trained_on_and_refuses_another_model(
    project, learned, tune
):
    tune(data=write_corpus(project.folder / "other", (12, 6, 0), seed=1))
    flags = "--checkpoint_path", learned[0], "--output", project.folder / "blend", "--share", 0.5
    project.call("average", *flags, "--with", project.folder / "run")
    counts = [len(read_trained(RunFolder(run))) for run in (learned[0], project.folder / "blend")]
    assert counts[1] == counts[0] + 12
    tune(*CONFORMER, "model.num_layers=3", run="deeper")
    others = "--with", project.folder / "deeper", "--overwrite"
    assert "another model" in project.call("average", *flags, *others, status=2)
    others = "--with", project.folder / "blend", "--overwrite"
    assert "is an input" in project.call("average", *flags, *others, status=2)
