import re

import pytest
from bench_gpu import busy_share

from asr.reporting import timing
from asr.runs import migrate


def rank(**shares):
    phases = {name: {"share": shares.get(name, 0)} for name in timing.PHASES}
    return migrate.record({"ranks": [{"phases": phases}]})["ranks"][0]


@pytest.mark.parametrize(
    ("ranks", "sentence"),
    [
        ([rank(wait=45), rank(), rank(ds_fetch=41)], "rank 2 waits for data 41% of the step"),
        ([rank(bwd=50, wait=40), rank(bwd=90, wait=2)], "the others wait for rank 1"),
        ([rank(wait=30), rank(wait=33)], "exchanging gradients takes 30%"),
        ([rank(model_fwd=30, bwd=60, optim=10)], "the model takes 90%"),
        ([rank(bwd=16) | {"replayed_share": 97}], "recording CUDA graphs takes up to 84%"),
        ([rank(bwd=96) | {"replayed_share": 97}], "the model takes 96%"),
    ],
)
def test_the_bottleneck_is_the_cause_and_not_the_wait_that_it_causes(ranks, sentence):
    assert sentence in timing.bottleneck(ranks)


def test_the_busy_share_is_the_held_epochs_work_over_an_ordinary_epochs_time():
    held = rank(model_fwd=10, bwd=20, optim=2, ds_fetch=30, wait=5) | {"train_ms": 5000}
    assert busy_share({"train_ms": 2000}, held) == 80


FED = {"seconds_a_step": 600, "flops_per_second": 1e14, "peak_flops_per_second": 8e14}


@pytest.mark.parametrize(
    ("one", "seconds"),
    [
        (rank(bwd=60) | {"starved_share": 90}, 23000),  # From 12.5% of the peak to 30%.
        (rank(bwd=25, wait=50), 29000),  # A backward pass three times as long hides the exchange.
        (rank(bwd=50, optim=20), 46000),  # 80 ms of passes must become 380 beside 20 of updating.
    ],
)
def test_the_report_gives_the_global_batch_that_would_fill_the_devices(one, seconds):
    sentence = timing.bottleneck([one | FED] * 16)
    assert f"optim.batch_seconds of about {seconds} would" in sentence and "9600 s now" in sentence


def test_a_starved_gpu_is_not_called_healthy_unless_it_waits_for_data():
    starved = {"starved_share": 90} | FED
    sentence = timing.bottleneck([rank(bwd=90), rank(bwd=70, optim=20) | starved])
    assert "GPU of rank 1 waits for the host's launches in 90%" in sentence
    assert "optim.batch_seconds" in sentence and "optim.cuda_graphs=true" in sentence
    assert "waits for data" in timing.bottleneck([rank(bwd=60, ds_fetch=40) | starved])


def test_the_table_gives_the_models_flops_against_the_peak(project):
    output = project.train("optim.epochs=1", "log.timing_table=true")
    (found,) = project.epochs()[0]["ranks"]
    assert 0 < found["flops_per_second"] < found["peak_flops_per_second"]
    assert re.search(r"FLOP/s +[\d.]+ G, \d+% of [\d,]+ G", output)


def test_flops_are_not_counted_unless_the_table_is_asked_for(project, monkeypatch):
    monkeypatch.setattr("asr.training.job.ModelFlops", None)
    assert re.search(r"FLOP/s +not counted", project.train("optim.epochs=1"))
    uncounted = {"starved_share": 90} | FED | {"flops_per_second": 0, "peak_flops_per_second": 0}
    assert "log.timing_table=true" in timing.bottleneck([rank(bwd=60) | uncounted])
