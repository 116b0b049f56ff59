"""Whisper whole: converted, held to transformers, fine-tuned and exported again."""

import json
import pickle
import re
import signal

import numpy as np
import pytest
import torch

import asr
from asr.data.batching.examples import Example
from asr.data.epochs import plan_updates
from asr.data.features.frontend import Stage
from asr.runs.run import Run
from asr.support.errors import InputError
from tests.helpers import (
    load_task,
    read_json,
    read_rows,
    save_whisper,
    texts_and_samples,
    write_corpus,
    write_rows,
    write_text,
)

NO_EPOCHS = ["optim.epochs=null", "evaluation.every_epochs=null", "checkpoint.every_epochs=null"]


def rewritten(project, change):
    corpus = write_corpus(project.folder / "corpus")
    for path in corpus.glob("*.json"):
        write_rows(path, [row | change(n, row) for n, row in enumerate(read_rows(path))])
    return corpus


def example_of(task, text, samples, language=""):
    target, inputs = task.tokenizer.encode(text), samples.astype(np.float32)
    return Example(0, text, text, target, inputs, len(samples), language=language)


@pytest.mark.parametrize("language", ["cs", None, "English only"])
def test_a_batch_gets_the_librarys_tokens_and_losses_for_each_utterance(project, corpus, language):
    is_multilingual = language != "English only"
    flags = ["--language", language] if language == "cs" else []
    model, processor = project.convert(save_whisper, *flags, is_multilingual=is_multilingual)
    task, pairs = load_task(project.folder / "base"), zip(*texts_and_samples(corpus))
    pairs = [
        (text, np.tile(samples, 9)[: 40_000 + 999 * n]) for n, (text, samples) in enumerate(pairs)
    ]
    batch = task.batch_of([example_of(task, *pair) for pair in pairs], Stage.AUDIO)
    with torch.no_grad():
        losses = task(batch).losses
        states = task.encode(batch, batch.features(task.frontend, task.device))["final"][1]
    hypotheses = task.decode(states, batch.packed.num_frames)

    told = {"language": "cs"} if language == "cs" else {}
    told |= {"task": "transcribe"} if is_multilingual else {}
    for (text, samples), loss, found, weight in zip(
        pairs, losses, hypotheses, batch.packed.weights
    ):
        features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
        theirs = (
            model.generate(features, return_dict_in_generate=True, **told).sequences[0].tolist()
        )
        size, end = 4 if is_multilingual else 2, model.config.eos_token_id
        written = [token for token in theirs[size:] if token != end]
        kept = len(found.tokens) if found.writing.is_cut_short else None
        assert len(found.tokens) and found.tokens.tolist() == written[:kept]
        code, source = found.writing.language
        assert source == ("set" if language else "detected")
        assert f"<|{code}|>" == (processor.decode(theirs[1]) if is_multilingual else "<|en|>")

        target = [*processor.tokenizer.encode(f" {text}", add_special_tokens=False), end]
        tokens = torch.tensor(theirs[:size] + target)
        logits = model(features, decoder_input_ids=tokens[None, :-1]).logits[0].detach()
        expected = -logits.log_softmax(1)[range(size - 1, len(logits)), target].sum()
        if is_multilingual:  # The language's token competes with the other languages alone.
            expected -= logits[0, end + 2 : end + 5].log_softmax(0)[theirs[1] - end - 2]
        assert weight == len(target) + is_multilingual
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_two_ranks_train_the_weights_of_one(project, corpus, strategy):
    """The windows' tokens differ widely, and a rank is idle in some pass."""
    project.convert(save_whisper, "--language", "cs")
    settings = ["optim.optimizer=sgd", "optim.learning_rate=0.1", "criterion.short_share=0.5"]
    settings += ["optim.batch_seconds=null", "optim.batch_size=3"]
    project.fine_tune(corpus, *settings, run="one")
    settings += [f"distributed.strategy={strategy}", "optim.max_seconds_per_rank=4"]
    settings += [f"distributed.activation_checkpointing={json.dumps(strategy == 'fsdp')}"]
    project.fine_tune(corpus, *settings, run="two", ranks=2)
    project.assert_same_weights("one", "two", 2e-6)
    run = Run.open(project.folder / "two")
    plans = [plan_updates(run.data, run.config, 0, rank, 2) for rank in (0, 1)]
    assert any(not part for plan in plans for n in range(len(plan)) for part in plan.positions(n))
    (one,), (two,) = project.epochs("one"), project.epochs("two")
    assert one["train"]["utterances"] == two["train"]["utterances"] == 17
    for part in ("train", "validation"):
        assert one[part]["loss"] == pytest.approx(two[part]["loss"], rel=1e-5)
    assert one["validation"]["cer"] == two["validation"]["cer"]
    moved = project.weights("one")["model.encoder.convs.0.weight"]
    assert not moved.equal(project.weights("base")["model.encoder.convs.0.weight"])


