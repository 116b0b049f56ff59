"""Parakeet and Granite: converted, held to transformers, fine-tuned and exported again."""

import json
import os
import shutil

import numpy as np
import pytest
import torch

import asr
from asr.data.features.waveform import Waveform
from asr.models.pretrained.hub import Architecture
from asr.runs.run import Run
from asr.support.errors import InputError
from asr.tasks import rnnt
from tests.helpers import (
    assert_export_matches,
    load_task,
    read_json,
    read_rows,
    save_published,
    save_whisper,
    texts_and_samples,
    write_rows,
    write_text,
)

FAMILIES = ["CTC", "RNNT", "TDT", "Granite"]


def convert(project, family, *flags):
    if family == "Whisper":
        return project.convert(save_whisper, *flags)
    return project.convert(save_published, *flags, family=family)


def their_text(model, processor, samples):
    # Its own limit can cut off the last labels of a transducer that never writes a blank.
    limit = {"max_new_tokens": 10_000} if hasattr(model, "joint") else {}
    output = model.generate(**processor([samples], sampling_rate=16000), **limit)
    (text,) = processor.batch_decode(getattr(output, "sequences", output), skip_special_tokens=True)
    return " ".join(text.split())


def with_texts(project, rewrite):
    corpus = project.folder / "corpus"
    config = project.config
    project.config = project.folder / "tiny.json"
    project.own_corpus()
    project.config = config
    for path in corpus.glob("*.json"):
        write_rows(path, [row | {"text": rewrite(row["text"])} for row in read_rows(path)])
    return corpus


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_inference", [False, True])
def test_any_batch_gives_the_librarys_outputs_for_each_utterance(project, family, is_inference):
    """Inference skips the padding, and training runs the library's own blocks."""
    model, processor = project.convert(save_published, family=family)
    task = load_task(project.folder / "base").train(not is_inference)
    lengths = [1440, 1599, 1600, *np.random.default_rng(0).integers(1600, 30_000, 6).tolist()]
    audio = torch.randn(len(lengths), 1, 30_100) * torch.logspace(-1, -5, 30_100)
    for row, length in zip(audio, lengths):
        row[:, length:] = torch.nan
    with torch.set_grad_enabled(not is_inference):
        outputs, counts = task.model(audio, torch.tensor(lengths))
    for row, length, found, count in zip(audio, lengths, outputs, counts):
        inputs = processor([row[0, :length].numpy()], sampling_rate=16000)
        encoded = model.encoder(**inputs)
        head = model.ctc_head if family in ("CTC", "Granite") else model.encoder_projector
        wanted = head(encoded.last_hidden_state)[0, : encoded.attention_mask.sum()]
        wanted = wanted.roll(-1, 1) if family == "Granite" else wanted  # Our blank is last.
        torch.testing.assert_close(found[:count], wanted, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_model_writes_the_librarys_transcripts(project, corpus, family):
    model, processor = project.convert(save_published, family=family)
    shutil.rmtree(project.folder / "source")
    task, clips = load_task(project.folder / "base"), texts_and_samples(corpus)[1]
    audio = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, clips)), True)[:, None]
    with torch.no_grad():
        hypotheses = task.decode(*task.model(audio, torch.tensor(list(map(len, clips)))))
    texts = [task.tokenizer.decode(hypothesis.tokens) for hypothesis in hypotheses]
    assert texts == [their_text(model, processor, clip) for clip in clips] and any(texts)


