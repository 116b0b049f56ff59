"""Train a Whisper recipe, and time its first epoch beside one of transformers' usual recipe.

That recipe pads each utterance to 30 s. Here it gets its features ready made, a fused optimiser and
no activation checkpointing, which all favour it. Its steps have one shape but for their few tokens,
so `--utterances` times a random sample of the epoch and scales that up.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from benchmarking import Figure, hardware, our_epochs, report

from asr.config import Config
from asr.data import Utterance, audio
from asr.data.dataset import Data
from asr.runs.run import load_config
from asr.support import flags

_RATE = 16_000


def usual_seconds(
    config: Config, utterances: list[Utterance], size: int, device: torch.device
) -> float:
    """The time of the steps over these utterances, after one step to warm up."""
    name, language = config.model["name"], config.data.text.language
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    processor = transformers.WhisperProcessor.from_pretrained(
        name, language=language, task="transcribe"
    )
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), 1e-5, fused=True)
    seconds = []
    for start in [0, *range(0, len(utterances), size)]:
        batch = utterances[start : start + size]
        clips = [audio.load(utterance.audio, _RATE) for utterance in batch]
        features = processor(clips, sampling_rate=_RATE, return_tensors="pt").input_features
        texts = processor.tokenizer([u.text for u in batch], padding=True, return_tensors="pt")
        labels = texts.input_ids.masked_fill(texts.attention_mask == 0, -100)[:, 1:]
        started = time.perf_counter()
        loss = model(features.to(device), labels=labels.to(device), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # This waits for the device.
        seconds.append(time.perf_counter() - started)
    return sum(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="fillets/whisper")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[16], help="the usual one's")
    parser.add_argument("--utterances", type=int, help="the usual one's sample; default: all")
    parser.add_argument("--run", type=Path, help="keep our run in this folder, replacing any")
    flags.OVERRIDE(parser)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.backends.cudnn.allow_tf32 = False
    overrides = [*args.override, "optim.precision=fp32", "optim.tf32=false"]
    config = load_config(args.config, overrides)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    started, ours = time.perf_counter(), ["--config", args.config, "--override", *overrides]
    with tempfile.TemporaryDirectory() as folder:
        epochs = our_epochs(ours, args.run or Path(folder, "run"), 1, torch.get_num_threads())
    print(f"The whole recipe took {(time.perf_counter() - started) / 60:.1f} minutes.", flush=True)
    seconds = epochs[0]["ranks"][0]["train_ms"] / 1000

    corpus = Data(config.data, config.seed).splits.usable("train", training=True)
    sample = [corpus[n] for n in np.random.default_rng(0).permutation(len(corpus))]
    sample, figures = sample[: args.utterances], []
    for size in args.batch_sizes:
        usual = usual_seconds(config, sample, size, device) * len(corpus) / len(sample)
        detail = (
            f"{usual:.0f} s, from {len(sample):,} of {len(corpus):,} utterances / {seconds:.0f} s"
        )
        name = f"speed / the usual recipe's in batches of {size}"
        figures.append(Figure(name, usual / seconds, detail, at_least=4))
    report(f"{args.config}: an epoch in float32, on {hardware(device)}", figures)


if __name__ == "__main__":
    main()
