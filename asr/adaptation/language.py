"""Settle which language a corpus is in, and which one Whisper is told."""

import collections
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from asr.adaptation.corpus import Corpus
from asr.adaptation.models import Model
from asr.adaptation.stages import Stages, open_run
from asr.data import Utterance, audio
from asr.decoding.prompts import code_of
from asr.distributed.group import Group
from asr.runs.run import Run
from asr.support.log import log
from asr.tasks.seq2seq import Seq2SeqTask

_WINDOWS, _UTTERANCES_A_WINDOW = 5, 10


class Language(NamedTuple):
    given: str | None  # The user's code, or the only one in the corpus's column.
    heard: str | None  # What Whisper takes it for. It is asked unless it knows the given one.
    spoken: list[str]  # The languages that a model must have to be worth trying.

    @property
    def code(self) -> str | None:
        return self.given or (self.heard if len(self.spoken) < 2 else None)

    def settings(self, model: Model) -> dict[str, Any]:
        """Return the overrides that tell a published model the language."""
        settings: dict[str, Any] = {"data.text.language": self.code}
        if model.is_whisper and self.heard and self.code != self.heard:
            settings["criterion.borrowed_language"] = self.heard
        return settings


def settle(stages: Stages, corpus: Corpus, given: str | None, names: Sequence[str]) -> Language:
    """`names` are the models among which to look for a Whisper that can detect the language."""
    named = [code_of(given)] if given else corpus.languages
    given = given or (named[0] if len(named) == 1 else None)
    whispers = importlib.import_module("transformers.models.whisper.tokenization_whisper").LANGUAGES
    if named and whispers.keys() >= set(named):
        return Language(given, None, named)
    detectors = (model for name in names if (model := stages.model(name)) and model.is_whisper)
    heard = None
    if detector := next((model for model in detectors if model.has_head), None):
        train = corpus.data.splits.usable("train", training=True)
        order = np.random.default_rng(0).permutation(len(train))[: _WINDOWS * _UTTERANCES_A_WINDOW]
        sample = [train[position] for position in order]
        heard = stages.journal.once(
            "language",
            lambda: stages.launch(_detect, open_run(stages.converted(detector.name), {}), sample),
        )
    if heard:
        advice = "" if named else " If that is wrong, stop and give --language."
        log.info(f"To {detector and detector.name}, the speech sounds like {heard}.{advice}")
    spoken = [
        code if code in whispers else heard or code for code in named or filter(None, [heard])
    ]
    return Language(given, heard, list(dict.fromkeys(spoken)))


def _detect(run: Run, sample: list[Utterance], group: Group) -> str | None:
    """Return the commonest language of a few windows. Single short clips are often mistaken."""
    task = cast(Seq2SeqTask, run.task(*run.weights()).place_on(group.device))
    if not task.prompts.language_tokens:
        return None
    rate, votes = task.frontend.sample_rate, collections.Counter[int]()
    for first in range(min(_WINDOWS, len(sample))):
        clips = [audio.load(utterance.audio, rate) for utterance in sample[first::_WINDOWS]]
        window = np.concatenate(clips)[: round(rate * (task.frontend.window_seconds or 0))]
        with task.computing():
            states = task.model(torch.from_numpy(window)[None, None].to(group.device))[0]
            votes[int(task.writer.detect_languages(states))] += 1
    codes = {token: code for code, token in task.tokenizer.source.languages.items()}
    return codes[votes.most_common(1)[0][0]]
