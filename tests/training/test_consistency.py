"""Two views of each utterance, and self-conditioning."""

import pytest
import torch
import torch.nn.functional as F

from asr.data.features.augment import apply_masks
from asr.models import Conformer
from asr.tasks.frames import consistency_loss
from tests.helpers import CONFORMER, assert_export_matches

TWO_VIEWS = "data.augment.consistency_weight=0.2"


def test_the_term_is_the_papers_with_fixed_teachers_and_without_padding():
    torch.manual_seed(0)
    views, lengths = torch.randn(2, 3, 7, 5), torch.tensor([7, 1, 4])
    views[:, 1, 1:] = torch.nan
    first, second = (view.requires_grad_() for view in views.unbind())
    losses = consistency_loss(first, second, lengths)
    losses.sum().backward()
    for row, length in enumerate(lengths):
        p, q = (view[row, :length].detach().softmax(-1) for view in (first, second))
        torch.testing.assert_close(losses[row], ((p - q) * (p / q).log()).sum() / 2)
        torch.testing.assert_close(first.grad[row], F.pad((p - q) / 2, (0, 0, 0, 7 - length)))
    torch.testing.assert_close(first.grad, -second.grad)


def test_the_loss_is_the_mean_over_two_differently_masked_views_plus_that_term(assemble):
    trainer, updates = assemble("log.timing_table=true", "model.dropout=0", TWO_VIEWS)
    task, (batch,) = trainer.system, updates[0]
    (plain,), count = assemble("model.dropout=0")[1][0], len(batch.ids)
    assert batch.masks[:count].equal(plain.masks) and not batch.masks[count:].equal(plain.masks)
    features = plain.features(task.frontend, torch.device("cpu"))
    (first, lengths), (second, _) = (
        task.model(apply_masks(features, masks), plain.lengths) for masks in batch.masks.chunk(2)
    )
    losses = [task.criterion(view, plain.targets, lengths, "none") for view in (first, second)]
    sizes = torch.tensor([len(target) for target in plain.targets])
    wanted = {
        "final": sum(losses) / 2,
        "consistency": 0.2 * consistency_loss(first, second, lengths) / sizes,
    }
    torch.testing.assert_close(task(batch).terms, wanted)
    assert trainer.flops(batch, 0) == 2 * trainer.flops(plain, 0)


def test_the_views_differ_in_dropout_too(assemble):
    unmasked = ["data.augment.time_masks=0", "data.augment.frequency_masks=0", TWO_VIEWS]
    for dropout in (0, 0.1):
        trainer, updates = assemble(*unmasked, f"model.dropout={dropout}")
        assert (trainer.system(updates[0][0]).terms["consistency"] > 1e-6).any() == bool(dropout)


def test_each_utterance_counts_once_and_two_ranks_train_the_same_weights(project):
    settings = [*CONFORMER, TWO_VIEWS, "model.self_conditioning=true"]
    project.train(*settings, run="one")
    project.train(*settings, "optim.max_seconds_per_rank=auto", ranks=2)
    project.assert_same_weights("run", "one", 1e-4)
    epoch = project.epochs()[0]
    terms = [epoch["train"][f"loss_{name}"] for name in ("final", "intermediate_1", "consistency")]
    assert sum(terms) == pytest.approx(epoch["train"]["loss"]) and min(terms) > 0
    assert epoch["train"]["utterances"] == 17 and "loss_consistency" not in epoch["validation"]


@torch.no_grad()
def test_the_next_block_hears_the_intermediate_predictions_in_evaluation_too():
    model = Conformer(8, 5, 16, 2, 2, dropout=0, intermediate_layers=[1], self_conditioning=True)
    seen = []
    model.layers[0].register_forward_hook(lambda _, __, output: seen.append(output))
    model.layers[1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    features, lengths = torch.randn(2, 8, 40), torch.tensor([40, 17])
    emissions, counts = model.eval()(features, lengths)
    predictions = F.linear(seen[0], *model.linear.parameters()).softmax(-1)
    added = F.linear(predictions, *model.conditioning.parameters())
    torch.testing.assert_close(seen[1], seen[0] + added)
    torch.testing.assert_close(emissions[1, : counts[1]], model(features[1:, :, :17])[0][0])


@pytest.mark.slow
def test_a_self_conditioned_run_exports(project):
    project.train(*CONFORMER, "model.self_conditioning=true", "optim.epochs=1")
    assert_export_matches(project, torch.randn(5000).numpy())


def test_a_self_conditioned_run_keeps_its_intermediate_layers(project):
    settings = [*CONFORMER, "model.self_conditioning=true", "model.num_layers=3"]
    project.train(*settings, "optim.epochs=1")
    moved = project.train(*settings, "model.intermediate_layers=[2]", "--restore", status=2)
    assert "another shape" in moved
    assert "needs intermediate" in project.train(
        *settings, "model.intermediate_layers=[]", status=2
    )
