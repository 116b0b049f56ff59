import collections
import contextlib
import functools
import math
import multiprocessing
import random
import shutil

import numpy as np
import pytest
import soundfile
import torch

from asr.config import AugmentConfig
from asr.data import Audio, audio
from asr.data.batching.batch import Batch
from asr.data.batching.loader import Loader, update_refs
from asr.data.batching.plan import (
    Plan,
    audio_cost,
    batch_cost,
    plan_epoch,
    rounded_rows,
    rounded_steps,
    share_out,
)
from asr.data.epochs import plan_updates
from asr.data.features import augment
from asr.data.features.frontend import LogMel
from asr.runs.run import load_config

CPU = torch.device("cpu")
CONFIG = load_config("digits", ["optim.batch_size=5"])


def features_alone(path, bins):
    return LogMel(bins, 16000).utterance_features(audio.load(Audio(str(path)), 16000)).numpy()


def test_features_match_gtn_applications(shared, monkeypatch):
    # The reference holds the rounding of MKL's portable FFT, which is 2.3e-5 in its quietest bins.
    # Some Intel processors get another FFT, unless a process is told otherwise before it starts.
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")
    path = shared / "an4/wav/an4test_clstk/fcaw/an406-fcaw-b.wav"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for bins in (16, 80):
            expected = np.load(shared / f"reference/features_{bins}.npy")
            found = pool.apply_async(features_alone, (path, bins)).get(timeout=120)
            np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("rate", [8000, 16000, 22050])
