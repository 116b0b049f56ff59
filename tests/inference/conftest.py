import json

import pytest

from asr import train
from tests.helpers import CONFORMER, tiny_config, write_corpus


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    """A run folder that has been moved, and the corpus's new place."""
    home = tmp_path_factory.mktemp("learned")
    config = tiny_config(write_corpus(home / "gone", (48, 6, 12)))
    config["data"]["augment"] = {"frequency_masks": 0, "time_masks": 0}
    config["decode"] = {"lexicon": True, "lm_order": 2}
    (home / "config.json").write_text(json.dumps(config), encoding="utf-8")
    settings = [*CONFORMER, "model.dropout=0", "optim.optimizer=adamw", "optim.learning_rate=0.01"]
    settings += ["optim.epochs=25", "optim.schedule=cosine", "evaluation.monitor=loss"]
    flags = ["--config", str(home / "config.json"), "--checkpoint_path", str(home / "first")]
    assert train.main([*flags, "--disable_cuda", "--override", *settings]) == 0
    return (home / "first").rename(home / "run"), (home / "gone").rename(home / "corpus")
