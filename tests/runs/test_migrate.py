"""Stored runs reach today's form in memory, with nothing lost and nothing written."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from asr.runs import checkpoints, migrate, tuned
from asr.runs.run import Run, load_config
from asr.tasks.building import build_task
from tests.helpers import ROOT, contents, read_json, skip_without_class

FIXTURES = ROOT / "tests/fixtures"
RUNS = sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.rglob("checkpoints"))


@pytest.mark.parametrize("name", RUNS)
def test_every_stored_tensor_finds_its_parameter_and_the_folder_stays_as_it_was(name, monkeypatch):
    monkeypatch.chdir(FIXTURES / name)  # A run's own task is in a module beside it.
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    if read_json(FIXTURES / name / "config.json")["model_type"] == "pretrained":
        pytest.importorskip("transformers")
    if name == "published-transducer-1":
        skip_without_class("ParakeetForTDT")
    before = contents(FIXTURES / name)
    run = Run.open(FIXTURES / name, trust_code=True)
    (checkpoint, *_) = checkpoints.newest_first(run.folder)
    stored, state = torch.load(checkpoint / "state.pt"), checkpoints.load(checkpoint)
    task = run.task(state["weights"], checkpoint)
    shapes = {name: weight.shape for name, weight in task.named_parameters()}
    for slot, values in state["optimizer"].items():
        if isinstance(values, dict):
            assert len(values) == len(stored["optimizer"][slot]) and values.keys() <= shapes.keys()
            assert all(getattr(v, "shape", shapes[k]) == shapes[k] for k, v in values.items())
    assert checkpoints.config_of(state) == load_config(run.folder.config)
    assert contents(FIXTURES / name) == before


def test_the_layers_names_keep_the_order_that_stored_fingerprints_have():
    run = Run.open(FIXTURES / "run-streaming-1")
    numbered = torch.load(run.folder.weights(best=True))
    assert any(".first.4." in name for name in numbered)
    as_stored = SimpleNamespace(named_parameters=numbered.items)
    assert tuned.parameter_hash(run.task(*run.weights())) == tuned.parameter_hash(as_stored)


def test_stored_patterns_name_the_same_layers_and_a_users_own_layers_keep_their_numbers():
    stored = read_json(FIXTURES / "run-streaming-1/config.json")
    stored["optim"] |= {"freeze": ["*.first.1", "layers.0"], "rate_ratios": {"*.output.2.*": 2}}
    optim = migrate.config(stored, "")["optim"]
    assert optim["freeze"] == ["*.first.intermediate", "layers.0"]
    assert optim["rate_ratios"] == {"*.output.linear.*": 2}
    block = {"model.inner.convolution.gated.0.weight": 1, "model.inner.first.1.bias": 2}
    renamed = migrate.weights(block | {"model.first.0.weight": 3})
    assert list(renamed)[1:] == ["model.inner.first.intermediate.bias", "model.first.0.weight"]


def test_a_config_of_a_later_release_asks_for_an_upgrade(project):
    run = shutil.copytree(FIXTURES / "run-streaming-1", project.folder / "run")
    (run / "config.json").write_bytes(b'{"version": 3, "data": {}, "optim": {}}')
    assert "Upgrade asr-trainer" in project.call("evaluate", "--checkpoint_path", run, status=2)


def test_a_restore_rewrites_the_weights_under_their_names(project, corpus):
    run = shutil.copytree(FIXTURES / "run-streaming-1", project.folder / "run")
    project.config = run / "config.json"
    project.train("--restore", f"data.data_path={corpus}")
    opened = Run.open(run)
    model = build_task(opened.config, opened.tokenizer).model
    for best in (False, True):
        model.load_state_dict(torch.load(opened.folder.weights(best=best)))
    assert read_json(opened.folder.config)["version"] == 2
    assert "Epoch 2 complete" in project.train(
        "--restore", f"data.data_path={corpus}", "optim.epochs=2"
    )
