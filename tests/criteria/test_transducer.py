import itertools
import json
import math

import pytest
import torch

from asr.criteria import Transducer, base, ctc_loss, transducer
from asr.criteria.kernels import cpu, reference
from tests.helpers import BACKENDS

TOKENS, GRAPHEMES = ["a", "b", "ab", "aa", "bab"], {"a": 0, "b": 1}
KINDS = [("none", True), ("optional", True), ("optional", False), ("forced", True)]


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    if request.param == "gpu":
        return "cuda"
    if request.param == "triton":
        request.getfixturevalue("interpreted")
    backend = {"numba": cpu, "reference": reference}.get(request.param)
    backend = backend or pytest.importorskip("asr.criteria.kernels.cuda")
    for module in (transducer, base):
        monkeypatch.setattr(module, "backend_for", lambda *_: backend)
    return "cpu"


def make(blank, allow_repeats, ngram):
    torch.manual_seed(0)
    criterion = Transducer(TOKENS, GRAPHEMES, blank, allow_repeats, ngram)
    for parameter in criterion.parameters():
        torch.nn.init.normal_(parameter)
    return criterion


def results(criterion, emissions, targets, lengths):
    emissions = emissions.clone().requires_grad_()
    losses = criterion.loss(emissions, targets, lengths)
    weights = torch.linspace(0.5, 1.5, len(losses)).to(losses)
    gradients = torch.autograd.grad(losses, [emissions, *criterion.parameters()], weights)
    return [tensor.detach().float().cpu() for tensor in (losses, *gradients)]


def test_losses_gradients_and_decodes_match_gtn_applications(shared, device):
    cases = map(
        json.loads, (shared / "reference/criteria.jsonl").read_text(encoding="utf-8").splitlines()
    )
    cases = [case for case in cases if case["criterion_type"] == "transducer"]
    assert len(cases) == 24
    for case in cases:
        index = {grapheme: i for i, grapheme in enumerate(case["graphemes"])}
        criterion = Transducer(case["tokens"], index, **case["criterion"]).to(device)
        criterion.load_state_dict({k: torch.tensor(v) for k, v in case["parameters"].items()})
        emissions = torch.tensor([case["emissions"]], device=device, requires_grad=True)
        loss = criterion(emissions, [torch.tensor(case["target"])])
        loss.backward()
        assert loss.item() == pytest.approx(case["loss"], abs=1e-4)
        found = {name: parameter.grad.cpu() for name, parameter in criterion.named_parameters()}
        wanted = {name: torch.tensor(values) for name, values in case["parameter_grads"].items()}
        found["x"], wanted["x"] = emissions.grad[0].cpu(), torch.tensor(case["emissions_grad"])
        torch.testing.assert_close(found, wanted, rtol=0, atol=2e-5)
        assert case["viterbi"] in (None, criterion.viterbi(emissions)[0].tolist())


def readings(path, blank, allow_repeats):
    """Every sequence of pieces that a path stands for, once for each way."""
    runs = [(label, len(list(run))) for label, run in itertools.groupby(path)]
    is_piece = [label < len(TOKENS) for label, _ in runs]
    if blank == "forced" and (
        is_piece[0] or is_piece[-1] or any(map(all, itertools.pairwise(is_piece)))
    ):
        return []
    cuts = allow_repeats and blank != "forced"
    ways = [
        [
            TOKENS[label] * (1 + sum(cut))
            for cut in itertools.product([0, 1], repeat=(size - 1) * cuts)
        ]
        for label, size in runs
        if label < len(TOKENS)
    ]
    return ["".join(pieces) for pieces in itertools.product(*ways)]


@pytest.mark.parametrize(("blank", "allow_repeats"), KINDS)
def test_the_loss_sums_every_path_and_fits_says_when_there_is_none(blank, allow_repeats):
    criterion = make(blank, allow_repeats, 0)
    for frames in (1, 2, 4):
        emissions = torch.randn(1, frames, criterion.num_outputs)
        chances, totals = emissions[0].softmax(-1).tolist(), {}
        for path in itertools.product(range(criterion.num_outputs), repeat=frames):
            chance = math.prod(row[label] for row, label in zip(chances, path))
            for text in readings(path, blank, allow_repeats):
                totals[text] = totals.get(text, 0) + chance
        for text in ["", "a", "aa", "bb", "aab", "abab", "aaaaa"]:
            target = torch.tensor([GRAPHEMES[letter] for letter in text], dtype=torch.long)
            loss = criterion.loss(emissions, [target], None).item()
            assert math.exp(-loss) == pytest.approx(totals.get(text, 0), rel=1e-4)
            assert criterion.fits(target, frames) == (text in totals)


