"""Replayed steps, with `tools/graph_double.py` in the place of CUDA graphs, and on a GPU."""

import json

import pytest
import torch
from graph_double import PoolDouble, as_on_a_gpu

from asr.data.batching.batch import Batch
from asr.reporting import timing
from asr.support.native import gpu
from tests.helpers import CONFORMER, IN_CHUNKS, RNN, ROOT, save_encoder, save_published, write_text

CHANGING = [
    *CONFORMER,
    *("optim.epochs=6", "optim.schedule=cosine", "optim.step_size=null", "optim.warmup_steps=4"),
    *("optim.learning_rate=0.003", "optim.weight_decay=0.1", "optim.ema_decay=0.9"),
    *("model.dropout=0.2", "evaluation.every_epochs=3", "checkpoint.every_epochs=null"),
]
GRAPHS, EAGER = "optim.cuda_graphs=true", "optim.cuda_graphs=false"

# Its constructor runs in each rank before the step is built. In update 23 a batch is not finite.
PLUGIN = """
import math, sys
import torch
import asr
sys.path.append({tools!r})
import graph_double
from asr.data.batching import batch
from asr.training import replay, step


class Double(asr.Callback):
    def __init__(self):
        if torch.distributed.is_initialized():
            graph_double.as_on_a_gpu().pop_all()
            replay._BUCKET_BYTES = 4000
            batch.rounded_steps = lambda count: count + -count % 8

    def on_start(self, trainer):
        upload = trainer.step.upload

        def spoil(batch):
            if trainer.progress.updates == 22 and trainer.rank == 1:
                batch.inputs[0, 5] = math.nan
            return upload(batch)

        trainer.step.upload = spoil
"""


def on_two_ranks(project, *settings):
    """Train with graphs and without, and return the last checkpoint's state of each."""
    plugin = write_text(project.folder / "double.py", PLUGIN.format(tools=str(ROOT / "tools")))
    states = []
    for run, key in [("run", GRAPHS), ("eager", EAGER)]:
        callback = f'callbacks=["{plugin}:Double"]'
        output = project.train(*CHANGING, *settings, key, callback, ranks=2, run=run)
        assert output.count("was skipped") == 1 and "Update 23 was skipped" in output
        assert "without CUDA graphs" not in output
        state = torch.load(project.checkpoints(run)[-1] / "state.pt")
        assert state["progress"]["updates"] == 30
        del state["optimizer"]["loss_scaler"]
        states.append([state["weights"], state["optimizer"]])
    return states


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["optim.optimizer=adamw"],
        ["optim.optimizer=muon"],
        ["optim.optimizer=muon", "distributed.strategy=zero", "optim.max_seconds_per_rank=1.5"],
    ],
    ids=["adamw", "muon", "zero in micro-batches"],
)
def test_two_ranks_replay_thirty_updates_to_the_eager_bits(project, settings):
    torch.testing.assert_close(*on_two_ranks(project, *settings), rtol=0, atol=0)
    replayed, eager = (project.epochs(run)[-1] for run in ("run", "eager"))
    assert replayed["train"] == eager["train"]
    for rank in replayed["ranks"]:
        assert rank["replayed_share"] >= 80
        assert all(rank["phases"][phase]["mean_ms"] > 0 for phase in timing.PHASES)


@pytest.fixture
def double():
    with as_on_a_gpu():
        yield


def weights_after(assemble, *settings, updates=8, between=None, use_cuda=False):
    """Train on batches of one shape, with another number of utterances that count in some."""
    trainer, ((batch,), *_) = assemble(*settings, use_cuda=use_cuda)
    generator = torch.Generator().manual_seed(0)
    for update in range(1, updates + 1):
        batch = batch.map(torch.clone)
        batch.inputs += 0.01 * torch.randn(batch.inputs.shape, generator=generator)
        batch.lengths -= 2 * (batch.lengths == batch.lengths.min())
        batch.packed = trainer.system.pack(batch, rounded=True)
        batch.packed.fits[0] = batch.packed.weights[0] = update % 3 > 0
        if between:
            between(trainer, update)
        trainer.optimizer.set_rate(1 / update)
        trainer.step([batch.pin_memory() if use_cuda else batch], update, [])
    assert not trainer.meter.take().skipped
    return trainer, [trainer.strategy.weights(), trainer.optimizer.state_dict()["average"]]


