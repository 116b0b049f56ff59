"""A conformer in chunks: what a frame may hear, and what training draws."""

import random

import numpy as np
import pytest
import torch

from asr.data.features.live import LiveLogMel
from asr.models import Conformer
from asr.support.stream_state import StreamState
from tests.helpers import CONFORMER, IN_CHUNKS, RNN

STREAMING = [*CONFORMER, "model.streaming=true"]


def conformer(subsampling, kernel_size=7, **keys):
    torch.manual_seed(0)
    sizes = {"width": 16, "num_layers": 2, "num_heads": 2, "subsampling_channels": 4}
    keys = {"streaming": True, "left_seconds": 0.05 * subsampling, "dropout": 0, **sizes, **keys}
    model = Conformer(10, 5, kernel_size=kernel_size, subsampling=subsampling, **keys)
    for parameter in model.parameters():  # Its modules start too small to show a leak.
        parameter.detach().add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def in_steps(model, features, size):
    shapes = model.state_shapes()
    state, parts = torch.zeros(1, StreamState.size(shapes)), []
    for chunk in features.split(size, 2):
        past, lengths = StreamState(state, shapes), torch.tensor(chunk.shape[2:])
        padded = torch.nn.functional.pad(chunk, (0, size - chunk.shape[2]), value=torch.nan)
        emissions = model.chunk_outputs(padded, lengths, past)
        parts.append(emissions[0, : model.output_lengths(lengths)])
        state = past.state()
    return torch.cat(parts)


@pytest.mark.parametrize("subsampling", [1, 2, 3, 4, 6, 8])
@torch.no_grad()
def test_steps_give_the_emissions_of_a_masked_batch_which_hear_no_later_chunk(subsampling):
    rng = random.Random(subsampling)
    for kernel_size in (1, 3, 15):
        keys = {"intermediate_layers": [1], "self_conditioning": True}
        model = conformer(subsampling, kernel_size, depthwise_subsampling=kernel_size == 3, **keys)
        frames = model.chunking.frames = rng.randint(1, 9)
        size = frames * subsampling
        lengths = torch.tensor([rng.randint(3 * size, 4 * size + 90), rng.randint(1, 3 * size)])
        features = torch.randn(2, 10, int(lengths[0]))
        whole, counts = model(features, lengths)
        for row, length, emissions, count in zip(features, lengths, whole, counts):
            found = in_steps(model, row[None, :, :length], size)
            torch.testing.assert_close(found, emissions[:count], atol=1e-4, rtol=0)

        features[:, :, 2 * size :] += 1
        changed = (model(features, lengths)[0] - whole)[0].abs().amax(1) > 0
        assert not changed[: 2 * frames].any() and changed[2 * frames]


@torch.no_grad()
def test_a_frame_hears_the_rest_of_its_chunk_and_nothing_beyond_its_left_context():
    model = conformer(4, kernel_size=3, num_layers=1)
    model.chunking.frames = 4
    features = torch.randn(1, 10, 160)
    other = features.clone()
    other[:, :, 29] += 5  # Only frame 7 is made of it, the last of its chunk.
    changed = (model(other)[0] - model(features)[0])[0].abs().amax(1) > 0
    # Attention reaches back five frames from a chunk's start, and the convolution one more.
    assert changed.nonzero().flatten().tolist() == list(range(4, 17))


def test_the_fused_layers_give_the_references_gradients_in_chunks():
    model, features, gradients = conformer(4), torch.randn(3, 10, 90), []
    model.chunking.frames = 5
    for dtype in (torch.float32, torch.float64):
        emissions, counts = model.to(dtype)(features.to(dtype), torch.tensor([90, 41, 3]))
        loss = sum(row[:count].square().mean() for row, count in zip(emissions, counts))
        gradients.append([each.float() for each in torch.autograd.grad(loss, model.parameters())])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_half_of_the_updates_have_full_context_and_the_rest_all_sizes_in_the_range():
    chunking = conformer(4).chunking
    sizes = list(map(chunking.draw, range(2000)))
    assert 900 < sizes.count(0) < 1100 and set(sizes) == {0, *range(4, 33)}
    assert chunking.frames == 0


@pytest.mark.parametrize("centre_bins", [False, True])
def test_features_hear_no_later_audio_and_do_not_depend_on_the_level(centre_bins):
    frontend, rng = LiveLogMel(16, 16000, centre_bins), np.random.default_rng(0)
    samples = (rng.normal(0, 0.3, 16000) * rng.uniform(0.2, 1, 16).repeat(1000)).astype(np.float32)
    whole = frontend.utterance_features(samples)
    torch.testing.assert_close(frontend.utterance_features(samples[:8120])[:, :50], whole[:, :50])
    torch.testing.assert_close(frontend.utterance_features(8 * samples), whole, atol=0.01, rtol=0)


def test_ranks_and_a_restore_change_nothing(project):
    settings = [*STREAMING, "model.chunk_seconds=[0.02,0.1]", "data.augment.pause_probability=0.5"]
    settings += ["checkpoint.every_steps=3", "checkpoint.keep=9"]
    project.train(*settings)
    project.train(*settings, run="ranks", ranks=2)
    project.assert_same_weights("run", "ranks", tolerance=1e-4)
    project.rewind("run", "restored", 3)
    project.train(*settings, "--restore", run="restored")
    project.assert_same_weights("run", "restored")

    project.train(*settings, "model.chunk_seconds=[9,9]", "model.left_seconds=9", run="whole")
    with pytest.raises(AssertionError):
        project.assert_same_weights("run", "whole", tolerance=1e-4)
    assert "model.streaming" in project.train(*CONFORMER, "--restore", status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", ["optim.compile=true", "distributed.activation_checkpointing=true"]
)
def test_compiling_and_recomputing_change_nothing(project, setting):
    settings = [
        *IN_CHUNKS,
        "model.num_layers=1",
        "model.intermediate_layers=[]",
        "optim.max_steps=3",
    ]
    project.train(*settings)
    project.train(*settings, setting, run="other")
    project.assert_same_weights("run", "other", tolerance=1e-4)


def test_wrong_settings_are_explained(project):
    assert "shortest chunk first" in project.train(
        *STREAMING, "model.chunk_seconds=[2,1]", status=2
    )
    assert "streaming" in project.train(*RNN, "model.streaming=true", status=2)
    assert "A model that streams" in project.train(*STREAMING, project.module("pass"), status=2)
