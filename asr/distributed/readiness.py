"""Refuse a GPU that this installation cannot drive, and say what to install."""

import os
import re
import shutil
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import torch

from asr.support.errors import InputError
from asr.support.native import gpu

_WITHOUT_GPU = "or pass --disable_cuda"


def check_cards(indexes: Iterable[int]) -> None:
    """A build of PyTorch has kernels for only some generations of cards."""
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
    """Machine code runs on later cards of its generation, and PTX on all later cards."""
    if not (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", architecture)):
        return False
    built_for = int(match[2]), int(match[3])
    return built_for <= (major, minor) and (match[1] == "compute" or built_for[0] == major)


def check_triton() -> None:
    """Without its kernels a step takes twenty times the operations, with CTC as a Python loop."""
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
