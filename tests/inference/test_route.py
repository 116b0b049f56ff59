"""Every command gets the same words from the same audio. The model has learned the tones."""

import gc
import json
import shutil
import threading
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch

import asr
from asr.curation import labelling
from asr.data import audio
from asr.inference import route
from asr.tasks.task import Task
from tests.helpers import (
    read_json,
    read_rows,
    save_published,
    texts_and_samples,
    with_pauses,
    write_rows,
    write_text,
)


def draw_recording(rng, clips, seconds):
    """Clips with pauses and changes of level, under noise, in some channels and at some rate."""
    parts = []
    while sum(map(len, parts)) < seconds * 16000:
        pause = np.zeros(round(16000 * rng.choice([0, 0.2, 1.5, 8], p=[0.4, 0.3, 0.25, 0.05])))
        parts += [clips[rng.integers(len(clips))] * rng.choice([1, 1, 0.3, 0.02]), pause]
    samples = np.concatenate(parts)[: round(seconds * 16000)]
    noise = rng.standard_normal(len(samples))
    noise = np.convolve(noise, np.ones(9) / 3, "same") if rng.random() < 0.5 else noise
    samples = (samples + noise * rng.choice([0, 1e-3, 0.02, 0.2])) * 10 ** rng.uniform(-2, 0)
    rate = 16000 if seconds > 100 else int(rng.choice([8000, 16000, 22050, 44100, 48000]))
    gains = [[1], [1, 0.5], [1, -1], [0, 1, 1]][rng.integers(4)]
    mono = audio.resample(samples.astype(np.float32), 16000, rate)
    return mono[:, None] * np.float32(gains), rate


@pytest.mark.parametrize(
    ("seed", "longest", "precision", "beam"),
    [(0, 600, "fp32", False), (1, 60, "bf16", False), (2, 60, "fp32", True)],
)
@pytest.mark.slow
def test_evaluate_transcribe_and_the_recognizer_agree_in_any_batch(
    project, learned, monkeypatch, seed, longest, precision, beam
):
    rng, clips = np.random.default_rng(seed), texts_and_samples(learned[1])[1]
    lengths = [0.1, 6, 6.001, longest, *10 ** rng.uniform(-1, 1.5, 12)]
    drawn = [draw_recording(rng, clips, seconds) for seconds in rng.permutation(lengths)]
    paths = [project.folder / f"{number}.wav" for number in range(len(drawn))]
    for path, (samples, rate) in zip(paths, drawn):
        soundfile.write(path, samples, rate, "FLOAT")
    write_rows(project.folder / "all.json", [{"audio": str(p), "text": "ab"} for p in paths])

    recognizer = asr.Recognizer.load(learned[0], device="cpu", precision=precision, beam=beam)
    alone = [recognizer.transcribe(samples, rate) for samples, rate in drawn]
    assert sum(len(transcript.words) for transcript in alone) > longest / 2
    order = rng.permutation(len(paths))
    assert list(recognizer.transcribe_many(paths[n] for n in order)) == [alone[n] for n in order]

    flags = ["--checkpoint_path", learned[0], "--precision", precision, *["--beam"] * beam]
    flags.append("--disable_cuda")
    monkeypatch.setattr(route, "_POOL_SECONDS_ON_CPU", 17)
    lines = project.call("transcribe", *flags, *paths).splitlines()
    assert [line.split("\t")[1] for line in lines if "\t" in line] == alone
    flags += ["--data", project.folder / "all.json", "--output", project.folder / "eval"]
    project.call("evaluate", *flags, "--world_size", 1 + (seed == 1))
    rows = read_rows(project.folder / "eval/hypotheses.jsonl")
    assert [row["hypothesis"] for row in rows] == alone
    assert read_json(project.folder / "eval/summary.json")["precision"] == precision


@pytest.fixture
def talk(project, learned):
    """A list of one recording of several windows, that recording, and its text."""
    texts, clips = texts_and_samples(learned[1])
    soundfile.write(project.folder / "talk.wav", with_pauses(clips, 0.01)[0], 16000)
    write_rows(project.folder / "talk.json", [{"audio": "talk.wav", "text": " ".join(texts)}])
    return project.folder / "talk.json", project.folder / "talk.wav", " ".join(texts)