def test_utterances_of_several_passes_share_a_search_and_keep_their_own_words(
    project, corpus, monkeypatch
):
    project.convert(save_published, family="TDT")
    recognizer = asr.Recognizer.load(project.folder / "base", device="cpu", precision="fp32")
    clips, sizes, decode = texts_and_samples(corpus)[1], [], rnnt.TransducerTask.decode
    alone = [recognizer.transcribe(clip) for clip in clips]

    def counted(task, states, lengths):
        sizes.append(len(states))
        return decode(task, states, lengths)

    monkeypatch.setattr(rnnt.TransducerTask, "decode", counted)
    monkeypatch.setattr(rnnt, "_MOST_SEARCHED", 3)
    recognizer._route._encoder._most_rows = 1
    assert list(recognizer.transcribe_many(clips)) == alone and len(set(alone)) > 1
    assert sizes == [3, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("beam", [False, True])
@pytest.mark.parametrize("family", [*FAMILIES, "Whisper"])
def test_a_gpu_writes_the_transcripts_of_a_cpu(project, corpus, family, beam):
    convert(project, family, "--language", "cs")
    if family == "Whisper":  # What a random one writes is dropped as invented.
        project.fine_tune(corpus, "optim.epochs=10", "optim.learning_rate=0.01")
    run = "run" if family == "Whisper" else "base"
    how = {"beam": beam, "precision": "fp32", "overrides": ["optim.tf32=false"]}
    on_gpu, on_cpu = (
        list(recognizer.transcribe_many(texts_and_samples(corpus)[1]))
        for recognizer in (
            asr.Recognizer.load(project.folder / run, device=name, **how)
            for name in ("cuda", "cpu")
        )
    )
    assert on_gpu == on_cpu and any(on_cpu)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("family", ["TDT", "Granite", "Whisper"])
def test_a_gpu_fine_tunes_to_the_losses_of_a_cpu(project, corpus, family, precision):
    convert(project, family, "--language", "cs")
    settings = ["optim.epochs=4", "optim.learning_rate=0.005", "optim.tf32=false"]
    project.fine_tune(corpus, *settings, run="cpu")
    # fp16 would skip updates until its loss scale fits. The tiny Parakeet's gradients reach 1e5.
    settings.append(project.callback("on_start", "trainer.optimizer.loss_scale.clamp_(max=0.25)"))
    flags = project.flags(*project.tuning_flags(corpus, *settings, f"optim.precision={precision}"))
    flags.remove("--disable_cuda")
    project.call("train", *flags)
    on_gpu, on_cpu = (
        [epoch[part]["loss"] for epoch in project.epochs(run) for part in ("train", "validation")]
        for run in ("run", "cpu")
    )
    assert on_gpu == pytest.approx(on_cpu, rel=0.002 if precision == "fp32" else 0.03)
    assert on_cpu[-1] < 0.95 * on_cpu[1]


@pytest.mark.parametrize("family", ["TDT", "Granite"])
def test_added_letters_keep_every_trained_row_and_the_statistics_stay(project, family):
    project.convert(save_published, family=family)
    corpus = with_texts(project, lambda text: text.replace("c", "č"))
    shutil.rmtree(project.folder / "source")
    assert "gains 1 tokens: 'č'" in project.fine_tune(corpus, "optim.learning_rate=0", run="same")
    base, same = project.weights("base"), project.weights("same")
    count = len(Run.open(project.folder / "base").tokenizer.tokens)
    grown = [name for name in base if base[name].shape != same[name].shape]
    assert len(grown) == (3 if family == "TDT" else 2)
    for name in grown:
        same[name] = torch.cat([same[name][:count], same[name][count + 1 :]])
    torch.testing.assert_close(same, base, rtol=0, atol=0)

    corpus = with_texts(project, lambda text: text.replace("c", "ä"))
    project.fine_tune(corpus, "optim.learning_rate=0.01", parent="same")
    assert Run.open(project.folder / "run").tokenizer.tokens[count:] == ["č", "ä"]
    tuned = project.weights()
    unchanged = {name for name in base if name not in grown and base[name].equal(tuned[name])}
    assert unchanged == {name for name in base if "running_" in name or "encoder.out" in name}


@pytest.mark.parametrize(
    ("family", "settings"),
    [("TDT", []), ("Granite", ["model.frozen=true", "model.lora_rank=2"])],
)
def test_top_blocks_learn_alike_over_a_cache_and_the_rest_is_stored_once(
    project, corpus, family, settings
):
    project.convert(save_published, family=family)
    settings = [*settings, "model.top_blocks=1", "optim.optimizer=sgd", "optim.learning_rate=0.1"]
    project.fine_tune(corpus, *settings, run="direct")
    cached = [*settings, "data.cache_features=true"]
    project.fine_tune(corpus, *cached)
    project.assert_same_weights("direct", "run", 1e-4)
    run, top = project.folder / "run", f"encoder.layers.{3 if family == 'Granite' else 1}."
    stored = [name for name in torch.load(run / "model.checkpoint") if "encoder" in name]
    assert stored and all(name.startswith(top) for name in stored)
    assert all("lora" in name for name in stored) == (family == "Granite")
    assert (run / "encoder.checkpoint").samefile(project.folder / "base/encoder.checkpoint")

    project.config = shutil.copy(project.config, project.folder / "kept.json")
    for folder in ("source", "base"):
        shutil.rmtree(project.folder / folder)
    output = project.fine_tune(corpus, *cached, "optim.epochs=2", "--resume")
    assert "Epoch 2 complete" in output and "Caching" not in output


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_fine_tune_parakeet_as_one_does(project, corpus, strategy):
    project.convert(save_published, family="TDT")
    settings = ["optim.optimizer=sgd", "optim.learning_rate=0.05"]
    project.fine_tune(corpus, *settings, run="one")
    project.fine_tune(corpus, *settings, f"distributed.strategy={strategy}", ranks=2)
    project.assert_same_weights("one", "run", 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fine_tuned_model_goes_back_to_transformers(project, family):
    transformers = pytest.importorskip("transformers")
    project.convert(save_published, family=family)
    corpus = with_texts(project, lambda text: text.replace("c", "č"))
    settings = ["model.frozen=true", "model.lora_rank=2", "optim.learning_rate=0.01"]
    project.fine_tune(corpus, *settings, *["criterion.blank_penalty=1"] * (family == "TDT"))
    run = project.folder / "run"
    assert "within" in project.call("export", "--checkpoint_path", run, "--format", "transformers")
    folder, task = run / "export-transformers", load_task(run)
    model = getattr(transformers, read_json(folder / "config.json")["architectures"][0])
    published = model.from_pretrained(folder), transformers.AutoProcessor.from_pretrained(folder)
    for clip in texts_and_samples(corpus)[1]:
        with torch.no_grad():
            (best,) = task.decode(*task.model(torch.from_numpy(clip)[None, None]))
        assert their_text(*published, clip) == task.tokenizer.decode(best.tokens)
    numbers = published[1].tokenizer("čab", add_special_tokens=False).input_ids
    assert numbers == task.tokenizer.encode("čab").tolist()
    project.call("convert", "--model", folder, "--output", project.folder / "again")


@pytest.mark.slow
def test_granite_exports_to_onnx(project, corpus):
    project.convert(save_published, family="Granite", num_hidden_layers=2, subsample_layers=[0])
    (project.folder / "base").rename(project.folder / "run")
    assert_export_matches(project, texts_and_samples(corpus)[1][0])


@pytest.mark.slow
def test_sherpa_runs_parakeet(project, corpus):
    pytest.importorskip("sherpa_onnx")
    project.convert(save_published, family="TDT")
    flags = ["--checkpoint_path", project.folder / "base", "--format", "sherpa"]
    assert "from_transducer" in project.call("export", *flags)


def test_pieces_spell_text_as_text(project):
    project.convert(save_published, family="Granite")
    tokenizer = Run.open(project.folder / "base").tokenizer
    for text, written in [("ab 11 ba.", "ab 11 ba."), ("aň", "aň"), ("a<|nospeech|>b", "acb")]:
        assert tokenizer.decode(tokenizer.encode(text).tolist()) == written
    assert tokenizer.unknown("ab ×") == ["×"]


def test_a_corpus_in_capitals_is_learned_and_scored_without_them(project):
    project.convert(save_published, family="TDT")
    output = project.fine_tune(with_texts(project, str.upper))
    assert "choose the best weights" in output and "gains" not in output
    assert {row["reference"].islower() for row in project.evaluate()[1]} == {True}


def test_a_new_head_trains_on_parakeets_encoder(project):
    save_published(project.folder / "source", "TDT")
    keys = {"name": str(project.folder / "source"), "head": "blstm", "hidden_size": 4}
    project.train("model_type=pretrained", f"model={json.dumps(keys)}", "data.cache_features=true")
    assert Run.open(project.folder / "run").tokenizer.tokens == ["a", "b", "c", "▁"]


def test_a_hub_models_revision_is_pinned_and_used(project, monkeypatch, tmp_path):
    """The hub's cache gets a newer model under the same name."""
    save_published(tmp_path / "hub/models--lab--tiny/snapshots" / ("a" * 40), "CTC")
    write_text(tmp_path / "hub/models--lab--tiny/refs/main", "a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", os.fspath(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    architecture = Architecture.fetch("lab/tiny")
    assert architecture.revisions == {"lab/tiny": "a" * 40}
    before = architecture.build(0, "lab/tiny").ctc_head.weight
    save_published(tmp_path / "hub/models--lab--tiny/snapshots" / ("b" * 40), "Granite")
    write_text(tmp_path / "hub/models--lab--tiny/refs/main", "b" * 40)
    stored = Architecture.from_json(architecture.to_json())
    assert stored.build(0, "lab/tiny").ctc_head.weight.equal(before)
    assert stored.pieces("lab/tiny").names[-1] == "<blank>"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["criterion_type=ctc", "criterion={}"], "Set criterion_type to tdt"),
        (["criterion.width=20"], "criterion.width is 12 in the published head"),
        (["data.num_pieces=9"], "Remove data.num_pieces"),
        (["model.top_blocks=3"], "there are 2"),
        (["data.cache_features=true"], "Set model.top_blocks"),
    ],
)
def test_what_a_published_head_cannot_do_is_named(project, corpus, settings, message):
    project.convert(save_published, family="TDT")
    assert message in project.fine_tune(corpus, *settings, status=2)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("processor_config.json", '"n_fft": 512', '"n_fft": 400', "has n_fft 400"),
        ("config.json", '"hidden_act": "relu"', '"hidden_act": "tanh"', "has hidden_act tanh"),
        ("tokenizer.json", '"vocab"', '"other"', "does not have the 16 word pieces"),
        ("tokenizer.json", "}", "", "tokenizer.json"),
    ],
)
def test_a_variant_that_would_be_misread_is_refused(project, name, old, new, message):
    save_published(source := project.folder / "source", "TDT")
    write_text(source / name, (source / name).read_text(encoding="utf-8").replace(old, new))
    flags = ["--model", source, "--output", project.folder / "base"]
    assert message in project.call("convert", *flags, status=2)


def test_a_short_recording_is_never_run_again_in_parts(project, corpus, monkeypatch):
    """Quiet speech beside loud speech does not mislead these models, and cutting it would."""
    project.convert(save_published, family="CTC")
    monkeypatch.setattr("asr.inference.review.Review.parts_to_repeat", lambda *_, **__: [(0, 2)])
    recognizer, clip = asr.Recognizer.load(project.folder / "base"), texts_and_samples(corpus)[1][0]
    monkeypatch.setattr(recognizer.cutter, "part", lambda *_: pytest.fail("it was cut"))
    assert recognizer.transcribe(clip)


def test_a_transducer_without_a_ctc_head_names_models_that_align(project, corpus):
    project.convert(save_published, family="RNNT")
    recognizer = asr.Recognizer.load(project.folder / "base")
    with pytest.raises(InputError, match=r"criterion\.ctc_weight.*granite-speech"):
        recognizer.align(corpus / "test0.wav", "ab")


def test_batches_of_long_frames_are_padded_to_short_steps():
    assert Waveform(16000, False, [(160, 160), (1, 8)], 4).step_seconds == pytest.approx(0.16)
