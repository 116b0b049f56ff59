"""The updates of an epoch of training, or of an evaluation, as a config asks for them."""

from asr.config import Config
from asr.data.batching.examples import CorpusExamples, Examples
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
    joins = examples.joins(epoch) if isinstance(examples, CorpusExamples) else None
    seconds = joins.seconds if joins else examples.seconds(epoch)
    plan = plan_epoch(
        seconds,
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
    """A split's batches, or `limit` of them. The seed has no say, so that all runs compare."""
    optim, size, examples = config.optim, config.evaluation.batch_size, data.examples(split)
    seconds = examples.seconds(0)
    limits = (size, None) if size else (optim.batch_size, optim.batch_seconds)
    plan = plan_epoch(seconds, *limits, 0, 0, examples.shards, row_groups=examples.row_groups)
    return Updates(examples, data.frontend, plan.first(limit), seconds, 0, rank, num_ranks)


def seconds_limit(config: Config) -> float | None:
    """The most audio in a pass. It decides no batch, so a plan needs no number for "auto"."""
    limit = config.optim.max_seconds_per_rank
    return None if isinstance(limit, str) else limit
