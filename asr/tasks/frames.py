"""The task of CTC, ASG and the transducer criterion: the model scores each class at each frame."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from asr.config import DecodeConfig
from asr.criteria import Criterion
from asr.criteria.base import PackedTargets, labels_of
from asr.criteria.registry import criterion_entry
from asr.data.batching.batch import Batch
from asr.decoding.beam import FrameBeam, Search
from asr.decoding.endpoints import Endpoints
from asr.decoding.hypothesis import Frames, Hypothesis, UtteranceScores
from asr.decoding.paths import Labels, best_paths, path_scores
from asr.decoding.search import BeamSearch
from asr.decoding.vocabulary import Vocabulary
from asr.distributed.device import HostCopy
from asr.models.base import WeightedOutputs, with_new_tokens
from asr.models.registry import model_entry
from asr.support.native.gpu import to_device
from asr.tasks.task import Setup, StartDecoding, Task, Wanted, Weights
from asr.text import Preprocessor


class FrameTask(Task):
    """The model's outputs are emissions. Criteria compute in float32, so they leave autocast."""

    tokenizer: Preprocessor
    criterion: Criterion

    def __init__(self, setup: Setup) -> None:
        assert isinstance(setup.tokenizer, Preprocessor)
        entry = criterion_entry(setup.config)
        criterion = entry.build(setup.tokenizer)
        super().__init__(setup, criterion.num_outputs, criterion)
        self.labels = Labels.of(criterion, setup.tokenizer.tokens)
        self.packs_ahead = entry.packs_ahead
        self.is_replayable = self.model_is_replayable and entry.is_replayable()
        self._consistency_weight = setup.config.data.augment.consistency_weight
        self._has_published_head = model_entry(setup.config).has_published_head()

    def losses(self, states: Tensor, num_frames: Tensor, targets: PackedTargets) -> Tensor:
        return self.criterion(states, targets, num_frames, "none")

    def loss_terms(self, batch: Batch, outputs: WeightedOutputs) -> dict[str, Tensor]:
        with self.autocast(enabled=False):
            terms = super().loss_terms(batch, outputs)
            if batch.num_views == 2:
                first, second = batch.views_of(outputs["final"][1])
                _, num_labels = labels_of(self.criterion, batch.packed.targets, first.device)
                divergence = consistency_loss(first, second, batch.packed.num_frames) / num_labels
                terms["consistency"] = self._consistency_weight * divergence
        return terms

    def weight(self, target: Tensor, num_frames: int) -> int:
        return int(self.criterion.fits(target, num_frames))

    def misfit(self, target: Tensor, num_frames: int, name: str) -> str:
        if not (needed := self.criterion.min_frames(target)):
            return f"{name} has an empty target, which only a blank or garbage can spell"
        if needed == sys.maxsize:
            return f"the text of {name} cannot be cut into the tokens"
        return f"the target of {name} is too long: it needs {needed} frames and has {num_frames}"

    def pack_targets(self, targets: Sequence[Tensor], rounded: bool) -> PackedTargets:
        return self.criterion.pack_batch(targets, self.device.type != "cpu", rounded)

    def training_labels(self, states: Tensor, num_frames: Tensor) -> tuple[Tensor, Tensor]:
        with self.autocast(enabled=False):
            return self.criterion.decode(states, num_frames)

    def tokens_of(self, labels: list[int]) -> list[int]:
        return self.criterion.unpack(labels)

    def decode(self, states: Tensor, num_frames: Tensor) -> list[Hypothesis]:
        return self.pool_decoder(Wanted())(states, num_frames, ())()

    def pool_decoder(self, wanted: Wanted) -> StartDecoding:
        def start(states: Tensor, num_frames: Tensor, _: object) -> Callable[[], list[Hypothesis]]:
            with self.autocast(enabled=False):
                return start_best_paths(self.criterion, self.labels, states, num_frames, wanted)

        return start

    def beam_search(
        self, vocabulary: Vocabulary, config: DecodeConfig, segmented: bool
    ) -> BeamSearch:
        return FrameBeam(self.criterion, self.tokenizer.tokens, vocabulary, config, segmented)

    def live_decoder(self, beam: BeamSearch | None, pause_seconds: float) -> "LiveFrameDecoder":
        assert beam is None or isinstance(beam, FrameBeam)
        return LiveFrameDecoder(self, beam, Endpoints(self.frame_seconds(), pause_seconds))

    def weights_for_new_tokens(self, weights: Weights, old_tokens: list[str]) -> Weights:
        """Drop the layers with a row for each class, but keep a published head's known rows."""
        shapes = {name: tensor.shape for name, tensor in self.model.state_dict().items()}
        last = [name for name in shapes if shapes[name][:1] == (self.criterion.num_outputs,)][-1:]
        head = tuple(f"model.{name}".rpartition(".")[0] + "." for name in last)
        tokens, kept = (old_tokens, self.tokenizer.tokens), {}
        for name, tensor in super().weights_for_new_tokens(weights, old_tokens).items():
            if not name.startswith(head) and ".conditioning." not in name:
                kept[name] = tensor
            elif self._has_published_head and len(tensor) == len(old_tokens) + 1:
                kept[name] = with_new_tokens(tensor, *tokens)
        return kept


