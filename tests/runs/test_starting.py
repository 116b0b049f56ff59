"""Starting points, the debugging flags, provenance and averaging."""

import json
import multiprocessing
import subprocess

import pytest
import torch

from tests.helpers import CONFORMER, read_rows, write_corpus, write_rows


def first_weights(project, run="run"):
    return torch.load(project.checkpoints(run)[0] / "state.pt")["weights"]


@pytest.mark.parametrize("letters", ["xyz", "xxy"], ids=["as many letters", "fewer"])
def test_a_model_moves_to_a_new_alphabet(project, letters):
    project.train("criterion_type=asg", run="old")
    corpus = write_corpus(project.folder / "other")
    for path in corpus.glob("*.json"):
        table = str.maketrans("abc", letters)
        write_rows(path, [row | {"text": row["text"].translate(table)} for row in read_rows(path)])
    output = project.train(
        "criterion_type=asg", f"data.data_path={corpus}", "--init_from", project.folder / "old"
    )
    old, new = project.weights("old", ".best"), first_weights(project)
    fresh = {name for name in new if not new[name].equal(old[name])}
    assert fresh == {"model.linear.weight", "model.linear.bias", "criterion.transitions"}
    assert all(name in output.partition("afresh")[2] for name in fresh)


def test_parameters_are_frozen_or_given_a_rate_by_pattern(project):
    project.train("optim.max_steps=1", "optim.max_grad_norm=null", run="plain")
    project.train(
        "optim.max_steps=1",
        "optim.max_grad_norm=null",
        'optim.freeze=["tds.0","*.fc.*"]',
        'optim.rate_ratios={"model.linear.*":3}',
        ranks=1,
    )
    start, plain = first_weights(project), project.weights("plain")
    for name, weight in project.weights().items():
        ratio = 0 if "tds.0." in name or ".fc." in name else 3 if "linear" in name else 1
        torch.testing.assert_close(weight - start[name], ratio * (plain[name] - start[name]))


def test_a_dry_run_leaves_nothing_and_touches_no_run(project):
    project.train()
    before = (project.folder / "run/train.log").read_text(encoding="utf-8")
    output = project.train("--dry_run")
    assert "Validation Set" in output and "All 3 updates" in output
    assert (project.folder / "run/train.log").read_text(encoding="utf-8") == before


@pytest.mark.slow
def test_overfitting_learns_its_batches_by_heart(project):
    settings = ["optim.optimizer=adamw", "optim.learning_rate=0.01", "optim.step_size=null"]
    project.train(
        "--overfit",
        1,
        *CONFORMER,
        *settings,
        "model.dropout=0",
        "optim.epochs=150",
        "evaluation.every_epochs=75",
        "checkpoint.every_epochs=null",
        "log.timing_table=false",
    )
    last = project.epochs()[-1]
    assert last["updates"] == 150 and last["validation"]["cer"] == 0
    assert last["train"]["characters"] == last["validation"]["characters"]


def test_the_seed_flag_decides_the_weights(project):
    project.train("--seed", 5, "optim.epochs=1", run="flag")
    project.train("seed=5", "optim.epochs=1", run="key")
    project.train("optim.epochs=1")
    project.assert_same_weights("flag", "key")
    assert not first_weights(project)["model.linear.bias"].equal(
        first_weights(project, "key")["model.linear.bias"]
    )


def test_one_rank_runs_in_this_process_under_the_debugging_flags(project, monkeypatch):
    seen = []
    monkeypatch.setattr("sys.breakpointhook", lambda: seen.append(state()))

    def state():
        children = multiprocessing.active_children()
        return torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled(), children

    project.train(
        project.module("breakpoint()"), "--deterministic", "--detect_anomaly", "optim.epochs=1"
    )
    assert seen == [(True, True, [])] * 17 and state() == (False, False, [])


def test_each_start_records_what_it_was_made_of(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    (project.folder / "notes.txt").write_text("one\n", encoding="utf-8")
    for words in (["init", "-q"], ["add", "notes.txt"], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *words], check=True)
    (project.folder / "notes.txt").write_text("two\n", encoding="utf-8")
    project.train("optim.epochs=1")
    project.train("--restore", "data.num_samples=9")
    first, second = json.loads(
        (project.folder / "run/provenance.json").read_text(encoding="utf-8")
    )["starts"]
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert first["git"][0]["commit"] == commit
    assert first["packages"]["numba"] and first["hardware"]["cores"]
    assert "--restore" in second["command"] and first["config"]["optim"]["epochs"] == 1
    assert first["data"]["train"]["fingerprint"] != second["data"]["train"]["fingerprint"]


def test_the_average_of_kept_checkpoints_is_a_run_of_its_own(project):
    run = project.folder / "run"
    project.train("criterion_type=asg", "optim.epochs=3", "checkpoint.keep=9")
    project.call("average", "--checkpoint_path", run, "--last", 2)
    a, b = (torch.load(path / "state.pt")["weights"] for path in project.checkpoints()[-2:])
    torch.testing.assert_close(project.weights("run/average"), {k: (a[k] + b[k]) / 2 for k in a})
    project.call("evaluate", "--checkpoint_path", run / "average")
    assert "--overwrite" in project.call("average", "--checkpoint_path", run, status=2)
    assert "keeps 3" in project.call("average", "--checkpoint_path", run, "--last", 4, status=2)
    flags = ["--checkpoint_path", run, "--output", run, "--overwrite"]
    assert "holds a run" in project.call("average", *flags, status=2)


@pytest.mark.parametrize("criterion", ["ctc", "asg", "transducer"])
def test_a_conformer_trains_on_pieces_learned_at_the_start(project, criterion):
    settings = [*CONFORMER, f"criterion_type={criterion}", "data.num_pieces=7", "optim.step_size=9"]
    project.train(*settings, "data.prepend_wordsep=true")
    tokens = (project.folder / "run/tokens.txt").read_text(encoding="utf-8").split()
    assert len(tokens) == 7 and max(map(len, tokens)) > 1
    project.train(*settings, "data.prepend_wordsep=true", "optim.epochs=3", "--restore")
    losses = [epoch["validation"]["loss"] for epoch in project.epochs()]
    assert losses[-1] < losses[0]
