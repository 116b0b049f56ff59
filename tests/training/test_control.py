"""Budgets, intervals, optimisers, schedules, early stopping and the final test."""

import copy
import json
import math

import pytest
import torch

from asr.config import OptimConfig
from asr.runs.progress import Progress
from asr.training.optim.optimizer import rate_factor
from tests.helpers import CONFORMER, EXAMPLES, read_rows

ADAM = ["optim.optimizer=adamw", "optim.learning_rate=0.003", "optim.ema_decay=0.5"]
ADAM += ["optim.schedule=cosine", "optim.warmup_steps=2", "optim.epsilon=1e-4"]


def records(project, run="run"):
    return read_rows(project.folder / run / "metrics.jsonl")


def scripted(project, *values):
    """Overrides for a monitored metric that gives these values in turn."""
    path = project.folder / "scripted.py"
    path.write_text(
        f"values = iter({list(values)})\ndef metric(a, b):\n    return next(values)\n",
        encoding="utf-8",
    )
    return [f"evaluation.metrics.mine={path}:metric", "evaluation.monitor=mine"]


def factors(updates=20, **settings):
    config = OptimConfig(**{"batch_size": 1, "learning_rate": 1, "epochs": 4} | settings)
    return [rate_factor(config, Progress(n // 5, n % 5, n), 5) for n in range(updates)]


def test_the_schedules_have_their_shapes():
    assert factors(step_size=2, gamma=0.1) == [1] * 10 + [0.1] * 10
    rising = [0.25, 0.5, 0.75, 1]
    assert factors(schedule="linear", warmup_steps=4) == rising + [1 - n / 16 for n in range(16)]
    short = factors(schedule="linear", warmup_steps=50, max_warmup_share=0.2)
    assert short == factors(schedule="linear", warmup_steps=4, max_warmup_share=0.5)
    assert short == factors(schedule="linear", warmup_steps=4)
    falling = [0.1 + 0.45 * (1 + math.cos(math.pi * n / 8)) for n in range(8)]
    cosine = factors(12, schedule="cosine", warmup_steps=4, max_steps=12, min_rate_ratio=0.1)
    assert cosine == pytest.approx(rising + falling)


def test_the_plateau_schedule_cuts_when_the_monitor_stalls(project):
    settings = ["optim.schedule=plateau", "optim.plateau_patience=2", "optim.epochs=7"]
    project.train(*settings, *scripted(project, 5, 6, 6, 4, 4, 4, 4))
    assert [epoch["learning_rate"] for epoch in project.epochs()] == [0.02] * 3 + [0.01] * 3 + [
        0.005
    ]


def test_adamw_and_the_moving_average_are_pytorchs(assemble):
    trainer, updates = assemble(*ADAM, "model.dropout=0", "optim.weight_decay=0.3")
    plain = copy.deepcopy(trainer.system)
    average, matrices = copy.deepcopy(plain), [p for p in plain.parameters() if p.dim() > 1]
    groups = [{"params": matrices, "weight_decay": 0.3}]
    groups.append({"params": [p for p in plain.parameters() if p.dim() == 1], "weight_decay": 0})
    optimizer = torch.optim.AdamW(groups, 0.003, (0.9, 0.98), 1e-4)
    for number, (batch,) in enumerate(updates, 8):
        trainer.step([batch], number, [])
        optimizer.zero_grad()
        plain(batch).losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 5)
        optimizer.step()
        for mean, now in zip(average.parameters(), plain.parameters()):
            mean.data.lerp_(now, 1 - min(0.5, number / (number + 9)))
    with trainer.optimizer.averaged():
        torch.testing.assert_close(trainer.system.state_dict(), average.state_dict())
    torch.testing.assert_close(trainer.system.state_dict(), plain.state_dict())


@pytest.mark.parametrize("strategy", ["zero", "fsdp"])
@pytest.mark.slow
def test_adamw_and_its_average_continue_on_other_ranks(project, strategy):
    settings = [*ADAM, *CONFORMER, "model.dropout=0", "criterion_type=transducer"]
    settings += ['criterion={"blank":"optional","ngram":2}', "checkpoint.every_steps=3"]
    settings += ["checkpoint.keep=9", "evaluation.every_epochs=2"]
    project.train(*settings, run="whole")
    project.train(*settings, f"distributed.strategy={strategy}", run="shared", ranks=2)
    project.rewind("shared", "continued", 6)
    project.train(*settings, "--restore", run="continued")
    for ending in ("", ".best"):
        for run in ("shared", "continued"):
            found, wanted = project.weights(run, ending), project.weights("whole", ending)
            torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)


def test_a_budget_in_steps_validates_at_its_end_and_can_be_raised(project):
    settings = [*ADAM[:3], "evaluation.every_steps=3", "evaluation.every_epochs=null"]
    settings += ["optim.epochs=null", "log.every_steps=4"]
    project.train(*settings, "optim.max_steps=11", run="whole")
    whole = records(project, "whole")
    assert [
        (record["event"], record["updates"], bool(record.get("validation"))) for record in whole
    ] == [
        ("validation", 3, True),
        ("step", 4, False),
        ("epoch", 5, False),
        ("validation", 6, True),
        ("step", 8, False),
        ("validation", 9, True),
        ("epoch", 10, False),
        ("validation", 11, True),
    ]
    assert "All 6 updates are done.\n" in project.train(*settings, "optim.max_steps=6")
    assert "Raise optim.max_steps" in project.train(*settings, "optim.max_steps=6", "--restore")
    project.train(*settings, "optim.max_steps=11", "--restore")
    project.assert_same_weights("whole", "run")
    assert [r.get("validation") for r in records(project)] == [
        r.get("validation") for r in records(project, "whole")
    ]


def test_a_run_killed_between_a_save_and_its_validation_still_validates(project):
    settings = ["evaluation.every_steps=2", "checkpoint.every_steps=2", "checkpoint.keep=20"]
    project.train(*settings, run="whole")
    project.rewind("whole", "run", 2)
    assert project.checkpoints()[-1].name.endswith("2-validated")
    project.checkpoints()[-1].rename(project.folder / "gone")
    project.train(*settings, "--restore")
    assert [r["validation"] for r in records(project)] == [
        r["validation"] for r in records(project, "whole")
    ]


def test_intervals_in_epochs_and_the_evaluations_batches(project):
    output = project.train(
        "optim.epochs=5",
        "evaluation.every_epochs=2",
        "log.every_epochs=4",
        "evaluation.batch_size=1",
        "evaluation.max_batches=3",
        'evaluation.validation_sets=["validation","test"]',
    )
    scored = [
        epoch["validation"] and epoch["validation"]["utterances"] for epoch in project.epochs()
    ]
    assert scored == [None, 3, None, 3, 3]
    assert project.epochs()[-1]["other_validation"]["test"]["utterances"] == 3
    assert [f"Epoch {n} complete" in output for n in range(1, 6)] == [False] * 3 + [True] * 2
    assert output.count("Validation on test: ") == 2


@pytest.mark.parametrize(("direction", "best"), [("min", 2), ("max", 3)])
def test_the_monitor_and_its_direction_choose_the_best_weights(project, direction, best):
    settings = ["optim.epochs=4", "checkpoint.keep=9", f"evaluation.direction={direction}"]
    project.train(*settings, *scripted(project, 5, 1, 9, 4))
    weights = torch.load(project.checkpoints()[best] / "state.pt")["weights"]
    torch.testing.assert_close(project.weights(ending=".best"), weights, rtol=0, atol=0)


def test_a_changed_monitor_is_not_compared_with_the_old_ones_best(project):
    project.train(*scripted(project, -1, -2), "optim.learning_rate=0.002")
    project.train(
        "evaluation.monitor=loss", "optim.epochs=3", "optim.learning_rate=0.002", "--restore"
    )
    assert project.epochs()[-1]["is_best"]


def test_early_stopping_a_callback_and_the_final_test_on_two_ranks(project):
    (project.folder / "spy.py").write_text(
        "import asr\n"
        "class Spy(asr.Callback):\n"
        "    def __init__(self, folder):\n"
        "        self.folder = folder\n"
        "    def on_epoch_end(self, trainer, result):\n"
        "        print(result.epoch, file=open(f'{self.folder}/rank{trainer.rank}', 'a'))\n",
        encoding="utf-8",
    )
    spy = {"type": f"{project.folder}/spy.py:Spy", "options": {"folder": str(project.folder)}}
    settings = ["optim.epochs=9", "early_stopping.patience=2", "early_stopping.min_epochs=5"]
    settings += ["evaluation.test_sets=test", f"callbacks={json.dumps([spy])}"]
    settings += scripted(project, 5, 1, 2, 2, 2, 0)
    assert "Stopping early: 3 validations" in project.train(*settings, ranks=2)
    assert [(project.folder / f"rank{n}").read_text(encoding="utf-8").split() for n in (0, 1)] == [
        list("12345")
    ] * 2
    final, run = records(project)[-1], project.folder / "run"
    saved = (run / "eval/test/hypotheses.jsonl").read_text(encoding="utf-8")
    project.call("evaluate", "--checkpoint_path", run, "--split", "test")
    assert (run / "eval/test/hypotheses.jsonl").read_text(encoding="utf-8") == saved
    summary = json.loads((run / "eval/test/summary.json").read_text(encoding="utf-8"))
    assert final["test"]["test"]["loss"] == pytest.approx(summary["loss"], rel=1e-5)

    project.train(*settings, "--restore")
    assert [record["event"] for record in records(project)] == ["epoch"] * 5 + ["test"]


def test_one_rank_may_end_the_run_for_all(project):
    (project.folder / "ender.py").write_text(
        "import asr\n"
        "class Ender(asr.Callback):\n"
        "    def after_step(self, trainer):\n"
        "        if trainer.rank == 1 and trainer.progress.updates == 2:\n"
        "            trainer.request_finish()\n",
        encoding="utf-8",
    )
    project.train(f'callbacks=["{project.folder}/ender.py:Ender"]', ranks=2)
    assert [(record["event"], record["updates"]) for record in records(project)] == [
        ("validation", 3)
    ]


def test_the_example_plug_ins_train_and_are_never_imported_unasked(project, corpus):
    path = project.folder / "theirs.py"
    examples = EXAMPLES.read_text(encoding="utf-8")
    path.write_text(
        f"{examples}\nopen({str(project.folder / 'ran')!r}, 'w').close()\n",
        encoding="utf-8",
    )
    output = project.train(
        f"model_type={path}:ConvNet",
        'model={"width":8,"depth":1}',
        f"criterion_type={path}:SmoothedCTC",
        f"evaluation.metrics.right={path}:SentenceAccuracy",
        f'callbacks=[{{"type":"{path}:GoodEnough","options":{{"wer":1000}}}}]',
    )
    assert "Good enough after 5 updates" in output and "Metrics on validation: right" in output
    run = project.folder / "run"
    config = (run / "config.json").read_text(encoding="utf-8")
    (run / "config.json").write_text(config.replace("theirs.py", "unseen.py"), encoding="utf-8")
    path.rename(project.folder / "unseen.py")
    (project.folder / "ran").unlink()
    wav = corpus / "test0.wav"
    for command, *words in [["evaluate"], ["transcribe", wav], ["align", wav], ["export"]]:
        assert "--trust_code" in project.call(command, "--checkpoint_path", run, *words, status=2)
    project.call("report", run, "--output", project.folder / "report.html")
    project.train("--init_from", run, run="other")
    assert not (project.folder / "ran").exists()
    assert "right: " in project.call("evaluate", "--checkpoint_path", run, "--trust_code")
    assert (project.folder / "ran").exists()


def test_a_dataset_module_is_trusted_only_where_this_user_trained_with_it(project):
    project.train(project.module("pass"), "optim.epochs=1")
    project.call("evaluate", "--checkpoint_path", project.folder / "run")
    moved = (project.folder / "run").rename(project.folder / "moved")
    assert "mine.py" in project.call("evaluate", "--checkpoint_path", moved, status=2)
    project.call("evaluate", "--checkpoint_path", moved, "--override", "data.dataset=manifest")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (f"model_type={EXAMPLES}:ConvNet", "does not take these keys"),
        (f"model_type={EXAMPLES}:Convnet", "Did you mean ConvNet"),
        (f"criterion_type={EXAMPLES}:ConvNet", "must be a subclass of Criterion"),
        ('callbacks=["nowhere:Thing"]', "callbacks.0: nowhere cannot be imported"),
        ("evaluation.monitor=wre", "monitor wre is no score"),
        ("evaluation.test_sets=nothing", "nothing"),
        ("optim.freeze=tds.9", "tds.9 matches no parameter"),
        ("optim.freeze=*", "no parameter to train"),
        ("model_type=tds2d_transducer", "tds2d_transducer model is not supported"),
        ("criterion_type=transducer criterion.transitions=a.bin", "graph file is not supported"),
    ],
)
def test_wrong_settings_fail_before_the_first_step(project, setting, message):
    assert message in project.train(*setting.split(), status=2)
    assert not project.checkpoints()
