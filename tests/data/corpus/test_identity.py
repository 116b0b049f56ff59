"""An utterance is known by its audio, and held-out audio is never trained on."""

import json
import random
import shutil

import numpy as np
import pytest
import soundfile

from asr.data.audio.marks import mark_of_content, samples_mark
from asr.data.corpus import identity
from asr.data.utterance import Audio
from asr.support.errors import InputError
from tests.helpers import read_json, read_rows, write_rows, write_text


def trained_ids(data):
    return [utterance.id for utterance in data.splits.usable("train", training=True)]


@pytest.mark.parametrize("seed", range(20))
def test_overlap_is_that_of_a_plain_comparison_of_all_pairs(seed):
    rng = random.Random(seed)

    def draw():
        start, recording = 200 * rng.randrange(30), rng.choice([1, 2, 2**64 - 1])
        return recording, start, start + 200 * rng.randint(1, 6), rng.choice([-1, 0, 1]), 0

    first, second = ([draw() for _ in range(rng.randrange(12))] for _ in range(2))
    expected = [
        any(
            a[0] == b[0]
            and max(a[1], b[1]) < min(a[2], b[2])
            and (a[3] == b[3] or -1 in (a[3], b[3]))
            for b in second
        )
        for a in first
    ]
    arrays = [np.array(rows, identity.DTYPE) for rows in (first, second)]
    assert identity.share_audio(*arrays).tolist() == expected
    assert identity.are_among(*arrays).tolist() == [row in second for row in first]
    assert identity.from_texts(map(identity.as_text, arrays[0])).tolist() == first
    assert sorted(identity.union(*arrays).tolist()) == sorted({*first, *second})


def test_marks_are_those_that_runs_have_stored(tmp_path):
    levels = (np.arange(8000) ** 2 % 30011).astype("<i2")
    soundfile.write(tmp_path / "a.flac", levels, 8000)
    assert mark_of_content(levels.tobytes()) == 0xAAEAE22E3A588F84
    assert samples_mark(Audio(str(tmp_path / "a.flac"))) == 0x500B227C95E3F9E7


def test_an_mp3_keeps_its_mark_under_other_tags(tmp_path):
    soundfile.write(tmp_path / "a.mp3", np.random.default_rng(0).normal(0, 0.1, 16000), 16000)
    plain = (tmp_path / "a.mp3").read_bytes()
    tagged = b"ID3\3\0\0\0\0\1\2" + bytes(130) + plain + b"TAG" + bytes(125)
    assert mark_of_content(tagged) == mark_of_content(plain) != mark_of_content(plain[:-99])


def test_clips_that_are_padded_to_one_length_are_told_apart(tmp_path, open_data):
    for number in range(6):
        speech = np.random.default_rng(number).normal(0, 0.1, 2000)
        soundfile.write(tmp_path / f"{number}.wav", np.pad(speech, (9000, 150000)), 16000)
    rows = [{"audio": f"{number}.wav", "text": "a"} for number in range(6)]
    write_rows(tmp_path / "train.json", rows[:4])
    write_rows(tmp_path / "validation.json", rows[4:])
    assert trained_ids(open_data(tmp_path)) == ["0", "1", "2", "3"]


@pytest.mark.parametrize("split", ["validation", "test"])
def test_held_out_audio_is_left_out_however_it_comes(tmp_path, open_data, capfd, split):
    rng = np.random.default_rng(0)
    for name in ("held", "other"):
        soundfile.write(tmp_path / f"{name}.wav", rng.uniform(-0.5, 0.5, (64000, 2)), 16000)
    shutil.copy(tmp_path / "held.wav", tmp_path / "copy.wav")
    samples = soundfile.read(tmp_path / "held.wav", dtype="int16")[0]
    soundfile.write(tmp_path / "cut.flac", samples[16000:32000, 0], 16000)
    span = {"audio": "held.wav", "start": 1, "end": 2, "channel": 0}
    rows = {
        "same": span,
        "copy": span | {"audio": "copy.wav"},
        "whole": {"audio": "held.wav"},
        "overlap": span | {"start": 1.8, "end": 3},
        "cut": {"audio": "cut.flac"},
        "neighbour": span | {"start": 1.95, "end": 3},
        "other channel": span | {"channel": 1},
        "other file": span | {"audio": "other.wav"},
    }
    write_rows(tmp_path / "train.json", [r | {"id": k, "text": "a"} for k, r in rows.items()])
    unused = {"audio": "other.wav", "start": 3, "end": 4, "text": "a"}
    write_rows(tmp_path / "validation.json", [unused])
    write_rows(tmp_path / f"{split}.json", [span | {"text": "a"}])
    kept, mix = list(rows)[5:], [{"dataset": "auto", "data_path": str(tmp_path / "train.json")}]
    assert trained_ids(open_data(tmp_path, mix=mix)) == kept * 2
    assert f"10 training utterances are left out, since their audio is in the {split}" in (
        capfd.readouterr().err
    )
    asked = trained_ids(open_data(tmp_path, train_on_validation=True))
    assert asked[:-1] == (list(rows) if split == "validation" else kept)


def test_a_corpus_that_is_all_held_out_trains_only_when_asked(project):
    setting = 'data.splits={"validation":"train"}'
    assert "data.train_on_validation" in project.train(setting, status=2)
    project.train(setting, "--overfit", 1, "optim.epochs=1")
    assert project.evaluate()[0]["trained_on"] == 17


