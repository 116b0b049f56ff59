"""Exports in transformers' own pipeline."""

import json

import pytest

import asr
from asr.config import DecodeConfig
from asr.runs import tuned
from asr.runs.folder import RunFolder
from tests.helpers import (
    LARGE,
    read_json,
    read_rows,
    save_ctc_model,
    save_encoder,
    texts_and_samples,
    write_rows,
)

transformers = pytest.importorskip("transformers")

MMS = LARGE | {"adapter_attn_dim": 4}


def train(project, **keys):
    keys = {"name": str(project.folder / "encoder"), "frozen": False, **keys}
    settings = ["model_type=pretrained", f"model={json.dumps(keys)}", "optim.max_steps=2"]
    return [*settings, "optim.optimizer=adamw", "optim.learning_rate=0.003"]


def export(project, run="run", status=0):
    flags = ["--checkpoint_path", project.folder / run, "--format", "transformers"]
    return project.call("export", *flags, status=status)


def assert_same_texts(run, corpus):
    pipeline = transformers.pipeline(
        "automatic-speech-recognition", str(run / "export-transformers")
    )
    assert len({path.stat().st_mode for path in (run / "export-transformers").iterdir()}) == 1
    clips = texts_and_samples(corpus)[1]
    recognizer = asr.Recognizer.load(run, precision="fp32")  # As the pipeline computes.
    ours = [text.split() for text in recognizer.transcribe_many(clips)]
    assert [pipeline(clip)["text"].split() for clip in clips] == ours and any(ours)


@pytest.mark.parametrize(
    ("family", "shape", "keys", "settings"),
    [
        ("Wav2Vec2", {}, {"lora_rank": 2}, ["data.num_pieces=7"]),
        ("Wav2Vec2", MMS, {"adapters": True}, []),
        ("Wav2Vec2", LARGE, {"adapters": True, "layer": 1}, []),
        ("Hubert", {}, {"layer": 1}, []),
        ("WavLM", {}, {}, []),
        ("WavLM", LARGE, {}, []),
    ],
)
@pytest.mark.slow
def test_a_linear_head_writes_our_texts(project, corpus, family, shape, keys, settings):
    save_encoder(project.folder / "encoder", family, initializer_range=0.3, **shape)
    project.train(*train(project, **keys), *settings, "optim.learning_rate=1e-4")
    assert "In transformers it is within" in export(project)
    assert_same_texts(project.folder / "run", corpus)


@pytest.mark.parametrize(
    "shape", [{}, LARGE | {"add_adapter": True, "output_hidden_size": 8, "num_adapter_layers": 1}]
)
def test_a_converted_model_goes_back_as_it_came(project, corpus, shape):
    save_ctc_model(project.folder / "ctc", ["<pad>", "<s>", "<unk>", "|", "A", "B"], **shape)
    project.call("convert", "--model", project.folder / "ctc", "--output", project.folder / "run")
    export(project)
    assert_same_texts(project.folder / "run", corpus)
    card = (project.folder / "run/export-transformers/README.md").read_text(encoding="utf-8")
    assert "untrained" in card and "not been scored" in card


def test_the_card_has_the_data_and_scores_and_no_path(project):
    save_encoder(project.folder / "encoder")
    run = project.folder / "<b>|run"
    project.train(*train(project), "optim.max_steps=5", run=run.name)
    project.call("evaluate", "--checkpoint_path", run, "--split", "test")
    export(project, run.name)
    card = (run / "export-transformers/README.md").read_text(encoding="utf-8")
    summary = json.loads((run / "eval/test/summary.json").read_bytes())
    assert f"| test | 4 | Best path | {summary['cer']:.2f} | {summary['wer']:.2f} |" in card
    assert "| validation, in epoch 1 | 5 |" in card and "17 utterances" in card
    assert "# \\<b\\>\\|run" in card
    for path in (run / "export-transformers").iterdir():
        assert str(project.folder.parent).encode() not in path.read_bytes()


@pytest.mark.parametrize(
    ("family", "shape", "keys", "message"),
    [
        ("Wav2Vec2", {}, {"head": "blstm", "hidden_size": 4}, "linear or published CTC head"),
        ("Wav2Vec2", {}, {"layer": "weighted"}, "one layer"),
        ("Whisper", {}, {}, "or a wav2vec 2.0"),
        ("Hubert", LARGE, {}, "model.layer"),
    ],
)
def test_what_it_cannot_hold_is_refused(project, family, shape, keys, message):
    save_encoder(project.folder / "encoder", family, **shape)
    project.train(*train(project, **keys))
    assert message in export(project, status=2)


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        (str, "only lower case, and no punctuation"),
        (lambda text: f"{text.capitalize()}.", "upper and lower case, and punctuation"),
    ],
)
def test_the_card_says_what_the_corpus_has_and_the_export_holds_the_search(
    project, style, expected
):
    corpus, run = project.own_corpus(), project.folder / "run"
    rows = read_rows(corpus / "train.json")
    write_rows(corpus / "train.json", [row | {"text": style(row["text"])} for row in rows])
    save_encoder(project.folder / "encoder", initializer_range=0.3)
    project.train(*train(project, frozen=True))
    lm = project.folder / "words.arpa"
    project.call("lm", "--checkpoint_path", run, "--output", lm)
    tuned.save_search(RunFolder(run), DecodeConfig(lm_weight=0.4), lm)
    project.call("evaluate", "--checkpoint_path", run)
    export(project)
    folder = run / "export-transformers"
    card = (folder / "README.md").read_text(encoding="utf-8")
    assert f"Its transcripts have {expected}." in card and "validation, tuned on this data" in card
    decode = read_json(folder / "decode.json")["decode"]
    assert decode["lm_weight"] == 0.4 and (folder / decode["lm"]).read_bytes() == lm.read_bytes()
