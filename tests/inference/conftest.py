import pytest

from tests.helpers import learn


@pytest.fixture(scope="session")
def streaming(tmp_path_factory):
    """As `learned`, for a model that streams."""
    settings = ["model.streaming=true", "model.subsampling=4", "model.left_seconds=0.4"]
    settings += ["data.augment.pause_probability=0.7", "data.augment.pause_seconds=2"]
    settings += ["model.width=32", "optim.learning_rate=0.004", "optim.max_grad_norm=1"]
    # A letter that every word has could stand in for the blank, and would then fill the pauses.
    words = ["aac", "bb", "cab", "abba", "cc", "bca"]
    return learn(tmp_path_factory.mktemp("streaming"), *settings, gap=640, words=words)
