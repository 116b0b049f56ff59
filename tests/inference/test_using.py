"""Transcribing, aligning and beam search, with a model that has learned the tones."""

import json
import pickle
import shutil

import jiwer
import numpy as np
import pytest
import soundfile
import torch

import asr
from asr.data import audio
from asr.support.errors import InputError
from tests.helpers import read_rows, texts_and_samples, with_pauses, write_text


@pytest.mark.parametrize("beam", [[], ["--beam"]])
def test_a_moved_run_without_its_corpus_transcribes(project, learned, beam):
    run, corpus = learned
    rows = read_rows(corpus / "test.json")
    output = project.call(
        "transcribe", "--checkpoint_path", run, *beam, *(corpus / r["audio"] for r in rows)
    )
    assert output == "".join(f"{corpus / row['audio']}\t{row['text']}\n" for row in rows)


@pytest.mark.gpu
@pytest.mark.parametrize("beam", [False, True])
def test_a_gpu_transcribes_aligns_and_evaluates_as_a_cpu_does(project, learned, beam):
    run, corpus = learned
    texts, recordings = texts_and_samples(corpus)
    on_gpu, on_cpu = (asr.Recognizer.load(run, device=name, beam=beam) for name in ("cuda", "cpu"))
    assert list(on_gpu.transcribe_many(recordings)) == texts
    found, wanted = (
        [time for word in recognizer.align(recordings[0], texts[0]).words for time in word[1:3]]
        for recognizer in (on_gpu, on_cpu)
    )
    assert found == pytest.approx(wanted, abs=0.01)

    flags = ["--checkpoint_path", run, "--data", corpus, "--split", "test"]
    project.call("evaluate", *flags, "--output", project.folder / "eval", *["--beam"] * beam)
    rows = read_rows(project.folder / "eval/hypotheses.jsonl")
    assert [row["hypothesis"] for row in rows] == texts


def test_arrays_in_any_form_transcribe_like_their_file(learned):
    recognizer, ((text, *_), (samples, *_)) = (
        asr.Recognizer.load(learned[0]),
        texts_and_samples(learned[1]),
    )
    stereo = np.stack([samples, samples])
    for form in (
        samples.astype(float),
        (samples * 2**15).astype(np.int16),
        stereo,
        stereo.T,
        torch.tensor(samples),
    ):
        assert recognizer.transcribe(form) == text
    result = recognizer.transcribe(audio.resample(samples, 16000, 44100), sample_rate=44100)
    assert result == text and pickle.loads(pickle.dumps(result)).words == result.words
    assert isinstance(recognizer.transcribe(samples[:3]), str)
    for wrong in (samples[:0], samples * np.nan, np.zeros((2, 2, 2)), "nowhere.wav"):
        with pytest.raises(asr.InputError):
            recognizer.transcribe(wrong)


def test_a_long_recording_is_transcribed_and_aligned_with_the_right_times(learned):
    recognizer, (texts, clips) = asr.Recognizer.load(learned[0]), texts_and_samples(learned[1])
    recording, bounds = with_pauses(clips, 0)
    spans = [span for span, text in zip(bounds, texts) for _ in text.split()]
    for result in (
        recognizer.transcribe(recording),
        recognizer.align(recording, " ".join(texts).upper()),
    ):
        assert result == " ".join(texts)
        for word, (start, end) in zip(result.words, spans):
            assert start - 0.02 <= word.start < word.end <= end + 0.02 and 0 < word.confidence <= 1


@pytest.mark.parametrize("every_word", [False, True])
def test_an_empty_text_is_said_to_leave_the_speech_uncovered(learned, every_word):
    recording, _ = with_pauses(texts_and_samples(learned[1])[1], 0)
    alignment = asr.Recognizer.load(learned[0]).align(recording, " \n", every_word=every_word)
    assert alignment == "" and "The text does not cover" in next(alignment.omissions())


