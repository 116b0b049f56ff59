import json
import os
import shutil

import pytest
import torch

from asr.runs.checkpoints import FORMAT_VERSION
from asr.runs.folder import RunFolder
from tests.helpers import ROOT, contents, read_rows

OFTEN = ["checkpoint.every_steps=2", "checkpoint.keep=99", "log.every_steps=3"]


def records(project, run):
    keys = ("event", "epoch", "updates", "train", "validation", "learning_rate")
    return [{k: r.get(k) for k in keys} for r in read_rows(project.folder / run / "metrics.jsonl")]


@pytest.mark.parametrize(
    ("step", "precision"), [(0, "fp32"), (2, "fp32"), (5, "fp32"), (8, "fp16")]
)
def test_a_restored_run_has_the_bits_and_records_of_an_unbroken_one(project, step, precision):
    settings = [*OFTEN, "criterion_type=asg", f"optim.precision={precision}"]
    project.train(*settings)
    project.rewind("run", "again", step)
    project.train(*settings, "--restore", run="again")
    project.assert_same_weights("run", "again")
    torch.testing.assert_close(
        *(project.weights(r, ".best") for r in ("run", "again")), rtol=0, atol=0
    )
    assert records(project, "again") == records(project, "run")


@pytest.mark.slow
def test_three_ranks_restore_bit_for_bit(project):
    project.train(*OFTEN, ranks=3)
    project.rewind("run", "again", 4)
    project.train(*OFTEN, "--restore", run="again", ranks=3)
    project.assert_same_weights("run", "again")


def test_a_run_is_never_overwritten_unasked_nor_lost_when_asked(project):
    assert "no checkpoint to restore" in project.train("--restore", status=2)
    project.train("--resume")
    before = project.weights()
    assert "already holds a run" in project.train(status=2)
    assert "All 2 epochs are done" in project.train("--resume")
    project.train("--overwrite", "seed=1", "optim.epochs=1")
    assert len(project.epochs()) == 1
    torch.testing.assert_close(project.weights("run/set-aside/overwritten-1"), before)
    project.train("--restore", "optim.epochs=3", run="run/set-aside/overwritten-1")


def test_checkpoints_follow_their_intervals_and_keep(project):
    def steps(run):
        return [int(path.name.rpartition("-")[2]) for path in project.checkpoints(run)]

    frozen = ["optim.learning_rate=0", "optim.epochs=5", "checkpoint.keep=99"]
    project.train(*frozen, "checkpoint.every_epochs=3", run="epochs")
    assert steps("epochs") == [0, 5, 15, 25]  # The start, the only best, the third and the last.
    project.train("checkpoint.every_minutes=1e-9", "checkpoint.keep=4", run="minutes")
    assert steps("minutes") == [8, 9, 10, 10]


def test_last_epoch_takes_that_epochs_checkpoint_or_says_that_it_cannot(project):
    project.train("optim.epochs=4", run="run")
    for name in ("kept", "gone", "ahead"):
        shutil.copytree(project.folder / "run", project.folder / name)
    output = project.train("optim.epochs=4", "--restore", "--last_epoch", 2, run="kept")
    assert "from its checkpoint" in output and records(project, "kept") == records(project, "run")
    project.assert_same_weights("run", "kept")
    assert len(list((project.folder / "kept/set-aside/rewound-1").iterdir())) == 2

    output = project.train("--restore", "--last_epoch", 1, run="gone")
    assert "last weights" in output and "Epoch 2 complete. nUpdates 10" in output
    assert [(e["epoch"], e["learning_rate"]) for e in project.epochs("gone")] == [
        (1, 0.02),
        (2, 0.01),
    ]
    ahead = ["optim.epochs=8", "--restore", "--last_epoch", 7]
    before = contents(project.folder / "ahead")
    assert "has 4 complete epochs" in project.train(*ahead, run="ahead", status=2)
    assert contents(project.folder / "ahead") == before
    shutil.rmtree(project.folder / "ahead/checkpoints")  # Weights alone take any epoch.
    project.train(*ahead, run="ahead")
    assert project.epochs("ahead")[-1]["learning_rate"] == 0.02 / 2**7


