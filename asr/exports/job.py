"""Write an export beside its place, check it in its runtime, and only then move it in."""

import tempfile
from pathlib import Path

import torch

from asr.exports.base import Export, SourceRun, noise, require_close
from asr.exports.onnx_files import to_int8
from asr.exports.own import StreamingOnnx, WholeOnnx
from asr.exports.pipeline import TransformersFolder
from asr.exports.sherpa import StreamingSherpa, WholeSherpa
from asr.exports.speech import Speech
from asr.runs.decoding import tuned
from asr.runs.outputs import check_outputs
from asr.support.errors import RunError
from asr.support.files import writing

# Each format's export of whole utterances, and that of a stream.
_FORMATS: dict[str, tuple[type[Export], type[Export]]] = {
    "onnx": (WholeOnnx, StreamingOnnx),
    "sherpa": (WholeSherpa, StreamingSherpa),
    "transformers": (TransformersFolder, TransformersFolder),
}
_CHECKED_UTTERANCES = 8
# In points of CER over those. sherpa-onnx changes their level, or adds silence after them.
_MOST_HARM = 20


@torch.no_grad()
def export(
    source: SourceRun, form: str, int8: bool, output: Path, speech: Speech | None, overwrite: bool
) -> str:
    """Return what to tell the user. `speech` is what it is checked on, if there is any."""
    target = _FORMATS[form][source.streams](source)
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=output) as scratch:
            folder = Path(scratch)
            target.write(folder)
            require_close(error := target.largest_error(folder))
            lines = [
                f"Wrote {output / target.main_file}. "
                f"In {target.runtime} it is within {error:.1e} of PyTorch.",
                _check_transcripts(target, folder, speech),
                _shrink(target, folder, speech) if int8 else "",
                target.usage(output),
            ]
            _move_in(folder, output, target.main_file, source.run, overwrite)
    return "\n".join(filter(None, lines))


def _check_transcripts(target: Export, folder: Path, speech: Speech | None) -> str:
    transcribe = target.transcriber(folder)
    if not speech:
        transcribe(noise([1.0], target.source.sample_rate)[0][0])
        return ""
    theirs, ours = (speech.rates(way, _CHECKED_UTTERANCES) for way in (transcribe, None))
    found = (
        f"On {ours['utterances']} utterances its CER is {theirs['cer']:.1f}, and PyTorch's "
        f"{ours['cer']:.1f}"
    )
    if theirs["cer"] > ours["cer"] + _MOST_HARM:
        raise RunError(f"The export fails in {target.runtime}, so it is not kept. {found}.")
    return f"{found}."


def _shrink(target: Export, folder: Path, speech: Speech | None) -> str:
    def measure(task: str) -> tuple[float, dict[str, float]]:
        megabytes = sum(file.stat().st_size for file in folder.glob("*.onnx*")) / 1e6
        return megabytes, speech.rates(target.transcriber(folder), task=task) if speech else {}

    size, before = measure("Scoring float32")
    to_int8(folder / target.main_file)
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


def _move_in(folder: Path, output: Path, main_file: str, run: Path, overwrite: bool) -> None:
    files = sorted(folder.iterdir(), key=lambda file: file.name == main_file)
    outdated = [f"{main_file}.data"]
    if output.samefile(run) and (run / "text.json").exists():  # It has the rest already.
        files = [file for file in files if file.name.startswith("model.")]
    elif (output / main_file).exists():  # An earlier export's search is not this one's.
        outdated += tuned.FILE_PATTERNS
    check_outputs([output / file.name for file in files], overwrite)
    for path in [path for pattern in outdated for path in output.glob(pattern)]:
        path.unlink()
    for file in files:
        file.replace(output / file.name)
