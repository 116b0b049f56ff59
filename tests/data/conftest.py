import pytest

from asr.config import DataConfig
from asr.data.dataset import Data


@pytest.fixture(scope="session")
def open_data():
    def open_data(path, dataset="auto", **settings):
        settings = {"num_features": 16, **settings}
        return Data(DataConfig(dataset=str(dataset), data_path=str(path), **settings), seed=0)

    return open_data
