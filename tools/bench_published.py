"""Hold a converted model's transcripts to transformers' own, and time the two side by side."""

import argparse
import json
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from benchmarking import Figure, hardware, read_rows, report

import asr
from asr.data import Audio, audio
from asr.runs.run import Run

Transcriber = Callable[[Sequence[np.ndarray]], list[str]]

_RATE = 16_000


def library_transcribers(
    run: Run, device: torch.device, sizes: list[int]
) -> dict[str, Transcriber]:
    """The model card's own recipe at each batch size, on utterances that are sorted by length."""
    name = run.config.model["name"]
    revision = json.loads(run.config.model["architecture"])["revisions"].get(name, "main")
    config = transformers.AutoConfig.from_pretrained(name, revision=revision)
    kind = getattr(transformers, config.architectures[0])
    model = kind.from_pretrained(name, revision=revision, dtype=torch.float32).to(device)
    processor = transformers.AutoProcessor.from_pretrained(name, revision=revision)

    language = run.config.data.text.language
    told = {"language": language} if run.config.criterion_type == "seq2seq" and language else {}

    def at(size: int) -> Transcriber:
        @torch.inference_mode()
        def transcribe(clips: Sequence[np.ndarray]) -> list[str]:
            order = sorted(range(len(clips)), key=lambda n: len(clips[n]))
            texts: dict[int, str] = {}
            for start in range(0, len(order), size):
                chosen = order[start : start + size]
                batch = [clips[n] for n in chosen]
                inputs = processor(batch, sampling_rate=_RATE, return_tensors="pt").to(device)
                output = model.generate(**inputs, **told)
                tokens = getattr(output, "sequences", output)
                texts |= dict(zip(chosen, processor.batch_decode(tokens, skip_special_tokens=True)))
            return [" ".join(texts[number].split()) for number in range(len(clips))]

        return transcribe

    return {f"transformers in batches of {size}": at(size) for size in sizes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a folder that asr.convert wrote")
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--utterances", type=int, default=100, help="spread over the manifest")
    parser.add_argument("--max_seconds", type=float, help="leave out rows of a longer duration")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[8, 16], help="beside 1")
    parser.add_argument("--only_batches", action="store_true", help="time nothing one by one")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, help="add the figures to this JSON lines file")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "Using the model-agnostic default `max_length`")
    torch.backends.cudnn.allow_tf32 = False
    rows, device = read_rows(args.manifest), torch.device(args.device)
    rows = [row for row in rows if not args.max_seconds or row["duration"] <= args.max_seconds]
    rows = [rows[n] for n in np.linspace(0, len(rows) - 1, args.utterances).astype(int)]
    clips = [audio.load(Audio(str(args.manifest.parent / row["audio"])), _RATE) for row in rows]

    overrides = ["optim.tf32=false"]
    recognizer = asr.Recognizer.load(args.run, device=device, precision="fp32", overrides=overrides)
    sizes = args.batch_sizes if args.only_batches else [1, *args.batch_sizes]
    contenders = library_transcribers(Run.open(args.run), device, sizes)
    baselines = list(contenders)
    contenders["ours"] = lambda clips: list(map(str, recognizer.transcribe_many(clips)))
    if not args.only_batches:
        contenders["ours alone"] = lambda clips: list(map(str, map(recognizer.transcribe, clips)))
    texts, seconds = {}, {}
    for name, transcribe in contenders.items():
        transcribe(clips[:1])
        started = time.perf_counter()
        texts[name] = transcribe(clips)
        seconds[name] = time.perf_counter() - started

    figures, total = [], sum(map(len, clips)) / _RATE
    for name, found in texts.items():
        pairs = [pair for pair in zip(found, texts[baselines[0]]) if pair[0] != pair[1]]
        detail = f"{seconds[name]:.1f} s, {total / seconds[name]:.1f} times real time"
        most = None if name in baselines else 0
        figures.append(Figure(f"{name}: transcripts that differ", len(pairs), detail, most))
        for pair in pairs:
            print(name, *pair, sep="\n  ")
    best = min(baselines, key=seconds.__getitem__)
    figures.append(
        Figure("speed / transformers' best", seconds[best] / seconds["ours"], best, None, 1.2)
    )
    title = f"{args.run}: {len(clips)} utterances, {total:.0f} s, float32, on {hardware(device)}"
    report(title, figures, args.output)


if __name__ == "__main__":
    main()