def test_a_long_recording_is_scored_tuned_on_calibrated_and_audited(project, learned, talk):
    run, (listing, path, text) = shutil.copytree(learned[0], project.folder / "run"), talk
    corpus = project.own_corpus()
    write_rows(corpus / "validation.json", [{"audio": str(path), "text": text}])
    flags = ["--tune", "--calibrate", "--override", f"data.data_path={corpus}"]
    summary, (row,) = project.evaluate(*flags)
    assert row["hypothesis"] == text and summary["loss"] is None
    assert summary["confidence"]["words"] == len(text.split())
    assert read_json(project.folder / "scored/tuning.json")["trials"][0]["wer"] == 0

    texts = [text, " ".join(text.split()[:4] + text.split()[14:]), ""]
    write_rows(listing, [{"id": f"n{len(t)}", "audio": str(path), "text": t} for t in texts])
    output = project.folder / "audit.jsonl"
    project.call("audit", "--checkpoint_path", run, "--data", listing, "--output", output)
    ranked = read_rows(output)
    assert [row["reference"] for row in ranked] == texts[::-1]
    assert {row["hypothesis"] for row in ranked} == {text}
    assert ranked[2]["regret"] < 1 and ranked[1]["score"] > 8


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.slow
def test_validation_scores_what_users_get_though_ranks_make_unequal_passes(project, talk, strategy):
    corpus, (_, path, text) = project.own_corpus(), talk
    rows = [{"audio": str(path), "text": text}, *read_rows(corpus / "validation.json")[:2]]
    write_rows(corpus / "validation.json", rows)
    settings = ["optim.precision=bf16", "criterion_type=asg", f"distributed.strategy={strategy}"]
    project.train(*settings, ranks=2)
    summary, scored = project.evaluate("--load_last")
    validation = project.epochs()[-1]["validation"]
    assert summary["precision"] == "bf16" and validation["utterances"] == 3
    assert validation["character_errors"] == summary["character_errors"]
    assert validation["loss"] == pytest.approx(summary["loss"], rel=1e-2)
    recognizer = asr.Recognizer.load(project.folder / "run", load_last=True, device="cpu")
    assert recognizer.transcribe(path) == scored[0]["hypothesis"]


def test_a_recording_too_long_to_train_on_is_refused_by_name(project):
    corpus = project.own_corpus()
    soundfile.write(corpus / "lecture.flac", np.sin(np.arange(16000 * 121)) / 9, 16000)
    rows = [*read_rows(corpus / "train.json"), {"audio": "lecture.flac", "text": "ab"}]
    write_rows(corpus / "train.json", rows)
    for output in (
        project.train(status=2),
        project.call("check", "--config", project.config, status=2),
    ):
        assert "line 18" in output and "lecture lasts 0:02:01" in output and "asr.segment" in output
    assert not (project.folder / "run").exists()
    assert "leave out 1 training" in project.train("data.max_duration=30", "optim.epochs=1")
    write_rows(corpus / "validation.json", rows[-1:])
    settings = ["data.max_duration=30", "evaluation.monitor=loss"]
    assert "has no loss" in project.train(*settings, run="other", status=2)


@pytest.mark.parametrize("rate", [16000, 44100])
def test_labels_made_in_parts_are_the_words_of_the_whole(project, learned, monkeypatch, rate):
    clips = texts_and_samples(learned[1])[1]
    samples = np.concatenate([np.pad(clip, 1000) for clip in clips * 3])
    path = project.folder / "talk.flac"
    soundfile.write(path, audio.resample(samples, 16000, rate), rate)
    monkeypatch.setattr(labelling, "PART_SECONDS", 9)
    flags = ["--output", project.folder / "made.json", "--min_score", 0, "--disable_cuda"]
    project.call("label", "--checkpoint_path", learned[0], path, *flags)
    rows = read_rows(project.folder / "made.json")
    whole = asr.Recognizer.load(learned[0], device="cpu").transcribe(path)
    assert " ".join(row["text"] for row in rows) == whole
    assert all(a["offset"] + a["duration"] <= b["offset"] + 2e-3 for a, b in zip(rows, rows[1:]))  # noqa: RUF007


def test_silence_and_hiss_give_no_words_and_no_alignment(learned):
    recognizer, rng = asr.Recognizer.load(learned[0]), np.random.default_rng(0)
    for samples in (np.zeros(48000), np.zeros(960000), rng.normal(0, 0.03, 960000)):
        assert recognizer.transcribe(samples) == ""
    with pytest.raises(asr.InputError, match="no speech"):
        recognizer.align(np.zeros(48000), "ab")
    assert not list(recognizer.align(np.zeros(48000), "").omissions())


