"""What earlier code stored opens whole. `fixtures/release-1` was written by commit 24a6322."""

import itertools
import shutil

import numpy as np
import pytest
import soundfile

import asr
from asr.data.audio.resampling import resample, resample_blocks
from asr.runs.folder import RunFolder
from asr.runs.scores import RunScores
from asr.text import Preprocessor
from tests.helpers import (
    ROOT,
    code_blocks,
    load_task,
    read_json,
    read_rows,
    skip_without_class,
    texts_and_samples,
    write_corpus,
    write_rows,
)

# Its run holds out by position, folds case, strips a tag's brackets, and has a weight of 2 with
# three speeds. It was stopped in mid-epoch, and `finished` has the weights that it went on to.
RELEASED = ROOT / "tests/fixtures/release-1"


def windowed_sinc(samples, rate, new_rate):
    """The resampling of that commit: 16 zero crossings under a Hann window, at 99% of the band."""
    if rate == new_rate:
        return samples
    cutoff = 0.99 * min(new_rate / rate, 1)
    times = np.arange(-(-len(samples) * new_rate // rate))[:, None] * rate / new_rate
    places = times.astype(int) + np.arange(-40, 41)
    crossings = ((places - times) * cutoff).clip(-16, 16)
    weights = cutoff * np.sinc(crossings) * np.cos(np.pi * crossings / 32) ** 2
    return (np.pad(samples, 41)[places + 41] * weights).sum(1).astype(np.float32)


@pytest.fixture
def released(project, monkeypatch):
    """The run's folder, and the override for the corpus that it was trained on.

    The run is at 8 kHz, and one of its letters is a tone of 4.3 kHz, which it knows only as an
    alias. So it is given the samples that it had, and must then give the same results.
    """
    monkeypatch.setattr("asr.data.audio.resample", windowed_sinc)
    monkeypatch.setattr(
        "asr.inference.sources.resample_blocks",
        lambda blocks, *rates: [windowed_sinc(np.concatenate(list(blocks)), *rates)],
    )
    corpus = write_corpus(project.folder / "corpus", (17, 1, 4))
    (corpus / "validation.json").unlink()
    rows = read_rows(corpus / "train.json")
    write_rows(corpus / "train.json", [row | {"text": f"{row['text']} [ß\u200b]"} for row in rows])
    project.config = RELEASED / "config.json"
    return shutil.copytree(RELEASED / "run", project.folder / "run"), f"data.data_path={corpus}"


HELD = RELEASED / "run/eval/validation/hypotheses.jsonl"


def ids(rows):
    return {row["id"] for row in rows}


def test_a_released_run_scores_alike_and_continues(project, released):
    """Its copies were all alike, so its epoch starts again, and ends nearer to its code's end."""
    _, data = released
    held, before = read_rows(HELD), project.weights()
    assert project.evaluate("--override", data)[1] == held
    assert held[0]["reference"].endswith(" ss\u200b")
    assert "starts again" in project.train("--restore", data, "optim.max_steps=12")
    assert "starts again" not in project.train("--restore", data)
    after, finished = project.weights(), project.weights(RELEASED / "finished")

    def distance(weights):
        return sum((weights[name] - finished[name]).square().sum() for name in finished)

    assert distance(after) < distance(before)
    rows = project.evaluate()[1]
    assert ids(rows) == ids(held) and rows[0]["reference"] == held[0]["reference"]


def test_a_released_run_continues_with_todays_resampling_too(project, released, monkeypatch):
    monkeypatch.setattr("asr.data.audio.resample", resample)
    monkeypatch.setattr("asr.inference.sources.resample_blocks", resample_blocks)
    project.train("--restore", released[1])
    assert project.epochs()[-1]["epoch"] == 3
    assert ids(project.evaluate()[1]) == ids(read_rows(HELD))


def test_a_released_run_stores_its_holdout_before_the_corpus_may_grow(project, released):
    (_, data), listing = released, project.folder / "corpus/train.json"
    rows = read_rows(listing)
    grown = read_rows(listing.with_name("test.json")) + rows
    write_rows(listing, grown)
    assert "as it was" in project.train("--restore", data, status=2)
    write_rows(listing, rows)
    project.train("--restore", data, "optim.max_steps=10")
    write_rows(listing, grown)
    project.train("--restore", data, "optim.max_steps=11")
    assert ids(project.evaluate()[1]) == ids(read_rows(HELD))


def test_a_released_evaluation_is_marked_in_a_report_and_kept_when_it_is_redone(project, released):
    pytest.importorskip("matplotlib")
    (run, data), page = released, project.folder / "report.html"
    project.call("report", run, "--output", page, "--no_audio")
    assert "of weights that it does not name" in page.read_text(encoding="utf-8")
    project.call("evaluate", "--checkpoint_path", run, "--override", data)
    assert any(p.read_bytes() == HELD.read_bytes() for p in run.rglob("hypotheses.jsonl"))


def test_a_stored_lineage_and_best_score_of_version_1_open(project, corpus):
    stored = ROOT / "tests/fixtures/lineage-1"
    run = shutil.copytree(ROOT / "tests/fixtures/run-streaming-1", project.folder / "run")
    shutil.copytree(stored, run, dirs_exist_ok=True)
    counts = [
        project.evaluate("--data", corpus / f"{n}.json")[0]["trained_on"] for n in ("train", "test")
    ]
    assert counts == [17, 0]
    assert (
        RunScores(RunFolder(run)).validation()["validation"]
        == read_json(stored / "best.json")["validation"]
    )


def test_released_shards_open_whole(project, released):
    packed = project.evaluate("--data", RELEASED / "shards")[1]
    assert sorted(packed, key=str) == sorted(read_rows(HELD), key=str)


def test_a_released_export_writes_what_its_run_does(project, released):
    runtime, export = pytest.importorskip("onnxruntime"), RELEASED / "export"
    exported = Preprocessor.load(export)
    assert exported.tokens == read_json(export / "model.json")["tokens"]
    assert exported.to_text(exported.to_index("[ß]").tolist()) == "ss"
    samples = soundfile.read(project.folder / "corpus/test0.wav", dtype="float32")[0]
    inputs = {"audio": samples[None], "lengths": np.array([len(samples)])}
    scores, _ = runtime.InferenceSession(export / "model.onnx").run(None, inputs)
    labels = [label for label, _ in itertools.groupby(scores[0].argmax(-1))]
    text = exported.tokens_to_text(label for label in labels if label < exported.num_tokens)
    assert (
        asr.Recognizer.load(released[0]).transcribe(samples).split()
        == text.replace("▁", " ").split()
        != []
    )


def test_a_run_with_text_format_2_and_a_holdout_continues(project):
    corpus = project.own_corpus()
    (corpus / "validation.json").unlink()
    run = shutil.copytree(ROOT / "tests/fixtures/run-text-2", project.folder / "run")
    stored = Preprocessor.load(run)
    assert (
        stored.spell("ab [hum]") == ["▁", "ab", "▁", "[hum]"]
        and stored.text_config.language == "tr"
    )
    project.config = run / "config.json"
    settings = [
        f"data.data_path={corpus}",
        f"data.tokens={run}/tokens.txt",
        f"data.lexicon={run}/lexicon.txt",
    ]
    assert "1 epochs and 4 updates are done" in project.train(
        "--restore", "optim.epochs=2", *settings
    )
    assert [row["id"] for row in project.evaluate()[1]] == ["train4", "train6"]


def test_a_stored_streaming_run_continues_and_streams_what_its_export_does(project, corpus):
    pytest.importorskip("onnxruntime")
    run = shutil.copytree(ROOT / "tests/fixtures/run-streaming-1", project.folder / "run")
    assert read_json(run / "export/model.json")["version"] == 2
    exec(code_blocks("export.md")[0], manual := {})
    recognizer = asr.Recognizer.load(run)
    for clip in texts_and_samples(corpus)[1]:
        stream = recognizer.stream(chunk_seconds=0.08, pause_seconds=9)
        stream.feed(clip)
        assert manual["transcribe"](run / "export", clip) == stream.finish() != ""
    project.config = run / "config.json"
    output = project.train("--restore", f"data.data_path={corpus}", "optim.epochs=2")
    assert "1 epochs and 5 updates are done" in output


@pytest.mark.parametrize("name", ["run-format-3", "task-head-1"])
def test_a_run_of_checkpoint_version_3_scores_as_it_did_and_continues(
    project, corpus, monkeypatch, name
):
    run = shutil.copytree(ROOT / "tests/fixtures" / name, project.folder / "run")
    monkeypatch.chdir(run)  # The second run's task is in its speller.py.
    project.config, data = run / "config.json", f"data.data_path={corpus}"
    (stored,) = project.epochs()
    summary, _ = project.evaluate("--trust_code", "--override", data)
    for key in "loss", "cer":
        assert summary[key] == pytest.approx(stored["validation"][key], rel=1e-4)
    assert "1 epochs and 5 updates are done" in project.train("--restore", data, "optim.epochs=2")
    assert project.epochs()[-1]["train"]["loss"] < stored["train"]["loss"]


def test_a_stored_parakeet_scores_as_it_did_continues_and_runs_in_sherpa(project):
    """It has version 3 of `text.json` and of the architecture, and an added letter."""
    sherpa = pytest.importorskip("sherpa_onnx")
    skip_without_class("ParakeetForTDT")
    corpus = project.own_corpus()
    for path in corpus.glob("*.json"):
        write_rows(path, [row | {"text": row["text"].replace("c", "č")} for row in read_rows(path)])
    run = shutil.copytree(ROOT / "tests/fixtures/published-transducer-1", project.folder / "run")
    project.config, data = run / "config.json", f"data.data_path={corpus}"
    (stored,) = project.epochs()
    summary, _ = project.evaluate("--override", data)
    for key in "loss", "cer":
        assert summary[key] == pytest.approx(stored["validation"][key], rel=1e-4)
    project.train("--restore", data, "optim.epochs=2")
    assert project.epochs()[-1]["train"]["loss"] < stored["train"]["loss"]

    names = "encoder.onnx", "decoder.onnx", "joiner.onnx", "tokens.txt"
    files = (str(run / "export-sherpa" / name) for name in names)
    recognizer = sherpa.OfflineRecognizer.from_transducer(*files, model_type="nemo_transducer")
    stream = recognizer.create_stream()
    stream.accept_waveform(16000, texts_and_samples(corpus)[1][0])
    recognizer.decode_stream(stream)
    assert stream.result.text == "<unk> ab"


def test_a_stored_whisper_scores_as_it_did_and_continues(project):
    """Its architecture has the `generation`, and its `text.json` the `letters`."""
    pytest.importorskip("transformers")
    run = shutil.copytree(ROOT / "tests/fixtures/whisper-1", project.folder / "run")
    data = f"data.data_path={project.own_corpus()}"
    project.config, (stored,) = run / "config.json", project.epochs()
    summary, _ = project.evaluate("--override", data)
    for key in "loss", "cer":
        assert summary[key] == pytest.approx(stored["validation"][key], rel=1e-4)
    project.train("--restore", data, "optim.epochs=2")
    assert project.epochs()[-1]["validation"]["loss"] < stored["validation"]["loss"]


def test_a_stored_export_of_version_2_gives_its_runs_scores(corpus):
    runtime, run = pytest.importorskip("onnxruntime"), ROOT / "tests/fixtures/run-format-3"
    assert read_json(run / "export/model.json")["version"] == 2
    clip, task = texts_and_samples(corpus)[1][0], load_task(run)
    inputs = {"audio": clip[None], "lengths": np.array([len(clip)])}
    scores, _ = runtime.InferenceSession(run / "export/model.onnx").run(None, inputs)
    wanted = task.model(task.frontend.utterance_features(clip)[None])[0].log_softmax(-1)
    np.testing.assert_allclose(scores, wanted.detach(), atol=1e-4)


DECODING = ROOT / "tests/fixtures/decoding-1"  # What --tune --save --calibrate added to that run.


def test_a_released_run_searches_as_it_did_with_a_flat_cost_of_unknown_words(project, released):
    """The scores are those of the search in Python, which the release had."""
    (lm,) = DECODING.glob("*.lm")
    overrides = [f"decode.lm={lm}", "decode.nbest=2", "decode.beam_size=200"]
    overrides.append("decode.spelling_weight=0")
    recognizer = asr.Recognizer.load(released[0], beam=True, overrides=overrides)
    found = dict(recognizer.transcribe(project.folder / "corpus/test0.wav").nbest)
    assert found == pytest.approx({"ab ba ab ba": -36.4853, "ab cab ab ba": -37.2152}, abs=1e-3)


def test_a_tuned_search_and_its_calibration_of_version_1_open(project, released):
    run = shutil.copytree(DECODING, released[0], dirs_exist_ok=True)
    words = asr.Recognizer.load(run).transcribe(project.folder / "corpus/test0.wav").words
    found = {word.word: word.confidence for word in words}
    assert found == pytest.approx({"ab": 0.7683, "ba": 0.4223}, abs=1e-3)
