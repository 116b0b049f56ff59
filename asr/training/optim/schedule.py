"""The learning rate, as a function of a run's progress."""

import math

from asr.config import OptimConfig
from asr.runs.progress import Progress


def rate_factor(config: OptimConfig, progress: Progress, updates_per_epoch: int) -> float:
    """The share of the highest rate at which the next update runs."""
    done, floor = progress.updates, config.min_rate_ratio
    warm = min((done + 1) / max(config.warmup_steps, 1), 1)
    if config.schedule == "plateau":
        return warm * max(config.gamma**progress.cuts, floor)
    if config.schedule == "step":
        cuts = progress.epoch // config.step_size if config.step_size else 0
        return warm * max(config.gamma**cuts, floor)
    # Epochs may differ in their number of batches, so those to come are taken to be like this one.
    to_come = ((config.epochs or math.inf) - progress.epoch) * updates_per_epoch - progress.position
    total = min(done + to_come, config.max_steps or math.inf)
    spent = min(max(done - config.warmup_steps, 0) / max(total - config.warmup_steps, 1), 1)
    left = 1 - spent if config.schedule == "linear" else (1 + math.cos(math.pi * spent)) / 2
    return warm * (floor + (1 - floor) * left)
