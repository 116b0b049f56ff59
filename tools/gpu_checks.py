"""Short training runs on a GPU, each held to the losses of the same run on a CPU in float32.

Dropout stays on, since an utterance's masks are the same on any device and any number of ranks.
The small models' runs use CUDA graphs wherever they can.
"""

import contextlib
import importlib.util
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from benchmarking import callback_flag

from asr import Callback, Trainer

ROOT = Path(__file__).resolve().parent.parent

_GROUPS = [{"channels": 2, "num_blocks": 2}]
_MODELS: dict[str, dict[str, Any]] = {
    "tds": {
        "model": {"tds_groups": _GROUPS, "kernel_size": 5, "dropout": 0.1},
        "criterion_type": "asg",
    },
    "conformer": {
        "model": {"width": 64, "num_layers": 2, "num_heads": 2, "intermediate_layers": [1]},
    },
    "streaming conformer": {
        "model_type": "conformer",
        "model": {"width": 64, "num_layers": 2, "num_heads": 2, "streaming": True},
    },
    "RNN-T": {
        "model_type": "conformer",
        "model": {"width": 64, "num_layers": 2, "num_heads": 2, "streaming": True},
        "criterion_type": "rnnt",
        "criterion": {"width": 32, "predictor": "stateless", "ctc_weight": 0.3},
    },
    "TDT": {
        "model_type": "conformer",
        "model": {"width": 64, "num_layers": 2, "num_heads": 2, "depthwise_subsampling": True},
        "criterion_type": "tdt",
        "criterion": {"width": 32},
    },
    "rnn": {
        "model": {
            "cell_type": "LSTM",
            "hidden_size": 32,
            "num_layers": 2,
            "bidirectional": True,
            "dropout": 0.1,
        },
    },
    "tds2d": {
        "model": {
            "depth": 2,
            "tds_groups": [{**_GROUPS[0], "stride": [2, 2]}],
            "kernel_size": [3, 5],
            "dropout": 0.1,
        },
        "criterion_type": "transducer",
        "criterion": {"blank": "optional", "ngram": 2},
    },
    "pretrained": {"model": {"head": "blstm", "hidden_size": 32, "dropout": 0, "frozen": False}},
    "whisper with Muon": {
        "model_type": "pretrained",
        "model": {
            "head": "conformer",
            "hidden_size": 32,
            "num_heads": 2,
            "dropout": 0,
            "lora_rank": 4,
        },
        "data": {"augment": {"consistency_weight": 0.2}},
        "optim": {"optimizer": "muon"},
    },
    "whisper from a cache": {
        "model_type": "pretrained",
        "model": {"head": "conformer", "hidden_size": 32, "num_heads": 2},
        "data": {"cache_features": True, "cache_precision": "auto"},
    },
}
# Of a loss. Without its updates, a run would be off by several times the loosest of these.
_TOLERANCES = {"fp32": 0.01, "bf16": 0.05, "fp16": 0.05}
_SAVE_ENCODER = """
import sys, torch, transformers
torch.manual_seed(0)
whisper = transformers.WhisperConfig(
    d_model=32, encoder_layers=2, encoder_attention_heads=2, encoder_ffn_dim=64, decoder_layers=0,
)
wav2vec2 = transformers.Wav2Vec2Config(
    hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64,
    conv_dim=[16] * 3, conv_kernel=[20, 8, 8], conv_stride=[10, 4, 8],
    num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2,
)
config = whisper if sys.argv[2].startswith("whisper") else wav2vec2
transformers.AutoModel.from_config(config).save_pretrained(sys.argv[1])
"""
_WRITE_DIGITS = """
import sys
from asr.data.dataset import Data
from asr.runs.run import load_config
Data(load_config(sys.argv[1]).data, seed=0).examples("validation")
"""
_RECOGNISE = """
import json, sys, soundfile, asr
def texts(device):
    recognizer = asr.Recognizer.load(sys.argv[1], device=device)
    found = list(recognizer.transcribe_many(sys.argv[3:]))
    for samples, rate in map(soundfile.read, sys.argv[3:]):
        stream = recognizer.stream(rate)
        stream.feed(samples)
        found.append(stream.finish())
    return found
print(json.dumps([texts(sys.argv[2]), texts("cpu")]))
"""


class Wrong(Exception):
    pass


class Skipped(Exception):
    pass


class Unfinished(Exception):
    pass


class KillOnce(Callback):
    """Kills its process at an update, unless it has done so before."""

    def __init__(self, update: int, marker: str) -> None:
        self.update, self.marker = update, Path(marker)

    def after_step(self, trainer: Trainer) -> None:
        if trainer.progress.updates == self.update and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


