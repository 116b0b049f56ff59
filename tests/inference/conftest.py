import json

import pytest

from asr import train
from tests.helpers import CONFORMER, tiny_config, write_corpus


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    """A run folder that has been moved, and the corpus's new place."""
    return learn(tmp_path_factory.mktemp("learned"))


@pytest.fixture(scope="session")
def streaming(tmp_path_factory):
    """The same for a model that streams."""
    settings = ["model.streaming=true", "model.subsampling=4", "model.left_seconds=0.4"]
    settings += ["data.augment.pause_probability=0.7", "data.augment.pause_seconds=2"]
    settings += ["model.width=32", "optim.learning_rate=0.004", "optim.max_grad_norm=1"]
    # A letter that every word has could stand in for the blank, and would then fill the pauses.
    words = ["aac", "bb", "cab", "abba", "cc", "bca"]
    return learn(tmp_path_factory.mktemp("streaming"), *settings, gap=640, words=words)


def learn(home, *overrides, **corpus):
    config = tiny_config(write_corpus(home / "gone", (48, 6, 12), **corpus))
    config["data"]["augment"] = {"frequency_masks": 0, "time_masks": 0}
    config["decode"] = {"lexicon": True, "lm_order": 2}
    (home / "config.json").write_text(json.dumps(config), encoding="utf-8")
    settings = [*CONFORMER, "model.dropout=0", "optim.optimizer=adamw", "optim.learning_rate=0.01"]
    settings += ["optim.epochs=25", "optim.schedule=cosine", "evaluation.monitor=loss"]
    flags = ["--config", str(home / "config.json"), "--checkpoint_path", str(home / "first")]
    assert train.main([*flags, "--disable_cuda", "--override", *settings, *overrides]) == 0
    return (home / "first").rename(home / "run"), (home / "gone").rename(home / "corpus")