def test_memory_does_not_grow_with_a_recordings_length(project, learned, monkeypatch):
    monkeypatch.setattr(route, "_POOL_SECONDS_ON_CPU", 12)
    recognizer, peaks = asr.Recognizer.load(learned[0], device="cpu"), []
    minute = np.resize(np.concatenate(texts_and_samples(learned[1])[1]), 60 * 16000)
    for minutes in (2, 8):
        soundfile.write(path := project.folder / "long.wav", np.tile(minute, minutes), 16000)
        tracemalloc.start()
        recognizer.transcribe(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + minute.nbytes


def test_recordings_share_batches_of_few_shapes_which_shrink_if_memory_runs_out(
    learned, monkeypatch
):
    texts, clips = texts_and_samples(learned[1])
    recognizer, shapes, emit = asr.Recognizer.load(learned[0], device="cpu"), [], Task.encode

    def watched(task, batch, features, most_rows=99):
        if len(features) > most_rows:
            raise torch.OutOfMemoryError
        shapes.append(features.shape[::2])
        return emit(task, batch, features)

    monkeypatch.setattr(Task, "encode", watched)
    assert list(recognizer.transcribe_many(clips * 8)) == texts * 8
    assert min(rows for rows, _ in shapes) >= 8 and len({frames for _, frames in shapes}) < 10
    monkeypatch.setattr(Task, "encode", lambda *arguments: watched(*arguments, most_rows=2))
    assert list(recognizer.transcribe_many(clips * 8)) == texts * 8
    monkeypatch.setattr(Task, "encode", lambda *arguments: watched(*arguments, most_rows=0))
    with pytest.raises(asr.RunError, match="window_seconds"):
        recognizer.transcribe(clips[0])


def test_workers_end_when_their_results_are_no_longer_wanted(learned, talk):
    before = set(threading.enumerate())
    results = asr.Recognizer.load(learned[0]).transcribe_many([talk[1]] * 500)
    assert next(results) == talk[2]
    workers = set(threading.enumerate()) - before
    del results
    gc.collect()
    for worker in workers:
        worker.join(20)
    assert workers and not any(worker.is_alive() for worker in workers)


_OWN_DECODE = """
from asr.criteria import CTC


class WithoutC(CTC):
    def __init__(self, num_tokens):
        super().__init__(blank=num_tokens)
        self.num_outputs = num_tokens + 1

    def decode(self, emissions, lengths=None):
        emissions = emissions.clone()
        emissions[..., {c}] = -1e4
        return super().decode(emissions, lengths)
"""


def test_a_criterions_own_decoding_reaches_every_command(project, learned):
    run, corpus = learned
    tokens = (run / "tokens.txt").read_text(encoding="utf-8").split()
    plugin = write_text(project.folder / "mine.py", _OWN_DECODE.format(c=tokens.index("c")))
    flags = ["--checkpoint_path", run, "--override", f"criterion_type={plugin}:WithoutC"]
    flags += ["criterion={}", "--trust_code"]
    project.call("evaluate", *flags, "--data", corpus / "test.json", "--output", project.folder)
    rows = read_rows(project.folder / "hypotheses.jsonl")
    paths = [corpus / row["audio"] for row in read_rows(corpus / "test.json")]
    lines = project.call("transcribe", *paths, *flags, "--format", "json").splitlines()
    assert [json.loads(line)["text"] for line in lines] == [row["hypothesis"] for row in rows]
    assert any("c" in row["reference"] for row in rows)
    assert not any("c" in row["hypothesis"] for row in rows)


def test_a_command_says_which_files_it_wrote(project, learned):
    run, corpus = learned
    flags = ["--checkpoint_path", run, "--output", project.folder / "out", corpus / "test0.wav"]
    output = project.call("transcribe", *flags, corpus / "test1.wav")
    assert f"Wrote 2 files in {project.folder / 'out'}, with" in output
    output = project.call(
        "align", *flags, "--transcript", read_rows(corpus / "test.json")[0]["text"]
    )
    assert f"Wrote {project.folder / 'out/test0.ctm'}, with" in output


def test_in_bfloat16_a_recording_has_the_same_emissions_alone_as_in_a_batch(project, corpus):
    project.convert(save_published, family="Granite")
    recognizer = asr.Recognizer.load(project.folder / "base", precision="bf16")
    task, seen = recognizer._task, []
    for name, weight in task.named_parameters():
        if name.endswith("bias"):  # A bias of zero would hide where it is added.
            torch.nn.init.normal_(weight, std=0.3)
    encode = task.encode
    task.encode = lambda *inputs: seen.append(encode(*inputs)) or seen[-1]
    for clip in texts_and_samples(corpus)[1]:
        recognizer.transcribe(clip)
        with recognizer.dedicated():
            list(recognizer.transcribe_many([clip] * 4))
        alone, batch = (outputs["final"][1] for outputs in (seen[0], seen[1]))
        assert len(batch) == 4 and torch.equal(alone[0], batch[3])
        seen.clear()