@pytest.mark.slow
def test_a_killed_run_continues_bit_for_bit(project, corpus):
    project.convert(save_whisper, "--language", "cs")
    settings = ["optim.epochs=2", "model.dropout=0.1", "checkpoint.every_steps=1"]
    project.fine_tune(corpus, *settings, run="whole")
    body = "trainer.progress.updates == 4 and __import__('signal').raise_signal(9)"
    flags = project.tuning_flags(corpus, *settings, project.callback("before_step", body))
    with project.started(*flags) as process:
        assert process.wait(120) == -signal.SIGKILL
    output = project.fine_tune(corpus, "--restore", *settings)
    assert re.search("0 epochs and [1-4] updates are done", output) and "starts again" not in output
    project.assert_same_weights("run", "whole")


@pytest.mark.parametrize(
    ("settings", "learns", "stays"),
    [
        (["model.frozen=true"], ["decoder.embed_tokens", "decoder.layers"], ["encoder."]),
        (
            ["model.top_blocks=1"],
            ["encoder.layers.1", "decoder."],
            ["encoder.layers.0", "encoder.c"],
        ),
        (["model.frozen=true", "model.lora_rank=2"], [], ["encoder.", "decoder."]),
    ],
)
def test_only_the_chosen_part_learns_and_the_export_has_it(
    project, corpus, settings, learns, stays
):
    project.convert(save_whisper, "--language", "cs")
    project.fine_tune(corpus, "optim.learning_rate=0.01", *settings)
    before, after = project.weights("base"), project.weights()
    changed = [name[len("model.") :] for name in before if not before[name].equal(after[name])]
    assert all(any(name.startswith(part) for name in changed) for part in learns)
    assert not [name for name in changed if name.startswith(tuple(stays))]
    if "model.lora_rank=2" in settings:
        ups = {name.split(".")[1] for name in after if "lora_up" in name and after[name].any()}
        assert ups == {"encoder", "decoder"}
        assert all("lora_" in name for name in torch.load(project.folder / "run/model.checkpoint"))
    flags = ["--checkpoint_path", project.folder / "run", "--format", "transformers"]
    assert "In transformers it is within" in project.call("export", *flags)


def test_a_fine_tuned_export_writes_our_transcripts_and_converts(project):
    """The texts have a colon, which the published model must never write."""
    library = pytest.importorskip("transformers")
    project.convert(
        save_whisper, "--language", "qu", "--override", "criterion.borrowed_language=es"
    )
    corpus = rewritten(project, lambda *_: {"text": "Ab: č."})
    output = project.fine_tune(
        corpus,
        "optim.learning_rate=0.03",
        "optim.max_steps=50",
        "criterion.short_share=1",
        *NO_EPOCHS,
    )
    assert "teach the model" not in output
    recognizer, folder = asr.Recognizer.load(project.folder / "run"), project.folder / "export"
    flags = ["--checkpoint_path", project.folder / "run", "--output", folder]
    assert "--format transformers" in project.call("export", *flags, status=2)
    output = project.call("export", *flags, "--format", "transformers")
    assert 'language="es"' in output and "A Whisper" in (folder / "README.md").read_text(
        encoding="utf-8"
    )
    pipeline = library.pipeline("automatic-speech-recognition", str(folder), device="cpu")
    for samples in texts_and_samples(corpus)[1]:
        ours = recognizer.transcribe(samples)
        assert ours == "Ab: č." == pipeline(samples.astype(np.float32))["text"].strip()
        assert ours.language == ("qu", "set") == pickle.loads(pickle.dumps(ours)).language
    generation = read_json(folder / "generation_config.json")
    assert generation["alignment_heads"] == [[1, 0], [1, 1]] and generation["num_beams"] == 1
    assert pipeline.tokenizer.convert_tokens_to_ids("#") in generation["suppress_tokens"]

    converters = pytest.importorskip("ctranslate2.converters")
    copied = output.partition("--copy_files ")[2].splitlines()[0].split()
    converters.TransformersConverter(str(folder), copy_files=copied).convert(folder / "ct2")
    assert read_json(folder / "ct2/config.json")["alignment_heads"] == [[1, 0], [1, 1]]
    assert len(read_json(folder / "ct2/vocabulary.json")) == pipeline.model.config.vocab_size

    project.call("convert", "--model", folder, "--output", project.folder / "again")
    assert asr.Recognizer.load(project.folder / "again").transcribe(samples) == ours


