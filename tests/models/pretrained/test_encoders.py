"""The encoders that compute their own spectra, each held to transformers' extractor and model."""

import json
import math

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F

from asr.models.pretrained.hub import Architecture
from asr.models.pretrained.model import Pretrained
from asr.support.errors import InputError
from tests.helpers import assert_export_matches, save_encoder

transformers = pytest.importorskip("transformers")
CLOSE = {"rtol": 1e-3, "atol": 1e-3}


def encoder_of(name):
    return Pretrained(Architecture.fetch(str(name)), str(name), 5).eval().encoder


def ragged(lengths):
    """Noise that fades, so that Whisper's floor is reached, and NaN in the padding."""
    torch.manual_seed(1)
    size = max(lengths) + 77
    audio = torch.randn(len(lengths), 1, size) * torch.logspace(-1, -6, size)
    for row, length in zip(audio, lengths):
        row[:, length:] = math.nan
    return audio, torch.tensor(lengths)


@torch.no_grad()
def whispers_states(model, samples):
    """Of the library's encoder, with as many positions as these samples have frames."""
    extractor = transformers.WhisperFeatureExtractor(model.config.num_mel_bins)
    features = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
    stack, count = model.encoder, len(samples) // 320
    stack.config.max_source_positions = stack.embed_positions.num_embeddings = count
    return stack(features[..., : 2 * count]).last_hidden_state[0]


@pytest.mark.parametrize("bins", [80, 128])
@torch.no_grad()
def test_whisper_in_a_batch_is_the_librarys_on_each_utterances_own_frames(tmp_path, bins):
    theirs = save_encoder(tmp_path, "Whisper", "ForConditionalGeneration", num_mel_bins=bins)
    audio, lengths = ragged([16000, 320, 6400 + 99])
    ours = encoder_of(tmp_path)
    states = ours(audio, lengths)[-1]
    for row, length, found, count in zip(audio, lengths, states, ours.output_lengths(lengths)):
        wanted = whispers_states(theirs.model.eval(), row[0, :length].numpy())
        torch.testing.assert_close(found[:count], wanted, **CLOSE)


@pytest.mark.parametrize("family", ["Whisper", "Wav2Vec2Bert"])
@torch.no_grad()
def test_any_length_gives_the_same_states_alone_as_in_a_batch(tmp_path, family):
    """Whisper's positions end after half a second here."""
    save_encoder(tmp_path, family, max_source_positions=25)
    ours = encoder_of(tmp_path)
    audio, lengths = ragged([560, *np.random.default_rng(0).integers(560, 20_000, 12).tolist()])
    audio[-1, :, : lengths[-1]] = 0
    states = ours(audio, lengths)[-1]
    for row, length, found, count in zip(audio, lengths, states, ours.output_lengths(lengths)):
        alone = ours(row[None, :, :length], length[None])[-1][0]
        torch.testing.assert_close(found[:count], alone, **CLOSE)


@torch.no_grad()
def test_whisper_hears_each_of_its_windows_by_itself(tmp_path):
    save_encoder(tmp_path, "Whisper", max_source_positions=25)
    ours, hidden = encoder_of(tmp_path), torch.randn(1, 60, 16)
    whole = ours.transform(hidden, torch.ones(1, 60, dtype=torch.bool))[-1]
    second = ours.transform(hidden[:, 25:50], torch.ones(1, 25, dtype=torch.bool))[-1]
    torch.testing.assert_close(whole[:, 25:50], second, **CLOSE)


@torch.no_grad()
def w2v_berts_states(model, samples):
    extractor = transformers.SeamlessM4TFeatureExtractor()
    inputs = extractor(samples, sampling_rate=16000, return_tensors="pt")
    return model(**inputs).last_hidden_state[0, : inputs.attention_mask.sum()]


@pytest.mark.parametrize("positions", ["relative_key", "rotary", "relative"])
@torch.no_grad()
def test_w2v_bert_in_a_batch_is_the_librarys_on_each_utterance(tmp_path, positions):
    theirs = save_encoder(tmp_path, "Wav2Vec2Bert", position_embeddings_type=positions).eval()
    audio, lengths = ragged([16000, 1500, 6400 + 160])
    ours = encoder_of(tmp_path)
    states = ours(audio, lengths)[-1]
    for row, length, found, count in zip(audio, lengths, states, ours.output_lengths(lengths)):
        wanted = w2v_berts_states(theirs, row[0, :length].numpy())
        torch.testing.assert_close(found[:count], wanted, **CLOSE)


@pytest.mark.slow
@torch.no_grad()
def test_whisper_tiny_is_the_librarys_on_real_speech(shared):
    name = "openai/whisper-tiny"
    try:
        ours = encoder_of(name)
    except InputError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    path = shared / "an4/wav/an4test_clstk/fcaw/an406-fcaw-b.wav"
    samples = soundfile.read(path, 32000, dtype="float32")[0]
    found = ours(F.pad(torch.from_numpy(samples), (0, 3000))[None, None], torch.tensor([32000]))
    wanted = whispers_states(transformers.WhisperModel.from_pretrained(name), samples)
    torch.testing.assert_close(found[-1][0, :100], wanted, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("family", ["Whisper", "Wav2Vec2Bert"])
@pytest.mark.slow
def test_it_trains_a_conformer_head_alike_from_its_cache_and_exports(project, corpus, family):
    one_layer = {"encoder_layers" if family == "Whisper" else "num_hidden_layers": 1}
    save_encoder(project.folder / "encoder", family, max_source_positions=100, **one_layer)
    keys = {"name": str(project.folder / "encoder"), "head": "conformer", "hidden_size": 8}
    keys |= {"num_layers": 1, "num_heads": 2, "kernel_size": 3, "subsampling": 2}
    settings = ["model_type=pretrained", f"model={json.dumps(keys)}", "optim.epochs=1"]
    project.train(*settings, run="direct")
    project.train(*settings, "data.cache_features=true")
    project.assert_same_weights("direct", "run", 1e-4)
    assert project.epochs()[0]["train"]["loss"] > 0
    assert_export_matches(project, soundfile.read(corpus / "test0.wav", dtype="float32")[0])
