"""Exports in the real sherpa-onnx, loaded as its users load them."""

import jiwer
import numpy as np
import pytest

import asr
from asr.data import audio
from tests.helpers import CONFORMER, texts_and_samples

sherpa = pytest.importorskip("sherpa_onnx")


def exported(project, run, *flags):
    out = project.folder / "sherpa"
    output = project.call(
        "export", "--checkpoint_path", run, "--format", "sherpa", "--output", out, *flags
    )
    assert sorted(path.name for path in out.iterdir()) == ["model.onnx", "tokens.txt"]
    return output, {"model": str(out / "model.onnx"), "tokens": str(out / "tokens.txt")}


def offline_results(files, clips):
    recognizer = sherpa.OfflineRecognizer.from_omnilingual_asr_ctc(**files)
    streams = [recognizer.create_stream() for _ in clips]
    for stream, clip in zip(streams, clips):
        stream.accept_waveform(16000, clip)
    recognizer.decode_streams(streams)
    return [stream.result for stream in streams]


def assert_as_good(texts, theirs, ours, points):
    rates = [100 * jiwer.cer(texts, list(map(str, found))) for found in (theirs, ours)]
    assert rates[1] < 5 and abs(rates[0] - rates[1]) <= points


@pytest.mark.slow
def test_it_transcribes_whole_utterances_with_the_right_times(project, streaming):
    output, files = exported(
        project, streaming[0], "--offline", "--data", streaming[1] / "test.json"
    )
    assert "from_omnilingual_asr_ctc" in output and "its CER is" in output
    texts, clips = texts_and_samples(streaming[1])
    ours, theirs = (
        list(asr.Recognizer.load(streaming[0]).transcribe_many(clips)),
        offline_results(files, clips),
    )
    assert_as_good(texts, [result.text for result in theirs], ours, 0.3)
    for transcript, result in zip(ours, theirs):
        last = transcript.words[-1]
        assert last.start <= result.timestamps[-1] + 1e-3 <= last.end


@pytest.mark.parametrize(("flags", "points"), [([], 0.3), (["--int8"], 0.5)], ids=["float", "int8"])
@pytest.mark.slow
def test_it_transcribes_a_batch_of_streams(project, streaming, flags, points):
    output, files = exported(project, streaming[0], *flags)
    assert "from_nemo_ctc" in output and "feature_dim=16" in output
    assert ("Give speech as --data" in output) == bool(flags)
    texts, clips = texts_and_samples(streaming[1])
    recognizer, own = (
        sherpa.OnlineRecognizer.from_nemo_ctc(**files, feature_dim=16),
        asr.Recognizer.load(streaming[0]),
    )
    streams, ours = [recognizer.create_stream() for _ in clips], []
    hiss = np.random.default_rng(0).normal(0, 0.01, 11000)  # It runs only whole chunks.
    for stream, clip in zip(streams, clips):
        stream.accept_waveform(16000, np.concatenate([clip, hiss]))
        stream.input_finished()
        (mine := own.stream()).feed(clip)
        ours.append(mine.finish())
    while ready := [stream for stream in streams if recognizer.is_ready(stream)]:
        recognizer.decode_streams(ready)
    assert_as_good(texts, map(recognizer.get_result, streams), ours, points)


@pytest.mark.slow
def test_another_rate_and_letters_that_look_like_byte_pairs_survive(project):
    corpus = project.own_corpus()
    for manifest in corpus.glob("*.json"):
        text = manifest.read_text(encoding="utf-8")
        manifest.write_text(text.replace("b", "ƙ"), encoding="utf-8")
    project.train("data.sample_rate=8000", "optim.max_steps=1", "optim.learning_rate=1e-9")
    _, files = exported(project, project.folder / "run")
    clip = max(texts_and_samples(corpus)[1], key=len)
    (result,) = offline_results(files, [clip])
    level = audio.resample(0.05 * (clip - clip.mean()) / clip.std(), 16000, 8000)
    ours = asr.Recognizer.load(project.folder / "run").transcribe(level)
    assert "ƙ" in ours and result.text.split() == ours.split()


def test_what_it_cannot_hold_is_refused(project):
    project.train(*CONFORMER, "criterion_type=asg", "optim.max_steps=1")
    flags = ["export", "--checkpoint_path", project.folder / "run", "--format"]
    assert "criterion_type ctc" in project.call(*flags, "sherpa", status=2)
    assert "wav2vec 2.0" in project.call(*flags, "transformers", status=2)
    assert "--int8 is for" in project.call(*flags, "transformers", "--int8", status=2)
    into_run = ["--output", project.folder / "run", "--overwrite"]
    assert "holds a run" in project.call(*flags, "sherpa", *into_run, status=2)
    assert not list((project.folder / "run").glob("export*"))
