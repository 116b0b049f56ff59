"""The best weights give way only to better ones, and a restore puts the schedule back."""

import contextlib
import os
import random
import shutil

import pytest
import torch

from asr.training.step import Step
from tests.helpers import contents, read_rows, write_rows, write_text

BY_LOSS = ["evaluation.monitor=loss", "optim.step_size=null"]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def cut_texts(path):
    rows = read_rows(path)
    write_rows(path, [row | {"text": row["text"][:1]} for row in rows])
    return rows


def damage_newest(project):
    state = project.checkpoints()[-1] / "state.pt"
    state.write_bytes(state.read_bytes()[:1000])


def test_a_worse_model_does_not_win_against_a_score_from_harder_data(project):
    listing = project.own_corpus() / "validation.json"
    whole = cut_texts(listing)
    project.train(*BY_LOSS)
    best, stale = project.weights(ending=".best"), project.epochs()[-1]["validation"]["loss"]
    write_rows(listing, whole)
    current = project.evaluate()[0]["loss"]
    output = project.train(*BY_LOSS, "--restore", "optim.epochs=3", "optim.learning_rate=3")
    assert current < project.epochs()[-1]["validation"]["loss"] < stale
    assert f"scored again: loss {current:.3f}" in output
    assert_same(project.weights(ending=".best"), best)


@pytest.mark.parametrize("change", ["texts", "batch size", "audio"])
def test_the_best_is_scored_again_whenever_other_utterances_are_scored(project, change):
    corpus = project.own_corpus()
    settings = [*BY_LOSS, "evaluation.max_batches=3", "evaluation.batch_size=2"]
    project.train(*settings, "evaluation.batch_size=1" if change == "batch size" else "seed=0")
    if change == "texts":
        cut_texts(corpus / "validation.json")
    if change == "audio":
        shutil.copy(corpus / "train0.wav", corpus / "validation0.wav")
    before = project.evaluate()[0]["loss"]
    output = project.train(*settings, "--restore", "optim.epochs=3")
    last = project.epochs()[-1]
    assert f"scored again: loss {before:.3f}" in output
    assert last["is_best"] == (last["validation"]["loss"] < before)
    assert "scored again" not in project.train(*settings, "--restore", "optim.epochs=4")


@pytest.mark.parametrize("ranks", [1, 2])
def test_falling_back_from_a_damaged_checkpoint_keeps_its_better_best(project, ranks):
    project.train(*BY_LOSS, "optim.epochs=3")
    assert all(epoch["is_best"] for epoch in project.epochs())
    best = project.weights(ending=".best")
    damage_newest(project)
    assert "stays the best" in project.train(*BY_LOSS, "--restore", ranks=ranks)
    assert_same(project.weights(ending=".best"), best)
    project.train(*BY_LOSS, "--restore", "optim.epochs=3", "optim.learning_rate=1e-4")
    assert not project.epochs()[-1]["is_best"]
    assert_same(project.weights(ending=".best"), best)


def test_worse_weights_in_the_best_files_are_set_aside(project):
    project.train(*BY_LOSS, "optim.epochs=1", run="short")
    project.train(*BY_LOSS)
    best = project.weights(ending=".best")
    shutil.copy(project.folder / "short/model.checkpoint.best", project.folder / "run")
    project.train(*BY_LOSS, "--restore")
    assert_same(project.weights(ending=".best"), best)
    assert_same(project.weights("run/set-aside/outscored-1", ".best"), project.weights("short"))


@pytest.mark.parametrize(
    "schedule",
    [
        ["optim.schedule=cosine"],
        ["optim.schedule=linear", "optim.warmup_steps=12"],
        ["optim.schedule=plateau", "optim.plateau_patience=1", "optim.learning_rate=1e-12"],
    ],
    ids=["cosine", "linear", "plateau"],
)
def test_last_epoch_gives_each_later_epoch_the_rate_that_it_first_had(project, schedule):
    settings = [*schedule, "optim.epochs=4", "checkpoint.keep=1"]
    project.train(*settings)
    first = [(epoch["updates"], epoch["learning_rate"]) for epoch in project.epochs()]
    assert len({rate for _, rate in first}) > 2
    project.train(*settings, "--restore", "--last_epoch", 1)
    assert [(epoch["updates"], epoch["learning_rate"]) for epoch in project.epochs()] == first


@pytest.mark.parametrize("keep", [1, 9])
def test_going_back_to_an_epoch_keeps_a_better_best(project, keep):
    project.train(*BY_LOSS, "optim.epochs=3", f"checkpoint.keep={keep}")
    best = project.weights(ending=".best")
    project.train(*BY_LOSS, "--restore", "--last_epoch", 1, "optim.learning_rate=5")
    assert_same(project.weights(ending=".best"), best)


def test_a_restore_logs_the_rate_of_an_unbroken_run(project):
    settings = ["checkpoint.every_steps=5", "checkpoint.keep=9"]
    project.train(*settings)
    shutil.rmtree(project.checkpoints()[-1])
    assert "LR 0.010" in project.train(*settings, "--restore")
    project.train(*settings, "--restore", 'evaluation.test_sets=["test"]')
    records = read_rows(project.folder / "run/metrics.jsonl")
    assert [record["learning_rate"] for record in records] == [0.02, 0.01, 0.01]