@pytest.mark.parametrize("suffix", ["flac", "mp3", "m4a"])
def test_a_stream_is_the_whole_file(tmp_path, suffix):
    path, samples = tmp_path / f"a.{suffix}", 0.3 * np.sin(np.arange(80000, dtype=np.float32) / 9)
    if suffix == "m4a":
        av = pytest.importorskip("av")
        with av.open(str(path), "w") as container:
            stream = container.add_stream("aac", 16000, layout="mono")
            frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            frame.rate = 16000
            container.mux([*stream.encode(frame), *stream.encode(None)])
        with av.open(str(path)) as container:
            expected = np.concatenate([frame.to_ndarray()[0] for frame in container.decode()])
    else:
        soundfile.write(path, samples, 16000)
        expected = soundfile.read(path)[0]
    with audio.stream(audio.Audio(str(path)), block_seconds=1.3) as (blocks, _):
        streamed = np.concatenate(list(blocks))
    for whole in (streamed, audio.decode(audio.Audio(str(path)))[0]):
        # An AAC file's last frame is filled up, and its header says where the sound ends.
        assert len(samples) <= len(whole) <= len(expected) < len(whole) + 1024
        np.testing.assert_allclose(whole, expected[: len(whole)], atol=1e-4)
    segment = audio.decode(audio.Audio(str(path), 2.0, 1.0))[0]
    np.testing.assert_allclose(segment, expected[32000:48000], atol=0.02)


def test_every_format_and_a_broken_file_among_good_ones(project, learned):
    run, corpus = learned
    folder, out = project.folder / "in/deep", project.folder / "out"
    folder.mkdir(parents=True)
    text = read_rows(corpus / "test.json")[0]["text"]
    shutil.copy(corpus / "test0.wav", folder / "b c.WAV")
    (folder / "b c.txt").write_text(f"{text}\r\n", encoding="utf-16")
    flags = ["--checkpoint_path", run, folder.parent]
    row = json.loads(project.call("transcribe", *flags, "--format", "json", "--nbest", 3))
    assert [word["word"] for word in row["words"]] == text.split() and row["nbest"][0][
        "text"
    ] == text
    start, end = (f"00:00:{row['words'][n][key]:06.3f}" for n, key in [(0, "start"), (-1, "end")])
    cue = f"{start} --> {end}\n{text}\n\n"
    assert project.call("transcribe", *flags, "--format", "vtt") == f"WEBVTT\n\n{cue}"
    assert project.call("transcribe", *flags, "--format", "srt") == f"1\n{cue.replace('.', ',')}"
    ctm = [line.split() for line in project.call("align", *flags).splitlines()]
    assert [(line[0], line[4]) for line in ctm] == [("b_c", word) for word in text.split()]

    (folder / "a.wav").write_text("no audio", encoding="utf-8")
    assert "a.wav cannot be read" in project.call("transcribe", *flags, status=2)
    assert "--output" in project.call("transcribe", *flags, "--format", "srt", status=2)
    flags += ["--format", "TextGrid", "--output", out]
    assert "a.wav has no text" in project.call("align", *flags, status=2)
    assert "--overwrite" in project.call("align", *flags, status=2)
    grid = pytest.importorskip("praatio.textgrid").openTextgrid(
        str(out / "deep/b c.TextGrid"), False
    )
    assert [(f"{e.start:.3f}", e.label) for e in grid.getTier("words").entries] == [
        (c[2], c[4]) for c in ctm
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [("7 77", "'7', which"), ("ab \udce9", "not UTF-8"), ("ab " * 200, "too long")],
)
def test_a_text_that_cannot_be_aligned_is_explained(project, learned, text, message):
    flags = ["--checkpoint_path", learned[0], learned[1] / "test0.wav", "--transcript", text]
    assert message in project.call("align", *flags, status=2)


