"""What the training and evaluation jobs share: data that each process opens for itself."""

from typing import Any

from asr.config import Config
from asr.data import cache
from asr.data.dataset import Data
from asr.support.log import silenced


class DataJob:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._data: Data | None = None
        self._is_copy = False
        self._verified: cache.Stamps = {}

    def open_data(self) -> Data:
        raise NotImplementedError

    def open_splits(self, data: Data) -> None:
        """Read all that the job will need, so that a fault shows before the first step."""
        raise NotImplementedError

    @property
    def data(self) -> Data:
        if self._data is None:
            # The process that prepared the job has said it all.
            with silenced(self._is_copy), cache.trusting(self._verified):
                self._data = self.open_data()
                if self._is_copy:
                    self.open_splits(self._data)
        return self._data

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_data": None, "_is_copy": True, "_verified": cache.verified}
