"""The typed config, and how it is loaded and overridden."""

from asr.config.data import AugmentConfig, CorpusConfig, DataConfig, TextConfig
from asr.config.earlier import as_the_run_had
from asr.config.load import differences, load_config, parse_config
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
    "as_the_run_had",
    "differences",
    "load_config",
    "parse_config",
]
