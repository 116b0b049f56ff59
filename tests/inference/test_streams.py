"""Live speech, with a streaming model that has learned the tones."""

import io
import json
import pickle
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch

import asr
from asr.data import audio
from asr.decoding.endpoints import Endpoints
from asr.decoding.paths import Labels
from asr.inference.stream import ChunkEncoder
from asr.tasks.frames import LiveFrameDecoder
from tests.helpers import CONFORMER, ROOT, load_task, read_rows, texts_and_samples, write_text

# Random weights write much, where a few updates would leave only blanks.
UNTRAINED = ["model.streaming=true", "optim.max_steps=1", "optim.learning_rate=1e-9"]


def in_pieces(samples, rng):
    """Of every size from none to seconds."""
    sizes = (10 ** rng.uniform(-0.5, 4.5, len(samples) // 1000 + 3)).astype(int)
    return np.split(samples, sizes.cumsum())


def talk(corpus, count=5):
    """The texts, and one recording of them with pauses of hiss."""
    texts, clips = texts_and_samples(corpus)
    hiss = np.random.default_rng(0).normal(0, 0.01, 24000).astype(np.float32)
    return texts[:count], np.concatenate([part for clip in clips[:count] for part in (clip, hiss)])


def streamed(recognizer, pieces, **options):
    stream = recognizer.stream(**options)
    return [*map(stream.feed, pieces), stream.finish()]


@pytest.mark.parametrize("rate", [16000, 8000, 44100, 44101])
@torch.no_grad()
def test_a_streams_emissions_are_those_of_the_whole_however_it_is_split(streaming, rate):
    task = load_task(streaming[0])
    recording, rng = audio.resample(talk(streaming[1])[1], 16000, rate), np.random.default_rng(rate)
    around_a_chunk = [2560 + extra for extra in (-81, -80, 0, 79, 80, 119, 120, 121, 240)]
    for length in [1, 79, 400, *around_a_chunk, *rng.integers(9000, len(recording), 3)]:
        seconds = 0.16 if length < 9000 else rng.choice([0.04, 0.64, 2.0])
        samples, encoder = recording[:length], ChunkEncoder(task, seconds, rate)
        found = [
            chunk for piece in in_pieces(samples, rng) for chunk in encoder.feed(piece[:, None])
        ]
        task.set_chunk_size(seconds)
        with_tail = np.pad(audio.resample(samples, rate, 16000), (0, 3840))
        wanted, _ = task.model(task.frontend.utterance_features(with_tail)[None])
        found = torch.cat([*found, *encoder.finish()])
        torch.testing.assert_close(found, wanted[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("beam", [False, True])
def test_a_stream_marks_utterances_and_later_audio_never_changes_them(streaming, beam):
    recognizer, rng = asr.Recognizer.load(streaming[0], beam=beam), np.random.default_rng(0)
    texts, recording = talk(streaming[1])
    *so_far, last = streamed(recognizer, np.split(recording, range(800, len(recording), 800)))
    assert last.utterances == texts and last == " ".join(texts) and last.partial == ""
    assert any(each.partial for each in so_far) and so_far[-1].utterances[:4] == texts[:4]
    for each in so_far:
        assert each.words == [
            word for part in (*each.utterances, each.partial) for word in part.words
        ]
        assert each.split() == [word.word for word in each.words]
        final = [word for utterance in each.utterances for word in utterance.words]
        assert last.words[: len(final)] == final

    start = 0
    for utterance, clip in zip(last.utterances, texts_and_samples(streaming[1])[1]):
        assert start - 0.1 <= utterance.words[0].start < utterance.words[-1].end
        assert utterance.words[-1].end <= start + len(clip) / 16000 + 0.1
        start += len(clip) / 16000 + 1.5

    assert streamed(recognizer, in_pieces(recording, rng))[-1].words == last.words
    middle = len(recording) // 2
    before, _, after = streamed(recognizer, [recording[:middle], recording[::-1].copy()])
    assert before.utterances and after.utterances[: len(before.utterances)] == before.utterances
    copy = pickle.loads(pickle.dumps(before))
    assert (copy, copy.words, copy.utterances) == (before, before.words, before.utterances)


def test_a_stream_carries_its_beam_and_hotwords_across_chunks(streaming):
    overrides = ["decode.hotword_score=9", "decode.beam_threshold=200", "decode.lexicon=false"]
    recognizer = asr.Recognizer.load(streaming[0], overrides=overrides)
    recognizer._task.set_chunk_size(0.16)
    texts, clips = texts_and_samples(streaming[1])
    clip = clips[next(number for number, text in enumerate(texts) if "abba" in text)]
    whole = recognizer.transcribe(clip, hotwords=["abca"])
    *_, last = streamed(recognizer, [clip], hotwords=["abca"], chunk_seconds=0.16)
    assert "abca" in last and last == whole
    assert last.utterances[0].nbest[0][1] == pytest.approx(whole.nbest[0][1], abs=1e-3)


def test_samples_in_any_form_stream_alike_and_wrong_ones_cost_nothing(streaming):
    recognizer, (texts, recording) = asr.Recognizer.load(streaming[0]), talk(streaming[1], 2)
    stereo, rng = np.stack([recording] * 2, 1), np.random.default_rng(0)
    for form in (stereo, (recording * 2**15).astype(np.int16), recording.astype(float)):
        assert streamed(recognizer, in_pieces(form, rng))[-1].utterances == texts
    assert streamed(recognizer, [torch.tensor(stereo.T)])[-1].utterances == texts
    faster = audio.resample(recording, 16000, 48000)
    assert streamed(recognizer, in_pieces(faster, rng), sample_rate=48000)[-1].utterances == texts
    assert recognizer.stream().finish() == ""

    stream = recognizer.stream()
    stream.feed(recording[:999])
    for wrong in (b"\0\0", recording * np.nan, np.zeros((2, 2, 2)), "talk.wav"):
        with pytest.raises(asr.InputError):
            stream.feed(wrong)
    stream.feed(recording[999:])
    assert stream.finish().utterances == stream.finish().utterances == texts
    with pytest.raises(asr.InputError, match="finished"):
        stream.feed(recording)
    for key in ("sample_rate", "chunk_seconds", "pause_seconds"):
        for value in (0, float("nan"), float("inf")):
            with pytest.raises(asr.InputError, match=key):
                recognizer.stream(**{key: value})


def test_a_stream_mixes_channels_as_a_file_is_mixed_and_survives_absurd_samples(streaming):
    recognizer, (texts, recording) = asr.Recognizer.load(streaming[0]), talk(streaming[1], 3)
    rng = np.random.default_rng(0)
    opposed = np.stack([recording, -recording], 1)
    assert streamed(recognizer, in_pieces(opposed, rng))[-1].utterances == texts
    for size in (1e4, -1e20, 3e38, 1e300):
        spiked = recording.astype(float)
        spiked[[5, 9000, 30000]] = size
        assert streamed(recognizer, in_pieces(spiked, rng))[-1].utterances == texts
        assert recognizer.transcribe(spiked) == " ".join(texts)


def test_speech_that_stops_short_gets_the_zeros_that_its_last_letter_needs(streaming):
    recognizer = asr.Recognizer.load(streaming[0])
    for text, clip in zip(*texts_and_samples(streaming[1])):
        cut_short = clip[:-640]  # It ends with its last tone.
        *_, last = streamed(recognizer, [cut_short])
        assert last == recognizer.transcribe(cut_short) == text
        assert last.words[-1].end <= len(cut_short) / 16000 + 0.001


def test_a_stream_computes_in_the_precision_that_is_asked_for(streaming):
    texts, recording = talk(streaming[1], 2)
    exact, half = (
        streamed(asr.Recognizer.load(streaming[0], precision=name), [recording])[-1]
        for name in (None, "bf16")
    )
    assert half.utterances == texts and half.words != exact.words


def test_pauses_in_training_teach_it_to_say_nothing_and_silence_is_not_kept(streaming):
    recognizer, rng = asr.Recognizer.load(streaming[0], beam=True), np.random.default_rng(0)
    for level in (0, 0.001, 0.1):
        stream = recognizer.stream()
        assert stream.feed(rng.normal(0, level, 16000 * 30)) == ""
        assert sum(map(len, stream._decoder._emissions)) < 25 and len(stream._encoder._held) < 16000


def test_asg_streams_with_its_transitions(project, corpus):
    project.train(*CONFORMER, *UNTRAINED, "criterion_type=asg")
    clip = max(texts_and_samples(corpus)[1], key=len)
    for beam in (False, True):
        recognizer = asr.Recognizer.load(project.folder / "run", beam=beam)
        recognizer._task.set_chunk_size(0.16)
        *_, last = streamed(recognizer, [clip], chunk_seconds=0.16, pause_seconds=9)
        assert last and last == recognizer.transcribe(clip)


@pytest.mark.parametrize(
    ("path", "ends"),
    [
        ("a__b___a______", [7, 11, 14]),
        ("aaaaaa_▁▁▁b", [7, 10]),
        ("ab" * 11 + "▁ab", [22]),
        ("ab" * 25, [40]),
        ("a" * 50, [40]),
    ],
    ids=["pauses", "a held letter", "the next word", "no words", "one letter"],
)
def test_an_utterance_ends_at_a_pause_or_when_it_is_too_long(path, ends):
    task = SimpleNamespace(labels=Labels("▁ab", silent=3))
    decoder = LiveFrameDecoder(task, None, Endpoints(frame_seconds=1, pause_seconds=3))
    assert list(decoder._ends_within(["▁ab_".index(label) for label in path])) == ends


def test_evaluation_in_chunks_scores_what_a_stream_hears(project, corpus):
    project.train(*CONFORMER, *UNTRAINED)
    recognizer = asr.Recognizer.load(project.folder / "run")
    summary, rows = project.evaluate("--split", "test", "--chunk_seconds", 0.04, "--world_size", 2)
    heard = [
        streamed(recognizer, [clip], chunk_seconds=0.04, pause_seconds=9)[-1]
        for clip in texts_and_samples(corpus)[1]
    ]
    assert [row["hypothesis"] for row in rows] == heard and any(heard)
    whole, _ = project.evaluate("--split", "test")
    assert summary["chunk_seconds"] == 0.04 and "chunk_seconds" not in whole
    assert whole["loss"] != pytest.approx(summary["loss"], abs=1e-4)


def test_a_model_without_chunks_names_the_setting_that_gives_them(project, learned):
    run, corpus = ["--checkpoint_path", learned[0]], learned[1]
    for words in (
        ["evaluate", "--data", corpus, "--chunk_seconds", 1, "--output", project.folder / "out"],
        ["export", "--chunk_seconds", 1, "--output", project.folder / "out"],
    ):
        assert "model.streaming true" in project.call(*words, *run, status=2)


@pytest.fixture
def piped(project, streaming, monkeypatch):
    def piped(content, *flags, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content), "utf-8"))
        flags = ["--checkpoint_path", streaming[0], "--stream", "-", *flags]
        return project.call("transcribe", *flags, status=status)

    return piped


def encoded(samples, rate=16000, **form):
    soundfile.write(file := io.BytesIO(), samples, rate, **{"format": "WAV", **form})
    return file.getvalue()


def test_standard_input_is_wav_of_any_kind_or_raw_samples(piped, streaming):
    texts, recording = talk(streaming[1], 2)
    wanted, plain = "".join(f"{text}\n" for text in texts), encoded(recording)
    faster = audio.resample(recording, 16000, 44100)
    for content in (
        plain,
        plain[44:] + b"\1",
        plain + b"LIST\4\0\0\0INFO",
        plain[:36] + b"LIST\5\0\0\0INFOx\0" + plain[36:],
        *(plain[:40] + size * 4 + plain[44:] for size in (b"\0", b"\xff")),
        *(encoded(recording, subtype=subtype) for subtype in ("FLOAT", "ULAW")),
        encoded(np.stack([faster] * 2, 1), 44100, format="WAVEX", subtype="PCM_24"),
    ):
        assert piped(content) == wanted
    assert piped(encoded(faster)[44:], "--sample_rate", 44100) == wanted
    assert "ended before" in piped(plain[:-100])

    rows = [json.loads(line) for line in piped(plain, "--format", "json").splitlines()]
    assert [row["text"] for row in rows if row["final"]] == texts
    assert all(row["text"].split() == [word["word"] for word in row["words"]] for row in rows)

    for content, message in [
        (b"", "is empty"),
        (plain[:30], "ends in its WAV header"),
        (encoded(recording, format="FLAC"), "ffmpeg"),
        (encoded(recording, subtype="MS_ADPCM"), "ffmpeg"),
    ]:
        assert message in piped(content, status=2)
    assert "text or json" in piped(plain, "--format", "srt", status=2)


def test_a_file_streams_too(project, streaming):
    run, corpus = streaming
    hotwords = write_text(project.folder / "hotwords.txt", "cab\n")
    flags = ["--checkpoint_path", run, corpus / "test0.wav", "--hotwords", hotwords]
    text = read_rows(corpus / "test.json")[0]["text"]
    assert project.call("transcribe", *flags, "--stream") == f"{text}\n"
    assert "Add --stream" in project.call("transcribe", *flags, "--chunk_seconds", 1, status=2)


@pytest.mark.slow
def test_words_come_while_the_pipe_is_open_and_ctrl_c_loses_none(streaming):
    texts, clips = texts_and_samples(streaming[1])
    flags = ["--checkpoint_path", streaming[0], "--stream", "-", "--format", "json"]
    flags += ["--chunk_seconds", "0.16", "--pause_seconds", "9"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
    with subprocess.Popen([sys.executable, "-m", "asr.transcribe", *flags], **pipes) as process:
        (watchdog := threading.Timer(120, process.kill)).start()
        hiss = np.random.default_rng(0).normal(0, 0.01, 8000)
        process.stdin.write(encoded(np.concatenate([clips[0], hiss]))[44:])
        process.stdin.flush()
        while (row := json.loads(process.stdout.readline()))["text"] != texts[0]:
            assert not row["final"]
        process.send_signal(signal.SIGINT)
        row = json.loads(process.stdout.readlines()[-1])
        watchdog.cancel()
        assert (row["text"], row["final"], process.wait()) == (texts[0], True, 130)
