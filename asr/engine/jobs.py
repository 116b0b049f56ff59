"""What the training and evaluation jobs share: data that each process opens for itself."""

from typing import Any

from asr.config import Config
from asr.data.dataset import Data
from asr.reporting.log import log


class DataJob:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._data: Data | None = None
        self._announced = False

    def open_data(self) -> Data:
        raise NotImplementedError

    @property
    def data(self) -> Data:
        if self._data is None:
            log.disabled = self._announced  # The process that prepared the job has said it all.
            try:
                self._data, self._announced = self.open_data(), True
            finally:
                log.disabled = False
        return self._data

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_data": None}
