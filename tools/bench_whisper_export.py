"""Hold a Whisper run's export to the run, in transformers' pipeline and in faster-whisper.

faster-whisper gets each utterance by itself, and then the utterances joined into long recordings.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from bench_long import JOINS, in_recordings, rates
from benchmarking import Figure, hardware, report, run_python
from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel
from numpy import ndarray

from asr import Recognizer
from asr.data import audio
from asr.runs.run import Run
from asr.support.files import read_json
from asr.text.normalised import normaliser_for

_RATE = 16_000
_SETTINGS: dict[str, dict[str, Any]] = {
    "its defaults": {},
    "one beam": {"beam_size": 1},
    "one beam and no prompt": {"beam_size": 1, "condition_on_previous_text": False},
}


class FasterWhisper:
    def __init__(self, export: Path) -> None:
        copied, converted = ["tokenizer.json", "preprocessor_config.json"], str(export / "ct2")
        TransformersConverter(str(export), copy_files=copied).convert(converted)
        threads = torch.get_num_threads()
        self._model = WhisperModel(converted, "cpu", compute_type="float32", cpu_threads=threads)
        self._language = read_json(export / "generation_config.json").get("language")

    def transcribe(self, samples: ndarray, settings: dict[str, Any]) -> tuple[str, int]:
        """Return a recording's text, and how many of its segments' times fall."""
        segments = list(self._model.transcribe(samples, self._language, **settings)[0])
        times = [time for segment in segments for time in (segment.start, segment.end)]
        falls = sum(later < earlier - 1e-6 for earlier, later in itertools.pairwise(times))
        return "".join(segment.text for segment in segments).strip(), falls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--split", default="validation")
    parser.add_argument("--utterances", type=int, help="the split's first; default: all")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    run = Run.open(args.run)
    groups = in_recordings(list(run.data.utterances(args.split))[: args.utterances])
    clips = [[audio.load(utterance.audio, _RATE) for utterance in group] for group in groups]
    cases = {
        "one by one": (list(itertools.chain(*clips)), [u.text for g in groups for u in g]),
        "joined": (
            list(map(JOINS["short_hiss"], clips)),
            [" ".join(u.text for u in g) for g in groups],
        ),
    }
    plain = normaliser_for(run.config.data.text.language).apply
    recognizer, figures = Recognizer.load(args.run, device="cpu", precision="fp32"), []
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--checkpoint_path", str(args.run), "--format", "transformers", "--output", folder]
        run_python(["-m", "asr.export", *flags], torch.get_num_threads())
        pipeline = transformers.pipeline("automatic-speech-recognition", folder, device="cpu")
        converted = FasterWhisper(Path(folder))

    for name, (recordings, references) in cases.items():
        ours = list(map(str, recognizer.transcribe_many(recordings)))
        our_cer = rates(references, ours, plain)["cer"]
        for label, settings in _SETTINGS.items():
            if name == "one by one" and "condition_on_previous_text" in settings:
                continue  # A single window has no text before it.
            theirs, falls = zip(*(converted.transcribe(clip, settings) for clip in recordings))
            cer, case = rates(references, theirs, plain)["cer"], f"{name}, with {label}"
            detail = f"{cer:.2f}, ours {our_cer:.2f}"
            figures.append(Figure(f"faster-whisper's CER - ours, {case}", cer - our_cer, detail, 1))
            figures.append(Figure(f"its times that fall, {case}", sum(falls), "", 0))
        if name == "one by one":
            piped = (" ".join(row["text"].split()) for row in pipeline(recordings))
            pairs = [pair for pair in zip(piped, ours) if pair[0] != pair[1]]
            figures.append(
                Figure("the pipeline's transcripts that differ", len(pairs), f"of {len(ours)}", 0)
            )
            for pair in pairs:
                print("pipeline, and ours:", *pair, sep="\n  ")
    report(f"{args.run}: {args.split}, on {hardware(torch.device('cpu'))}", figures)


if __name__ == "__main__":
    main()
