import json
import math
import shutil

import pytest
import soundfile
import torch
import torch.nn.functional as F

import asr
from asr.models.pretrained.hub import Architecture
from asr.models.pretrained.model import Pretrained
from asr.support.errors import InputError
from tests.helpers import LARGE, assert_export_matches, save_encoder

transformers = pytest.importorskip("transformers")


def build(name, **keys):
    return Pretrained(Architecture.fetch(str(name)), str(name), 5, **keys).eval()


@pytest.mark.parametrize("settings", [{}, LARGE], ids=["base", "large"])
@pytest.mark.parametrize("family", ["Wav2Vec2", "Hubert", "WavLM"])
def test_a_batch_gives_the_librarys_states_of_each_utterance_alone(tmp_path, family, settings):
    theirs = save_encoder(tmp_path, family, **settings).eval()
    model, lengths = (
        build(tmp_path, head="blstm", layer="weighted"),
        torch.tensor([4000, 500, 2777]),
    )
    audio = torch.randn(3, 1, 4100)
    for row, length in zip(audio, lengths):
        row[:, length:] = math.nan
    states, (emissions, frames) = model.encoder(audio, lengths), model(audio, lengths)
    for row, (length, count) in enumerate(zip(lengths, frames)):
        alone = theirs(audio[row, :, :length], output_hidden_states=True)
        wanted = [*alone.hidden_states[:-1], alone.last_hidden_state]
        torch.testing.assert_close(
            [s[row, None, :count] for s in states], wanted, rtol=1e-3, atol=1e-4
        )
        by_itself = model(audio[row, None, :, :length])[0][0]
        torch.testing.assert_close(emissions[row, :count], by_itself, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_the_ninth_layer_of_wav2vec2_base_is_the_librarys(shared):
    name = "facebook/wav2vec2-base-960h"
    try:
        model = build(name, layer=9)
    except InputError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    samples = soundfile.read(
        shared / "an4/wav/an4test_clstk/fcaw/an406-fcaw-b.wav", dtype="float32"
    )[0]
    audio = F.layer_norm(torch.from_numpy(samples[:24000]), [24000])[None]
    with torch.no_grad():
        theirs = transformers.Wav2Vec2Model.from_pretrained(name)(audio, output_hidden_states=True)
        ours = model.encoder(F.pad(audio, (0, 3000))[None], torch.tensor([24000]))[-1]
    torch.testing.assert_close(ours[:, :74], theirs.hidden_states[9], rtol=1e-3, atol=1e-3)


def moved(project, source, run="run"):
    """The encoder's parameters that training has changed."""
    first = {f"model.{k}": v for k, v in build(source).state_dict().items() if "encoder." in k}
    return [
        name for name, now in project.weights(run).items() if not now.equal(first.get(name, now))
    ]


def test_cached_outputs_train_the_same_head_and_leave_the_encoder_alone(project, encoder, tmp_path):
    source, settings = encoder
    project.train(*settings, "model.layer=1", run="direct")
    assert "Caching" in project.train(*settings, "model.layer=1", "data.cache_features=true")
    project.assert_same_weights("direct", "run", 1e-4)
    assert not moved(project, source)
    assert "Caching" not in project.train(
        *settings, "model.layer=1", "data.cache_features=true", "optim.epochs=3", "--restore"
    )


@pytest.mark.slow
def test_a_run_needs_its_encoders_source_no_more(project, encoder, corpus):
    source, settings = encoder
    project.train(*settings, "model.head=blstm", "model.hidden_size=4")
    shutil.rmtree(source)
    project.train(
        *settings, "model.head=blstm", "model.hidden_size=4", "optim.epochs=3", "--restore"
    )
    run = project.folder / "run"
    project.call("evaluate", "--checkpoint_path", run, "--split", "test")
    first = json.loads(
        (run / "eval/test/hypotheses.jsonl").read_text(encoding="utf-8").splitlines()[0]
    )
    assert asr.Recognizer.load(run).transcribe(corpus / "test0.wav") == first["hypothesis"]
    assert_export_matches(project, soundfile.read(corpus / "test0.wav", dtype="float32")[0])


@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
@pytest.mark.slow
def test_an_encoder_that_is_unfrozen_learns_alike_on_two_ranks(project, encoder, strategy):
    source, settings = encoder
    settings = [*settings, "model.unfreeze_after=3", "model.rate_ratio=0.5", "model.layer=weighted"]
    project.train(*settings, "optim.max_steps=3", run="one")
    assert not moved(project, source, "one")
    project.train(*settings, "--restore", run="one")
    project.train(*settings, f"distributed.strategy={strategy}", ranks=2)
    project.assert_same_weights("one", "run", 1e-4)
    changed = moved(project, source)
    assert any(".layers." in name for name in changed)
    assert not any(".convs." in name for name in changed)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.name=/no/such/folder", "model.name: /no/such/folder cannot be loaded"),
        ("model.layer=7", "the encoder has 2"),
        ("data.sample_rate=8000", "takes audio at 16000 Hz"),
        ("model.frozen=false data.cache_features=true", "encoder that stays frozen"),
    ],
)
def test_wrong_settings_are_explained(project, encoder, setting, message):
    assert message in project.train(*encoder[1], *setting.split(), status=2)


def test_wavlms_layers_get_only_the_arguments_that_all_versions_take(tmp_path):
    save_encoder(tmp_path, "WavLM", **LARGE)
    model, names = build(tmp_path), set()
    for layer in model.encoder.layers:
        layer.register_forward_pre_hook(lambda _, __, named: names.update(named), with_kwargs=True)
    model(torch.randn(1, 1, 4000))
    assert names == {"attention_mask", "position_bias"}
