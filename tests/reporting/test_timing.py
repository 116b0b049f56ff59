import re

import pytest
from bench_train import busy_share

from asr.reporting import timing


def rank(**shares):
    return {"phases": {name: {"share": shares.get(name, 0)} for name in timing.PHASES}}


@pytest.mark.parametrize(
    ("ranks", "sentence"),
    [
        ([rank(wait=45), rank(), rank(ds_fetch=41)], "rank 2 waits for data 41% of the step"),
        ([rank(bwd=50, wait=40), rank(bwd=90, wait=2)], "the others wait for rank 1"),
        ([rank(wait=30), rank(wait=33)], "exchanging gradients takes 30%"),
        ([rank(model_fwd=30, bwd=60, optim=10)], "the model takes 90%"),
    ],
)
def test_the_bottleneck_is_the_cause_and_not_the_wait_that_it_causes(ranks, sentence):
    assert sentence in timing.bottleneck(ranks)


def test_overlapping_kernels_count_once_towards_a_busy_gpu():
    spans = [
        (0, 4, "kernel"),
        (2, 3, "kernel"),
        (3, 1, "kernel"),
        (5, 3, "cpu_op"),
        (8, 2, "kernel"),
    ]
    assert busy_share([{"ts": a, "dur": n, "cat": kind} for a, n, kind in spans]) == 70


def test_a_starved_gpu_is_not_called_healthy_unless_it_waits_for_data():
    starved = {"starved_share": 90}
    sentence = timing.bottleneck([rank(bwd=90), rank(bwd=70, optim=20) | starved])
    assert "GPU of rank 1 waits for the host's launches in 90%" in sentence
    assert "optim.batch_seconds" in sentence
    assert "waits for data" in timing.bottleneck([rank(bwd=60, ds_fetch=40) | starved])


def test_the_table_gives_the_models_flops_against_the_peak(project):
    output = project.train("optim.epochs=1")
    (found,) = project.epochs()[0]["ranks"]
    assert 0 < found["flops_per_second"] < found["peak_flops_per_second"]
    assert re.search(r"FLOP/s +[\d.]+ G, \d+% of [\d,]+ G", output)
