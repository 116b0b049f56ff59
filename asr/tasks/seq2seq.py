"""The task of an encoder and an attention decoder, which predicts each token from those before."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from asr.config import Config, DecodeConfig
from asr.criteria.registry import Seq2SeqConfig, criterion_entry
from asr.data.batching.batch import Batch
from asr.data.batching.examples import Example
from asr.data.batching.windows import WindowPlan
from asr.data.dataset import Data
from asr.decoding.hypothesis import Hypothesis, Passage
from asr.decoding.prompts import PromptedSearch, Prompts
from asr.decoding.search import BeamSearch
from asr.decoding.vocabulary import Vocabulary
from asr.decoding.writer import Writer
from asr.models.pretrained.encoder_decoder import EncoderDecoder
from asr.models.pretrained.entry import PretrainedConfig
from asr.models.registry import model_entry
from asr.support.errors import InputError
from asr.support.native.gpu import to_device
from asr.tasks.task import ALIGNING_MODELS, Amount, Setup, StartDecoding, Task, Wanted
from asr.text.byte_pieces import ByteTokenizer


@dataclass(frozen=True)
class PrefixedTargets:
    """Each row has the tokens that the decoder is told, then its text, and then the end token."""

    tokens: Tensor  # [batch, longest]
    scored: Tensor  # The flat positions in [batch, longest - 1] whose next token has a loss.
    lacks_language: bool  # If True, the start token holds the place of some row's language.

    def map(self, function: Callable[[Any], Any]) -> "PrefixedTargets":
        return replace(self, tokens=function(self.tokens), scored=function(self.scored))


class Seq2SeqTask(Task):
    """An utterance weighs as much as it has tokens, so the loss is a mean over all ranks' tokens.

    The language's token is scored only against the other languages. That teaches detection, and
    leaves alone the model's probability that there is no speech, which has the same position.
    """

    model: EncoderDecoder
    tokenizer: ByteTokenizer
    reports_by_weight = True
    misfit_advice = "Cut long utterances to fit Whisper's window, with asr.segment and a CTC model."

    def __init__(self, setup: Setup) -> None:
        config = setup.config
        if config.decode.lm or config.decode.lm_order or config.decode.lexicon:
            raise self.unsupported("An n-gram or a lexicon")
        super().__init__(setup, len(setup.tokenizer.tokens))
        self.prompts = Prompts(
            self.tokenizer,
            self.model.generation["is_multilingual"],
            self.model.config.max_target_positions,
            config.data.text.language,
            cast(Seq2SeqConfig, criterion_entry(config)).borrowed_language,
        )
        self.writer = Writer(self.model, self.prompts)
        self._window_frames = self.model.config.max_source_positions

    def losses(self, states: Tensor, num_frames: Tensor, targets: Any) -> Tensor:
        tokens, scored = (to_device(x, self.device) for x in (targets.tokens, targets.scored))
        if targets.lacks_language:
            tokens, languages = tokens.clone(), tokens[:, 1]
            detected = self.writer.detect_languages(states)
            tokens[:, 1] = languages.where(languages != self.tokenizer.source.start, detected)
        hidden, following = self.model.read(tokens[:, :-1], states), tokens[:, 1:]
        logits = self.model.logits(hidden.flatten(0, 1).index_select(0, scored))
        by_token = F.cross_entropy(logits, following.flatten()[scored], reduction="none")
        by_position = by_token.new_zeros(following.numel()).index_copy(0, scored, by_token)
        losses = by_position.view(following.shape).sum(1)
        if span := self.prompts.language_tokens:
            logits = self.model.logits(hidden[:, 0], span)
            losses = losses + F.cross_entropy(logits, tokens[:, 1] - span.start, reduction="none")
        return losses

    def losses_given(self, passage: Passage, targets: Sequence[Tensor]) -> list[float]:
        """Return each text's loss, given the states that a passage's hypothesis carries."""
        writing = passage.hypothesis.writing
        assert writing
        states = torch.as_tensor(writing.states, device=self.device).expand(len(targets), -1, -1)
        rows = [self._prefixed(target, writing.language.code, "") for target in targets]
        with self.computing():
            return self.losses(states, torch.empty(0), self.pack_targets(rows, False)).tolist()

    def weight(self, target: Tensor, num_frames: int) -> int:
        fits = num_frames <= self._window_frames and len(target) <= self.prompts.longest_text
        return (len(target) + 1 + bool(self.prompts.language_tokens)) * fits

    def misfit(self, target: Tensor, num_frames: int, name: str) -> str:
        limits = f"{self.frontend.window_seconds:g} s and {self.prompts.longest_text} tokens"
        return (
            f"{name} has {num_frames * self.frame_seconds():.1f} s and {len(target)} tokens, and a "
            f"window holds {limits}"
        )

    def targets_of(self, batch: Batch, texts: list[Tensor], weights: list[int]) -> list[Tensor]:
        languages, names = batch.languages or [""], batch.ids or [""]
        fitting = (text if weight else text[:0] for text, weight in zip(texts, weights))
        return list(map(self._prefixed, fitting, languages, names))

    def pack_targets(self, targets: Sequence[Tensor], rounded: bool) -> PrefixedTargets:
        source, rows = self.tokenizer.source, [row if len(row) else targets[0] for row in targets]
        tokens = pad_sequence(rows, batch_first=True, padding_value=source.end)
        is_text = (tokens < source.end) | (tokens > source.untimed)
        is_text[range(len(rows)), [len(row) - 1 for row in rows]] = True
        lacks_language = bool((tokens[:, 1] == source.start).any())
        return PrefixedTargets(tokens, is_text[:, 1:].flatten().nonzero()[:, 0], lacks_language)

    def check_data(self, data: Data, scored: Sequence[str]) -> None:
        for split in ["train", *scored]:
            corpus = data.splits.usable(split, training=split == "train")
            for position in np.unique(corpus.languages, return_index=True)[1]:
                utterance = corpus[position]
                is_known = self.prompts.language_of(utterance.language, utterance.origin)
                if split == "train" and not is_known:
                    raise InputError(
                        f"{utterance.origin}: Whisper must be told the language that it learns. "
                        "Set data.text.language, or give the corpus a column `language`."
                    )

    def cost(self, seconds: Amount, labels: Amount) -> Amount:
        return 0 * seconds + cast(float, self.frontend.window_seconds)

    def decode(self, states: Tensor, num_frames: Tensor) -> list[Hypothesis]:
        return self.pool_decoder(Wanted())(states, num_frames, [Example()] * len(states))()

    def pool_decoder(self, wanted: Wanted) -> StartDecoding:
        write = functools.partial(
            self.writer.write, search=wanted.beam, keeps_states=wanted.search and not wanted.beam
        )
        return lambda states, num_frames, examples: (
            write(states, num_frames.tolist(), [(e.id, e.language) for e in examples]).copy
        )

    def beam_search(
        self, vocabulary: Vocabulary, config: DecodeConfig, segmented: bool
    ) -> BeamSearch:
        return PromptedSearch(self.prompts, vocabulary, config, segmented)

    def unsupported(self, purpose: str) -> InputError:
        return InputError(
            f"{purpose} needs a class for each frame, and Whisper's decoder has none. Use "
            f"{ALIGNING_MODELS}. For another language, train a CTC head on Whisper's encoder "
            "(docs/first_model.md)."
        )

    def _prefixed(self, target: Tensor, given: str, name: str) -> Tensor:
        source = self.tokenizer.source
        language = self.prompts.language_of(given, name)
        is_timed = bool(len(target) and target[0] > source.untimed)
        prefix = self.prompts.prefix(language and language.code, is_timed)
        return torch.tensor([*prefix, *target.tolist(), source.end])


def window_plan(config: Config) -> WindowPlan:
    most_tokens = cast(PretrainedConfig, model_entry(config)).most_tokens()
    return WindowPlan(most_tokens, cast(Seq2SeqConfig, criterion_entry(config)).short_share)


def language_settings(config: Config) -> list[str | None]:
    """Return the settings that change what Whisper is told, and so writes. Others have none."""
    if not isinstance(entry := criterion_entry(config), Seq2SeqConfig):
        return []
    return [config.data.text.language, entry.borrowed_language]