def test_a_changed_config_is_shown_and_a_meaningless_one_refused(project):
    project.train()
    (project.folder / "tokens").write_text("b\na\nc\n▁\n", encoding="utf-8")
    for change, message in [
        ("model.tds_groups.0.channels=3", "another shape"),
        ("model.tds_groups.0.stride=1", "another shape"),
        ("criterion_type=asg", 'criterion_type: "ctc" -> "asg"'),
        (f"data.tokens={project.folder}/tokens", "The tokens differ"),
    ]:
        assert message in project.train("--restore", change, status=2)
    evaluate = ["evaluate", "--checkpoint_path", project.folder / "run", "--override"]
    assert "another shape" in project.call(*evaluate, "model.kernel_size=5", status=2)
    output = project.train(
        "--restore", "optim.epochs=3", "optim.learning_rate=0.4", "model.dropout=0"
    )
    assert "optim.learning_rate: 0.02 -> 0.4" in output and "LR 0.100" in output


def test_other_batches_start_the_unfinished_epoch_again(project):
    project.train(*OFTEN)
    project.rewind("run", "again", 8)
    assert "starts again" in project.train(*OFTEN, "--restore", "optim.batch_size=6", run="again")
    assert [epoch["train"]["utterances"] for epoch in project.epochs("again")] == [17, 17]


@pytest.mark.parametrize("damage", ["cut", "flip", "manifest"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(project, damage):
    project.train()
    shutil.copytree(project.folder / "run", project.folder / "again")
    newest = project.checkpoints("again")[-1]
    content = bytearray((newest / "state.pt").read_bytes())
    content[len(content) // 2] ^= damage == "flip"
    (newest / "state.pt").write_bytes(content[: 999 if damage == "cut" else None])
    if damage == "manifest":
        (newest / "manifest.json").unlink()
    (project.folder / "again/model.checkpoint").write_bytes(b"")
    output = project.train("--restore", run="again")
    assert f"{newest} is damaged" in output and "Epoch 2 started" in output
    project.assert_same_weights("run", "again")


def test_a_later_format_is_refused_and_left_alone(project):
    project.train()
    manifest = project.checkpoints()[-1] / "manifest.json"
    manifest.write_text(json.dumps({"version": FORMAT_VERSION + 1}), encoding="utf-8")
    assert "Upgrade" in project.train("--restore", status=2) and manifest.exists()


def test_loading_weights_runs_no_code(project):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(project.folder / "ran"),)

    (project.folder / "run").mkdir()
    torch.save({"weight": Trap()}, project.folder / "run/model.checkpoint")
    assert "never loaded" in project.train("--restore", status=2)
    assert not (project.folder / "ran").exists()


@pytest.mark.slow
def test_two_runs_cannot_write_to_one_folder(project):
    with RunFolder(project.folder / "run").locked():
        assert (
            f"Another run is writing to {project.folder}/run (process {os.getpid()}"
            in project.train(status=2)
        )


def test_a_run_folder_of_format_1_continues_and_evaluates(project):
    folder = shutil.copytree(ROOT / "tests/fixtures/run-format-1", project.folder / "run")
    saved = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    overrides = [f"model={json.dumps(saved['model'])}", "criterion_type=asg"]
    assert "1 epochs and 7 updates are done" in project.train("--restore", *overrides)
    assert [(e["updates"], e["train"]["utterances"]) for e in project.epochs()] == [
        (5, 17),
        (10, 17),
    ]
    assert "test: Loss" in project.call("evaluate", "--checkpoint_path", folder, "--split", "test")


def test_one_with_adamw_pieces_and_an_ngram_transcribes_and_continues(project, corpus):
    folder = shutil.copytree(ROOT / "tests/fixtures/run-format-1-adamw", project.folder / "run")
    project.call("transcribe", "--checkpoint_path", folder, "--beam", corpus / "test0.wav")
    project.config = folder / "config.json"
    settings = [f"data.data_path={corpus}", "optim.max_steps=10"]
    assert "1 epochs and 7 updates are done" in project.train("--restore", *settings)
    steps = torch.load(project.checkpoints()[-1] / "state.pt")["optimizer"]["steps"]
    assert set(steps.values()) == {10} and project.epochs()[-1]["train"]["utterances"] == 17
