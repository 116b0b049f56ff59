import json
import subprocess
import sys

import pytest
import yaml
from config_reference import render

from asr.config.load import flatten, validate_config
from asr.runs import migrate
from asr.runs.run import load_config
from asr.support.errors import InputError
from asr.tasks.building import build_task, parse_config
from asr.text import Preprocessor
from asr.text.tokens import TokenTable
from tests.helpers import ROOT, read_json, tiny_config

RAW = tiny_config("/corpus")


def test_json_and_yaml_as_people_save_them_give_one_config(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(RAW, indent=1), encoding="utf-16", newline="\r\n")
    (tmp_path / "a.yaml").write_text(yaml.dump(RAW).replace("0.02", "2e-2"), encoding="utf-8-sig")
    assert load_config(tmp_path / "a.json") == load_config(tmp_path / "a.yaml") == parse_config(RAW)


def test_overrides_reach_lists_and_new_sections_and_fall_back_to_text():
    overrides = ["model.tds_groups.0.channels=7", "checkpoint.keep=1.0", "optim.precision=bf16"]
    config = parse_config(RAW, overrides)
    assert config.model["tds_groups"] == [{"channels": 7, "num_blocks": 1, "stride": 2}]
    assert (config.checkpoint.keep, config.optim.precision) == (1, "bf16")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.learning_rat=1", "optim.learning_rat: unknown key. Did you mean learning_rate?"),
        (
            "model.tds_groups.0.strid=1",
            "model.tds_groups.0.strid: unknown key. Did you mean stride?",
        ),
        ("criterion.use_garbage=true", "criterion.use_garbage: unknown key"),
        ("model_type=tsd", "Did you mean tds?"),
        ("optim.epochs=many", 'optim.epochs: Input should be a valid integer, not "many"'),
        ("optim.epochs=true", "optim.epochs: Input should be a valid integer"),
        ("optim.learning_rate=NaN", "optim.learning_rate: Input should be a finite number"),
        ("optim.batch_size=null", "set optim.batch_size or optim.batch_seconds"),
        ("model.kernel_size=4", "model.kernel_size: it must be odd"),
        ("model.tds_groups.5.channels=1", "no such place"),
        ("seed", "key.path=value"),
    ],
)
def test_a_wrong_setting_is_named(override, message):
    with pytest.raises(InputError) as error:
        parse_config(RAW, [override])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{\n"seed": 1,\n}', "line [23]: not valid JSON"),
        ("a.json", '{"seed": 1, "seed": 2}', "seed is set twice"),
        ("a.yaml", "seed: 1\nseed: 2", "seed is set twice"),
        ("a.yaml", "seed: 1\n  data: 2", "line 2: not valid YAML"),
        ("a.yaml", "seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a.json", "", "must be a mapping"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / name)


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").rglob("*.json")), ids=lambda p: p.parent.name + p.stem
)
def test_every_recipe_builds_its_model_and_survives_being_saved(path):
    config = load_config(path)
    assert parse_config(json.loads(config.model_dump_json())) == config
    if config.model_type != "pretrained":  # That one needs a download, and has its own tests.
        letters = list("abc")
        task = build_task(config, Preprocessor(TokenTable(letters), letters))
        transducer = config.criterion_type in ("rnnt", "tdt")
        output = task.head.joiner if transducer else task.model.linear
        assert output.out_features in (4, 5)


def test_the_reference_page_is_the_schemas():
    assert (ROOT / "docs/config.md").read_text(encoding="utf-8") == render(), (
        "run tools/config_reference.py"
    )


@pytest.mark.parametrize("path", sorted((ROOT / "tests/fixtures").glob("run-*/config.json")))
def test_the_reference_page_has_every_key_that_a_stored_run_holds(path):
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    keys = {key.rpartition(".")[2] for key, _ in flatten(migrate.config(read_json(path), path))}
    assert [key for key in keys if f"{key}`" not in page and f"{key}.N`" not in page] == []


def test_help_does_not_import_torch():
    script = "import sys, asr.__main__ as m; m._dispatch(); sys.exit('torch' in sys.modules)"
    assert "wordpieces" in subprocess.check_output(
        [sys.executable, "-c", script], cwd=ROOT, text=True
    )


