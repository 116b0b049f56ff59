"""Utterances fill Whisper's windows: all of them, once, with timestamps at their edges."""

import itertools

import numpy as np
import pytest

from asr.data.epochs import plan_updates
from asr.runs.run import load_config
from asr.tasks.building import open_data
from tests.helpers import read_rows, save_whisper, write_corpus, write_rows


@pytest.fixture
def opened(project):
    project.convert(save_whisper, "--language", "cs")
    corpus = write_corpus(project.folder / "corpus", (120, 2, 2))
    rows = [
        row | {"language": "es" * (n % 3 == 0)}
        for n, row in enumerate(read_rows(corpus / "train.json"))
    ]
    rows[1]["text"] = ""
    for row in rows[2::10]:  # Two of these take more tokens than a window has.
        row["text"] = "c" * 30
    write_rows(corpus / "train.json", rows)

    def opened(*overrides):
        settings = [f"data.data_path={corpus}", "optim.batch_seconds=12", *overrides]
        config = load_config(project.config, settings)
        return open_data(config), config

    return opened


def windows_of(data, config, epoch, rank=0, num_ranks=1):
    updates = plan_updates(data, config, epoch, rank, num_ranks)
    slots = (slot for n in range(len(updates)) for part in updates.positions(n) for slot in part)
    return [updates.examples_at(slot)[0] for slot in slots]


def test_the_plan_follows_the_seed_and_the_epoch_and_uses_each_utterance_once(opened):
    data, config = opened()

    def plan(*where, data=data):
        return sorted((row.id, row.target.tolist()) for row in windows_of(data, config, *where))

    assert plan(0) == plan(0, data=opened()[0]) == sorted(plan(0, 0, 2) + plan(0, 1, 2))
    assert plan(1) != plan(0) != plan(0, data=opened("seed=1")[0])
    for epoch in range(3):
        windows = windows_of(data, config, epoch)
        names = [row.id.split("+") for row in windows]
        assert sorted(itertools.chain(*names)) == sorted(f"train{n}" for n in range(120))
        assert len(windows) < 50
        assert len(plan_updates(data, config, epoch)) == -(-len(windows) // 3)
        for row, members in zip(windows, names):
            assert row.seconds <= 4 and len(row.target) <= 59
            assert {"es" * (int(name[5:]) % 3 == 0) for name in members} == {row.language}
            assert data.tokenizer.decode(row.target.tolist()) == row.reference


@pytest.mark.parametrize(("share", "lowest", "highest"), [(0, 0, 0.15), (0.5, 0.4, 0.6), (1, 1, 1)])
def test_the_share_of_windows_with_one_utterance_is_as_asked(opened, share, lowest, highest):
    data, config = opened(f"criterion.short_share={share}")
    counts = [row.num_utterances for epoch in range(4) for row in windows_of(data, config, epoch)]
    assert lowest <= np.mean(np.equal(counts, 1)) <= highest


def test_timestamps_enclose_each_utterances_own_samples(opened):
    data, config = opened()
    first, corpus = data.tokenizer.source.timestamp(0), data.utterances("train", training=True)
    seconds = {utterance.id: utterance.seconds for utterance in corpus if utterance.text}
    windows = [row for epoch in range(3) for row in windows_of(data, config, epoch)]
    timed, num_cut = [row for row in windows if len(row.target) and row.target[0] >= first], 0
    assert 0.35 < len(timed) / len(windows) < 0.65
    for row in timed:
        times = [(token - first) * 0.02 for token in row.target.tolist() if token >= first]
        lengths = [seconds[name] for name in row.id.split("+") if name in seconds]
        assert times == sorted(times) and times[-1] <= 4
        assert np.subtract(times[1::2], times[:-1:2]) == pytest.approx(lengths, abs=0.021)
        for start, end in zip(times[::2], times[1::2]):  # The tones have an amplitude of 0.3.
            inside = row.inputs[round(start * 16000) + 160 : round(end * 16000) - 160]
            assert min(inside[:160].std(), inside[-160:].std()) > 0.19
        if len(times) % 2:  # The window ends within a further utterance, which has no text.
            num_cut += 1
            assert row.target[-2] >= first and row.seconds == pytest.approx(4, abs=0.001)
    assert num_cut
