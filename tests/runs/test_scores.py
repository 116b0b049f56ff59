"""A score names its weights and its data."""

import csv
import re
import shutil

import pytest
import soundfile

import asr
from asr.runs.folder import RunFolder
from asr.runs.scores import RunScores
from asr.runs.weights import fingerprint, read_weights
from tests.helpers import read_json, read_rows, write_rows, write_text


def report_table(project, *runs):
    pytest.importorskip("matplotlib")
    page = project.folder / "report.html"
    project.call("report", *(project.folder / run for run in runs), "--output", page, "--no_audio")
    return page.read_text(encoding="utf-8").partition("<h2>Curves")[0]


def evaluate(project, *words, run="run"):
    flags = ["--checkpoint_path", project.folder / run, "--disable_cuda"]
    return project.call("evaluate", *flags, *words)


@pytest.mark.parametrize(
    ("ranks", "setting"), [(1, "optim.ema_decay=0.5"), (2, "distributed.strategy=fsdp")]
)
def test_each_validation_names_the_weights_that_are_saved(project, ranks, setting):
    project.train(setting, 'evaluation.test_sets=["test"]', ranks=ranks)
    run = project.folder / "run"
    best, last = (fingerprint(read_weights(RunFolder(run), best)) for best in (True, False))
    epochs = project.epochs()
    assert epochs[-1]["weights"] == last != epochs[0]["weights"]
    assert [epoch for epoch in epochs if epoch["is_best"]][-1]["weights"] == best
    assert read_json(run / "eval/test/summary.json")["weights"] == best


def test_a_report_and_a_comparison_show_no_score_as_that_of_later_weights(project):
    project.train("optim.epochs=1", "evaluation.monitor=loss")
    evaluate(project, "--split", "test")
    shutil.copytree(project.folder / "run", project.folder / "first")
    table = report_table(project, "first", "run")
    assert table.count('"rate">CER') == 2 and 'id="comparisons"' in table
    project.train("--restore", "optim.epochs=3", "evaluation.monitor=loss")
    table = report_table(project, "first", "run")
    assert table.count('"rate">CER') == 1 and 'id="comparisons"' not in table
    assert "of earlier weights" in table
    output = project.call("compare", *(project.folder / r / "eval/test" for r in ("first", "run")))
    assert re.search(r"first: .*of the best weights.*\nsecond: .*of earlier weights", output)


def test_the_best_weights_keep_their_score_when_the_data_changes_or_the_run_goes_back(project):
    corpus, run = project.own_corpus(), project.folder / "run"
    settings = ["evaluation.monitor=loss", "checkpoint.keep=9"]
    project.train(*settings, "optim.epochs=3")
    best = RunScores(RunFolder(run)).validation()
    assert best["epoch"] > 1
    project.train(*settings, "--restore", "--last_epoch", 1, "optim.epochs=1")
    assert RunScores(RunFolder(run)).validation()["validation"] == best["validation"]
    write_rows(corpus / "validation.json", read_rows(corpus / "test.json"))
    overrides = [*settings, "optim.learning_rate=1e-9"]
    scores = asr.fit(project.config, run, overrides, restore=True, disable_cuda=True).scores
    assert scores["utterances"] == 4 and scores["loss"] == pytest.approx(
        project.evaluate()[0]["loss"]
    )


def test_only_evaluations_of_the_same_audio_are_compared(project, learned):
    moved = shutil.copytree(learned[1], project.folder / "moved")
    flags = ["--checkpoint_path", learned[0], "--data", moved / "test.json", "--output"]
    project.call(
        "evaluate", *flags[:2], "--data", learned[1] / "test.json", "--output", moved / "a"
    )
    write_rows(moved / "test.json", read_rows(moved / "test.json")[::-1])
    project.call("evaluate", *flags, moved / "b")
    assert "no significant difference" in project.call("compare", moved / "a", moved / "b")
    soundfile.write(moved / "test0.wav", soundfile.read(moved / "test0.wav")[0] / 2, 16000)
    project.call("evaluate", *flags, moved / "b")
    assert "not of the same audio" in project.call("compare", moved / "a", moved / "b", status=2)


@pytest.mark.parametrize("fitting", [["--tune", "--save"], ["--calibrate"]])
def test_a_score_says_whether_it_was_tuned_on_its_data(project, learned, fitting):
    run, corpus = shutil.copytree(learned[0], project.folder / "run"), learned[1]
    data = ["--override", f"data.data_path={corpus}"]

    def is_tuned(*words):
        return project.evaluate(*words)[0]["tuned_on_this_data"]

    assert is_tuned(*data) is False
    assert "tuned on this data" in evaluate(project, *fitting, *data)
    assert is_tuned(*data) and is_tuned("--data", corpus)
    assert "tuned on this data" in report_table(project, "run")
    compared = project.call("compare", run / "eval/validation", run / "eval/validation")
    assert "tuned on this data" in compared
    assert is_tuned("--split", "test", *data) is False
    assert is_tuned("--no_beam" if "--tune" in fitting else "--beam", *data) is False


def test_a_sweep_notices_changed_inputs_and_ranks_only_on_the_same_data(project, monkeypatch):
    def train_here(sweep, run, overrides):
        if not run.exists():
            project.train(*overrides, *sweep.overrides, run=run)
        return "done"

    monkeypatch.setattr("asr.sweeps.runner.Sweep._train", train_here)
    corpus, out = project.own_corpus(), project.folder / "sweep"
    tokens = write_text(project.folder / "tokens", "a\nb\nc\n▁\n")
    flags = ["--config", project.config, "--output", out, "--grid", "data.num_samples=4,9"]
    flags += ["--override", "optim.epochs=1", f"data.tokens={tokens}"]
    assert "different data" in project.call("sweep", *flags, "--final", status=2)
    rows = csv.DictReader((out / "summary.csv").read_text(encoding="utf-8").splitlines())
    assert [row["validation_data"] for row in rows] == ["1", "2"] and not any(out.glob("final*"))

    write_text(out / "results.csv", "my notes")
    assert "--overwrite" in project.call("sweep", *flags, status=2)
    project.call("sweep", *flags, "--overwrite")
    write_text(tokens, "a\nb\nc\nd\n▁\n")
    assert f"{tokens} changed after" in project.call("sweep", *flags, status=2)
    for path in corpus.glob("validation?.wav"):
        soundfile.write(path, soundfile.read(path)[0] / 2, 16000)
    assert "the validation split" in project.call("sweep", *flags, status=2)


def test_an_unfinished_epoch_starts_again_if_other_utterances_are_excluded(project):
    listing = write_text(project.folder / "bad.txt", "train1\ntrain4\n")
    project.train(f"data.exclude={listing}", "optim.max_steps=2")
    write_text(listing, "train2\ntrain3\n")
    assert "starts again" in project.train(
        "--restore", f"data.exclude={listing}", "optim.max_steps=3"
    )
