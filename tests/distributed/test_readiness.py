"""A GPU that this installation cannot drive is refused before the first step."""

import sysconfig

import pytest
import torch

from asr import Recognizer
from asr.distributed import cluster
from asr.support.errors import InputError
from asr.support.native import gpu
from tests.helpers import write_text

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def card(monkeypatch):
    def card(capability, architectures=CUDA_13):
        answers = {"is_available": True, "device_count": 1, "current_device": 0}
        answers |= {"get_arch_list": architectures, "get_device_capability": capability}
        for name, answer in (answers | {"get_device_name": "a card"}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch.version, "cuda", "13.0")

    return card


@pytest.mark.parametrize(
    ("capability", "architectures", "works"),
    [
        ((7, 0), CUDA_13, False),
        ((6, 0), CUDA_13, False),
        ((7, 0), ["sm_50", "sm_70"], True),
        ((8, 9), CUDA_13, True),
        ((9, 0), ["sm_90a"], True),
        ((13, 0), CUDA_13, True),
        ((12, 0), ["sm_80", "sm_90"], False),
    ],
)
def test_a_card_is_held_to_the_kernels_that_pytorch_has(card, capability, architectures, works):
    card(capability, architectures)
    if works:
        assert cluster.check_cards([0]) is None
    else:
        with pytest.raises(InputError, match="is sm_{}{}, and PyTorch".format(*capability)):
            cluster.check_cards([0])


def on_a_gpu(project):
    flags = [flag for flag in project.flags() if flag != "--disable_cuda"]
    return project.call("train", *flags, status=2)


def test_a_v100_is_refused_by_training_and_by_the_recogniser(project, card, learned):
    card((7, 0))
    assert "for a V100 or P100" in on_a_gpu(project)
    with pytest.raises(InputError, match="has kernels only for sm_75"):
        Recognizer.load(learned[0])
    assert Recognizer.load(learned[0], device="cpu").sample_rate == 16000


@pytest.mark.parametrize(
    ("lacking", "fix"),
    [("compiler", "install gcc"), ("header", "install python3-dev"), ("triton", "install triton")],
)
def test_training_says_what_triton_lacks(project, card, monkeypatch, tmp_path, lacking, fix):
    card((9, 0))
    if lacking != "compiler":
        write_text(tmp_path / "gcc", "").chmod(0o755)
    if lacking != "header":
        write_text(tmp_path / "Python.h", "")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setattr(gpu, "HAS_TRITON", lacking != "triton")
    assert fix in on_a_gpu(project) and not (project.folder / "run").exists()
