import json
import math

import pytest
import torch

from asr.criteria import ASG, CTC, asg_loss, ctc_loss


@pytest.mark.parametrize("use_pt", [False, True])
def test_losses_gradients_and_decodes_match_gtn_applications(shared, use_pt):
    cases = map(
        json.loads, (shared / "reference/criteria.jsonl").read_text(encoding="utf-8").splitlines()
    )
    cases = [case for case in cases if case["criterion_type"] in ("ctc", "asg")]
    assert len(cases) == 16
    for case in cases:
        if case["criterion_type"] == "ctc":
            criterion = CTC(case["num_tokens"], use_pt)
        else:
            criterion = ASG(case["num_tokens"], **case["criterion"])
            criterion.load_state_dict({k: torch.tensor(v) for k, v in case["parameters"].items()})
        emissions = torch.tensor([case["emissions"]], requires_grad=True)
        loss = criterion(emissions, [torch.tensor(case["target"])])
        loss.backward()
        assert loss.item() == pytest.approx(case["loss"], rel=1e-5)
        expected = [case["emissions_grad"], *case["parameter_grads"].values()]
        gradients = [emissions.grad[0], *(parameter.grad for parameter in criterion.parameters())]
        torch.testing.assert_close(gradients, [*map(torch.tensor, expected)], rtol=0, atol=1e-5)
        assert criterion.viterbi(emissions)[0].tolist() == case["viterbi"]


@pytest.mark.parametrize(
    ("criterion", "labels"),
    [
        (ASG(2, 0, False), [0, 0, 0, 0, 1]),
        (ASG(2, 1, False), [1, 0, 1, 0, 2]),
        (ASG(2, 2, False), [2, 1, 2, 3]),
        (ASG(2, 3, True), [5, 3, 5, 2, 5, 4, 5]),
    ],
)
def test_repeats_become_the_first_classes_and_garbage_the_last(criterion, labels):
    assert criterion.pack(torch.tensor([0, 0, 0, 0, 1])).tolist() == labels


@pytest.mark.parametrize("garbage", [False, True])
@pytest.mark.parametrize("replabels", [0, 1, 2, 5])
def test_unpacking_undoes_packing(replabels, garbage):
    criterion, generator = ASG(2, replabels, garbage), torch.Generator().manual_seed(0)
    for length in range(20):
        target = torch.randint(2, (length,), generator=generator)
        labels = [label for label in criterion.pack(target).tolist() if label != criterion.garbage]
        assert criterion.unpack(labels) == target.tolist()


@pytest.mark.parametrize("criterion", [CTC(), CTC(use_pt=True), ASG(2), ASG(3, use_garbage=False)])
def test_a_target_fits_exactly_when_its_loss_is_finite(criterion):
    torch.manual_seed(0)
    targets = [torch.randint(2, (count,)) for count in range(6) for _ in range(10)]
    lengths = torch.arange(1, 11).repeat(6)
    emissions = torch.randn(60, 10, 4, requires_grad=True)
    losses = criterion(emissions, targets, lengths, reduction="none")
    losses.sum().backward()
    fits = torch.tensor([criterion.fits(t, n) for t, n in zip(targets, lengths.tolist())])
    assert 0 < fits.sum() < 60 and losses.isfinite().equal(fits)
    assert (losses[~fits] == math.inf).all() and not emissions.grad[~fits].any()


def test_a_self_loop_score_holds_a_label_through_a_doubtful_frame():
    emissions = torch.tensor([[[2.0, 0], [0, 1], [2, 0]]])
    decoded = [ASG(2, 0, False, score).viterbi(emissions)[0].tolist() for score in (0, 1)]
    assert decoded == [[0, 1, 0], [0]]


def test_float64_and_strided_emissions_have_true_gradients():
    torch.manual_seed(0)
    emissions = torch.randn(5, 2, 4, dtype=torch.float64, requires_grad=True)
    transitions = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    targets, lengths = [torch.tensor([1, 1]), torch.tensor([2])], torch.tensor([5, 3])

    def losses(x, moves):
        x = x.transpose(0, 1)
        return ctc_loss(x, targets, lengths, blank=0) + asg_loss(x, moves, targets, lengths)

    assert torch.autograd.gradcheck(losses, (emissions, transitions))
    exact = losses(emissions, transitions).float()
    torch.testing.assert_close(losses(emissions.float(), transitions.float()), exact)


@pytest.mark.parametrize(
    ("targets", "lengths", "message"),
    [
        ([[4]], None, "outside 0..3"),
        ([[-1]], None, "outside 0..3"),
        ([[3]], None, "holds the blank"),
        ([[0], [0]], None, "2 targets for a batch of 1"),
        ([[0]], [6], "outside 0..5"),
        ([[0]], [0.5], "whole numbers"),
    ],
)
def test_arguments_that_would_read_outside_the_emissions_are_refused(targets, lengths, message):
    with pytest.raises(ValueError, match=message):
        ctc_loss(torch.zeros(1, 5, 4), [*map(torch.tensor, targets)], lengths)
