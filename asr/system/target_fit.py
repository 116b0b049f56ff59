"""Whether targets fit the frames that a model makes of their audio, judged from lengths alone."""

import sys

import torch

from asr.data.dataset import Data
from asr.data.utterance import Utterance
from asr.support.errors import InputError
from asr.system.system import System

ADVICE = "Use a smaller stride or word pieces, turn ASG's garbage off, or correct the transcript."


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
