"""The base class of tasks. A task is the one module that the ranks keep in step."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar, cast

import torch
from numpy import ndarray
from torch import Tensor, nn

from asr.config import Config, DecodeConfig
from asr.criteria.base import PackedTargets
from asr.criteria.registry import RNNTConfig, criterion_entry
from asr.data.batching.batch import Batch, Packed
from asr.data.batching.examples import Example
from asr.data.dataset import Data
from asr.data.features.frontend import Frontend, LogMel, Stage
from asr.data.features.kaldi import SherpaLogMel
from asr.data.features.live import LiveLogMel
from asr.data.features.waveform import Waveform
from asr.decoding.hypothesis import Hypothesis
from asr.decoding.search import BeamSearch
from asr.decoding.vocabulary import Vocabulary
from asr.distributed.device import compute_dtype, using_tf32
from asr.models.base import CachingEncoder, Chunking, WeightedOutputs
from asr.models.layers import Dropout, DropoutKeys
from asr.models.registry import model_entry
from asr.support.errors import InputError
from asr.support.log import log_once
from asr.text import Tokenizer

Phase = Callable[[str], contextlib.AbstractContextManager[object]]  # Times a block under a name.
Weights = dict[str, Tensor]
Amount = TypeVar("Amount", float, ndarray)
PARTS = ("model", "head", "criterion")  # The attributes of a task that may hold weights.
ALIGNING_MODELS = (
    "a run whose criterion_type is ctc or asg, such as asr.convert makes of "
    "ibm-granite/granite-speech-5.0-470m-turboctc or nvidia/parakeet-ctc-0.6b"
)
_TAIL_SECONDS = 0.24

# Takes states, their numbers of frames and their examples. It returns a function that waits for the
# hypotheses.
StartDecoding = Callable[[Tensor, Tensor, Sequence[Example]], Callable[[], list[Hypothesis]]]


class Setup(NamedTuple):
    config: Config
    tokenizer: Tokenizer
    download: bool = False  # If False, pretrained weights stay random, for a checkpoint to fill.


class Output(NamedTuple):
    losses: Tensor  # [batch]
    terms: dict[str, Tensor]  # The weighted terms that add up to the losses, each [batch].
    decoded: tuple[Tensor, Tensor] | None  # The result of `Task.training_labels`.


class Loss(NamedTuple):
    total: float
    terms: dict[str, float]  # Empty if the loss has a single term.
    weight: int  # 0 if the target is too long for the frames.


class Wanted(NamedTuple):
    """What a hypothesis should carry beside its tokens."""

    scores: bool = False  # Its `frames`, for alignment.
    emissions: bool = False  # The emissions among those.
    search: bool = False  # Whatever the task's beam search reads.
    beam: BeamSearch | None = None  # That search, for a task that runs it as it decodes.


class LiveDecoder(Protocol):
    def feed(self, states: Tensor) -> Iterator[tuple[Hypothesis, int]]:
        """Take [frames, width]. Yield each utterance that ends there, with its number of frames."""

    def current(self) -> tuple[Hypothesis, int]:
        """Return the utterance that is still open, as if it ended now."""


class Task(nn.Module):
    """A model that gives `width` numbers a frame, with a loss and a decoder for those states.

    A subclass defines `losses` and `decode`, and keeps any layers of its own in `self.head`. The
    head learns as the model does. A `criterion` has its own rate and gets no weight decay.
    """

    dropout_seed: (
        Tensor  # Set for each update. With an utterance's id, it seeds that one's dropout.
    )
    packs_ahead = True  # If True, a loader worker may call `pack`.
    is_replayable = False  # If True, `forward` reads nothing on the host, and fits a CUDA graph.
    reports_by_weight = False  # If False, each utterance counts once in the loss that is reported.
    misfit_advice = (
        "Use a smaller stride or word pieces, turn ASG's garbage off, or correct the transcript."
    )

    def __init__(self, setup: Setup, width: int, criterion: nn.Module | None = None) -> None:
        super().__init__()
        config, entry = setup.config, model_entry(setup.config)
        self.tokenizer, self.frontend = setup.tokenizer, make_frontend(config)
        self.dtype = torch.float32  # The type of matrix products, which `place_on` chooses.
        self._precision, self.tf32 = config.optim.precision, config.optim.tf32
        self.register_buffer("dropout_seed", torch.tensor(0), persistent=False)
        self._dropout_keys = DropoutKeys()
        self.criterion: Any = criterion
        self.model = entry.build(config.data.num_features, width, setup.download)
        self.model_is_replayable = entry.is_replayable(self.model)
        self.chunking: Chunking | None = getattr(self.model, "chunking", None)
        self.chunk_frames = 0  # The chunk size outside training. 0 means full context.

    # What a subclass must define.

    def losses(self, states: Tensor, num_frames: Tensor, targets: PackedTargets) -> Tensor:
        """Return each utterance's loss, given the model's states [batch, frames, width]."""
        raise NotImplementedError

    def decode(self, states: Tensor, num_frames: Tensor) -> list[Hypothesis]:
        """Return each utterance's best tokens. `num_frames` is on the host."""
        raise NotImplementedError

    # What a subclass may define.

    def weight(self, target: Tensor, num_frames: int) -> int:
        """Return what an utterance adds to the divisor of the summed losses, over all ranks.

        1 gives a mean over utterances. 0 leaves out a target that does not fit its frames.
        """
        return 1

    def misfit(self, target: Tensor, num_frames: int, name: str) -> str:
        """Say why the target of the utterance `name` has a weight of 0."""
        return f"the target of {name} does not fit its {num_frames} frames"

    def targets_of(self, batch: Batch, texts: list[Tensor], weights: list[int]) -> list[Tensor]:
        """Return the targets to pack, with any tokens that the task puts around their text."""
        return texts

    def check_data(self, data: Data, scored: Sequence[str]) -> None:
        """Refuse what would later stop a training that scores these splits."""

    def pack_targets(self, targets: Sequence[Tensor], rounded: bool) -> Any:
        """Prepare targets on the host. With `rounded`, pad them to one of a few widths."""
        return PackedTargets(targets, rounded=rounded)

    def cost(self, seconds: Amount, labels: Amount) -> Amount:
        """Price a padded row of a batch in seconds, for balancing ranks and limiting a pass."""
        return seconds

    def blocks(self) -> list[nn.Module]:
        """Return the repeated parts, which Muon trains, FSDP shards and checkpointing reruns."""
        return self.model.blocks()

    def training_labels(self, states: Tensor, num_frames: Tensor) -> tuple[Tensor, Tensor] | None:
        """Decode within a training step, without reading from the device, if that is cheap.

        Return padded labels [batch, length] and their counts, or None for no training error rates.
        """
        return None

    def tokens_of(self, labels: list[int]) -> list[int]:
        """Convert one row of `training_labels` to tokens."""
        return labels

    def pool_decoder(self, wanted: Wanted) -> StartDecoding:
        """Return what starts to decode each pass of a pool. All start before any is waited for."""
        return lambda states, num_frames, _: self.decode(states, num_frames).copy

    def beam_search(
        self, vocabulary: Vocabulary, config: DecodeConfig, segmented: bool
    ) -> BeamSearch:
        raise self.unsupported("A beam search")

    def live_decoder(self, beam: BeamSearch | None, pause_seconds: float) -> LiveDecoder:
        raise self.unsupported("A stream")

    def weights_for_new_tokens(self, weights: Weights, old_tokens: list[str]) -> Weights:
        """Return what still holds of weights that were trained with other tokens."""
        return {name: tensor for name, tensor in weights.items() if name.startswith("model.")}

    # What the trainer calls.

    def forward(self, batch: Batch, phase: Phase = contextlib.nullcontext) -> Output:
        with phase("features"):
            batch = batch.to(self.device)
            features = batch.features(self.frontend, self.device)
            keys = batch.dropout_keys + self.dropout_seed if self.training else None
        with self.autocast(), self._dropout_keys.using(keys):
            with phase("model_fwd"):
                outputs = self.encode(batch, features)
            with phase("crit_fwd"):
                terms, lengths = self.loss_terms(batch, outputs), batch.packed.num_frames
                losses = torch.stack(list(terms.values())).sum(0)
            # Decoding belongs in here, where sharded weights are whole.
            with phase("metrics"), torch.no_grad():
                states = outputs["final"][1].detach()[: len(lengths)]
                terms = {name: term.detach() for name, term in terms.items()}
                return Output(losses, terms, self.training_labels(states, lengths))

    def encode(self, batch: Batch, features: Tensor) -> WeightedOutputs:
        lengths = batch.lengths if self.model_is_replayable else batch.host_lengths
        if batch.stage is Stage.STATES:
            model = cast(CachingEncoder, self.model)
            return {"final": (1.0, model.outputs_from_states(batch.augment(features), lengths))}
        return self.model.outputs_by_term(features, lengths, batch.augment)

    def loss_terms(self, batch: Batch, outputs: WeightedOutputs) -> dict[str, Tensor]:
        targets, lengths, terms = batch.packed.targets, batch.packed.num_frames, {}
        for name, (weight, states) in outputs.items():
            views = batch.views_of(states)
            first, *others = (self.losses(view, lengths, targets) for view in views)
            terms[name] = weight / len(views) * sum(others, first)
        return terms

    def pack(self, batch: Batch, rounded: bool = False) -> Packed:
        """Do the host's work on a batch's targets. With `rounded`, filler rows get empty ones."""
        lengths = self.output_lengths(batch)
        texts = batch.targets
        weights = list(map(self.weight, texts, lengths.tolist())) if batch.ids else [0]
        targets: Any = self.targets_of(batch, texts, weights)
        if self.packs_ahead:
            if num_fillers := len(batch.inputs) - len(weights) if rounded else 0:
                targets = [*targets, *[targets[0][:0]] * num_fillers]
                lengths = torch.cat([lengths, lengths.min().expand(num_fillers)])
                weights += [0] * num_fillers
            targets = self.pack_targets(targets, rounded)
        return Packed(targets, lengths, torch.tensor(weights) > 0, weights)

    def reported(self, loss: Loss) -> Loss:
        """Turn an utterance's loss into what it adds to the reported one."""
        total, terms, weight = loss
        if self.reports_by_weight or not weight:
            return loss
        return Loss(total / weight, {name: term / weight for name, term in terms.items()}, 1)

    def batch_of(self, examples: Sequence[Example], stage: Stage) -> Batch:
        """Make a batch for a pass that no loader feeds."""
        batch = Batch(examples, self.frontend, stage)
        batch.packed = self.pack(batch)
        return batch

    def output_lengths(self, batch: Batch) -> Tensor:
        """Return the number of output frames of each row that is no filler."""
        lengths = batch.lengths[: max(len(batch.ids), 1)]
        if batch.stage is Stage.STATES:
            return cast(CachingEncoder, self.model).lengths_from_states(lengths)
        return self.model.output_lengths(lengths)

    def frame_seconds(self) -> float:
        """Find the time between output frames from the model's own arithmetic."""
        rate = self.frontend.sample_rate
        lengths = torch.tensor([self.frontend.num_frames(rate * seconds) for seconds in (60, 660)])
        return 600 / int(self.model.output_lengths(lengths).diff())

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def place_on(self, device: torch.device) -> Self:
        """Move to this device, and compute there in the config's precision."""
        self.dtype = compute_dtype(self._precision, device)
        return self.to(device)

    def autocast(self, enabled: bool = True) -> contextlib.AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype, enabled)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Run the head in this block as a pass of the task would, but without gradients."""
        with torch.no_grad(), using_tf32(self.tf32), self.autocast():
            yield

    def share_dropout_keys(self) -> None:
        for layer in self.modules():
            if isinstance(layer, Dropout):
                layer.source = self._dropout_keys

    def seed_update(self, seed: int) -> None:
        """Seed the dropout and the chunk size of the training passes that follow."""
        self.dropout_seed.fill_(seed)
        if self.chunking:
            self.chunking.frames = self.chunking.draw(seed)

    def train(self, mode: bool = True) -> Self:
        if self.chunking:
            self.chunking.frames = self.chunk_frames
        return super().train(mode)

    def set_chunk_size(self, seconds: float | None) -> None:
        """From now on, give a whole utterance the outputs that a stream of it would get."""
        self.chunk_frames = self.frames_in_chunk(seconds)
        self.train(self.training)

    def frames_in_chunk(self, seconds: float | None) -> int:
        """Convert `chunk_seconds` to output frames. None gives the model's usual size."""
        if not (chunking := self.chunking):
            raise InputError(
                "This model needs a whole utterance at once, so it has no chunks. Train one with "
                "model_type conformer and model.streaming true, as librispeech/mini_streaming does."
            )
        if seconds is None:
            return chunking.default_frames
        check_chunk_seconds(seconds)
        frames, unit = chunking.frames_in(seconds), chunking.frame_seconds
        if abs(frames * unit - seconds) > 1e-6:
            log_once(f"A chunk is whole frames of {unit:g} s, so it takes {frames * unit:g} s.")
        if frames < chunking.min_frames:
            log_once(
                f"The model was trained on chunks of {chunking.min_frames * unit:g} s or more."
            )
        return frames

    @property
    def tail_samples(self) -> int:
        """The zeros to add after the audio, since a streaming model writes a letter late."""
        return round(_TAIL_SECONDS * self.frontend.sample_rate) if self.chunking else 0

    def unsupported(self, purpose: str) -> InputError:
        return InputError(
            f"{purpose} does not work with this run's task, {type(self).__name__}. Use a run "
            "whose criterion_type is ctc, asg, rnnt or tdt."
        )


def check_chunk_seconds(seconds: float) -> None:
    if not 0 < seconds <= 60:
        raise InputError(f"chunk_seconds is {seconds}. Give a number above 0 and up to 60.")


def make_frontend(config: Config) -> Frontend:
    if raw_audio := model_entry(config).raw_audio():
        return Waveform(*raw_audio)
    kind = SherpaLogMel if takes_sherpa_features(config) else LogMel
    sizes = config.data.num_features, config.data.sample_rate, config.data.centre_bins
    return LiveLogMel(*sizes) if model_entry(config).streams() else kind(*sizes)


def takes_sherpa_features(config: Config) -> bool:
    """Say whether a model of whole utterances gets sherpa-onnx's filter banks, and not our own."""
    model, asked = model_entry(config), config.data.sherpa_features
    is_wanted = isinstance(criterion_entry(config), RNNTConfig) if asked is None else asked
    return is_wanted and not (model.streams() or model.raw_audio())