def start_best_paths(
    criterion: Criterion, labels: Labels, emissions: Tensor, num_frames: Tensor, wanted: Wanted
) -> Callable[[], list[Hypothesis]]:
    """Start decoding each frame's class on the device, and return a function that waits for it."""
    scores, moves = criterion.path_scores(emissions, to_device(num_frames, emissions.device))
    paths = best_paths(criterion, emissions, num_frames).long().clamp(0, scores.shape[2] - 1)
    on_path = scores.gather(2, paths[..., None])[..., 0] - scores.logsumexp(2)
    tensors, with_scores = {"paths": paths, "on_path": on_path}, wanted.scores or wanted.search
    if with_scores:
        tensors |= {"scores": scores} | ({} if moves is None else {"moves": moves})
    if wanted.emissions:
        tensors["emissions"] = emissions.float()
    copy = HostCopy(**tensors)

    def hypothesis(row: int, length: int) -> Hypothesis:
        arrays, frames = copy.get(), (row, slice(length))
        best = labels.hypothesis(arrays["paths"][frames], arrays["on_path"][frames])
        best = best.with_marks_attached(labels.tokens)
        if not with_scores:
            return best
        scores = UtteranceScores(arrays["scores"][frames], arrays.get("moves"))
        emitted = arrays["emissions"][frames] if wanted.emissions else None
        return replace(best, frames=Frames(arrays["paths"][frames], scores, emitted))

    return lambda: [hypothesis(*entry) for entry in enumerate(num_frames.tolist())]


def consistency_loss(first: Tensor, second: Tensor, lengths: Tensor) -> Tensor:
    """Return two views' mean KL divergence, summed over frames (CR-CTC, Yao et al., 2025).

    Each view's emissions [batch, frames, classes] learn from the other's as from a fixed teacher.
    """
    frames = torch.arange(first.shape[1], device=first.device)
    padding = frames >= to_device(lengths, first.device)[:, None]
    views = torch.stack([first, second]).float().masked_fill(padding[..., None], 0).log_softmax(-1)
    teachers = views.detach().flip(0)
    return (teachers.exp() * (teachers - views)).sum((0, 2, 3)) / 2


class LiveFrameDecoder:
    """Decodes a stream's emissions as they come, and ends an utterance at each endpoint."""

    def __init__(self, task: FrameTask, beam: FrameBeam | None, endpoints: Endpoints) -> None:
        self._task, self._beam, self._endpoints = task, beam, endpoints
        self._emissions: list[Tensor] = []  # Those of the open utterance.
        self._search: Search | None = None
        self._last: int | None = None  # The best class of the frame before.

    def feed(self, states: Tensor) -> Iterator[tuple[Hypothesis, int]]:
        scores, done = self._scores(states), 0
        for end in self._ends_within(scores.frames.argmax(1).tolist()):
            self._add(states, scores, slice(done, end))
            yield self.current()
            self._emissions, self._search, done = [], None, end
        self._add(states, scores, slice(done, None))

    def current(self) -> tuple[Hypothesis, int]:
        if not self._emissions:
            return self._task.labels.hypothesis(np.empty(0, int), np.empty(0)), 0
        self._emissions = [emissions := torch.cat(self._emissions)]
        scores, length = self._scores(emissions), len(emissions)
        if self._beam and self._search:
            return self._beam.as_hypothesis(self._search.best(), scores), length
        paths = best_paths(self._task.criterion, emissions[None], torch.tensor([length]))
        return self._task.labels.scored_hypothesis(paths[0].numpy(force=True), scores), length

    def _ends_within(self, best_classes: Sequence[int]) -> Iterator[int]:
        """Yield each index into these frames at which a new utterance starts."""
        for index, label in enumerate(best_classes):
            frame = self._task.labels.write(label, "?")[0], label != self._last
            self._last = label
            if self._endpoints.ends_before(*frame):
                yield index
            if self._endpoints.ends_after(*frame):
                yield index + 1

    def _add(self, emissions: Tensor, scores: UtteranceScores, frames: slice) -> None:
        if not len(emissions[frames]):
            return
        self._emissions.append(emissions[frames])
        if self._beam:
            self._search = self._search or self._beam.start(scores.transitions)
            self._search.feed(scores.frames[frames])

    def _scores(self, emissions: Tensor) -> UtteranceScores:
        return path_scores(self._task.criterion, emissions[None], torch.tensor([len(emissions)]))[0]