def test_a_number_in_quotes_is_read_where_a_number_is_wanted(tmp_path):
    text = yaml.dump(RAW | {"seed": 3}).replace("0.02", "'2e-2'").replace(": 3", ': "3"')
    (tmp_path / "a.yaml").write_text(text, encoding="utf-8")
    assert load_config(tmp_path / "a.yaml") == parse_config(RAW | {"seed": 3})
    settings = ['data.splits={"train":["100"]}', 'data.augment.speeds=["0.9"]']
    config = parse_config(RAW, [*settings, 'optim.max_seconds_per_rank="60"'])
    assert (config.data.splits, config.data.augment.speeds) == ({"train": ["100"]}, [0.9])
    assert config.optim.max_seconds_per_rank == 60


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("data:\n\xa0\xa0dataset: auto\n", r"line 2: it has a no-break space \(U\+00A0\)"),
        ("seed:\xa03\n", "line 1: it has a no-break space"),
        ('{"seed":\xa03}', "line 1: it has a no-break space"),
        ("data: &a {x: *a}\n", "limit of 32 levels"),
        ("data: " + "[" * 5000 + "]" * 5000, "limit of 32 levels"),
        ("data: {2024-01-01: 3}\n", "the key 2024-01-01 is no name"),
        (
            "a0: &a0 [x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "100,000",
        ),
        (
            "a0: &a0 {x: 1}\n"
            + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(12)),
            "100,000|key is required",  # A later PyYAML merges each key only once.
        ),
        ("#" * 2**21, "limit of 1,048,576 characters"),
    ],
    ids=range(9),
)
def test_a_config_that_cannot_be_meant_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        load_config(tmp_path / "a.yaml")


@pytest.mark.parametrize("comment", ["// mine", "/* mine */"])
def test_a_comment_above_json_is_named_as_the_cause(tmp_path, comment):
    (tmp_path / "a.json").write_text(f"{comment}\n{json.dumps(RAW, indent=2)}", encoding="utf-8")
    with pytest.raises(InputError, match=r"line 1: not valid JSON .* a comment"):
        load_config(tmp_path / "a.json")


def test_a_no_break_space_may_be_in_a_path_or_a_comment(tmp_path):
    text = yaml.dump(RAW).replace("/corpus", "/my\xa0corpus  # 5\xa0h")
    (tmp_path / "a.yaml").write_text(text, encoding="utf-8")
    assert load_config(tmp_path / "a.yaml").data.data_path == "/my\xa0corpus"


IDLE = [
    ("optim.momentum=0.5", "optim.optimizer=adamw"),
    ("optim.step_size=3", "optim.schedule=cosine"),
    ("data.augment.time_width=7", "data.augment.time_masks=0"),
    ("data.holdout=0.3", "data.folds=3"),
]


@pytest.mark.parametrize(("key", "switch"), IDLE)
def test_a_key_without_effect_is_refused_unless_a_later_override_switches_it_off(key, switch):
    raw = {"data": {"dataset": "auto", "data_path": "."}, "model_type": "conformer"}
    raw["optim"] = {"batch_size": 1, "epochs": 1, "learning_rate": 1}
    with pytest.raises(InputError, match=f"{key.partition('=')[0]} has no effect"):
        parse_config(raw, [switch, key])
    assert parse_config(raw, [key, switch]) == parse_config(raw, [switch])
    in_a_file = parse_config(raw, [key]).model_dump()
    assert parse_config(in_a_file, [switch]) == parse_config(raw, [switch])
    both = validate_config(raw, [key, switch], "").model_dump()
    with pytest.raises(InputError, match="has no effect"):
        parse_config(both, ["seed=1"])
    assert parse_config(both, is_stored=True) == parse_config(raw, [switch])


@pytest.mark.parametrize("key", ["optim.keyed_dropout", "data.fill_batches", "data.text.version"])
def test_a_key_that_is_gone_is_refused_and_has_its_upgrade_step(key):
    with pytest.raises(InputError, match=f"{key}: unknown key"):
        load_config("digits", [f"{key}=1"])
    assert f"`{key}`" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