def test_evaluation_searches_tunes_and_analyses_alike_on_two_ranks(project, corpus):
    run, lm = project.folder / "run", project.folder / "lm.arpa"
    project.train("criterion_type=asg")
    project.call("lm", "--config", project.config, "--output", lm, "--order", 2)
    flags = ["--checkpoint_path", run, "--split", "test", "--disable_cuda", "--beam_size", 4]
    flags += ["--lm", lm, "--nbest", 2, "--tune", "--override", "decode.lexicon=true"]
    results = []
    for ranks in (1, 2):
        output = project.call("evaluate", *flags, "--world_size", ranks)
        names = ("summary", "analysis", "tuning")
        summary, analysis, tuning = (
            json.loads((run / f"eval/test/{n}.json").read_text(encoding="utf-8")) for n in names
        )
        rows = read_rows(run / "eval/test/hypotheses.jsonl")
        results.append([summary["word_errors"], tuning, [row["hypothesis"] for row in rows]])
    assert results[0] == results[1] and "95% interval" in output
    assert tuning["split"] == "validation" and len(tuning["trials"]) > 10
    assert tuning["trials"][0]["wer"] == min(trial["wer"] for trial in tuning["trials"])
    assert summary["decode"]["lm_weight"] == tuning["trials"][tuning["chosen"]]["lm_weight"]
    assert summary["word_errors"] == sum(
        analysis[k] for k in ("substitutions", "deletions", "insertions")
    )
    theirs = jiwer.process_words(*([r[key] for r in rows] for key in ("reference", "hypothesis")))
    assert summary["wer"] == pytest.approx(100 * theirs.wer)
    assert all(row["nbest"][0]["text"] == row["hypothesis"] for row in rows)
    assert (
        (run / "eval/test/reference.trn")
        .read_text(encoding="utf-8")
        .startswith(f"{rows[0]['reference']} (all-test0)\n")
    )

    lm.write_text(
        lm.read_text(encoding="utf-8").replace("ab", "bbb").replace("\tba", "\tcc"),
        encoding="utf-8",
    )
    assert "do not match the run's" in project.call("evaluate", *flags, status=2)
    assert "95%" in project.call(
        "evaluate", "--checkpoint_path", run, "--beam", "--override", "decode.lm_order=2"
    )


def test_one_string_is_one_item(learned):
    path = learned[1] / "test0.wav"
    recognizer = asr.Recognizer.load(learned[0], overrides="decode.nbest=2", beam=True)
    expected = recognizer.transcribe(path)
    for one in (str(path), path, soundfile.read(path, dtype="float32")[0]):
        assert list(recognizer.transcribe_many(one)) == [expected]
    assert len(expected.nbest) == 2


@pytest.mark.parametrize("rate", [1, 2_000_000_011])
def test_a_sample_rate_past_the_limits_is_refused(project, learned, rate):
    soundfile.write(path := project.folder / "odd.wav", np.zeros(100), rate)
    output = project.call("transcribe", "--checkpoint_path", learned[0], path, status=2)
    assert f"{rate:,} Hz, and the limits are 1,000 and 1,000,000" in output
    with pytest.raises(InputError, match="the limits are"):
        asr.Recognizer.load(learned[0]).transcribe(np.zeros(100), rate)


def test_a_text_or_hotwords_past_the_limits_are_refused(project, learned):
    flags = ["--checkpoint_path", learned[0], learned[1] / "test0.wav"]
    path = write_text(project.folder / "text.txt", ("ab " * 1000 + "\n") * 6000)
    output = project.call("segment", *flags, "--text", path, "--output", f"{path}.json", status=2)
    assert "limit of 16,777,216 characters" in output
    assert "limit of 4,194,304" in project.call("transcribe", *flags, "--hotwords", path, status=2)
    write_text(path, '{"id": "a", "hotwords": ' + "[" * 10**5 + "]" * 10**5 + "}")
    assert "line 1: write it as" in project.call("transcribe", *flags, "--hotwords", path, status=2)
