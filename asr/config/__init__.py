"""The typed config. `asr.system.config` loads one."""

from asr.config.data import AugmentConfig, CorpusConfig, DataConfig, TextConfig
from asr.config.optim import OptimConfig
from asr.config.schema import Config, DecodeConfig

__all__ = [
    "AugmentConfig",
    "Config",
    "CorpusConfig",
    "DataConfig",
    "DecodeConfig",
    "OptimConfig",
    "TextConfig",
]
