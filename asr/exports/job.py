"""Write an export to a scratch folder, check it in its runtime, and then move it into place."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from asr.data import audio
from asr.data.batching.examples import CorpusExamples, Example
from asr.data.batching.plan import Plan
from asr.data.corpus.splits import EVERYTHING
from asr.distributed.cluster import Cluster
from asr.distributed.group import DataFault, Group
from asr.evaluation.scoring import Scorer, Scores
from asr.exports.base import Export, SourceRun, Transcriber, noise
from asr.exports.onnx_files import to_int8
from asr.exports.onnx_format import StreamingOnnx, WholeOnnx
from asr.exports.pipeline import PublishedFolder, Wav2Vec2Folder
from asr.exports.sherpa import StreamingSherpa, WholeSherpa
from asr.exports.sherpa_transducer import StreamingTransducer, WholeTransducer
from asr.exports.whisper import WhisperFolder
from asr.inference.route import Decoded, InferenceOptions
from asr.runs.folder import RunFolder
from asr.runs.outputs import check_outputs
from asr.support.errors import InputError, RunError
from asr.support.files import writing
from asr.tasks.seq2seq import Seq2SeqTask
from asr.text.published import PublishedTokenizer
from asr.text.scripts import join_texts

# Each format's export of whole utterances, and that of a stream.
_FORMATS: dict[str, tuple[type[Export], type[Export]]] = {
    "onnx": (WholeOnnx, StreamingOnnx),
    "sherpa": (WholeSherpa, StreamingSherpa),
    "transformers": (Wav2Vec2Folder, Wav2Vec2Folder),
}
_TOLERANCE = 5e-3
_CHECKED_UTTERANCES = 8
# The most points that their CER may rise: sherpa-onnx changes their level, or appends silence.
_MAX_CER_RISE = 20


class Speech:
    """Scores the corpus of `--data`, or else the first validation set, as `asr.evaluate` does."""

    def __init__(self, source: SourceRun) -> None:
        self._source, run = source, source.run
        run.data.utterance_splits("A check")
        split = EVERYTHING if run.is_new_corpus else run.config.evaluation.validation_sets[0]
        self._scorer = Scorer.for_run(run, split, InferenceOptions(), Group(Cluster()))
        self._updates = self._scorer.plan(split)
        assert isinstance(self._updates.examples, CorpusExamples)
        self._corpus = self._updates.examples.corpus
        self._readable = np.flatnonzero(~np.isnan(self._corpus.seconds))
        audio.probe(self._corpus[self._readable[0] if len(self._readable) else 0].audio)

    def rates(self, transcribe: Transcriber | None, most: int = 0, title: str = "") -> Scores:
        """Score a runtime, or with None the run itself, on up to `most` utterances (0 for all)."""
        chosen = self._readable[:: -(-len(self._readable) // most) if most else 1]
        bounds = np.arange(len(chosen))[:, None] + [0, 1]
        updates = replace(self._updates, plan=Plan(chosen, chosen, bounds))
        rewrite = transcribe and functools.partial(self._in_runtime, transcribe)
        try:
            tally = self._scorer.score(self._source.task, updates, title=title, transcribe=rewrite)
        except DataFault as fault:
            raise fault.error from None
        return tally.counts.summary()

    def _in_runtime(self, transcribe: Transcriber, example: Example, decoded: Decoded) -> str:
        """Transcribe a recording whole if it fits one window, and else passage by passage."""
        whole, rate = self._corpus[example.position].audio, self._source.sample_rate
        spans = [passage.times[[0, -1], [0, 1]].tolist() for passage in decoded]
        if decoded.whole:
            return transcribe(audio.load(whole, rate))
        whole = whole._replace(kind="file") if whole.kind == "head" else whole
        offset = whole.offset_seconds
        parts = (
            whole._replace(offset_seconds=offset + start, duration_seconds=end - start)
            for start, end in spans
            if end > start
        )
        return join_texts(transcribe(audio.load(part, rate)) for part in parts)


@torch.no_grad()
def export(
    source: SourceRun, form: str, int8: bool, output: Path, speech: Speech | None, overwrite: bool
) -> str:
    """Export the run, check it on `speech` if there is any, and return what to tell the user."""
    target = _export_class(source, form)(source)
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=output) as scratch:
            folder = Path(scratch)
            target.write(folder)
            error = _check_scores(target, folder)
            lines = [
                f"Wrote {output / target.main_file}. "
                f"In {target.runtime} it is within {error:.1e} of PyTorch.",
                _check_transcripts(target, folder, speech),
                _shrink(target, folder, speech) if int8 else "",
                target.usage(output),
            ]
            _move_in(folder, output, target.main_file, source.run.folder, overwrite)
    return "\n".join(filter(None, lines))


def _export_class(source: SourceRun, form: str) -> type[Export]:
    if isinstance(source.task, Seq2SeqTask):
        if form != "transformers":
            raise InputError(
                "Whisper is exported with --format transformers, from which faster-whisper and "
                "other runtimes convert it."
            )
        return WhisperFolder
    if form == "transformers" and isinstance(source.tokenizer, PublishedTokenizer):
        return PublishedFolder
    if form == "onnx" and source.is_transducer:
        raise InputError(
            "A transducer is three ONNX graphs, which --format sherpa writes. Use that format."
        )
    if form == "sherpa" and source.is_transducer:
        return StreamingTransducer if source.streams else WholeTransducer
    return _FORMATS[form][source.streams]


def _check_scores(target: Export, folder: Path) -> float:
    """Return the largest difference from PyTorch's scores, and raise if it is too large."""
    pairs = target.score_pairs(folder)
    error = np.max([abs(a - b).max() if a.shape == b.shape else np.inf for a, b in pairs])
    if not error <= _TOLERANCE:
        raise RunError(f"The export is {error:.1e} away from PyTorch, so it is not kept.")
    return float(error)


