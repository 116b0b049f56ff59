"""Warnings of settings that train rightly, but slower or otherwise than they seem to say."""

import torch

from asr.config import Config
from asr.data.dataset import Data
from asr.models import Conformer
from asr.support.log import log
from asr.system.system import System

_HEAD_MULTIPLE = 8  # What cuDNN's and the memory-efficient attention need in half precision.


def warn_of_slow_settings(system: System, data: Data, config: Config, where: torch.device) -> None:
    model = system.model
    multiple = _HEAD_MULTIPLE * 2 // system.dtype.itemsize
    if where.type == "cuda" and isinstance(model, Conformer) and model.head_size % multiple:
        log.warning(
            "Attention heads of width %d reach none of a GPU's fused kernels, so they are slow and "
            "take memory quadratic in the length. Make model.width / model.num_heads a multiple "
            "of %d.",
            model.head_size,
            _HEAD_MULTIPLE,
        )
    examples = data.examples("train", training=not config.debug.overfit)
    if examples.shards is not None and not config.data.fill_batches:
        log.warning(
            "No batch is larger than its shard or row group. data.fill_batches=true fills them."
        )