def assert_replays_as_eager(assemble, *settings, replays=7, atol=0, **how):
    _, eager = weights_after(assemble, *settings, EAGER, **how)
    trainer, replayed = weights_after(assemble, *settings, GRAPHS, **how)
    torch.testing.assert_close(replayed, eager, rtol=0, atol=atol)
    assert trainer.timers.replayed_passes == replays
    return trainer


class AsNumber:
    """Stands in for a device scalar, and reaches each operation as a Python number."""

    def fill_(self, value):
        self.value = value

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        def number(value):
            return value.value if isinstance(value, cls) else value

        return function(*map(number, args), **{k: number(v) for k, v in (kwargs or {}).items()})

    def __rmul__(self, other):
        return other * self.value


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("scalar", ["_rate_factor", "_divisor", "_new_share", "dropout_seed"])
@pytest.mark.slow
def test_a_scalar_that_is_a_python_number_again_is_frozen(assemble, double, optimizer, scalar):
    def as_number(trainer, update):
        if update == 1 and scalar == "dropout_seed":
            del trainer.system.dropout_seed
            trainer.system.dropout_seed = AsNumber()
        elif update == 1:
            setattr(trainer.optimizer, scalar, AsNumber())

    settings = [*CHANGING, f"optim.optimizer={optimizer}", "optim.max_grad_norm=null"]
    with pytest.raises(AssertionError, match="Tensor-likes are not equal"):
        assert_replays_as_eager(assemble, *settings, between=as_number)


def pretrained(folder, family, **keys):
    save_encoder(folder / "encoder", family)
    keys = {"name": str(folder / "encoder"), "dropout": 0.1} | keys
    keys |= {"hidden_size": 16} if "head" in keys else {}
    return ["model_type=pretrained", f"model={json.dumps(keys)}", "optim.learning_rate=0.002"]


def published(folder, family):
    save_published(folder / "source", family)
    keys = {"name": str(folder / "source"), "head": "published", "frozen": False}
    settings = ["model_type=pretrained", f"model={json.dumps(keys)}", "optim.learning_rate=0.002"]
    return settings + ["criterion_type=tdt"] * (family == "TDT")


KINDS = {
    "tds with asg": lambda _: [
        "criterion_type=asg",
        'data.augment={"time_masks":0,"frequency_masks":0}',
    ],
    "transducer": lambda _: ["criterion_type=transducer", 'criterion={"ngram":2}'],
    "two views": lambda _: [*CHANGING, "data.augment.consistency_weight=0.2"],
    "fp16": lambda _: [*CHANGING, "optim.optimizer=muon", "optim.precision=fp16"],
    "depthwise": lambda _: [*CONFORMER, "model.depthwise_subsampling=true", "model.subsampling=4"],
    "one chunk size": lambda _: [*IN_CHUNKS, "model.chunk_seconds=[0.1,0.1]"],
    "wav2vec 2.0": lambda folder: pretrained(folder, "Wav2Vec2", frozen=False, head="blstm"),
    "whisper": lambda folder: pretrained(folder, "Whisper", lora_rank=2, head="conformer"),
    "w2v-bert": lambda folder: pretrained(folder, "Wav2Vec2Bert", frozen=False),
    "parakeet": lambda folder: published(folder, "TDT"),
    "granite": lambda folder: published(folder, "Granite"),
}


