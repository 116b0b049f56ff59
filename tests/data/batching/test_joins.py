"""Training on utterances that are joined end to end."""

import collections
import random

import numpy as np
import pytest

from asr.config.data import AugmentConfig
from asr.data.batching.plan import draw_joins
from asr.data.epochs import plan_updates
from asr.data.features.augment import Noise
from asr.tasks.building import parse_config
from asr.text.scripts import join_texts
from tests.helpers import read_rows, tiny_config

JOINING = "data.augment.join_probability=0.8"


@pytest.mark.parametrize("seed", range(10))
def test_each_utterance_is_in_one_join_of_its_own_kind_within_the_limit(seed):
    rng = np.random.default_rng(seed)
    keys, seconds = rng.integers(0, 2**32, 500).astype(np.uint32), rng.uniform(0.5, 9, 500)
    shards, probability = rng.integers(0, 4, 500), rng.uniform(0.3, 1)
    joins = draw_joins(keys, seconds, [shards], probability, 12, random.Random(seed))
    seen, pauses = [], []
    for first in np.flatnonzero(joins.is_first):
        places = [first, *(place for place, _ in joins.followers(first))]
        pauses += (added := [pause for _, pause in joins.followers(first)])
        assert joins.seconds[first] == pytest.approx(seconds[places].sum() + sum(added))
        assert joins.seconds[first] <= 12 and len(set(shards[places])) == 1
        seen += places
    assert sorted(seen) == list(range(500))
    assert 0.2 < np.mean(np.equal(pauses, 0)) < 0.7 and 1 < max(pauses) <= 1.5
    moved = draw_joins(keys, seconds, [shards * 7 % 5], probability, 12, random.Random(seed))
    np.testing.assert_array_equal(moved.following, joins.following)


@pytest.mark.parametrize("cached", [False, True])
def test_an_epoch_has_each_text_once_at_the_length_that_was_planned(corpus, open_data, cached):
    augment = {"join_probability": 0.8, "speeds": [0.9, 1.1], "pause_probability": 0.2}
    data = open_data(corpus, augment=augment, cache_features=cached)
    texts = {row["audio"][:-4]: row["text"] for row in read_rows(corpus / "train.json")}
    config, joined = parse_config(tiny_config(corpus)), []
    for epoch in range(3):
        updates, names = plan_updates(data, config, epoch), []
        for (batch,) in (updates[number] for number in range(len(updates))):
            for row, name in enumerate(batch.ids):
                names += (parts := name.split("+"))
                assert batch.references[row] == " ".join(texts[part] for part in parts)
                assert batch.targets[row].equal(data.tokenizer.to_index(batch.references[row]))
                planned = updates.seconds[batch.positions[row]]
                assert batch.lengths[row] / 100 == pytest.approx(planned, abs=0.012)
                joined += [name] * (len(parts) > 1)
        assert sorted(names) == sorted(texts)
    assert len(joined) > 6 and max(collections.Counter(joined).values()) < 3


def test_noise_does_not_drown_the_clips_that_a_join_makes_quieter():
    noise = Noise(AugmentConfig(noise_probability=1, noise_snr_db=[10, 10]), 16000)
    tone, gains = np.sin(np.arange(16000, dtype=np.float32)), []
    for seed in range(10):
        joined = noise.join([tone] * 4, [0.0] * 4, random.Random(seed))
        for clip in joined.reshape(4, -1)[:, :15000]:  # A click may end it.
            gains.append(gain := clip @ tone[:15000] / (tone[:15000] @ tone[:15000]))
            speech = gain * tone[:15000]
            assert 20 * np.log10(speech.std() / (clip - speech).std()) == pytest.approx(10, abs=1)
    assert min(gains) < 0.05 and max(gains) == pytest.approx(1, abs=0.02)


def test_joins_train_alike_on_any_ranks_and_after_a_restore(project):
    settings = [JOINING, "optim.batch_size=3", "checkpoint.every_steps=1", "checkpoint.keep=9"]
    project.train(*settings, run="one")
    project.train(*settings, "data.num_workers=1", run="two", ranks=2)
    project.assert_same_weights("one", "two", 1e-4)
    assert [epoch["train"]["utterances"] for epoch in project.epochs("two")] == [17, 17]
    project.rewind("one", "again", 1)
    project.train(*settings, "--restore", run="again")
    project.assert_same_weights("one", "again")


def test_a_join_goes_on_without_an_utterance_that_cannot_be_read(project, open_data):
    corpus = project.own_corpus()
    data = open_data(corpus, augment={"join_probability": 1})
    examples = data.examples("train", training=True)
    (corpus / "train1.wav").write_bytes(b"no audio")
    joined, broken = examples.load_joined(0, [(1, 0.5), (2, 0.0)], 0, {})
    assert (joined.id, joined.num_utterances, broken.id) == ("train0+train2", 2, "train1")
    assert "line 2" in broken.error and not joined.error


@pytest.mark.parametrize(
    ("texts", "joined"),
    [
        (["one two", "", "three"], "one two three"),
        (["天地人", "和天"], "天地人和天"),
        (["天地 人", "和 天"], "天地 人 和 天"),
        (["we say so in 天地人", "和天 and so on"], "we say so in 天地人和天 and so on"),
        (["天地", "one"], "天地 one"),
    ],
)
def test_texts_are_joined_as_their_script_is_written(texts, joined):
    assert join_texts(texts) == joined
