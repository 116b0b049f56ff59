"""Hold a Whisper run's export to the run, in transformers' pipeline and in faster-whisper.

faster-whisper gets each utterance by itself, and then the utterances joined into long recordings.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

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


def faster_whisper(export: Path, beam_size: int) -> Callable[[ndarray], tuple[str, int]]:
    """Return what gives a recording's text, and how many of its segments' times fall."""
    copied, converted = ["tokenizer.json", "preprocessor_config.json"], str(export / "ct2")
    TransformersConverter(str(export), copy_files=copied).convert(converted)
    model = WhisperModel(
        converted, "cpu", compute_type="float32", cpu_threads=torch.get_num_threads()
    )
    language = read_json(export / "generation_config.json").get("language")

    def transcribe(samples: ndarray) -> tuple[str, int]:
        segments = list(model.transcribe(samples, language, beam_size=beam_size)[0])
        times = [time for segment in segments for time in (segment.start, segment.end)]
        falls = sum(later < earlier - 1e-6 for earlier, later in itertools.pairwise(times))
        return "".join(segment.text for segment in segments).strip(), falls

    return transcribe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--split", default="validation")
    parser.add_argument("--beam_size", type=int, default=1, help="faster-whisper's")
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
        transcribe = faster_whisper(Path(folder), args.beam_size)

    for name, (recordings, references) in cases.items():
        started = time.perf_counter()
        ours = list(map(str, recognizer.transcribe_many(recordings)))
        between = time.perf_counter()
        theirs, falls = zip(*map(transcribe, recordings))
        seconds = time.perf_counter() - between, between - started
        cers = [rates(references, texts, plain)["cer"] for texts in (theirs, ours)]
        detail = "{:.2f} in {:.0f} s, ours {:.2f} in {:.0f} s".format(
            *itertools.chain(*zip(cers, seconds))
        )
        figures.append(
            Figure(f"faster-whisper's normalised CER - ours, {name}", cers[0] - cers[1], detail, 1)
        )
        figures.append(Figure(f"its times that fall, {name}", sum(falls), "", 0))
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