@pytest.mark.parametrize("use_cuda", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_step_replays_as_it_runs_eagerly(assemble, request, tmp_path, kind, use_cuda):
    if not use_cuda:
        request.getfixturevalue("double")
    # A GPU's libraries add some sums in another order each time.
    atol = {"fp16": 5e-3}.get(kind, 2e-4) if use_cuda else 0
    assert_replays_as_eager(assemble, *KINDS[kind](tmp_path), atol=atol, use_cuda=use_cuda)
    assert not gpu.fallbacks


def test_each_chunk_size_has_its_own_graphs(assemble, double):
    settings = [*IN_CHUNKS, "model.chunk_seconds=[0.1,0.12]", "model.full_context_share=0.3"]
    assert_replays_as_eager(assemble, *settings, updates=12, replays=12 - 3)


@pytest.mark.parametrize("use_cuda", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (lambda batch, features: float(batch.host_lengths.numpy().min() % 4), "differs from an"),
        (lambda batch, features: features.max().item(), "their capture failed"),
    ],
    ids=["a frozen number", "a read"],
)
def test_a_step_that_cannot_replay_falls_back_and_is_named(
    assemble, request, monkeypatch, extra, reason, use_cuda
):
    if not use_cuda:
        request.getfixturevalue("double")
    monkeypatch.setattr(
        Batch, "augment", lambda batch, x: x * (1 + extra(batch, x)) + extra(batch, x)
    )
    how = {"use_cuda": use_cuda, "atol": 2e-4 * use_cuda}
    trainer = assert_replays_as_eager(assemble, *CONFORMER, replays=0, **how)
    with trainer.timers.phase("train_total"):
        trainer.warm_up()
    (sentence,) = timing.fallbacks([trainer.timers.summary()])
    assert sentence.startswith("Slow path: steps run without CUDA graphs") and reason in sentence


def test_graphs_give_way_when_their_pool_has_no_room(assemble, double, monkeypatch):
    monkeypatch.setattr(PoolDouble, "reserve", lambda *_: False)
    assert_replays_as_eager(assemble, replays=0)
    assert "optim.max_seconds_per_rank" in gpu.fallbacks["cuda_graphs"]


@pytest.mark.parametrize(
    ("change", "replays"),
    [
        (lambda model: setattr(model.dropout, "rate", 0.5), 6),
        (lambda model: model.layers[0].requires_grad_(False), 5),
        (lambda model: model.dropout.eval(), 6),
        (lambda model: model.linear.register_forward_hook(lambda *call: 2 * call[-1]), 3),
        (lambda model: model.linear.bias.register_hook(torch.neg), 3),
    ],
    ids=["a rate", "freezing", "a mode", "a hook", "a hook on a weight"],
)
def test_what_a_callback_changes_in_the_model_takes_effect(assemble, double, change, replays):
    def between(trainer, update):
        if update == 5:
            change(trainer.system.model)

    assert_replays_as_eager(assemble, *CONFORMER, between=between, replays=replays)


def test_a_validation_drops_no_graph(assemble, double, encoder):
    def validate(trainer, update):
        if update % 2 == 0:
            trainer._validate()

    assert_replays_as_eager(assemble, *encoder[1], "optim.ema_decay=0.9", between=validate)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (RNN, "this model or criterion"),
        (['criterion={"use_pt":true}'], "this model or criterion"),
        (["distributed.activation_checkpointing=true"], "distributed.activation_checkpointing"),
    ],
)
def test_what_graphs_cannot_hold_runs_eagerly_and_is_named(project, double, settings, named):
    output = project.train(*settings, GRAPHS)
    assert f"without CUDA graphs, which do not work with {named}." in output
    assert project.epochs()[-1]["ranks"][0]["replayed_share"] == 0


@pytest.mark.parametrize("declares", [False, True])
def test_a_users_model_replays_only_if_its_own_class_says_so(assemble, double, tmp_path, declares):
    body = "replayable = True" if declares else "pass"
    source = f"from asr.models import Conformer\nclass Mine(Conformer): {body}"
    model = [f"model_type={write_text(tmp_path / f'mine{declares}.py', source)}:Mine", CONFORMER[1]]
    assert_replays_as_eager(assemble, *model, replays=7 * declares)


@pytest.mark.parametrize("where", ["double", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "settings",
    [["criterion_type=rnnt", "criterion.predictor=stateless"], ["criterion_type=tdt"]],
    ids=["rnnt", "tdt"],
)
def test_a_transducer_replays_as_it_runs_eagerly(assemble, request, settings, where):
    if where == "double":
        request.getfixturevalue("double")
    settings = [*CHANGING, *settings, "criterion.width=16", "criterion.ctc_weight=0.3"]
    how = {"atol": 1e-4, "use_cuda": True} if where == "gpu" else {}
    assert_replays_as_eager(assemble, *settings, updates=4, replays=3, **how)