class LowLossScale(Callback):
    """A run in fp16 skips updates until its loss scale fits, which a run in float32 does not."""

    def on_start(self, trainer: Trainer) -> None:
        trainer.optimizer.loss_scale.fill_(8)


class Checks:
    def __init__(self, folder: Path, device: str, speech: Path) -> None:
        self.folder, self.device, self.speech = folder, device, speech
        self.deadline = time.monotonic() + 600
        self.num_ranks = min(torch.cuda.device_count(), 2) if device == "cuda" else 1
        self._numbers = itertools.count()
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._made: dict[str, Any] = {}

    def all(self) -> dict[str, Callable[[], str]]:
        """The longest come first."""
        checks: dict[str, Callable[[], str]] = {
            "mini_conformer on real speech": self._real_speech,
            "graphs beside eager steps on real speech": self._graphs_on_real_speech,
        }
        for precision in "fp32", "bf16":
            checks[f"kill and resume in {precision}"] = partial(self._kill_and_resume, precision)
        for model in "conformer", "whisper with Muon":
            checks[f"{model} on two ranks that share a device"] = partial(self._shared, model)
        checks["the recogniser, whole and streaming"] = self._recogniser
        for precision, model in itertools.product(_TOLERANCES, _MODELS):
            checks[f"{model} in {precision}"] = partial(self._precision, model, precision)
        backend = "NCCL" if self.device == "cuda" else "gloo"
        shared = ["rnn", "conformer", "TDT", "whisper with Muon"]
        for strategy, model in itertools.product(["ddp", "zero", "fsdp"], shared):
            checks[f"{model} under {strategy}, on {backend}"] = partial(
                self._strategy, model, strategy
            )
        return checks

    def python(self, *words: str, status: int = 0) -> str:
        """Run Python until the deadline at most, and return what it printed."""
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise Unfinished("there was no time left")
        with subprocess.Popen(
            [sys.executable, *words],
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                output = process.communicate(timeout=seconds)[0]
            except subprocess.TimeoutExpired:
                raise Unfinished("it ran out of time") from None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode != status:
            raise Wrong(
                f"exit status {process.returncode}\n" + "\n".join(output.splitlines()[-20:])
            )
        return output

    def _precision(self, model: str, precision: str) -> str:
        flags = [*self._flags(model), f"optim.precision={precision}"]
        if precision == "fp16":
            flags.append(callback_flag(LowLossScale))
        return self._compare(self._train(flags), model, _TOLERANCES[precision])

    def _strategy(self, model: str, strategy: str) -> str:
        """torchrun makes a group of even one rank, and so wraps the model."""
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher.append(f"--nproc-per-node={self.num_ranks}")
        precision = "bf16" if self.device == "cuda" else "auto"  # Most CPUs only emulate bf16.
        settings = [f"distributed.strategy={strategy}", f"optim.precision={precision}"]
        run = self._train([*self._flags(model), *settings], launcher=launcher)
        return self._compare(run, model, _TOLERANCES["bf16"])

    def _shared(self, model: str) -> str:
        ranks = ["--world_size", "2", "--dist_backend", "gloo"]
        return self._compare(self._train([*ranks, *self._flags(model)]), model, _TOLERANCES["fp32"])

    def _recogniser(self) -> str:
        run = self._train([*self._flags("streaming conformer"), "optim.epochs=25"])
        clips = sorted(map(str, (self.folder / "digits/validation").glob("*.wav")))[:20]
        output = self.python("-c", _RECOGNISE, str(run), self.device, *clips)
        ours, on_cpu = json.loads(output.splitlines()[-1])
        if ours != on_cpu or not any(ours):
            raise Wrong(f"it wrote {ours}, and on a CPU {on_cpu}")
        return f"a CPU's {len(' '.join(ours).split())} words for {len(clips)} clips"

    def _kill_and_resume(self, precision: str) -> str:
        kill = callback_flag(KillOnce, update=17, marker=str(self.folder / f"killed-{precision}"))
        flags = ["--deterministic", *self._flags("conformer"), "checkpoint.every_steps=3"]
        flags += [kill, "optim.max_seconds_per_rank=auto", f"optim.precision={precision}"]
        run = self._train(flags, status=-signal.SIGKILL)
        self._train([*flags, "--restore"], run)
        restored, unbroken = (
            torch.load(folder / "model.checkpoint") for folder in (run, self._train(flags))
        )
        if differing := [name for name in unbroken if not restored[name].equal(unbroken[name])]:
            raise Wrong(f"{len(differing)} weights differ from an unbroken run's: {differing[0]}")
        losses = self._compare(run, "conformer", _TOLERANCES[precision])
        return f"an unbroken run's weights, bit for bit; {losses}"

    def _real_speech(self) -> str:
        flags = self._speech_flags("data.num_samples=80", "optim.epochs=2")
        expected = _losses(self._train([*flags, "optim.precision=fp32", "--disable_cuda"]))
        return _held_to(expected, self._train(flags), _TOLERANCES["bf16"])

    def _graphs_on_real_speech(self) -> str:
        flags = self._speech_flags("data.num_samples=300", "optim.epochs=8")
        expected = _losses(self._train([*flags, "optim.cuda_graphs=false"]))
        run = self._train([*flags, "optim.cuda_graphs=true"])
        if self.device == "cuda" and _replayed_share(run) < 50:
            raise Wrong(f"only {_replayed_share(run):.0f}% of the last epoch was replayed")
        return _held_to(expected, run, _TOLERANCES["bf16"], "the eager run's")

    def _speech_flags(self, *settings: str) -> list[str]:
        if not (self.speech / "train.json").exists():
            raise Skipped(f"{self.speech} has no train.json; --speech names a manifest corpus")
        flags = ["--config", "librispeech/mini_conformer", "--override", *settings]
        flags += [
            f"data.data_path={self.speech}",
            "data.num_workers=2",
            "data.cache_features=false",
        ]
        return [*flags, "optim.warmup_steps=10"]

    def _flags(self, model: str) -> list[str]:
        def write_config() -> Path:
            keys: dict[str, Any] = {"model_type": model, "data": {}, "optim": {}} | _MODELS[model]
            if keys["model_type"] == "pretrained":
                if not importlib.util.find_spec("transformers"):
                    raise Skipped("it needs transformers")
                self.python("-c", _SAVE_ENCODER, str(self.folder / model), model)
                keys["model"] = keys["model"] | {"name": str(self.folder / model)}
            data = {"dataset": "digits", "data_path": str(self.folder / "digits")}
            data |= {"cache_dir": str(self.folder / "cache")}
            optim = {"batch_size": 19, "epochs": 3, "optimizer": "adamw", "learning_rate": 0.002}
            config = keys | {
                "data": data | {"num_features": 32, "num_samples": 150} | keys["data"],
                "optim": optim
                | {"max_grad_norm": 5, "tf32": False, "cuda_graphs": True}
                | keys["optim"],
            }
            (path := self.folder / f"{model}.json").write_text(json.dumps(config), encoding="utf-8")
            return path

        path = self._once(f"config of {model}", write_config)
        self._once("corpus", lambda: self.python("-c", _WRITE_DIGITS, str(path)))
        return ["--config", str(path), "--override", "data.num_workers=1"]

    def _train(
        self,
        flags: list[str],
        run: Path | None = None,
        launcher: list[str] | None = None,
        status: int = 0,
    ) -> Path:
        run = run or self.folder / f"run{next(self._numbers)}"
        where = ["--checkpoint_path", str(run)]
        where += ["--disable_cuda"] if self.device == "cpu" else []
        own_cache = ["--override", f"data.cache_dir={run}-cache"]
        self.python(*launcher or [], "-m", "asr.train", *where, *flags, *own_cache, status=status)
        return run

    def _compare(self, run: Path, model: str, tolerance: float) -> str:
        on_cpu = partial(self._train, [*self._flags(model), "--disable_cuda"])
        return _held_to(_losses(self._once(f"{model} on the CPU", on_cpu)), run, tolerance)

    def _once(self, key: str, make: Callable[[], Any]) -> Any:
        with self._locks[key]:
            if key not in self._made:
                self._made[key] = make()
            return self._made[key]


def _epochs(run: Path) -> list[dict[str, Any]]:
    records = map(json.loads, (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    return [record for record in records if record["event"] == "epoch"]


def _losses(run: Path) -> list[float]:
    scores = [epoch[split] for epoch in _epochs(run) for split in ("train", "validation")]
    return [score["loss"] or float("inf") for score in scores if score]


def _replayed_share(run: Path) -> float:
    return _epochs(run)[-1]["ranks"][0]["replayed_share"]


def _held_to(expected: list[float], run: Path, tolerance: float, whose: str = "the CPU's") -> str:
    if slow := {k: v for rank in _epochs(run)[-1]["ranks"] for k, v in rank["fallbacks"].items()}:
        raise Wrong("; ".join(f"{name} fell back, as {why}" for name, why in slow.items()))
    losses = _losses(run)
    errors = [abs(found / wanted - 1) for found, wanted in zip(losses, expected)]
    if len(losses) != len(expected) or not all(error <= tolerance for error in errors):
        raise Wrong(f"the losses are {losses}, and {whose} {expected}")
    return (
        f"losses from {losses[0]:.3f} to {losses[-1]:.3f}, within {max(errors):.2%} of {whose}; "
        f"{_replayed_share(run):.0f}% of the last epoch replayed"
    )
