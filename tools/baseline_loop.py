"""The loop that a PyTorch user would write for a TDS recipe. It prints each epoch's seconds.

Stock layers in float32, length-sorted batches, features computed per item in a DataLoader,
`ctc_loss`, and error counts in every step.
"""

import argparse
import itertools
import random
import time
from typing import Any

import editdistance
import soundfile
import torch
import torch.nn.functional as F
import torchaudio.transforms as T
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from asr.config import Config, load_config
from asr.data.dataset import Data


class Block(nn.Module):
    def __init__(self, channels: int, bins: int, kernel: int, dropout: float) -> None:
        super().__init__()
        width, self.channels = channels * bins, channels
        conv = nn.Conv2d(channels, channels, (1, kernel), padding=(0, kernel // 2))
        self.conv = nn.Sequential(conv, nn.ReLU(), nn.Dropout(dropout))
        self.fc = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Dropout(dropout),
            nn.Linear(width, width), nn.Dropout(dropout),
        )  # fmt: skip
        self.instance_norms = nn.ModuleList(nn.InstanceNorm1d(width, affine=True) for _ in "12")

    def forward(self, hidden: Tensor) -> Tensor:
        mixed = self.conv(hidden.unflatten(1, (self.channels, -1))).flatten(1, 2)
        hidden = self.instance_norms[0](mixed + hidden)
        return self.instance_norms[1](self.fc(hidden.transpose(1, 2)).transpose(1, 2) + hidden)


class StockTDS(nn.Module):
    def __init__(
        self, bins: int, classes: int, tds_groups: Any, kernel_size: int, dropout: float
    ) -> None:
        super().__init__()
        self.tds, width, self.stride = nn.Sequential(), bins, 1
        for group in tds_groups:
            channels = group["channels"]
            conv = nn.Conv1d(width, channels * bins, kernel_size, group["stride"], kernel_size // 2)
            width, self.stride = channels * bins, self.stride * group["stride"]
            self.tds.extend(
                [conv, nn.ReLU(), nn.Dropout(dropout), nn.InstanceNorm1d(width, affine=True)]
            )
            self.tds.extend(
                Block(channels, bins, kernel_size, dropout) for _ in range(group["num_blocks"])
            )
        self.linear = nn.Linear(width, classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(self.tds(features).transpose(1, 2))


class Speech(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, config: Config) -> None:
        data, augment = Data(config.data, config.seed), config.data.augment
        self.tokens = data.preprocessor.tokens
        corpus = sorted(
            data.utterance_splits("The baseline").usable("train"), key=lambda u: u.seconds or 0
        )
        self.items = [(each.audio.source, data.preprocessor.to_index(each.text)) for each in corpus]
        self.mel = T.MelSpectrogram(n_fft=400, hop_length=160, n_mels=config.data.num_features)
        self.masks = nn.Sequential(
            *[T.FrequencyMasking(augment.frequency_width or 27)] * augment.frequency_masks,
            *[T.TimeMasking(augment.time_width, p=augment.time_share)] * augment.time_masks,
        )

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        path, target = self.items[index]
        features = (
            self.mel(torch.from_numpy(soundfile.read(path, dtype="float32")[0])) + 1e-6
        ).log()
        return self.masks((features - features.mean()) / (features.std() + 1e-6)).T, target


def collate(items: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor, list[Tensor]]:
    features, targets = zip(*items)
    padded = pad_sequence(list(features), batch_first=True).transpose(1, 2)
    return padded, torch.tensor([len(each) for each in features]), list(targets)


def train(config: Config, device: torch.device) -> None:
    speech, optim = Speech(config), config.optim
    blank, size = len(speech.tokens), optim.batch_size or 16
    model = StockTDS(config.data.num_features, blank + 1, **config.model).to(device)
    optimizer = torch.optim.SGD(model.parameters(), optim.learning_rate, optim.momentum)
    batches = [
        list(range(len(speech.items))[i : i + size]) for i in range(0, len(speech.items), size)
    ]
    workers = 0 if device.type == "cpu" else 4
    for _ in range(config.optim.epochs or 1):
        started, total, errors = time.perf_counter(), 0.0, 0
        random.shuffle(batches)
        loader = DataLoader(speech, batch_sampler=batches, collate_fn=collate, num_workers=workers)
        for features, lengths, targets in loader:
            log_probs = model(features.to(device)).log_softmax(-1)
            frames, sizes = -(-lengths // model.stride), torch.tensor([len(t) for t in targets])
            labels = torch.cat(targets).to(device)
            loss = F.ctc_loss(
                log_probs.transpose(0, 1), labels, frames, sizes, blank, zero_infinity=True
            )
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), optim.max_grad_norm or 1e9)
            optimizer.step()
            total += loss.item()
            for path, count, target in zip(log_probs.argmax(-1).tolist(), frames.tolist(), targets):
                heard = "".join(
                    speech.tokens[c] for c, _ in itertools.groupby(path[:count]) if c != blank
                )
                said = "".join(speech.tokens[c] for c in target.tolist())
                errors += editdistance.eval(said, heard) + editdistance.eval(
                    said.split("▁"), heard.split("▁")
                )
        print(time.perf_counter() - started, total / len(batches), errors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", required=True)
    parser.add_argument("--override", nargs="*", default=[])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    train(load_config(args.config, args.override), torch.device(args.device))
