"""Judge from lengths alone whether utterances can be trained on."""

import numpy as np
import torch

from asr.config import DataConfig
from asr.data.dataset import Data
from asr.data.utterance import Utterance
from asr.support.errors import InputError, shortlist
from asr.support.log import clock
from asr.tasks.task import Task

# The memory of attention and of the loss grows with the square of an utterance's length.
_LONGEST_SECONDS = 120


def misfit(utterance: Utterance, data: Data, task: Task) -> str | None:
    """Say why this utterance's target does not fit, if it does not."""
    samples = round((utterance.seconds or 0) * data.config.sample_rate)
    frames = int(task.model.output_lengths(torch.tensor(data.frontend.num_frames(samples))))
    target = task.tokenizer.encode(utterance.text)
    return None if task.weight(target, frames) else task.misfit(target, frames, utterance.id)


def overlength(utterance: Utterance, config: DataConfig) -> str | None:
    """Say why this utterance is too long to train on, unless `data.max_duration` is set."""
    if config.max_duration or not (utterance.seconds or 0) > _LONGEST_SECONDS:
        return None
    return (
        f"{utterance.id} lasts {clock(utterance.seconds or 0)}, and training takes utterances of "
        f"up to {_LONGEST_SECONDS} s. Cut it into utterances with asr.segment, or set "
        "data.max_duration, which leaves out all that are longer"
    )


def check_short_enough(data: Data) -> None:
    corpus = data.utterances("train", training=True)
    positions = np.flatnonzero(data.seconds("train", training=True) > _LONGEST_SECONDS).tolist()
    if positions and (reason := overlength(first := corpus[positions[0]], data.config)):
        others = shortlist(corpus[position].id for position in positions[1:])
        more = f" Also too long: {others}." if others else ""
        raise InputError(f"{first.origin}: {reason}.{more}")


def check_some_target_fits(data: Data, task: Task) -> None:
    """Refuse a corpus of which nothing could be learned. For a `Dataset`, the loop does so."""
    corpus = data.utterances("train", training=True)
    if len(corpus) and all(misfit(utterance, data, task) for utterance in corpus):
        raise InputError(
            f"No training target fits its frames. At {corpus[0].origin}, "
            f"{misfit(corpus[0], data, task)}. {task.misfit_advice}"
        )