@pytest.mark.parametrize("ngram", [0, 1, 2])
@pytest.mark.parametrize(("blank", "allow_repeats"), KINDS[::3])
def test_a_ragged_batch_equals_its_utterances_alone(device, blank, allow_repeats, ngram):
    criterion, lengths = make(blank, allow_repeats, ngram), [9, 1, 6]
    targets = [torch.tensor(target) for target in ([0, 1, 0, 1], [1, 1, 1], [0, 0])]
    emissions = torch.randn(3, 9, criterion.num_outputs)
    for row, length in zip(emissions, lengths):
        row[length:] = math.nan
    losses, gradient, *rest = results(
        criterion.to(device), emissions.to(device), targets, torch.tensor(lengths)
    )
    assert losses[1] == math.inf and not gradient[1].any()
    assert all(tensor.isfinite().all() for tensor in (gradient, *rest))
    for row in (0, 2):
        alone = emissions[row, None, : lengths[row]].to(device)
        assert criterion.loss(alone, [targets[row]], None).item() == pytest.approx(
            losses[row].item(), 1e-4
        )


def textbook_loss(emissions, text, parameters=None):
    """For an optional blank with repeats. A state is a class with the letters that it covers."""
    classes, places = len(TOKENS) + 1, range(len(text) + 1)
    states = [(classes - 1, place, place) for place in places] + [
        (label, place, place + len(piece))
        for label, piece in enumerate(TOKENS)
        for place in places
        if text.startswith(piece, place)
    ]
    sources = [
        [n for n, other in enumerate(states) if other == state or other[2] == state[1]]
        for state in states
    ]
    sources = torch.tensor([row + [-1] * (len(TOKENS) + 2 - len(row)) for row in sources])
    labels, firsts, lasts = torch.tensor(states).T
    parameters = torch.zeros((classes + 1) ** 2).double() if parameters is None else parameters
    start, moves, _, end = parameters.split([classes, classes**2, 1, classes])
    moves = moves.view(classes, classes)
    arcs = moves[labels[sources], labels[:, None]].masked_fill(sources < 0, -1e30)
    first, *frames = emissions.unbind()
    free = start + first
    spelled = free[labels].masked_fill(firsts > 0, -1e30)
    for frame in frames:
        free = frame + (free[:, None] + moves).logsumexp(0)
        spelled = frame[labels] + (spelled[sources] + arcs).logsumexp(1)
    return (free + end).logsumexp(0) - (spelled + end[labels])[lasts == len(text)].logsumexp(0)


@pytest.mark.parametrize("ngram", [0, 2])
@pytest.mark.parametrize("scale", [1, 100])
def test_long_and_sharp_emissions_stay_near_the_textbooks_recursion(ngram, scale):
    criterion = make("optional", True, ngram)
    emissions, lengths = scale * torch.randn(2, 1500, 6), torch.tensor([1500, 700])
    targets = [torch.randint(2, (size,)) for size in (60, 150)]
    ours = results(criterion, emissions, targets, lengths)
    inputs = [x.detach().double().requires_grad_() for x in (emissions, *criterion.parameters())]
    losses = torch.stack(
        [
            textbook_loss(row[:length], "".join("ab"[letter] for letter in target), *inputs[1:])
            for row, length, target in zip(inputs[0], lengths, targets)
        ]
    )
    wanted = [losses.detach(), *torch.autograd.grad(losses, inputs, torch.tensor([0.5, 1.5]))]
    for found, exact in zip(ours, wanted, strict=True):
        largest = exact.abs().max().item()
        torch.testing.assert_close(found.double(), exact, rtol=1e-3, atol=1e-3 * largest)


def test_with_letters_for_pieces_it_is_ctc():
    torch.manual_seed(0)
    emissions, targets = torch.randn(2, 30, 3), [torch.randint(2, (9,)), torch.randint(2, (4,))]
    criterion = Transducer(["a", "b"], GRAPHEMES, "optional", allow_repeats=False)
    torch.testing.assert_close(
        criterion.loss(emissions, targets, None), ctc_loss(emissions, targets)
    )
