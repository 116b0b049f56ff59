import math
import os
import subprocess
import sys

import numpy as np
import pytest

from asr.support.native.sums import row_dot, row_sum
from tests.helpers import ROOT

_BITS = """
import hashlib, torch
from asr.criteria import ctc_loss
from asr.models import kernels
torch.manual_seed(0)
bits = hashlib.sha256()
for width in (16, 37, 96, 144, 256):
    hidden, norm = torch.randn(4, 100, width, requires_grad=True), torch.nn.LayerNorm(width)
    torch.nn.init.normal_(norm.weight)
    normed = kernels.layer_norm(hidden, None, None, norm, torch.full((4,), 100), hidden.dtype)[1]
    loss = ctc_loss(normed, torch.randint(width - 1, (4, 40)).unbind()).sum()
    bits.update(torch.autograd.grad(loss, hidden)[0].numpy().tobytes())
print(bits.hexdigest())
"""


def test_sums_of_any_length_are_right():
    rng = np.random.default_rng(0)
    for length in range(70):
        first, second = rng.normal(size=(2, length + 3)).astype(np.float32)[:, 3:]
        assert row_sum(first, 0.0) == pytest.approx(math.fsum(first), abs=1e-12)
        assert row_sum(first, np.float32(0)) == pytest.approx(math.fsum(first), abs=1e-5)
        assert row_dot(first, second) == pytest.approx(math.fsum(first * second), abs=1e-5)


@pytest.mark.slow
def test_kernels_give_the_same_bits_when_just_compiled_as_from_the_cache(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    compiled, cached = (
        subprocess.check_output([sys.executable, "-c", _BITS], cwd=ROOT, env=environment)
        for _ in range(2)
    )
    assert compiled == cached and list(tmp_path.rglob("*.nbc"))