@pytest.mark.parametrize(
    ("name", "count"),
    [("SLURM_JOB_ID", "SLURM_RESTART_COUNT"), ("TORCHELASTIC_RUN_ID", "SLURM_RESTART_COUNT")],
)
@pytest.mark.slow
def test_a_restart_continues_only_what_its_own_job_began(project, monkeypatch, name, count):
    def attempt(job, restarts, *words, status=0):
        monkeypatch.setenv(name, job)
        monkeypatch.setenv(count, str(restarts))
        return project.train(*words, status=status)

    attempt("1", 0, "optim.epochs=1")
    assert "Continuing from" in attempt("1", 1)
    assert "already holds a run" in attempt("2", 1, status=2)
    for restarts in (0, 1):  # Another job, under the first one's name.
        assert "already holds a run" in attempt("1", restarts, status=2)
    assert "is now in" in attempt("3", 1, "--overwrite")
    assert "Continuing from" in attempt("3", 2, "--overwrite")
    assert "after epoch 1" in attempt("4", 1, "--restore", "--last_epoch", 1)
    assert "All 2 epochs are done" in attempt("4", 2, "--restore", "--last_epoch", 1)


def test_files_of_the_users_in_a_run_folder_are_left_alone_or_kept(project):
    run = project.folder / "run"
    write_text(run / "tokens.txt", "# Ours\na 0\nb 1\nc 2\n▁ 3\n")
    write_text(run / "lexicon.txt", "ab\t0.9\ta b\n")
    write_text(run / "metrics.jsonl", "Notes\n")
    project.config = write_text(run / "config.json", project.config.read_text(encoding="utf-8"))
    before = {path.name: content for path, content in contents(run).items()}
    spelling = [f"data.tokens={run}/tokens.txt", f"data.lexicon={run}/lexicon.txt"]
    assert "metrics.jsonl exists" in project.train(*spelling, status=2)
    project.train(*spelling, "--overwrite")
    project.train(*spelling, "--restore", "optim.epochs=3")
    kept = {path.name: content for path, content in contents(run / "set-aside").items()}
    left = {
        name: (run / name).read_bytes() for name in ("tokens.txt", "lexicon.txt", "config.json")
    }
    assert kept | left == before and list(kept) == ["metrics.jsonl"]
    assert project.evaluate()[0]["utterances"] == 5


def test_a_restore_never_spells_the_targets_in_another_way(project):
    run = project.folder / "run"
    for size in (7, 8):
        flags = ["--num_pieces", size, "--output", project.folder / str(size)]
        project.call("wordpieces", "--config", project.config, *flags)
    project.train(f"data.tokens={project.folder}/7/tokens.model", "optim.epochs=1")
    before = contents(run)
    advice = f"Set data.tokens to {run}/tokens.model"
    assert advice in project.train(
        "--restore", f"data.tokens={project.folder}/8/tokens.model", status=2
    )
    for change in (
        [f"data.tokens={run}/tokens.txt"],
        [f"data.tokens={run}/tokens.model", "data.prepend_wordsep=true"],
    ):
        output = project.train("--restore", *change, status=2)
        assert "spells targets in another way" in output and advice in output
    assert contents(run) == before
    project.train("--restore", f"data.tokens={run}/tokens.model")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_no_sequence_of_mishaps_loses_the_best_or_validates_on_trained_speech(
    project, seed, monkeypatch
):
    """A kill is an exception that nothing catches, at a step or at any file's renaming."""
    rng, corpus = random.Random(seed), project.own_corpus((40, 6, 1))
    spare = [
        row | {"speaker": f"s{n % 9}" if seed % 2 else ""}
        for n, row in enumerate(read_rows(corpus / "train.json"))
    ]
    rows = [spare.pop() for _ in range(14)]
    write_rows(corpus / "train.json", rows)
    if seed < 3:
        (corpus / "validation.json").unlink()
    trained, fuse = set(), [-1]

    def burning(function):
        def wrapped(*arguments):
            fuse[0] -= 1
            if fuse[0] == 0:
                raise Killed
            return function(*arguments)

        return wrapped

    step = Step.__call__

    def noting(self, batches, *arguments):
        trained.update(name for batch in batches for name in batch.ids)
        return step(self, batches, *arguments)

    monkeypatch.setattr(Step, "__call__", burning(noting))
    monkeypatch.setattr(os, "replace", burning(os.replace))
    monkeypatch.setattr(os, "rename", burning(os.rename))
    settings = [
        *BY_LOSS,
        "--resume",
        "data.holdout=0.25",
        "checkpoint.every_steps=2",
        "checkpoint.keep=6",
    ]
    project.train(*settings)
    run, epochs = project.folder / "run", 2
    for action in rng.sample(["train", "kill", "damage", "grow"] * 3, 12):
        if action == "grow":
            rows += [spare.pop() for _ in range(3)]
            rng.shuffle(rows)
            write_rows(corpus / "train.json", rows)
            if seed == 3:
                write_rows(
                    corpus / "validation.json",
                    [*read_rows(corpus / "validation.json"), spare.pop(0)],
                )
        if action == "damage":
            damage_newest(project)
        before = project.evaluate()[0]["loss"]
        epochs += 0 if action == "damage" else 1
        fuse[0] = rng.randint(1, 25) if action == "kill" else -1
        with contextlib.suppress(Killed):
            # Weights that are trained again after damage should mostly come out worse.
            rate = rng.choice([0, 2] if action == "damage" else [0.003, 0.03, 0.03])
            project.train(*settings, f"optim.epochs={epochs}", f"optim.learning_rate={rate}")
        fuse[0] = -1
        summary, scored = project.evaluate()
        assert summary["loss"] <= before, action
        assert scored and trained.isdisjoint(row["id"] for row in scored), action
    assert len(trained) > 8 and (run / "model.checkpoint.best").exists()
