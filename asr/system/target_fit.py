"""Whether targets fit the frames that a model makes of their audio, judged from lengths alone."""

import sys

import numpy as np
import torch

from asr.config import DataConfig
from asr.data.dataset import Data
from asr.data.utterance import Utterance
from asr.support.errors import InputError, shortlist
from asr.support.log import clock
from asr.system.system import System

ADVICE = "Use a smaller stride or word pieces, turn ASG's garbage off, or correct the transcript."

# The memory of attention and of the loss grows with the square of an utterance's length.
_LONGEST_SECONDS = 120


def misfit(utterance: Utterance, data: Data, system: System) -> str | None:
    """Why this utterance's target does not fit, if it does not."""
    samples = round((utterance.seconds or 0) * data.config.sample_rate)
    frames = int(system.model.output_lengths(torch.tensor(data.frontend.num_frames(samples))))
    target = data.preprocessor.encode(data.preprocessor.spell(utterance.text))
    if system.criterion.fits(target, frames):
        return None
    if not (needed := system.criterion.min_frames(target)):
        return f"{utterance.id} has an empty target, which only a blank or garbage can spell"
    if needed == sys.maxsize:
        return f"the text of {utterance.id} cannot be cut into the tokens"
    return f"the target of {utterance.id} is too long: it needs {needed} frames and has {frames}"


def overlength(utterance: Utterance, config: DataConfig) -> str | None:
    """Why this utterance is too long to train on, if it is. `data.max_duration` overrules that."""
    if config.max_duration or not (utterance.seconds or 0) > _LONGEST_SECONDS:
        return None
    return (
        f"{utterance.id} lasts {clock(utterance.seconds or 0)}, and training takes utterances of "
        f"up to {_LONGEST_SECONDS} s. Cut it into utterances with asr.segment, or set "
        "data.max_duration, which leaves out all that are longer"
    )


def check_short_enough(data: Data) -> None:
    if data.splits:
        corpus = data.splits.usable("train", training=True)
        positions = np.flatnonzero(corpus.seconds > _LONGEST_SECONDS)
        if len(positions) and (reason := overlength(first := corpus[positions[0]], data.config)):
            others = shortlist(corpus[position].id for position in positions[1:])
            more = f" Also too long: {others}." if others else ""
            raise InputError(f"{first.origin}: {reason}.{more}")


def check_some_target_fits(data: Data, system: System) -> None:
    """A module's own `Dataset` cannot tell without loading, so the loop checks for it."""
    if data.splits:
        corpus = data.splits.usable("train", training=True)
        if all(misfit(utterance, data, system) for utterance in corpus):
            first = corpus[0]
            raise InputError(
                f"No training target fits its frames. At {first.origin}, "
                f"{misfit(first, data, system)}. {ADVICE}"
            )
