"""`asr.segment` and `asr.label`, on tones that a run has learned."""

import os
import shutil
import signal

import numpy as np
import pytest
import soundfile
from filelock import FileLock

from asr.curation import labelling, segmenting
from asr.curation.journal import Journal
from asr.runs import folder as run_folder
from tests.helpers import ROOT, read_rows, texts_and_samples, with_pauses, write_text


@pytest.fixture
def talk(project, learned):
    """A recording of 12 utterances, their texts, and their times."""
    texts, clips = texts_and_samples(learned[1])
    recording, bounds = with_pauses(clips, 0)
    (project.folder / "talks").mkdir()
    soundfile.write(project.folder / "talks/talk.wav", recording, 16000)
    return project.folder / "talks/talk.wav", texts, bounds


@pytest.fixture
def make(project, learned):
    def make(command, *words, name="made.json", status=0):
        flags = ["--checkpoint_path", learned[0], "--output", project.folder / name]
        output = project.call(command, *flags, "--disable_cuda", *words, status=status)
        return output, read_rows(project.folder / name) if (
            project.folder / name
        ).exists() else None

    return make


def assert_hold(rows, texts, bounds):
    """Each row has the text of the utterances that lie in it, and all have a row."""
    inside = [
        [
            n
            for n, (a, b) in enumerate(bounds)
            if 0 <= (a + b) / 2 - row["offset"] <= row["duration"]
        ]
        for row in rows
    ]
    assert [row["text"] for row in rows] == [" ".join(texts[n] for n in own) for own in inside]
    assert [number for own in inside for number in own] == list(range(len(texts)))


def test_a_script_becomes_utterances_that_a_corpus_reads(project, make, talk, open_data):
    path, texts, bounds = talk
    sentences = [f"{text.capitalize()}." for text in texts]
    sentences[6] += " In 1984."
    script = write_text(project.folder / "script.txt", "\n".join(sentences[3:]))
    output, rows = make("segment", path, "--text", script)
    assert_hold(rows, texts[3:], bounds[3:])
    assert rows[0]["offset"] > bounds[2, 1] and rows[0]["original"].startswith(sentences[3])
    assert all(0.5 < row["score"] <= 1 and "labelled_by" not in row for row in rows)
    assert "talk.wav: The text does not cover" in output
    assert "cannot spell 2 words: 'In', '1984'" in output
    corpus = open_data(project.folder / "made.json", train_on_validation=True).splits.usable(
        "train"
    )
    assert [own.audio[:3] for own in corpus] == [
        (str(path), r["offset"], r["duration"]) for r in rows
    ]
    assert not (project.folder / "made.json.progress").exists()
    assert "--overwrite" in make("segment", path, "--text", script, status=2)[0]


def test_subtitles_give_their_words_and_not_their_times(make, talk, monkeypatch):
    pytest.importorskip("srt")
    path, texts, bounds = talk
    cues = (
        f"{n}\n00:09:{n:02},000 --> 00:09:{n:02},500\n<i>{t}</i>\n\n" for n, t in enumerate(texts)
    )
    write_text(path.with_suffix(".srt"), "".join(cues))
    monkeypatch.setattr(segmenting, "_LOG_SECONDS", 0)
    output, rows = make("segment", path.parent)
    assert_hold(rows, texts, bounds)
    assert "talk.wav: 0:00:02 of 0:00:26." in output


def test_a_recording_that_lacks_its_text_costs_no_other_its_work(project, make, talk):
    path, texts, _ = talk
    write_text(path.with_suffix(".txt"), " ".join(texts))
    other = shutil.copy(path, path.with_name("other.wav"))
    output, rows = make("segment", path.parent, status=2)
    assert "other.wav has no text" in output and {row["audio"] for row in rows} == {str(path)}
    write_text(other.with_suffix(".txt"), " ".join(texts))
    output, both = make("segment", path.parent)
    assert "1 of 2 parts are done" in output and both[len(rows) :] == rows
    assert len({row["id"] for row in both}) == 2 * len(rows)


def test_labels_say_who_wrote_them_and_doubtful_ones_are_counted(make, talk):
    path, texts, bounds = talk
    _, rows = make("label", path, "--min_score", 0)
    assert_hold(rows, texts, bounds)
    assert {row["labelled_by"] for row in rows} == {"model"}
    middle = sorted(row["score"] for row in rows)[len(rows) // 2]
    output, sure = make("label", path, "--min_score", middle, "--overwrite")
    assert sure == [row for row in rows if row["score"] >= middle] != rows
    assert f"Left out: {len(rows) - len(sure)} utterances" in output


def test_a_long_recording_is_labelled_in_parts_that_meet_in_its_pauses(make, talk, monkeypatch):
    path, texts, bounds = talk
    monkeypatch.setattr(labelling, "PART_SECONDS", 12)
    assert_hold(make("label", path, "--min_score", 0)[1], texts, bounds)


def test_two_ranks_write_what_one_does(project, make, talk):
    path, *_ = talk
    samples = soundfile.read(path)[0]
    for speaker in "ab":  # Silence makes each a group of its own, at no cost.
        (path.parent / speaker).mkdir()
        padded = np.pad(samples, (0, 150 * 16000))
        soundfile.write(path.parent / speaker / "talk.flac", padded, 16000)
    _, one = make("label", path.parent, name="one.json")
    assert make("label", path.parent, "--world_size", 2)[1] == one
    assert {row.get("speaker") for row in one} == {"a", "b", None}


@pytest.mark.parametrize("how", ["killed", "asked to stop"])
def test_it_continues_where_it_was_stopped(project, make, talk, monkeypatch, how):
    path, *_ = talk
    monkeypatch.setattr(labelling, "PART_SECONDS", 8)
    _, whole = make("label", path, name="whole.json")
    add, calls = Journal.add, []

    def add_and_stop(journal, results):
        add(journal, results)
        calls.append(results)
        if len(calls) == 2 and how == "killed":  # In the middle of its line.
            (own,) = journal.folder.glob("*.jsonl")
            os.truncate(own, own.stat().st_size - 20)
            raise KeyboardInterrupt
        if len(calls) == 1 and how != "killed":
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Journal, "add", add_and_stop)
    assert make("label", path, status=130)[1] is None
    assert "other weights or settings" in make("label", path, "--max_seconds", 9, status=2)[0]
    monkeypatch.setattr(run_folder, "_LOCK_WAIT_SECONDS", 0)
    with FileLock(project.folder / "made.json.progress/lock"):
        assert "Another job is writing" in make("label", path, status=2)[0]
    before = len(calls)
    output, rows = make("label", path)
    assert rows == whole and "Continuing: 1 of" in output
    assert calls[0].keys().isdisjoint(key for results in calls[before:] for key in results)


def test_faulty_audio_is_named_and_the_rest_is_labelled(make, talk):
    path, *_ = talk
    write_text(path.with_name("broken.wav"), "no audio")
    output, rows = make("label", path.parent, path.with_name("gone.wav"), status=2)
    assert "broken.wav" in output and "gone.wav does not exist" in output and rows


def test_stored_progress_of_version_1_is_read(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/progress-1", tmp_path / "made.json.progress")
    journal = Journal(tmp_path / "made.json")
    with journal.opened("0123456789abcdef01234567", {"weights": "any"}, overwrite=False):
        done, missing = journal.read(["89abcdef0123456789abcdef", "another"])
    assert missing is None and done.counts == {"wordless": 1.5}
    assert done.rows == [
        {"offset": 0.5, "duration": 2.0, "text": "ab ba", "score": 0.9, "labelled_by": "model"}
    ]
