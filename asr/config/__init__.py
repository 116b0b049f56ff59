"""The typed config. `asr.system.config` loads one."""

from asr.config.data import AugmentConfig, CorpusConfig, DataConfig, TextConfig
from asr.config.optim import OptimConfig
from asr.config.schema import Config, DecodeConfig, EvaluationConfig

__all__ = [
    "AugmentConfig",
    "Config",
    "CorpusConfig",
    "DataConfig",
    "DecodeConfig",
    "EvaluationConfig",
    "OptimConfig",
    "TextConfig",
]
