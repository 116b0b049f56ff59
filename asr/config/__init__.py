"""The typed config, which `asr.runs.run.load_config` reads from a file."""

from asr.config.data import AugmentConfig, CorpusConfig, DataConfig, TextConfig
from asr.config.schema import Config, DecodeConfig, EvaluationConfig, OptimConfig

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
