import json
import os
import sys
from unittest import mock

import pytest

from asr.reporting import trackers
from tests.helpers import read_rows

SETTINGS = ["log.every_steps=2", "checkpoint.every_steps=3", "checkpoint.keep=9"]


def test_tensorboard_gives_back_the_metrics_file_across_a_resume(project):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    project.train(*SETTINGS, "log.tensorboard=true", run="cut")
    project.rewind("cut", "run", 6)
    project.train(*SETTINGS, "log.tensorboard=true", "optim.epochs=3", "--restore")
    events = reader.EventAccumulator(str(project.folder / "run/tensorboard")).Reload()
    records = read_rows(project.folder / "run/metrics.jsonl")
    for tag, event, part, key in [
        ("step/loss", "step", "train", "loss"),
        ("train/cer", "epoch", "train", "cer"),
        ("validation/wer", "epoch", "validation", "wer"),
        ("timing_ms/bwd", "epoch", "timing_ms", "bwd"),
    ]:
        wanted = [
            (r["updates"], pytest.approx(r[part][key])) for r in records if r["event"] == event
        ]
        assert len(wanted) >= 3 and [(e.step, e.value) for e in events.Scalars(tag)] == wanted
    samples = events.Tensors("samples/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert f"reference: {records[-1]['samples'][0]['reference']}" in samples


def history(path):
    """The rows in a file of the client's, which is a LevelDB log of its protocol's records."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending, rows = path.read_bytes(), 7, b"", []
    while at + 7 <= len(content):
        if (left := 2**15 - at % 2**15) < 7:
            at += left
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            items, pending = Record.FromString(pending).history.item, b""
            rows.append({i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items})
    return [row for row in rows if row]


@pytest.mark.slow
def test_the_wandb_client_gets_each_record_once_under_one_run(project):
    pytest.importorskip("wandb")
    homes = dict.fromkeys(
        ["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(project.folder)
    )

    def train(*words, run):
        with project.started(
            *SETTINGS, "log.wandb=test", *words, run=run, env=homes | {"WANDB_MODE": "offline"}
        ) as job:
            assert job.wait(240) == 0 and "failed" not in job.output(), job.output()

    train(run="cut")
    project.rewind("cut", "run", 6)
    train("optim.epochs=3", "--restore", run="run")
    files = sorted((project.folder / "run/wandb").glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    rows = [row for path in files for row in history(path) if "validation/cer" in row]
    wanted = [(epoch["updates"], epoch["validation"]["cer"]) for epoch in project.epochs()]
    assert [(row["updates"], row["validation/cer"]) for row in rows] == wanted
    assert all(row["samples.nrows"] == 3 for row in rows)


def test_trackers_that_fail_or_hang_do_not_stop_training(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    reading, writing = os.pipe()
    monkeypatch.setattr(trackers.TensorBoard, "mirror", lambda *_: os.read(reading, 1))
    monkeypatch.setattr(trackers, "_CLOSING_SECONDS", 0.5)
    output = project.train("log.tensorboard=true", "log.wandb=test")
    os.close(writing)
    assert "training goes on without it: log.wandb needs the wandb extra" in output
    assert "TensorBoard did not finish in time" in output and len(project.epochs()) == 2


def test_wandbs_login_gets_its_timeout(project, monkeypatch):
    wandb, seen = pytest.importorskip("wandb"), []

    def init(**_):
        wandb.teardown()
        seen.append(wandb.setup().settings.login_timeout)
        raise RuntimeError("this test goes no further")

    monkeypatch.setattr(wandb, "init", init)
    with mock.patch.dict(os.environ, WANDB_MODE="offline"):
        project.train("log.wandb=test", "optim.max_steps=1")
    assert seen == [1]
