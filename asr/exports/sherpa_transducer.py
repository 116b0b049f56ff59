"""Export a transducer as sherpa-onnx reads NeMo's: an encoder, a decoder and a joiner.

sherpa-onnx computes the filter banks. It keeps two tensors for the predictor, as for an LSTM. Here
the first holds the whole state of either kind of predictor, and the second is handed on unused.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor, nn

from asr.data.features.frontend import standardised
from asr.data.features.kaldi import SherpaLogMel
from asr.exports.base import ScorePairs, SourceRun, noise
from asr.exports.onnx_files import BATCH, load_graph, write_graph
from asr.exports.sherpa import Sherpa, StreamingSherpa
from asr.models.pretrained.model import Pretrained
from asr.models.pretrained.parakeet import GUARD, Parakeet
from asr.models.transducer import TransducerHead
from asr.support.errors import InputError

_DECODER, _JOINER = "decoder.onnx", "joiner.onnx"
_NEVER = -1e4


class _DecoderGraph(nn.Module):
    def __init__(self, head: TransducerHead) -> None:
        super().__init__()
        self.model, self.blank = head.predictor, head.blank

    def forward(
        self, labels: Tensor, lengths: Tensor, state: Tensor, spare: Tensor
    ) -> tuple[Tensor, ...]:
        # The blank's number is one higher if the tokens file has a filler before it.
        prediction, after = self.model.step(labels[:, 0].long().clamp(max=self.blank), state[0])
        return prediction[:, :, None], lengths + 1, after[None], spare + 1


class _JoinerGraph(nn.Module):
    """With `always_advances`, RNN-T poses as a TDT whose every duration is one frame."""

    def __init__(self, head: TransducerHead, num_symbols: int, always_advances: bool) -> None:
        super().__init__()
        self.model, self.num_fillers = head, num_symbols - head.blank - 1
        self.always_advances = always_advances

    def forward(self, frames: Tensor, predictions: Tensor) -> Tensor:
        logits, durations = self.model.join(frames[:, :, 0], predictions[:, :, 0])
        scores = logits.log_softmax(1)
        parts = [F.pad(scores[:, :-1], (0, self.num_fillers), value=_NEVER), scores[:, -1:]]
        if self.model.num_durations:
            parts.append(durations)
        elif self.always_advances:
            parts.append(F.pad(torch.zeros_like(scores[:, :1]), (1, 0), value=_NEVER))
        return torch.cat(parts, 1)[:, None, None]


class _Transducer(Sherpa):
    main_file, other_graphs = "encoder.onnx", (_DECODER, _JOINER)

    def write(self, folder: Path) -> None:
        super().write(folder)
        head, rows = self.source.task.head, {1: "batch"}
        state = np.zeros((1, 2, head.predictor.state_size), np.float32)
        inputs = {
            "targets": (np.zeros((2, 1), np.int32), BATCH),
            "target_length": (np.ones(2, np.int32), BATCH),
            "state": (state, rows),
            "spare": (state.copy(), rows),
        }
        outputs = {"outputs": BATCH, "lengths": BATCH, "next_state": rows, "next_spare": rows}
        write_graph(_DecoderGraph(head), inputs, outputs, folder / _DECODER)
        names, shape = ("encoder_outputs", "decoder_outputs"), (2, head.joiner.in_features, 1)
        inputs = {name: (np.zeros(shape, np.float32), BATCH) for name in names}
        joiner = _JoinerGraph(head, self.num_symbols, self._always_advances())
        write_graph(joiner, inputs, {"outputs": BATCH}, folder / _JOINER)

    def score_pairs(self, folder: Path) -> ScorePairs:
        """Compare the encoder's states, and then the scores that they get after a few labels."""
        head = self.source.task.head
        decoder, joiner = load_graph(folder / _DECODER), load_graph(folder / _JOINER)
        labels = torch.arange(3)[None] % head.blank
        expected_predictions = head.predict(labels, torch.tensor([3]))[0]
        for states, expected in self._state_pairs(folder):
            yield states, expected
            kept = [np.zeros((1, 1, head.predictor.state_size), np.float32)] * 2
            for label, wanted in zip([head.blank, *labels[0].tolist()], expected_predictions):
                targets = np.full((1, 1), label, np.int32)
                prediction, _, *kept = decoder(targets, np.ones(1, np.int32), *kept)
                (found,) = joiner(states[:1, :, None], prediction)[0][0, 0]
                logits, durations = head.join(torch.from_numpy(expected[0]), wanted)
                found = np.delete(found, range(head.blank, self.num_symbols - 1))
                scores = torch.cat([logits.log_softmax(0), durations]).numpy()
                yield found[: len(scores)], scores

    def _state_pairs(self, folder: Path) -> ScorePairs:
        raise NotImplementedError

    def _always_advances(self) -> bool:
        """sherpa-onnx has its own limit on the labels of a frame, and only TDT can lower it."""
        return self.source.task.head.max_symbols == 1 and not self.source.streams

    def _metadata(self) -> dict[str, Any]:
        head = self.source.task.head
        has_durations = head.num_durations or self._always_advances()
        return super()._metadata() | {
            "model_type": "EncDecRNNTBPEModel",
            "vocab_size": self.num_symbols - 1,
            "normalize_type": "NA",
            "pred_rnn_layers": 1,
            "pred_hidden": head.predictor.state_size,
            "url": "tdt" if has_durations else "rnnt",  # This is how sherpa-onnx tells them.
        }

    def _arguments(self, folder: Path) -> dict[str, Any]:
        names = self.main_file, *self.other_graphs, "tokens.txt"
        files = {name.partition(".")[0]: str(folder / name) for name in names}
        others = {key: value for key, value in super()._arguments(folder).items() if key != "model"}
        return files | others


