import json

import pytest
import torch

from asr.models.pretrained.adapters import LowRankLinear
from asr.models.pretrained.hub import Architecture
from asr.models.pretrained.model import Pretrained
from tests.helpers import LARGE, save_encoder

pytest.importorskip("transformers")


def test_a_low_rank_layer_is_the_linear_one_with_the_product_added():
    linear, inputs = torch.nn.Linear(5, 7), torch.randn(3, 5)
    layer = LowRankLinear(linear, 2)
    assert layer(inputs).equal(linear(inputs))
    torch.nn.init.normal_(layer.lora_up.weight)
    merged = linear.weight + layer.lora_up.weight @ layer.lora_down.weight
    torch.testing.assert_close(layer(inputs), inputs @ merged.T + linear.bias)


@pytest.mark.parametrize(
    ("family", "settings", "key", "part"),
    [
        ("Wav2Vec2", {}, {"lora_rank": 2}, ".lora_"),
        ("WavLM", {}, {"lora_rank": 2}, ".lora_"),
        ("Whisper", {}, {"lora_rank": 2}, ".lora_"),
        ("Wav2Vec2Bert", {}, {"lora_rank": 2}, ".lora_"),
        ("Wav2Vec2", LARGE, {"adapters": True}, ".adapter_layer."),
        ("Wav2Vec2", LARGE | {"adapter_attn_dim": 4}, {"adapters": True}, ".adapter_layer."),
    ],
)
def test_adapters_start_as_the_encoder_was_and_all_of_them_and_only_they_learn(
    project, family, settings, key, part
):
    name = str(project.folder / "encoder")
    save_encoder(name, family, **settings)
    plain, adapted = (Pretrained(Architecture.fetch(name), name, 5, **k).eval() for k in ({}, key))
    inputs = torch.randn(1, 1, 4000), torch.tensor([4000])
    assert adapted.encoder(*inputs)[-1].equal(plain.encoder(*inputs)[-1])

    model = ["model_type=pretrained", f"model={json.dumps({'name': name, **key})}"]
    model += ["optim.epochs=1", "optim.optimizer=adamw"]
    project.train(*model, "optim.learning_rate=0", run="first")
    project.train(*model)
    first, last = project.weights("first"), project.weights()
    changed = {name for name in first if ".encoder." in name and not first[name].equal(last[name])}
    assert changed == {name for name in first if part in name} != set()
    own = torch.load(project.folder / "run/model.checkpoint")
    assert {f"model.{name}" for name in own if name.startswith("encoder.")} == changed


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.slow
def test_low_rank_adapters_learn_alike_on_two_ranks(project, encoder, strategy):
    settings = [*encoder[1], "model.lora_rank=2"]
    project.train(*settings, run="one")
    project.train(*settings, f"distributed.strategy={strategy}", ranks=2)
    project.assert_same_weights("one", "run", 1e-4)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.adapters=true", "set model.lora_rank"),
        ("model.language=quy", "has no adapters for languages"),
        ("model.lora_rank=2 data.cache_features=true", "or adapters in it"),
        ("model.head=published", "has no CTC head"),
        ("model.subsampling=2", "needs the head conformer"),
        ("model.head=conformer model.hidden_size=12", "a multiple of 8"),
        ("optim.optimizer=muon", "Set it to adamw"),
    ],
)
def test_wrong_settings_are_explained(project, encoder, setting, message):
    assert message in project.train(*encoder[1], *setting.split(), status=2)
