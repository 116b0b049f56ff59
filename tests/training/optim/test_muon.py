import copy
import math

import pytest
import torch

from asr.criteria import CTC
from asr.training.optim.muon import orthogonalise
from tests.helpers import CONFORMER, RNN

MUON = [*CONFORMER, "optim.optimizer=muon", "optim.learning_rate=0.003", "optim.weight_decay=0.1"]
# AdamW makes a whole step of a gradient that is only rounding, as that of a key's bias is.
MUON += ["optim.epsilon=1e-3"]


def by_svd(matrix):
    """The iterations act on each singular value by itself."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


@pytest.mark.parametrize("shape", [(12, 40), (40, 12), (16, 16), (1, 9)])
def test_each_matrix_of_a_stack_is_orthogonalised_by_itself_at_any_scale(shape):
    torch.manual_seed(0)
    matrices = torch.randn(4, *shape) * torch.tensor([1e-7, 1, 1e6, 0])[:, None, None]
    found = orthogonalise(matrices, torch.float32)
    wanted = torch.stack([*map(by_svd, matrices[:3]), torch.zeros(shape)])
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)
    for dtype in (torch.bfloat16, torch.float16):
        assert (orthogonalise(matrices, dtype) - wanted).norm() < 0.1 * wanted.norm()


def test_updates_are_those_of_pytorchs_muon_and_adamw(assemble, monkeypatch):
    # PyTorch's iterates in bf16.
    monkeypatch.setattr(torch.optim._muon, "_zeropower_via_newtonschulz", lambda m, *_: by_svd(m))
    trainer, updates = assemble(*MUON, "optim.max_grad_norm=0.5")
    ours = trainer.system
    plain = copy.deepcopy(ours)
    matrices = {p for p in plain.model.layers.parameters() if p.dim() == 2}
    rest = [p for p in plain.parameters() if p not in matrices]
    groups = [
        {"params": [p for p in rest if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in rest if p.dim() == 1], "weight_decay": 0},
    ]
    optimizers = [
        torch.optim.Muon(list(matrices), 0.003, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, 0.003, (0.9, 0.98), 1e-3),
    ]
    assert len(matrices) == 16
    for number, (batch,) in enumerate(updates):
        trainer.step([batch], number, [])
        plain.seed_update(int(ours.dropout_seed))
        plain.zero_grad()
        plain(batch).losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_skipped_update_changes_no_weight_and_no_momentum(assemble, monkeypatch, precision):
    trainer, updates = assemble(*MUON, f"optim.precision={precision}")
    trainer.step(updates[0], 1, [])

    def state():
        return trainer.strategy.weights(), trainer.optimizer.state_dict()["muon_momentum"]

    before, loss = state(), CTC.loss
    monkeypatch.setattr(CTC, "loss", lambda *arguments: loss(*arguments) * math.inf)
    trainer.step(updates[1], 2, [])
    assert list(trainer.meter.take().skipped) == [2]
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert all(momentum.any() for momentum in before[1].values())


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [("ddp", 1), *(pytest.param(s, 2, marks=pytest.mark.slow) for s in ("ddp", "zero", "fsdp"))],
)
def test_a_restored_run_ends_with_the_same_bits(project, strategy, ranks):
    settings = [*MUON, f"distributed.strategy={strategy}", "optim.precision=bf16"]
    project.train(*settings, "checkpoint.every_steps=3", "checkpoint.keep=9", ranks=ranks)
    project.rewind("run", "again", 3)
    project.train(*settings, "--restore", run="again", ranks=ranks)
    project.assert_same_weights("run", "again")


@pytest.mark.slow
def test_a_run_passes_through_all_strategies_and_matches_one_rank(project):
    """Three ranks cut 16 rows unevenly, and own 16 matrices unevenly."""
    project.train(*MUON, "optim.epochs=3", run="one")
    for epochs, (strategy, ranks) in enumerate([("zero", 2), ("fsdp", 3), ("ddp", 3)], 1):
        leg = [f"optim.epochs={epochs}", f"distributed.strategy={strategy}", "--resume"]
        project.train(*MUON, *leg, ranks=ranks)
    project.assert_same_weights("run", "one", 1e-4)
    momenta = [
        torch.load(project.checkpoints(run)[-1] / "state.pt")["optimizer"]["muon_momentum"]
        for run in ("run", "one")
    ]
    torch.testing.assert_close(*momenta, rtol=0, atol=1e-4)


@pytest.mark.parametrize("strategy", ["zero", "fsdp"])
@pytest.mark.slow
def test_ranks_may_own_no_matrix_or_none_that_learns_yet(project, encoder, strategy):
    late = [*encoder[1], "model.unfreeze_after=3", *MUON[2:]]
    alone = 'optim.freeze=["*.attention","*.intermediate_dense","*.layers.1"]'
    project.train(*late, alone, run="one")
    project.train(*late, alone, f"distributed.strategy={strategy}", ranks=2)
    project.assert_same_weights("run", "one", 1e-4)
    state = torch.load(project.checkpoints()[-1] / "state.pt")["optimizer"]["muon_momentum"]
    assert [momentum.any() for momentum in state.values()] == [True]


def test_a_run_may_change_to_muon_and_back(project):
    for epochs, optimizer in enumerate(["adamw", "muon", "adamw"], 1):
        project.train(*MUON, f"optim.optimizer={optimizer}", f"optim.epochs={epochs}", "--resume")
    first, second, third = (epoch["validation"]["loss"] for epoch in project.epochs())
    assert first > second > third


def test_a_model_without_blocks_is_told_to_use_adamw(project):
    assert "Set it to adamw" in project.train(*RNN, "optim.optimizer=muon", status=2)
