"""The code of docs/extending.md, as it stands there."""

import shutil

import pytest
import torch

import asr
from asr.models.registry import MODELS
from asr.runs.run import Run
from asr.tasks.building import build_task
from tests.helpers import (
    code_blocks,
    learn,
    read_rows,
    texts_and_samples,
    write_text,
)

*OWN_CODE, REGISTRY_ENTRY = code_blocks("extending.md")


@pytest.fixture
def mine(project, corpus, monkeypatch):
    """The working folder, with the page's module, its config, and a corpus for its reader."""
    monkeypatch.chdir(project.folder)
    root = shutil.copytree(corpus, project.folder / "corpus")
    for listing in list(root.glob("*.json")):
        lines = [f"{row['audio']} {row['text']}\n" for row in read_rows(listing)]
        write_text(listing.with_suffix(".txt"), "".join(lines))
        listing.unlink()
    (config,) = code_blocks("extending.md", "yaml")
    project.config = write_text(project.folder / "mine.yaml", config)
    return write_text(project.folder / "mine.py", "\n".join(OWN_CODE))


def test_the_pages_model_criterion_and_reader_learn_alike_on_two_ranks(project, mine, corpus):
    project.train("optim.epsilon=1e-4", run="one")
    project.train("optim.epsilon=1e-4", ranks=2)
    project.assert_same_weights("run", "one", 1e-4)
    first, *_, last = project.epochs()
    assert last["validation"]["loss"] < first["validation"]["loss"]
    assert last["train"]["utterances"] == 17
    assert project.weights()["model.encoder.weight"].shape == (64, 40, 4)
    recognizer = asr.Recognizer.load(project.folder / "run", trust_code=True)
    words = recognizer.align(corpus / "test0.wav", "ab ba").words
    assert [word.word for word in words] == ["ab", "ba"]


def test_one_registry_entry_is_all_that_a_model_needs(project, mine, corpus, monkeypatch):
    monkeypatch.setitem(MODELS, "stacked", None)  # So that the page's entry goes away again.
    exec(OWN_CODE[0] + REGISTRY_ENTRY, {"__name__": __name__})
    project.train("optim.epochs=1", "criterion_type=asg", "criterion={}", run="plug-in")
    settings = ["optim.epochs=1", "criterion_type=asg", "criterion={}", "model_type=stacked"]
    assert "model.stack: Input should be greater" in project.train(
        *settings, "model.stack=0", status=2
    )
    project.train(*settings)
    torch.testing.assert_close(project.weights(), project.weights("plug-in"), rtol=0, atol=0)
    project.call("transcribe", "--checkpoint_path", project.folder / "run", corpus / "test0.wav")


@pytest.fixture
def attention(project):
    """The overrides for the page's task, on a model that Muon and FSDP find blocks in."""
    path = write_text(project.folder / "mine.py", "\n".join(OWN_CODE))
    settings = [f"criterion_type={path}:Attention", "criterion.width=16", "optim.ema_decay=0.9"]
    return [*settings, "optim.optimizer=adamw", "optim.learning_rate=0.003", "optim.epsilon=1e-4"]


def test_the_pages_task_has_the_gradient_of_a_mean_over_tokens(project, attention, corpus):
    settings = [
        "optim.optimizer=sgd",
        "optim.momentum=0",
        "optim.ema_decay=null",
        "model.dropout=0",
    ]
    settings += ["optim.batch_size=17", "optim.max_steps=1", "optim.max_grad_norm=null"]
    settings += ['data.augment={"time_masks":0,"frequency_masks":0}', "optim.learning_rate=1"]
    project.train(*attention, *settings, "optim.max_seconds_per_rank=2")
    run = Run.open(project.folder / "run", trust_code=True)
    task, examples = build_task(run.config, run.tokenizer), run.data.examples("train")
    rows = [examples.load(position, 0) for position in range(17)]
    total = sum(task(task.batch_of([row], examples.stage)).losses for row in rows)
    (total / sum(len(row.target) + 1 for row in rows)).backward()
    expected = {name: weight - weight.grad for name, weight in task.named_parameters()}
    torch.testing.assert_close(run.weights(best=False)[0], expected, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_the_pages_task_trains_on_two_ranks_and_survives_a_kill(project, attention, strategy):
    settings = [*attention, f"distributed.strategy={strategy}", "checkpoint.every_steps=3"]
    project.train(*settings, run="one")
    project.train(*settings, run="unbroken", ranks=2)
    project.assert_same_weights("unbroken", "one", 1e-4)
    assert any(name.startswith("head.") for name in project.weights("one"))

    body = "if trainer.progress.updates == 8 and trainer.rank: __import__('signal').raise_signal(9)"
    killing = project.callback("after_step", body)
    assert "rank 1 was killed by SIGKILL" in project.train(*settings, killing, ranks=2, status=1)
    assert "Continuing from" in project.train(*settings, "--restore", ranks=2)
    project.assert_same_weights("run", "unbroken")


def test_the_pages_task_learns_and_is_evaluated_and_transcribed(project, attention):
    # On fewer utterances or at a higher rate, some seeds leave a decoder that loops.
    settings = ["optim.max_grad_norm=1", "optim.learning_rate=0.005", "optim.batch_size=8"]
    settings += ["optim.epochs=12", attention[0]]
    folder, corpus = learn(project.folder, *settings, utterances=192)
    assert project.epochs()[-1]["train"]["cer"] is None
    flags = ["--split", "test", "--override", f"data.data_path={corpus}"]
    summary, rows = project.evaluate("--trust_code", *flags)
    assert summary["cer"] < 15 and summary["loss"] < 0.3
    recognizer, (_, clips) = asr.Recognizer.load(folder, trust_code=True), texts_and_samples(corpus)
    transcripts = list(recognizer.transcribe_many(clips))
    assert (
        transcripts
        == [row["hypothesis"] for row in rows]
        == list(map(recognizer.transcribe, clips))
    )
    for transcript, clip in zip(transcripts, clips):
        times = [time for word in transcript.words for time in (word.start, word.end)]
        assert times == sorted(times) and times[-1] <= len(clip) / 16000 + 0.01
        assert all(0 < word.confidence <= 1 for word in transcript.words)

    run, recording = ["--checkpoint_path", folder, "--trust_code"], corpus / "test0.wav"
    assert project.call("transcribe", *run, recording).strip().endswith(transcripts[0])
    project.call("label", *run, recording, "--output", project.folder / "labels.jsonl")
    project.call("report", folder, "--output", project.folder / "report.html", "--no_audio")
    assert "--trust_code" in project.call("transcribe", *run[:2], recording, status=2)
    output = ["--output", project.folder / "refused"]
    for command, *words in [
        ("transcribe", recording, "--beam"),
        ("align", recording, "--transcript", "ab"),
        ("segment", recording, "--text", write_text(project.folder / "said.txt", "ab"), *output),
        ("audit", *flags, *output),
        ("export",),
    ]:
        assert "does not work with this run's task" in project.call(command, *run, *words, status=2)


def test_a_task_that_would_lose_a_layer_is_refused(project, attention):
    path = project.folder / "mine.py"
    write_text(path, path.read_text(encoding="utf-8").replace("self.head", "self.speller"))
    assert "would not store speller.embedding.weight" in project.train(*attention, status=2)
