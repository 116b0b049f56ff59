"""A frozen encoder is stored once."""

import shutil

import pytest
import torch

import asr
from asr.runs import migrate
from tests.helpers import ROOT, contents, read_json


def encoder_names(weights):
    return [name for name in weights if "encoder." in name]


def test_only_one_file_holds_it_and_the_run_continues_exactly(project, encoder):
    source, settings = encoder
    project.train(*settings, "optim.epochs=3", "optim.ema_decay=0.9", run="whole")
    project.train(*settings, "optim.ema_decay=0.9")
    shutil.rmtree(source)
    project.train(*settings, "optim.epochs=3", "optim.ema_decay=0.9", "--restore")
    project.assert_same_weights("run", "whole")
    run = project.folder / "run"
    assert encoder_names(torch.load(run / "encoder.checkpoint"))
    others = [torch.load(path) for path in run.glob("model.checkpoint*")]
    for path in project.checkpoints():
        assert read_json(path / "manifest.json")["version"] == 3
        others += [torch.load(path / "state.pt")[key] for key in ("weights", "best_weights")]
    assert len(others) == 8 and not any(map(encoder_names, others))


def test_what_learns_after_all_is_stored_and_the_best_keeps_the_first_encoder(project, encoder):
    project.train(*encoder[1])
    first, best = project.weights(), project.weights(ending=".best")
    wild = ["model.frozen=false", "optim.learning_rate=5", "evaluation.monitor=loss"]
    project.train(*encoder[1], *wild, "optim.epochs=3", "--restore")
    last = project.weights()
    changed = [name for name in encoder_names(first) if not first[name].equal(last[name])]
    state = torch.load(project.checkpoints()[-1] / "state.pt")
    assert changed and sorted(changed) == sorted(encoder_names(state["weights"]))
    torch.testing.assert_close(project.weights(ending=".best"), best, rtol=0, atol=0)


def test_an_average_and_an_overwritten_run_stay_whole(project, encoder, corpus):
    project.train(*encoder[1])
    run, path = project.folder / "run", corpus / "test0.wav"
    before = asr.Recognizer.load(run).transcribe(path)
    project.call("average", "--checkpoint_path", run, "--output", project.folder / "mean")
    project.train("--overwrite")
    assert not (run / "encoder.checkpoint").exists()
    assert asr.Recognizer.load(run / "set-aside/overwritten-1").transcribe(path) == before
    assert project.evaluate(run="mean")[0]["utterances"] == 5
    assert not encoder_names(torch.load(project.folder / "mean/model.checkpoint"))


@pytest.mark.parametrize("damage", ["missing", "cut", "flipped"])
def test_a_lost_encoder_costs_no_checkpoint_and_the_advice_mends_it(project, encoder, damage):
    project.train(*encoder[1])
    run = project.folder / "run"
    path = run / "encoder.checkpoint"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink()
    if damage != "missing":
        path.write_bytes(content[:999] if damage == "cut" else content)
    before = contents(run / "checkpoints")
    assert "optim.max_steps=1" in project.train(*encoder[1], "--restore", status=2)
    assert contents(run / "checkpoints") == before
    if damage != "flipped":
        assert "encoder.checkpoint" in project.call("evaluate", "--checkpoint_path", run, status=2)
    project.train(*encoder[1], "optim.max_steps=1", run="new")
    shutil.copy(project.folder / "new/encoder.checkpoint", path)
    assert "Epoch 3 complete" in project.train(*encoder[1], "optim.epochs=3", "--restore")


@pytest.mark.parametrize(("name", "version"), [("run-pretrained-1", 1), ("run-encoder-2", 2)])
def test_a_stored_run_continues_in_its_own_layout(project, corpus, name, version):
    """Commit 24a6322 wrote the first, whose `model.checkpoint` holds the encoder."""
    pytest.importorskip("transformers")
    run = shutil.copytree(ROOT / "tests/fixtures" / name, project.folder / "run")
    project.config, before = (
        ROOT / "tests/fixtures" / name / "config.json",
        migrate.weights(project.weights()),
    )
    project.train("--restore", f"data.data_path={corpus}", "optim.epochs=2")
    assert read_json(project.checkpoints()[-1] / "manifest.json")["version"] == 3
    assert bool(encoder_names(torch.load(run / "model.checkpoint"))) == (version == 1)
    after = project.weights()
    assert [name for name in before if before[name].equal(after[name])] == encoder_names(before)