def test_shards_and_parquet_keep_the_identity_of_their_audio(project, open_data):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    corpus, shards = project.own_corpus(), project.folder / "shards"
    rows = [row | {"start": 0.05, "end": 0.14} for row in read_rows(corpus / "train.json")]
    write_rows(corpus / "train.json", [*rows, *read_rows(corpus / "validation.json")])
    project.call("pack", "--config", project.config, "--output", shards)
    cells = [{"audio": path.read_bytes(), "text": "a"} for path in corpus.glob("test?.wav")]
    parquet.write_table(arrow.Table.from_pylist(cells), project.folder / "a.parquet")

    def identities(path, split):
        return sorted(map(identity.as_text, open_data(path).splits.subsets.of(split).identities))

    listed = open_data(corpus).splits.usable("train", training=True).identities
    assert (
        identities(shards, "train") == sorted(map(identity.as_text, listed)) and len(listed) == 17
    )
    assert identities(project.folder / "a.parquet", "train") == identities(corpus, "test")


def test_an_audits_list_leaves_out_its_utterances_and_no_namesakes(project, learned, open_data):
    rows = read_rows(learned[1] / "train.json")
    for name, own in [("a", rows[:8]), ("b", rows[8:16])]:
        for number, row in enumerate(own):
            text = "cab cab abba cab" if (name, number) == ("a", 3) else row["text"]
            path = write_text(project.folder / f"{name}/train/{number}.txt", text)
            shutil.copy(learned[1] / row["audio"], path.with_suffix(".wav"))
    flags = ["--data", project.folder / "a", "--output", project.folder / "audit.jsonl"]
    project.call(
        "audit", "--checkpoint_path", learned[0], *flags, "--min_suspicion", 0, "--no_audio"
    )
    listing = project.folder / "audit.exclude.txt"
    worst = listing.read_text(encoding="utf-8").splitlines()[0]
    (project.folder / "a/train/3.wav").rename(project.folder / "a/train/moved.wav")
    (project.folder / "a/train/3.txt").rename(project.folder / "a/train/moved.txt")
    mix = [{"dataset": "auto", "data_path": str(project.folder / "b")}]
    settings = {"mix": mix, "exclude": str(listing), "train_on_validation": True}
    for line in (worst, json.dumps(read_rows(project.folder / "audit.jsonl")[0]), "moved"):
        write_text(listing, line)
        assert trained_ids(open_data(project.folder / "a", **settings)) == [*"0124567", *"01234567"]
    write_text(listing, "\n5")
    with pytest.raises(InputError, match=r"line 2: 5 is the id of both .*a/train.* and .*b/train"):
        trained_ids(open_data(project.folder / "a", **settings))


@pytest.mark.parametrize("parent", ["run", "run/average", "unrecorded"])
@pytest.mark.slow
def test_a_run_never_holds_out_what_its_ancestors_trained_on(project, parent):
    corpus = project.own_corpus((24, 1, 1))
    (corpus / "validation.json").unlink()
    rows = read_rows(corpus / "train.json")
    project.train("data.holdout=0.25", "checkpoint.keep=9")
    held = {row["id"] for row in project.evaluate()[1]}
    project.call("average", "--checkpoint_path", project.folder / "run")
    shutil.copytree(project.folder / "run", project.folder / "unrecorded")
    (project.folder / "unrecorded/trained.npz").unlink()

    write_rows(corpus / "renamed.json", [row | {"id": f"new-{row['audio'][:-4]}"} for row in rows])
    settings = [f"data.data_path={corpus}/renamed.json", "data.holdout=0.25", "optim.epochs=1"]
    for child, source in [("child", parent), ("grandchild", "child")]:
        project.train(*settings, "--init_from", project.folder / source, run=child)
        found = {row["id"].removeprefix("new-") for row in project.evaluate(run=child)[1]}
        assert found and found <= held


def test_trained_speech_that_moves_into_validation_is_not_scored(project):
    corpus = project.own_corpus()
    project.train("optim.epochs=1")
    train, validation = (read_rows(corpus / f"{name}.json") for name in ("train", "validation"))
    write_rows(corpus / "train.json", train[3:])
    write_rows(corpus / "validation.json", train[:3] + validation)
    assert "3 utterances of the validation split are left out" in project.train("--restore")
    assert project.epochs()[-1]["validation"]["utterances"] == 5
    assert project.evaluate("--data", corpus / "validation.json")[0]["trained_on"] == 3
    write_rows(corpus / "validation.json", train[:3])
    for words, run in [(["--restore"], "run"), (["--init_from", project.folder / "run"], "child")]:
        assert "have trained on all of the validation" in project.train(*words, run=run, status=2)
    assert read_json(project.folder / "run/holdout.json")["unit"] is None


def test_check_reports_what_training_will_use(project):
    corpus = project.own_corpus()
    flags = ["--config", project.config, "--override"]
    output = project.call("check", *flags, "data.num_samples=3", "data.max_duration=0.9")
    project.train("data.num_samples=3", "data.max_duration=0.9", "optim.epochs=1")
    (epoch,) = project.epochs()
    assert "train: 3 utterances" in output and "validation: 3 utterances" in output
    assert epoch["train"]["utterances"] == epoch["validation"]["utterances"] == 3
    part = {"audio": "test0.wav", "start": 0, "end": 0.14, "text": "a"}
    write_rows(corpus / "train.json", [*read_rows(corpus / "train.json"), part])
    assert "line 18: some of the audio" in project.call("check", *flags[:2], status=2)
