"""The loop that a PyTorch user would write for a recipe. It prints each epoch's timings.

Stock layers under autocast at the recipe's precision, PyTorch's own optimisers, length-sorted
batches, features computed per item in a DataLoader, `ctc_loss`, and error counts in every step.
"""

import argparse
import itertools
import json
import math
import random
import statistics
from typing import Any

import soundfile
import torch
import torch.nn.functional as F
from benchmarking import hold_device
from rapidfuzz.distance import Levenshtein
from stock_models import StockConformer, StockTDS
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from asr.config import Config, OptimConfig
from asr.data.dataset import Data
from asr.distributed.device import compute_dtype, default_workers, without_cudnn_attention
from asr.runs.run import load_config
from asr.support.parallel import available_cores
from asr.training.timers import Timers


class Speech(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, config: Config) -> None:
        data, self.augment = Data(config.data, config.seed), config.data.augment
        self.tokens, self.filters = data.tokenizer.tokens, data.frontend.get_buffer("filters")
        utterances = data.utterance_splits("The baseline").usable("train")
        corpus = sorted(utterances, key=lambda utterance: utterance.seconds or 0)
        self.seconds = [utterance.seconds or 0 for utterance in corpus]
        self.items = [
            (utterance.audio.source, data.tokenizer.to_index(utterance.text))
            for utterance in corpus
        ]
        self.window = torch.hann_window(400)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        (path, target), augment = self.items[index], self.augment
        samples = torch.from_numpy(soundfile.read(path, dtype="float32")[0])
        spectrum = torch.stft(samples, 400, 160, window=self.window, return_complex=True)
        features = (spectrum.abs().square().T @ self.filters + 1e-6).log()
        features = (features - features.mean()) / (features.std() + 1e-6)
        longest = min(augment.time_width, int(augment.time_share * len(features)))
        masks = [(features.T, augment.frequency_width or 27)] * augment.frequency_masks
        for rows, widest in masks + [(features, longest)] * augment.time_masks:
            width = random.randint(0, widest)
            rows[random.randint(0, len(rows) - width) :][:width] = 0
        return features, target

    def batches(self, size: int | None, seconds: float | None) -> list[list[int]]:
        batches: list[list[int]] = [[]]
        for index, length in enumerate(self.seconds):
            rows = len(batches[-1]) + 1
            if rows > 1 and (rows > (size or rows) or rows * length > (seconds or math.inf)):
                batches.append([])
            batches[-1].append(index)
        return batches


def collate(items: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor, list[Tensor]]:
    features, targets = zip(*items)
    padded = pad_sequence(list(features), batch_first=True).transpose(1, 2)
    return padded, torch.tensor([len(frames) for frames in features]), list(targets)


def optimizers_of(model: nn.Module, optim: OptimConfig) -> list[torch.optim.Optimizer]:
    rate = optim.learning_rate
    if optim.optimizer == "sgd":
        return [torch.optim.SGD(model.parameters(), rate, optim.momentum)]
    if optim.optimizer == "adamw":
        return [torch.optim.AdamW(model.parameters(), rate)]
    matrices: list[nn.Parameter] = []
    rest: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        is_in_block = name.startswith(("layers.", "tds."))
        (matrices if is_in_block and parameter.ndim == 2 else rest).append(parameter)
    muon = torch.optim.Muon(matrices, rate, adjust_lr_fn="match_rms_adamw")
    return [muon, torch.optim.AdamW(rest, rate)]


def train(config: Config, device: torch.device, hold_last_epoch: bool) -> None:
    speech, optim = Speech(config), config.optim
    blank, dtype = len(speech.tokens), compute_dtype(optim.precision, device)
    kind: Any = {"tds": StockTDS, "conformer": StockConformer}[config.model_type]
    model = kind(config.data.num_features, blank + 1, **config.model).to(device)
    optimizers, updates = optimizers_of(model, optim), max(optim.warmup_steps, 1)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / updates, 1))
        for optimizer in optimizers
    ]
    batches = speech.batches(optim.batch_size, optim.batch_seconds)
    workers, on_gpu = default_workers(device, available_cores()), device.type == "cuda"
    loader = DataLoader(
        speech,
        batch_sampler=batches,
        collate_fn=collate,
        num_workers=workers,
        pin_memory=on_gpu,
        persistent_workers=on_gpu,
    )
    timers = Timers(device)

    def step(features: Tensor, lengths: Tensor, targets: list[Tensor]) -> tuple[float, int]:
        with timers.phase("features"):
            features = features.to(device, non_blocking=True)
        with (
            timers.phase("model_fwd"),
            torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
        ):
            emissions = model(features, lengths)
        with timers.phase("crit_fwd"):
            log_probs = [scores.float().log_softmax(-1).transpose(0, 1) for scores in emissions]
            frames, sizes = -(-lengths // model.stride), torch.tensor([len(t) for t in targets])
            spelled = torch.cat(targets).to(device), frames, sizes, blank
            losses = [F.ctc_loss(scores, *spelled, zero_infinity=True) for scores in log_probs]
            loss = torch.stack(losses).mean()
        with timers.phase("bwd"):
            model.zero_grad()
            loss.backward()
        with timers.phase("optim"):
            nn.utils.clip_grad_norm_(model.parameters(), optim.max_grad_norm or 1e9)
            for optimizer, schedule in zip(optimizers, schedules):
                optimizer.step()
                schedule.step()
        paths, errors = log_probs[-1].argmax(-1).T.tolist(), 0
        for path, count, target in zip(paths, frames.tolist(), targets):
            labels = (label for label, _ in itertools.groupby(path[:count]) if label != blank)
            heard = "".join(speech.tokens[label] for label in labels)
            said = "".join(speech.tokens[label] for label in target.tolist())
            errors += Levenshtein.distance(said, heard)
            errors += Levenshtein.distance(said.split("▁"), heard.split("▁"))
        return loss.item(), errors

    for epoch in range(1, (optim.epochs or 1) + 1):
        if hold_last_epoch and epoch == optim.epochs:
            hold_device(timers)
        timers.reset()
        timers.audio_seconds = sum(speech.seconds)
        random.shuffle(batches)
        with timers.phase("train_total"):
            losses, errors = zip(*(step(*batch) for batch in loader))
        scores = {"loss": statistics.fmean(losses), "errors": sum(errors)}
        print(json.dumps(scores | timers.summary()), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", required=True)
    parser.add_argument("--override", nargs="*", default=[])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--hold_last_epoch", action="store_true", help="for the busy share")
    args = parser.parse_args()
    with without_cudnn_attention():  # Or it would compile for each batch of the first epoch.
        config = load_config(args.config, args.override)
        train(config, torch.device(args.device), args.hold_last_epoch)
