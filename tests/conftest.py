import contextlib
import gc
import json
import os

import pytest
import torch

from asr.config import DataConfig
from asr.data.dataset import Data
from asr.support.log import log_to_console
from asr.support.native import gpu
from tests import forked_ranks, helpers

# Triton reads this when a kernel is defined. Without a GPU, its kernels run in its interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # Or it compiles a probe for each instruction set.
os.environ["OMP_NUM_THREADS"] = "1"
_python_path = [str(helpers.ROOT / "tests/startup"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _python_path))
torch.set_num_threads(1)
log_to_console()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    """Spare the garbage collector from walking the libraries' objects again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    if not helpers.SHARED.is_dir():
        pytest.skip("../shared, with the speech and reference values, is not beside this checkout")
    return helpers.SHARED


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A read-only manifest corpus of tones: 17 utterances to train on, 5 and 4 to score."""
    return helpers.write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    """A run folder that has been moved, and the corpus's new place."""
    return helpers.learn(tmp_path_factory.mktemp("learned"))


@pytest.fixture(scope="session")
def streaming(tmp_path_factory):
    """As `learned`, for a model that streams."""
    settings = ["model.streaming=true", "model.subsampling=4", "model.left_seconds=0.4"]
    settings += ["data.augment.pause_probability=0.7", "data.augment.pause_seconds=2"]
    settings += ["model.width=32", "optim.learning_rate=0.004", "optim.max_grad_norm=1"]
    # A letter that every word has could stand in for the blank, and would then fill the pauses.
    words = ["aac", "bb", "cab", "abba", "cc", "bca"]
    return helpers.learn(tmp_path_factory.mktemp("streaming"), *settings, gap=640, words=words)


@pytest.fixture
def project(tmp_path, corpus, capfd, monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "spawn", forked_ranks.spawn)
    return helpers.Project(tmp_path, corpus, capfd)


@pytest.fixture
def encoder(tmp_path):
    """The folder of a tiny wav2vec 2.0, and the overrides that train on it."""
    helpers.save_encoder(tmp_path / "encoder")
    keys = {"name": str(tmp_path / "encoder"), "dropout": 0}
    return tmp_path / "encoder", ["model_type=pretrained", f"model={json.dumps(keys)}"]


@pytest.fixture
def interpreted(monkeypatch):
    """Tensors on the host take a GPU's path, with its kernels under Triton's interpreter."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("with a GPU, the kernels are compiled rather than interpreted")
    monkeypatch.setattr(gpu, "takes_triton", lambda _: True)


@pytest.fixture(autouse=True)
def _no_fallbacks_left_over(monkeypatch):
    monkeypatch.setattr(gpu, "fallbacks", {})


@pytest.fixture
def cuda_autocast():
    """`torch.autocast("cuda")` turns itself off without a GPU, which fake tensors do not need."""

    @contextlib.contextmanager
    def autocast(dtype):
        before = torch.get_autocast_dtype("cuda")
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", dtype)
        try:
            yield
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", before)
            torch.clear_autocast_cache()

    return autocast


@pytest.fixture(scope="session")
def open_data():
    def open_data(path, dataset="auto", **settings):
        settings = {"num_features": 16, **settings}
        return Data(DataConfig(dataset=str(dataset), data_path=str(path), **settings), seed=0)

    return open_data