def test_every_command_takes_it_and_says_which_language_it_was_told(project):
    project.convert(save_whisper)
    given = ["Czech", "es-MX", "", "cs"]
    corpus = rewritten(project, lambda n, _: {"locale": given[n % 4]})
    run = ["--checkpoint_path", project.folder / "base"]
    summary, rows = project.evaluate("--data", corpus, "--split", "test", run="base")
    assert [row["language_source"] for row in rows] == ["given", "given", "detected", "given"]
    assert [rows[n]["language"] for n in (0, 1, 3)] == ["cs", "es", "cs"]
    assert summary["languages"][0] == {
        "language": "cs",
        "language_source": "given",
        "utterances": 2,
    }
    assert summary["loss"] > 0

    file = corpus / "test0.wav"
    assert "language is detected as" in project.call("transcribe", *run, file)
    row = json.loads(project.call("transcribe", *run, file, "--format", "json", "--language", "es"))
    assert (row["language"], row["language_source"]) == ("es", "set")
    assert all(0 <= w["start"] < w["end"] and 0 <= w["confidence"] <= 1 for w in row["words"])
    recognizer = asr.Recognizer.load(project.folder / "base", overrides=["data.text.language=es"])
    results = recognizer.transcribe_many([file] * 3, language=["en", None, "auto"])
    assert [result.language.source for result in results] == ["given", "set", "detected"]
    with pytest.raises(InputError, match="one for each recording"):
        list(recognizer.transcribe_many([file] * 2, language=["en"]))

    labels = project.folder / "labels.jsonl"
    project.call("label", *run, file, "--output", labels, "--min_score", "0", "--language", "cs")
    assert {row["language"] for row in read_rows(labels)} == {"cs"}
    audit = project.folder / "audit.jsonl"
    project.call("audit", *run, "--data", corpus, "--split", "test", "--output", audit)
    assert len(read_rows(audit)) == 4 and all(row["regret"] >= 0 for row in read_rows(audit))

    lm = write_text(project.folder / "lm.arpa", "")
    text = ["--text", write_text(project.folder / "text.txt", "ab")]
    for words in [
        ["align", file, *text],
        ["segment", file, *text, "--output", project.folder / "cut.jsonl"],
        ["transcribe", file, "--lm", lm],
        ["evaluate", "--data", corpus, "--split", "test", "--tune"],
    ]:
        assert "nvidia/parakeet-ctc-0.6b" in project.call(words[0], *run, *words[1:], status=2)
    assert "takes 4 s at once" in project.call(
        "transcribe", *run, file, "--window_seconds=9", status=2
    )
    assert "cs en es" in project.call("transcribe", *run, file, "--language", "xx", status=2)


def test_hotwords_are_the_librarys_prompt_under_its_beam(project, corpus):
    model, processor = project.convert(save_whisper, "--language", "cs")
    overrides = ["decode.beam_size=3", "decode.nbest=2"]
    recognizer = asr.Recognizer.load(project.folder / "base", overrides=overrides)
    samples = np.tile(texts_and_samples(corpus)[1][0], 9)[:50_000]
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    prompt = processor.get_prompt_ids("Čab, 北京", return_tensors="pt")
    theirs = model.generate(features, language="cs", prompt_ids=prompt, num_beams=3)
    found = recognizer.transcribe(samples, hotwords=["Čab", "北京"])
    assert found != recognizer.transcribe(samples, hotwords=["ba"])
    written = Run.open(project.folder / "base").tokenizer.decode(theirs[0].tolist())
    assert len(found) > 2 and written.startswith(found)
    assert found.nbest[0][0] == found and found.nbest[0][1] >= found.nbest[1][1]
    with pytest.raises(InputError, match="Whisper's prompt holds 31"):
        recognizer.transcribe(samples, hotwords=["c" * 40])


