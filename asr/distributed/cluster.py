"""Find the ranks from the flags, torchrun or Slurm, and refuse GPUs that cannot be driven."""

import argparse
import os
import re
import shutil
import socket
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from asr.support import defaults
from asr.support.errors import InputError
from asr.support.log import log
from asr.support.native import gpu

_WITHOUT_GPU = "or pass --disable_cuda"


@dataclass(frozen=True)
class Cluster:
    size: int = 1
    use_cuda: bool = False
    backend: str = "gloo"
    url: str | None = None
    timeout: float = defaults.TIMEOUT_SECONDS
    is_called: bool = False  # Whether the process is a Python caller's, which we must not end.
    # These are set once this process is a rank.
    rank: int | None = None
    local_rank: int = 0
    local_size: int = 1
    restarts: int = 0
    has_launcher: bool = False  # Whether our own launcher started it.

    @classmethod
    def from_flags(cls, args: argparse.Namespace, trains: bool = False) -> "Cluster":
        use_cuda = not args.disable_cuda and torch.cuda.is_available()
        size = args.world_size or 1
        cluster = cls(size, use_cuda, url=args.dist_url, timeout=args.timeout, local_size=size)
        cluster = _under_torchrun(cluster) or _under_srun(cluster) or cluster
        if cluster.rank is None and not args.world_size and _env_number("SLURM_NTASKS", 1) > 1:
            log.warning(
                f"Slurm has granted {os.environ['SLURM_NTASKS']} tasks, but srun did not start "
                "this command, so it runs as one rank. Put srun before it, or pass --world_size."
            )
        restarts = cluster.restarts + _env_number("SLURM_RESTART_COUNT", 0)
        if args.world_size not in (None, cluster.size):
            raise InputError(
                f"--world_size is {args.world_size}, but torchrun or srun started {cluster.size} "
                "ranks. Leave the flag out."
            )
        if not use_cuda and not args.disable_cuda and not cluster.rank:
            log.info("No GPU was found, so the ranks run on the CPU.")
        gpus = torch.cuda.device_count() if use_cuda else cluster.local_size
        one_gpu_each = gpus == 1 and cluster.rank is not None and "SLURM_PROCID" in os.environ
        backend = _backend(args.dist_backend, use_cuda, cluster.rank)
        if cluster.local_size > gpus and not one_gpu_each and backend == "nccl":  # gloo can share.
            raise InputError(
                f"{cluster.local_size} ranks need as many GPUs, and this machine has {gpus}. "
                "Lower --world_size, or pass --disable_cuda."
            )
        if use_cuda:
            check_cards(range(min(gpus, cluster.local_size)))
        if use_cuda and trains:
            check_triton()
        return replace(cluster, backend=backend, restarts=restarts)


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def launch_name() -> str:
    """Return a name that survives a restart by Slurm or torchrun, or "" without them."""
    if job := os.environ.get("SLURM_JOB_ID"):
        return f"slurm {job}"
    run = os.environ.get("TORCHELASTIC_RUN_ID")
    if run == "none":  # Every job without --rdzv-id has this one, and keeps its agents.
        run = f"{socket.gethostname()} {os.getppid()}"
    return f"torchrun {run}" if run else ""


def _under_torchrun(cluster: Cluster) -> Cluster | None:
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    return replace(
        cluster,
        size=_env_number("WORLD_SIZE"),
        url=cluster.url or "env://",
        rank=_env_number("RANK"),
        local_rank=_env_number("LOCAL_RANK", 0),
        local_size=_env_number("LOCAL_WORLD_SIZE", 1),
        restarts=_env_number("TORCHELASTIC_RESTART_COUNT", 0),
    )


def _under_srun(cluster: Cluster) -> Cluster | None:
    # A batch script has SLURM_NTASKS and SLURM_PROCID too, without any task having been started.
    size = _env_number("SLURM_STEP_NUM_TASKS", 1)
    if "SLURM_PROCID" not in os.environ or size == 1:
        return None
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    host = os.environ.get("MASTER_ADDR") or first_host(nodes or required_env("SLURM_NODELIST"))
    port = _env_number("MASTER_PORT", 15_000 + _env_number("SLURM_JOB_ID", 0) % 15_000)
    return replace(
        cluster,
        size=size,
        url=cluster.url or f"tcp://{host}:{port}",
        rank=_env_number("SLURM_PROCID"),
        local_rank=_env_number("SLURM_LOCALID", 0),
        local_size=-(-size // _env_number("SLURM_STEP_NUM_NODES", _env_number("SLURM_NNODES", 1))),
    )


def first_host(nodelist: str) -> str:
    """Return the first host of a Slurm node list: `gpu[03-05,9],cpu1` gives `gpu03`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _backend(requested: str | None, use_cuda: bool, rank: int | None) -> str:
    backend = (requested or ("nccl" if use_cuda else "gloo")).lower()
    if backend not in ("nccl", "gloo"):
        raise InputError(f"--dist_backend {requested} is unknown. Choose nccl or gloo.")
    if backend == "nccl" and not use_cuda:
        if not rank:
            log.info("NCCL needs GPUs, so the CPU ranks use gloo.")
        return "gloo"
    return backend


def required_env(name: str) -> str:
    if name not in os.environ:
        raise InputError(f"The ranks need the environment variable {name} to meet. Set it.")
    return os.environ[name]


def _env_number(name: str, default: int | None = None) -> int:
    text = required_env(name) if default is None else os.environ.get(name, str(default))
    if not text.isdigit():
        raise InputError(f"The environment variable {name} is {text!r}. It must be a number.")
    return int(text)


def check_cards(indexes: Iterable[int]) -> None:
    """Refuse cards of a generation for which this build of PyTorch has no kernels."""
    architectures = torch.cuda.get_arch_list()
    for index in indexes if torch.version.cuda and architectures else ():
        major, minor = torch.cuda.get_device_capability(index)
        if not any(_runs_on(name, major, minor) for name in architectures):
            raise InputError(
                f"GPU {index}, {torch.cuda.get_device_name(index)}, is sm_{major}{minor}, and "
                f"PyTorch {torch.__version__} has kernels only for {', '.join(architectures)}. "
                "Install a build for that card from pytorch.org (for a V100 or P100, one for CUDA "
                f"12.6), choose other cards with CUDA_VISIBLE_DEVICES, {_WITHOUT_GPU}."
            )


def _runs_on(architecture: str, major: int, minor: int) -> bool:
    """Match a card. Machine code runs on later cards of its generation, PTX on all later ones."""
    if not (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", architecture)):
        return False
    built_for = int(match[2]), int(match[3])
    return built_for <= (major, minor) and (match[1] == "compute" or built_for[0] == major)


def check_triton() -> None:
    """Require Triton. Without it a step takes 20 times the operations, and CTC is a Python loop."""
    # Debian's own scheme names a folder that holds no headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = Path(sysconfig.get_path("include", scheme), "Python.h")
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not gpu.HAS_TRITON:
        lack, fix = "it is not installed", "Run pip install triton"
    elif not any(map(shutil.which, compilers)):
        lack = f"it finds no C compiler ({' or '.join(compilers)})"
        fix = "Install one (apt-get install gcc libc6-dev), name one in CC"
    elif not header.exists():
        lack, fix = f"it needs {header}", "Install Python's headers (apt-get install python3-dev)"
    else:
        return
    raise InputError(f"Training on a GPU needs Triton, and {lack}. {fix}, {_WITHOUT_GPU}.")
