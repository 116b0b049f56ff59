"""The task of RNN-T and TDT: a joiner scores each frame together with the labels so far."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from asr.config import DecodeConfig
from asr.criteria import CTC, rnnt_loss, tdt_loss
from asr.criteria.base import PackedTargets
from asr.criteria.registry import RNNTConfig, criterion_entry
from asr.data.batching.batch import Batch
from asr.decoding.endpoints import Endpoints
from asr.decoding.greedy import GreedySearch, as_hypothesis
from asr.decoding.hypothesis import Hypothesis, Passage
from asr.decoding.paths import Labels
from asr.decoding.search import BeamSearch
from asr.decoding.transducer_beam import TransducerBeam, TransducerSearch
from asr.decoding.vocabulary import Vocabulary
from asr.models.base import WeightedOutputs, with_new_tokens
from asr.models.transducer import LSTMPredictor, StatelessPredictor, TransducerHead
from asr.support.errors import InputError
from asr.support.native.gpu import to_device
from asr.tasks.frames import start_best_paths
from asr.tasks.task import ALIGNING_MODELS, Amount, Setup, StartDecoding, Task, Wanted, Weights
from asr.text import Preprocessor

# These have a row for each token, and then those of the blank and of any durations.
_BY_TOKEN = "head.predictor.embedding.", "head.joiner.", "head.ctc."
_MOST_SEARCHED = 256  # The utterances in one greedy search, which pads them to the longest.


class TransducerTask(Task):
    """The model's last layer projects its states to the joiner's width."""

    tokenizer: Preprocessor

    def __init__(self, setup: Setup) -> None:
        keys = criterion_entry(setup.config)
        assert isinstance(keys, RNNTConfig)
        if setup.config.model.get("self_conditioning"):
            raise InputError(
                "model.self_conditioning feeds back each frame's classes, and a transducer's model "
                "has none. Remove it."
            )
        super().__init__(setup, keys.width)
        sizes = len(self.tokenizer.tokens) + 1, keys.width
        predictor = (
            LSTMPredictor(*sizes, keys.num_layers, keys.dropout)
            if keys.predictor == "lstm"
            else StatelessPredictor(*sizes, keys.context, keys.dropout)
        )
        self.head = TransducerHead(
            predictor, keys.num_durations, keys.max_symbols, with_ctc=bool(keys.ctc_weight)
        )
        self.head.blank_penalty = keys.blank_penalty
        self.ctc = CTC(blank=self.head.blank)
        self.ctc.num_outputs = sizes[0]
        self._ctc_weight, self._sigma = keys.ctc_weight, keys.step_cost
        self.is_replayable = self.model_is_replayable
        # A cell runs the joiner about one and a half times, and a frame the model three times.
        model_size = sum(weight.numel() for weight in self.model.parameters())
        self._label_share = self.head.joiner.weight.numel() / (2 * model_size)
        if published := vars(self.model).pop("published_transducer", None):
            self._take_published(published)

    def losses(self, states: Tensor, num_frames: Tensor, targets: PackedTargets) -> Tensor:
        return self._losses(states, self._predictions(targets, len(states)), num_frames, targets)

    def loss_terms(self, batch: Batch, outputs: WeightedOutputs) -> dict[str, Tensor]:
        """Divide each loss by its labels. Intermediate layers get the CTC head, if there is one."""
        targets, lengths, terms = batch.packed.targets, batch.packed.num_frames, {}
        predictions = self._predictions(targets, len(batch.inputs))
        for name, (weight, states) in outputs.items():
            (states,) = batch.views_of(states)
            if name == "final" or not self.head.ctc:
                share = weight * (1 - self._ctc_weight)
                terms[name] = share * self._losses(states, predictions, lengths, targets)
            if self.head.ctc:
                emissions = self.head.ctc(states)
                with self.autocast(enabled=False):
                    losses = self.ctc.loss(emissions, targets, lengths)
                # A transducer learns from a target that has too many labels for CTC.
                losses = losses.masked_fill(losses == torch.inf, 0)
                term = "ctc" if name == "final" else name
                terms[term] = weight * (self._ctc_weight if name == "final" else 1) * losses
        num_labels = to_device(targets.counts, self.device).clamp_min(1)
        return {name: term / num_labels for name, term in terms.items()}

    def weight(self, target: Tensor, num_frames: int) -> int:
        return int(max(len(target), 1) <= num_frames * self.head.max_symbols)

    def misfit(self, target: Tensor, num_frames: int, name: str) -> str:
        return (
            f"the target of {name} is too long: it has {len(target)} labels for {num_frames} "
            f"frames, and criterion.max_symbols is {self.head.max_symbols}"
        )

    def losses_given(self, passage: Passage, targets: Sequence[Tensor]) -> list[float]:
        """Return each target's loss, given the states that a passage's hypothesis carries."""
        states = torch.as_tensor(passage.hypothesis.states, device=self.device)
        lengths = torch.tensor([len(passage)] * len(targets))
        with self.computing():
            rows = states.expand(len(targets), -1, -1)
            return self.losses(rows, lengths, PackedTargets(targets)).tolist()

    def cost(self, seconds: Amount, labels: Amount) -> Amount:
        return seconds * (1 + self._label_share * labels)

    def decode(self, states: Tensor, num_frames: Tensor) -> list[Hypothesis]:
        search, lengths = GreedySearch(self.head, len(states)), num_frames.tolist()
        search.feed(states, lengths)
        tokens = self.tokenizer.tokens
        return [as_hypothesis(search.emissions(n), size, tokens) for n, size in enumerate(lengths)]

    def pool_decoder(self, wanted: Wanted) -> StartDecoding:
        """Search a pool's utterances together, as a step takes hardly longer for more of them."""
        if wanted.scores:
            return functools.partial(self._start_ctc_paths, wanted=wanted)
        rows: list[Tensor] = []
        searched = functools.cache(lambda: list(self._searched(rows, wanted)))

        def start(states: Tensor, num_frames: Tensor, _: object) -> Callable[[], list[Hypothesis]]:
            span = slice(len(rows), len(rows) + len(states))
            rows.extend(row[:length] for row, length in zip(states, num_frames.tolist()))
            return lambda: searched()[span]

        return start

    def beam_search(
        self, vocabulary: Vocabulary, config: DecodeConfig, segmented: bool
    ) -> BeamSearch:
        tokens = self.tokenizer.tokens
        return TransducerBeam(self.head, self.computing, tokens, vocabulary, config, segmented)

    def live_decoder(self, beam: BeamSearch | None, pause_seconds: float) -> "LiveTransducer":
        assert beam is None or isinstance(beam, TransducerBeam)
        return LiveTransducer(self, beam, Endpoints(self.frame_seconds(), pause_seconds))

    def weights_for_new_tokens(self, weights: Weights, old_tokens: list[str]) -> Weights:
        """Keep the whole head, with the rows of all tokens that the two runs share."""
        if "head.joiner.weight" not in weights:
            return super().weights_for_new_tokens(weights, old_tokens)
        tokens = old_tokens, self.tokenizer.tokens
        return {
            name: with_new_tokens(tensor, *tokens) if name.startswith(_BY_TOKEN) else tensor
            for name, tensor in weights.items()
        }

    def unsupported(self, purpose: str) -> InputError:
        return InputError(
            f"{purpose} needs a class for each frame, and this run's transducer has no CTC head. "
            f"Train one beside it with criterion.ctc_weight, or use {ALIGNING_MODELS}."
        )

    def _searched(self, rows: list[Tensor], wanted: Wanted) -> Iterator[Hypothesis]:
        for first in range(0, len(rows), _MOST_SEARCHED):
            group = rows[first : first + _MOST_SEARCHED]
            with self.computing():
                found = self.decode(pad_sequence(group, True), torch.tensor(list(map(len, group))))
            for best, row in zip(found, group):
                yield replace(best, states=row.float().numpy(force=True)) if wanted.search else best

    def _start_ctc_paths(
        self, states: Tensor, num_frames: Tensor, _: object, wanted: Wanted
    ) -> Callable[[], list[Hypothesis]]:
        assert self.head.ctc
        emissions, labels = self.head.ctc(states), Labels.of(self.ctc, self.tokenizer.tokens)
        with self.autocast(enabled=False):
            return start_best_paths(self.ctc, labels, emissions, num_frames, wanted)

    def _predictions(self, targets: PackedTargets, num_rows: int) -> Tensor:
        """Run the predictor on the batch's filler rows too, since dropout has a key for each."""
        labels, counts = (to_device(x, self.device) for x in (targets.padded, targets.counts))
        fillers = num_rows - len(counts)
        predictions = self.head.predict(
            F.pad(labels, (0, 0, 0, fillers)), F.pad(counts, (0, fillers))
        )
        return predictions[: len(counts)]

    def _losses(
        self, states: Tensor, predictions: Tensor, num_frames: Tensor, targets: PackedTargets
    ) -> Tensor:
        joiner, durations = self.head.joiner, self.head.num_durations
        arguments = states, predictions, joiner.weight, joiner.bias, targets, num_frames
        if durations:
            return tdt_loss(*arguments, durations - 1, self._sigma)
        return rnnt_loss(*arguments)

    def _take_published(self, published: Weights) -> None:
        """Load a published predictor and joiner. Any added tokens follow their own."""
        tokens = self.tokenizer.tokens
        known = tokens[: len(published["predictor.embedding.weight"]) - 1]
        weights = {f"head.{name}": tensor for name, tensor in published.items()}
        self.load_state_dict(self.weights_for_new_tokens(weights, known), strict=False)