def test_what_cannot_be_learned_is_said_before_the_first_step(project, corpus):
    project.convert(save_whisper)
    assert "Set data.text.language" in project.fine_tune(corpus, status=2)
    odd = rewritten(project, lambda n, _: {"language": "qu" if n == 2 else "cs"})
    output = project.fine_tune(odd, status=2)
    assert "train.json, line 3" in output and "criterion.borrowed_language" in output
    czech = "data.text.language=cs"
    for setting in ["data.cache_features=true", "data.augment.join_probability=0.5"]:
        assert "does not work with Whisper" in project.fine_tune(corpus, czech, setting, status=2)
    config = Run.open(project.folder / "base").config
    assert (config.decode.beam_size, config.data.augment.time_masks) == (5, 0)
    assert "needs Whisper's own" in project.fine_tune(corpus, "model.head=linear", status=2)
    assert not (project.folder / "run").exists()

    long = rewritten(project, lambda n, row: {"text": "c" * 60 if n == 1 else row["text"]})
    output = project.fine_tune(long, czech, "optim.max_seconds_per_rank=auto")
    assert output.index("have no case or punctuation") < output.index("Training pretrained")
    assert project.epochs()[0]["train"]["too_long"] == 1 and "train1. Cut long" in output


def test_any_text_is_spelled_and_stays_text(project):
    project.convert(save_whisper)
    tokenizer, rng = Run.open(project.folder / "base").tokenizer, np.random.default_rng(0)
    units = [*"abA čů北京ಕನ್ನಡ😀ʼ:", "<|endoftext|>", "<|cs|>", "<|1.00|>"]
    for _ in range(200):
        text = " ".join("".join(rng.choice(units, rng.integers(0, 12))).split())
        tokens = tokenizer.encode(text).tolist()
        assert tokenizer.decode(tokens) == text and max(tokens, default=0) < tokenizer.source.end
    write_text(project.folder / "base/tokenizer.json", "{}")
    with pytest.raises(InputError, match="Copy it again"):
        asr.Recognizer.load(project.folder / "base")


def test_a_step_reads_nothing_from_its_device(project, corpus):
    """A tensor on the meta device has no values, so reading one raises."""
    project.convert(save_whisper, "--language", "cs")
    task = load_task(project.folder / "base").train()
    rows = [example_of(task, *pair) for pair in zip(*texts_and_samples(corpus))]
    task.to("meta")(task.batch_of(rows, Stage.AUDIO)).losses.sum().backward()
    assert [name for name, weight in task.named_parameters() if weight.grad is None] == [
        "model.encoder.positions.weight"
    ]


def test_it_trains_in_half_precision_with_muon_and_an_average(project, corpus):
    project.convert(save_whisper, "--language", "cs")
    settings = ["optim.precision=bf16", "optim.optimizer=muon", "optim.ema_decay=0.5"]
    settings += ["optim.learning_rate=0.02", "optim.epochs=2", "log.timing_table=true"]
    project.fine_tune(corpus, *settings, "data.num_workers=1")
    first, second = project.epochs()
    assert second["validation"]["loss"] < first["validation"]["loss"]
    project.call("report", project.folder / "run", "--output", project.folder / "report.html")
    assert "validation" in (project.folder / "report.html").read_text(encoding="utf-8")


def test_a_folder_without_a_generation_config_gets_whispers_usual_one(project, corpus):
    project.convert(save_whisper)
    source, flags = project.folder / "source", ["--output", project.folder / "run", "--overwrite"]
    write_text(source / "generation_config.json", '{"alignment_heads": ')
    assert "whole generation_config" in project.call("convert", "--model", source, *flags, status=2)
    (source / "generation_config.json").unlink()
    project.call("convert", "--model", source, *flags)
    generation = load_task(project.folder / "run").model.generation
    assert generation["alignment_heads"] == [[1, 0], [1, 1]] and generation["is_multilingual"]
    assert asr.Recognizer.load(project.folder / "run").transcribe(corpus / "test0.wav").language
