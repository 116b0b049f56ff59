"""Plan the updates of a training epoch, or the batches of an evaluation, from a config."""

from asr.config import Config
from asr.data.batching.examples import Examples
from asr.data.batching.plan import plan_epoch
from asr.data.batching.updates import Updates
from asr.data.dataset import Data


def training_examples(data: Data, config: Config) -> Examples:
    return data.examples("train", training=not config.debug.overfit)


def plan_updates(
    data: Data, config: Config, epoch: int, rank: int = 0, num_ranks: int = 1
) -> Updates:
    optim, overfit, examples = config.optim, config.debug.overfit, training_examples(data, config)
    epoch = 0 if overfit else epoch
    joins = examples.joins(epoch)
    seconds = joins.seconds if joins else examples.seconds(epoch)
    plan = plan_epoch(
        seconds.clip(min=data.frontend.window_seconds or 0),
        optim.batch_size,
        optim.batch_seconds,
        data.seed,
        epoch,
        examples.shards,
        examples.weights,
        examples.copies,
        examples.row_groups,
        joins.is_first if joins else None,
    )
    sharing = rank, num_ranks, seconds_limit(config), optim.accumulate, joins
    return Updates(examples, data.frontend, plan.first(overfit), seconds, epoch, *sharing)


def plan_evaluation(
    data: Data, config: Config, split: str, limit: int | None, rank: int = 0, num_ranks: int = 1
) -> Updates:
    """Plan a split's batches, or `limit` of them. The seed is ignored, so that runs compare."""
    optim, size, examples = config.optim, config.evaluation.batch_size, data.examples(split)
    seconds = examples.seconds(0)
    limits = (size, None) if size else (optim.batch_size, optim.batch_seconds)
    plan = plan_epoch(seconds, *limits, 0, 0, examples.shards, row_groups=examples.row_groups)
    return Updates(examples, data.frontend, plan.first(limit), seconds, 0, rank, num_ranks)


def seconds_limit(config: Config) -> float | None:
    """Return the limit on the audio in one pass, or None for "auto": no batch depends on it."""
    limit = config.optim.max_seconds_per_rank
    return None if isinstance(limit, str) else limit
