"""Let a frozen encoder fill the feature cache."""

import contextlib
import copy
import functools
import hashlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.data.batching.shapes import rounded_steps
from asr.data.features.frontend import Frontend
from asr.data.features.waveform import Waveform
from asr.models import Model


@contextlib.contextmanager
def encoding_for_cache(
    frontend: Frontend, model: Model, device: torch.device, dtype: torch.dtype
) -> Iterator[None]:
    """In this block, a pretrained model's encoder fills the cache, with products of this type."""
    if not isinstance(frontend, Waveform):
        yield
        return
    checksum = hashlib.sha256()  # A name may come to mean other weights.
    for name, tensor in model.cacheable_part().state_dict().items():
        checksum.update(name.encode() + tensor.numpy().tobytes())
    settings = model.cacheable_settings() + ([] if dtype == torch.float32 else [str(dtype)])
    frontend.cache_key = ["encoder", frontend.normalise, checksum.hexdigest(), *settings]
    working, threads = copy.deepcopy(model).to(device).eval(), torch.get_num_threads()
    for layer in working.modules():
        if isinstance(layer, nn.Linear):  # Or autocast would convert it for each utterance.
            layer.to(dtype)
    frontend.encode = functools.partial(_encode, frontend, working, device, dtype)
    torch.set_num_threads(1)  # The cache gives each core an utterance.
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        frontend.encode = None
        working.cpu()
        torch.cuda.empty_cache()


def _encode(
    frontend: Waveform, model: Model, device: torch.device, dtype: torch.dtype, audio: Tensor
) -> Tensor:
    length, is_half = audio.shape[-1], dtype != torch.float32
    if is_half:  # A CPU then generates code for each shape, so the shapes must be few.
        step = frontend.frame_multiple
        audio = F.pad(audio, (0, rounded_steps(-(-length // step)) * step - length))
    with torch.autocast(device.type, dtype if is_half else None, enabled=is_half):
        states = model.cacheable_states(audio.to(device), torch.tensor([length]))
    return states[..., : frontend.num_states(length)].float().cpu()