class _EncoderGraph(nn.Module):
    """Maps sherpa-onnx's filter banks [batch, bins, frames] to states [batch, width, frames]."""

    def __init__(self, model: Any, frontend: SherpaLogMel) -> None:
        super().__init__()
        self.model, self.centre_bins = model, frontend.centre_bins
        self.is_parakeet = isinstance(model, Pretrained)

    def forward(self, banks: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_parakeet:
            # These filters end 400 Hz below Parakeet's, and the frames lie half a step later.
            # Interpolating either smooths the features, which costs more errors than it saves.
            banks = (banks.mT.exp() + GUARD).log()
            hidden, lengths = self.model.encoder.embed_banks(banks, lengths)
            states, lengths = self.model.outputs_from_embedded(hidden, lengths)
        else:
            states, lengths = self.model(standardised(banks.mT, lengths, self.centre_bins), lengths)
        return states.mT, lengths


class WholeTransducer(_Transducer):
    loader = "OfflineRecognizer.from_transducer"

    def __init__(self, source: SourceRun) -> None:
        super().__init__(source)
        frontend, model = source.task.frontend, source.task.model
        if isinstance(getattr(model, "encoder", None), Parakeet):
            frontend = SherpaLogMel(model.encoder.filter_bank.filters.shape[1], source.sample_rate)
        if not isinstance(frontend, SherpaLogMel):
            raise InputError(
                "sherpa-onnx gives a transducer its own filter banks, and this run's model takes "
                "other features. It can export Parakeet, a streaming model without --offline, and "
                "a model of ours that was trained with data.sherpa_features."
            )
        self._frontend, self.rate = frontend, source.sample_rate
        self._graph = _EncoderGraph(model, frontend)

    def _banks(self, seconds: list[float]) -> tuple[ndarray, ndarray]:
        rows, lengths = noise(seconds, self.rate)
        audio = torch.from_numpy(np.stack([self._frontend.prepare(row) for row in rows]))
        counts = np.array([self._frontend.num_frames(length) for length in lengths.tolist()])
        return self._frontend.filter_banks(audio).mT.contiguous().numpy(), counts

    def _state_pairs(self, folder: Path) -> ScorePairs:
        banks, lengths = self._banks([4.207, 0.53])
        for number, (states, count) in enumerate(
            zip(*load_graph(folder / self.main_file)(banks, lengths))
        ):
            alone = banks[number : number + 1, :, : lengths[number]], lengths[number : number + 1]
            yield states.T[:count], self._graph(*map(torch.from_numpy, alone))[0][0].T.numpy()

    def _write_graph(self, path: Path) -> None:
        (banks, lengths), frames = self._banks([1.0, 0.7]), {0: "batch", 2: "frames"}
        inputs = {"audio_signal": (banks, frames), "length": (lengths, BATCH)}
        outputs = {"outputs": {0: "batch", 2: "states"}, "encoded_lengths": BATCH}
        metadata = self._metadata() | {"feat_dim": self._frontend.num_features}
        metadata["subsampling_factor"] = round(100 * self.source.task.frame_seconds())
        write_graph(self._graph, inputs, outputs, path, metadata)

    def _arguments(self, folder: Path) -> dict[str, Any]:
        features = {"sample_rate": self.rate, "feature_dim": self._frontend.num_features}
        return super()._arguments(folder) | features | {"model_type": "nemo_transducer"}


class StreamingTransducer(_Transducer, StreamingSherpa):
    loader = "OnlineRecognizer.from_transducer"

    def __init__(self, source: SourceRun) -> None:
        super().__init__(source)
        if source.task.head.num_durations:
            raise InputError(
                "sherpa-onnx streams RNN-T and not TDT. Train with criterion_type rnnt, or stream "
                "this run with asr.transcribe."
            )

    def _state_pairs(self, folder: Path) -> ScorePairs:
        return StreamingSherpa.score_pairs(self, folder)