class LiveTransducer:
    """Decodes a stream's states as they come. Each utterance starts its predictor afresh."""

    def __init__(
        self, task: TransducerTask, beam: TransducerBeam | None, endpoints: Endpoints
    ) -> None:
        self._task, self._beam, self._endpoints = task, beam, endpoints
        with task.computing():
            self._start()

    def feed(self, states: Tensor) -> Iterator[tuple[Hypothesis, int]]:
        ended = []
        with self._task.computing():
            for frame in states.split(1):
                written = self._write(frame)
                if self._endpoints.ends_before(written, is_new=True):
                    ended.append(self.current())
                    self._start()
                    written = self._write(frame)
                if self._search:
                    self._search.feed(frame)
                self._length += 1
                if self._endpoints.ends_after(written, is_new=True):
                    ended.append(self.current())
                    self._start()
        return iter(ended)

    def current(self) -> tuple[Hypothesis, int]:
        if self._search:
            return self._search.best(), self._length
        emissions = [e for e in self._greedy.emissions(0) if e.frame < self._length]
        return as_hypothesis(emissions, self._length, self._task.tokenizer.tokens), self._length

    def _start(self) -> None:
        self._greedy, self._length = GreedySearch(self._task.head, 1), 0
        self._search = TransducerSearch(self._beam) if self._beam else None

    def _write(self, frame: Tensor) -> str:
        """Return the text that the greedy search writes at this frame."""
        emissions, tokens = self._greedy.emissions(0), self._task.tokenizer.tokens
        count = len(emissions)
        self._greedy.feed(frame[None], [1])
        return "".join(tokens[emission.token] for emission in emissions[count:])
