"""The typed config, which `asr.runs.run.load_config` reads from a file."""

# ruff: noqa: F401
from asr.config.data import AugmentConfig, CorpusConfig, DataConfig, TextConfig
from asr.config.schema import Config, DecodeConfig, EvaluationConfig, OptimConfig