def _check_transcripts(target: Export, folder: Path, speech: Speech | None) -> str:
    transcribe = target.transcriber(folder)
    if not speech:
        transcribe(noise([1.0], target.source.sample_rate)[0][0])
        return ""
    exported = speech.rates(transcribe, _CHECKED_UTTERANCES)["cer"]
    original = speech.rates(None, _CHECKED_UTTERANCES)
    rates = f"its CER is {exported:.1f}, and PyTorch's {original['cer']:.1f}"
    sentence = f"On {original['utterances']} utterances {rates}."
    if exported > original["cer"] + _MAX_CER_RISE:
        raise RunError(f"The export fails in {target.runtime}, so it is not kept. {sentence}")
    return sentence


def _shrink(target: Export, folder: Path, speech: Speech | None) -> str:
    def measure(title: str) -> tuple[float, dict[str, float]]:
        megabytes = sum(file.stat().st_size for file in folder.glob("*.onnx*")) / 1e6
        return megabytes, speech.rates(target.transcriber(folder), title=title) if speech else {}

    size, before = measure("Scoring float32")
    for name in target.main_file, *target.other_graphs:
        to_int8(folder / name)
    new_size, after = measure("Scoring int8")
    line = f"In int8 it takes {new_size:,.2f} MB, {new_size / size:.0%} of {size:,.2f} MB."
    if not speech:
        _check_transcripts(target, folder, speech)
        return line
    changes = (
        f"{rate.upper()} goes from {before[rate]:.2f} to {after[rate]:.2f} "
        f"({after[rate] - before[rate]:+.2f})"
        for rate in ("cer", "wer")
    )
    return f"{line} On {after['utterances']:,} utterances, {' and '.join(changes)}."


def _move_in(folder: Path, output: Path, main_file: str, run: RunFolder, overwrite: bool) -> None:
    files = sorted(folder.iterdir(), key=lambda file: file.name == main_file)
    outdated = [output / f"{main_file}.data"]
    if output.samefile(run.path) and run.tokenizer.exists():  # The run has the other files.
        files = [file for file in files if file.name.startswith("model.")]
    elif (output / main_file).exists():  # An earlier export's search is not this one's.
        outdated += [RunFolder(output).search, *RunFolder(output).tuned_lms()]
    check_outputs([output / file.name for file in files], overwrite)
    for path in outdated:
        path.unlink(missing_ok=True)
    for file in files:
        file.replace(output / file.name)