def test_a_batchs_features_are_transformers_log_mel_standardised(corpus, open_data, rate):
    theirs, size = pytest.importorskip("transformers.audio_utils"), rate // 40
    filters = theirs.mel_filter_bank(size // 2 + 1, 16, 0, rate // 2, rate, mel_scale="htk")
    data = open_data(corpus, sample_rate=rate)
    examples = data.examples("test")
    batch = Batch([examples.load(n, 0) for n in range(4)], data.frontend, examples.stage)
    for name, features, length in zip(batch.ids, batch.features(data.frontend, CPU), batch.lengths):
        samples = audio.load(Audio(str(corpus / f"{name}.wav")), rate)
        window = theirs.window_function(size, "hann")
        mel = theirs.spectrogram(samples, window, size, rate // 100, power=2, mel_filters=filters)
        logs = np.log(mel + 1e-6)
        expected = (logs - logs.mean()) / logs.std(ddof=1)
        np.testing.assert_allclose(features[:, :length], expected, atol=1e-3)


def test_silence_has_features_of_zero():
    assert not LogMel(40, 16000).utterance_features(np.zeros(9000, np.float32)).any()


@pytest.mark.parametrize("rate", [16000, 22050])
def test_features_are_the_same_alone_in_a_batch_and_from_the_cache(corpus, open_data, rate):
    settings = {"augment": {"speeds": [0.9, 1.1]}, "sample_rate": rate}
    plain, cached = (
        open_data(corpus, cache_features=is_cached, **settings) for is_cached in (False, True)
    )

    def features(data, positions):
        examples = data.examples("train", True)
        batch = Batch([examples.load(i, 3) for i in positions], data.frontend, examples.stage)
        return [
            f[:, :n]
            for f, n in zip(batch.augment(batch.features(data.frontend, CPU)), batch.lengths)
        ]

    alone = [features(plain, [position])[0] for position in range(6)]
    torch.testing.assert_close(features(plain, range(6)), alone, rtol=0, atol=1e-4)
    torch.testing.assert_close(features(cached, range(6)), alone, rtol=0, atol=1e-4)


def test_cached_features_follow_their_audio(tmp_path, corpus, open_data):
    root = shutil.copytree(corpus, tmp_path / "corpus")
    before = open_data(root, cache_features=True).examples("test").load(0, 0).inputs.copy()
    soundfile.write(root / "test0.wav", soundfile.read(root / "test0.wav")[0][::-1], 16000)
    after = open_data(root, cache_features=True).examples("test").load(0, 0).inputs
    assert before.shape == after.shape and not np.allclose(before, after)


@pytest.mark.parametrize("seed", range(20))
def test_every_utterance_is_in_one_batch_on_one_rank_within_the_limits(seed):
    rng = np.random.default_rng(seed)
    seconds, ranks = rng.uniform(0.5, 20, rng.integers(1, 200)), rng.integers(1, 9)
    size, budget = [(7, None), (None, 60), (5, 15)][seed % 3]
    shards = rng.integers(1, 4, len(seconds)) if seed % 2 else None
    plan, seen = plan_epoch(seconds, size, budget, seed, 1, shards), []
    for batch in map(plan.__getitem__, range(len(plan))):
        assert len(batch) <= (size or np.inf)
        assert len(batch) == 1 or len(batch) * seconds[batch].max() <= (budget or np.inf)
        shares = share_out(batch, seconds, ranks, 25)
        assert len(shares) == ranks and len({len(share) for share in shares}) == 1
        loads = [sum(seconds[piece].sum() for piece in share) for share in shares]
        assert max(loads) - min(loads) <= seconds[batch].max() + 1e-9
        for piece in (piece for share in shares for piece in share):
            assert len(piece) <= 1 or len(piece) * seconds[piece].max() <= 25
            seen += piece
    assert sorted(seen) == list(range(len(seconds)))


def test_batches_have_similar_lengths_and_change_with_seed_and_epoch():
    seconds = np.random.default_rng(0).uniform(2, 16, 4000)
    plans = [
        plan_epoch(seconds, 16, None, *seed_and_epoch)
        for seed_and_epoch in [(0, 0), (0, 0), (0, 1), (1, 0)]
    ]
    batches = [{frozenset(plan[n]) for n in range(len(plan))} for plan in plans]
    assert batches[0] == batches[1] and not batches[0] & (batches[2] | batches[3])
    assert sum(16 * seconds[list(batch)].max() for batch in batches[0]) < 1.05 * seconds.sum()


def test_corpora_are_mixed_by_weight(tmp_path, corpus, open_data):
    other = {"dataset": "manifest", "data_path": str(corpus), "splits": {"train": "test"}}
    settings = {"weight": 0.5, "splits": {"test": "validation"}, "mix": [{**other, "weight": 3}]}
    data = open_data(corpus, **settings)
    seen = collections.Counter(
        data.splits.usable("train")[position].id.rstrip("0123456789")
        for epoch in range(40)
        for position in plan_updates(data, CONFIG, epoch).plan.order
    )
    assert seen["test"] == 40 * 4 * 3 and seen["train"] == pytest.approx(40 * 17 / 2, rel=0.12)


def load_all(updates, workers):
    with contextlib.closing(Loader(updates, workers, CPU)) as loader:
        return list(loader.load(update_refs([updates])))


def test_augmentation_depends_on_the_utterance_and_epoch_and_on_no_rank_or_worker(
    corpus, open_data
):
    data = open_data(corpus, augment={"speeds": [0.9, 1.0, 1.1], "noise_probability": 0.5})

    def features(epoch, ranks=1, workers=0):
        shares = [plan_updates(data, CONFIG, epoch, rank, ranks) for rank in range(ranks)]
        return {
            name: rows[:, :length]
            for share in shares
            for (batch,) in load_all(share, workers)
            for name, rows, length in zip(
                batch.ids, batch.augment(batch.features(data.frontend, CPU)), batch.lengths
            )
        }

    first, second = features(0), features(1)
    torch.testing.assert_close(features(0, ranks=3, workers=2), first, rtol=0, atol=1e-4)
    assert len(first) == 17 and not any(first[name].equal(second[name]) for name in first)
    examples = data.examples("train", training=True)
    loaded = [examples.load(position, 1).seconds for position in range(17)]
    assert loaded == pytest.approx(examples.seconds(1), abs=1e-3)
    assert set((examples.corpus.seconds / loaded).round(2)) == {0.9, 1.0, 1.1}


def test_masks_stay_within_their_share_of_a_short_utterance():
    drawn = [augment.draw_masks(AugmentConfig(), 80, 50, random.Random(s)) for s in range(200)]
    masked = augment.apply_masks(torch.ones(200, 80, 64), torch.tensor(drawn))
    frames, bins = (masked == 0).all(1), (masked == 0).all(2)
    assert 10 < frames.sum(1).max() <= 20 and not frames[:, 50:].any()
    assert 27 < bins.sum(1).max() <= 54


@pytest.mark.parametrize("recorded", [False, True])
def test_noise_is_added_at_the_ratio_asked_for(corpus, recorded):
    path = str(corpus) if recorded else None
    config = AugmentConfig(noise_probability=1, noise_snr_db=[20, 20], noise_path=path)
    speech = np.sin(np.arange(40000, dtype=np.float32))
    noise = augment.Noise(config, 16000).add(speech, random.Random(0)) - speech
    assert np.mean(speech**2) / np.mean(noise**2) == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize("cached", [False, True])
def test_pauses_are_planned_for_and_leave_the_speech_and_its_text(corpus, open_data, cached):
    pauses = {"pause_probability": 0.5, "pause_seconds": 2.0}
    data = open_data(corpus, augment=pauses, cache_features=cached)
    examples, plain = data.examples("train", training=True), open_data(corpus).examples("train")
    added = []
    for epoch in range(6):
        for position, planned in enumerate(examples.seconds(epoch)):
            example, bare = examples.load(position, epoch), plain.load(position, epoch)
            assert example.num_frames / 100 == pytest.approx(planned, abs=0.011)
            assert example.reference == bare.reference
            assert cached or bare.inputs[200:-400].tobytes() in example.inputs.tobytes()
            added.append(planned - bare.seconds)
    assert 35 < np.count_nonzero(np.round(added, 6)) < 67 and 1.7 < max(added) <= 2
    np.testing.assert_array_equal(data.examples("train").seconds(0), plain.seconds(0))


def test_centred_bins_lose_a_channels_colour():
    noise = np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32)
    coloured = np.convolve(noise, [1, 0.8], "same").astype(np.float32)
    gaps = [
        (frontend.utterance_features(noise) - frontend.utterance_features(coloured)).abs().mean()
        for frontend in (LogMel(16, 16000, centre_bins=True), LogMel(16, 16000))
    ]
    assert gaps[0] < 0.1 < gaps[1]


@pytest.mark.parametrize("seed", range(10))
def test_rounded_micro_batches_stay_within_the_limit_and_are_even(seed):
    rng = np.random.default_rng(seed)
    seconds, limit = rng.uniform(11, 12, rng.integers(100, 900)), rng.uniform(200, 900)
    price = functools.partial(batch_cost, audio_cost, 0.08)
    for share in share_out(np.arange(len(seconds)), seconds, 3, limit, price):
        assert max(map(len, share)) - min(map(len, share)) <= 0.15 * max(map(len, share)) + 1
        for piece in share:
            steps = math.ceil((100 * seconds[piece].max() + 1) // 1 / 8)
            assert rounded_rows(len(piece)) * rounded_steps(steps) * 0.08 <= limit


@pytest.mark.parametrize("seed", range(10))
def test_labels_that_cost_balance_the_ranks_and_limit_a_pass(seed):
    rng = np.random.default_rng(seed)
    seconds, labels = rng.uniform(4, 5, 60), rng.integers(1, 100, 60)

    def cost(seconds, labels):
        return seconds * (1 + labels / 10)

    price = functools.partial(batch_cost, cost, None)
    shares = share_out(np.arange(60), seconds, 3, 150, price, labels=labels, row_cost=cost)
    loads = [sum(cost(seconds[piece], labels[piece]).sum() for piece in share) for share in shares]
    assert max(loads) - min(loads) <= cost(5, 100)
    pieces = [piece for share in shares for piece in share if piece]
    assert all(len(p) * cost(seconds[p].max(), labels[p].max()) <= 150 for p in pieces)
    assert sorted(position for piece in pieces for position in piece) == list(range(60))


def test_the_largest_share_is_that_of_the_batches(corpus, open_data):
    updates = plan_updates(open_data(corpus), CONFIG, 0, num_ranks=3)
    updates.seconds = np.array([1, 1, 9, 1, 2, 1, 1, 1, 1, 1, 50.0])
    order = np.arange(11)
    updates.plan = Plan(order, order, np.array([[3, 10], [0, 3], [10, 11]])).first(2)
    # A rank gets 3 of the first batch's 7, padded to 2 s, and 1 of the second's, of up to 9 s.
    assert updates.largest_share() == (3, 9)
