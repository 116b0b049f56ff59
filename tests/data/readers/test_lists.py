"""Lists as people save them, and the index that is made of them."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import soundfile

from asr.data import audio
from asr.data.corpus import indexing
from asr.support.errors import InputError
from tests.helpers import ROOT, code_blocks, read_rows, write_rows, write_text

TEXT = '"No," she said; ok'


@pytest.fixture
def root(tmp_path, corpus):
    return shutil.copytree(corpus, tmp_path / "corpus")


@pytest.mark.parametrize(
    "content",
    [
        'audio,text\ntrain0.wav,"""No,"" she said; ok"\n',
        "My recordings;;\n\nFile Name; TRANSCRIPT ;Duration\n"
        'train0.wav;"""No,"" she said; ok";"9,5 s"\n;;\n',
        'sep=,\n"audio","text",\n"train0.wav","""No,"" she\nsaid; ok",',
        f"path\tsentence\ntrain0.wav\t{TEXT}\npath\tsentence\n",
        'path\tsentence\ntrain0.wav\t"""No,"" she said; ok"\n',
        f"wav_filename|transcript|duration\n.\\train0.wav|{TEXT}|unknown",
        json.dumps(
            {"Audio": "{root}/train0.wav", "Text": TEXT, "duration": "-1", "x": float("nan")}
        ),
        json.dumps([{"audio": {"path": "train0.wav"}, "text": TEXT, "duration": 1e9}], indent=1),
        json.dumps({"train0": {"wav": "train0.wav", "wrd": TEXT}}, indent=1),
    ],
)
def test_an_untidy_list_reads_like_a_clean_one(root, open_data, content):
    (root / "lists").mkdir()
    (root / "lists/test.csv").write_text(content, encoding="utf-8")
    (utterance,) = open_data(root / "lists", "table").splits.usable("test")
    assert (utterance.id, utterance.text) == ("train0", TEXT)
    assert utterance.seconds == soundfile.info(root / "train0.wav").duration
    assert (audio.load(utterance.audio, 16000) == soundfile.read(root / "train0.wav")[0]).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("audio,text\ntrain0.wav,one, two\n", "line 2: it has 3 cells"),
        ('audio,text\ntrain0.wav,"one\ntrain1.wav,two\n', "line 2: its quotes do not pair up"),
        ("audio,text\n\ntrain0.wav\n", 'line 3: it has no "text"'),
        ("audio,text\n", "the subset test has no utterances"),
        ("train0.wav,one\n", "line 1: neither JSON nor a header"),
        ('{"audio": "train0.wav", "text": null}', 'line 1: it has no "text"'),
        ('{"audio": "train0.wav", "text": "a"}\n{"audio": "tr', "line 2: not valid JSON"),
        ('{"audio": "train0.wav", "text": "a", "offset": "soon"}', "line 1: 'soon' cuts a segment"),
        (
            '{"audio": "train0.wav", "text": "a", "offset": 50}',
            "line 1: the segment .* lies outside",
        ),
    ],
)
def test_a_faulty_line_is_named(root, open_data, content, message):
    (root / "test.json").write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        open_data(root, "manifest").splits.usable("test")


def test_audio_root_columns_and_splits_settle_what_cannot_be_guessed(tmp_path, corpus, open_data):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(
            f"clip,said\n<DIR>/test1.wav,{name}\n", encoding="utf-8"
        )
    settings = {"columns": {"audio": "clip", "text": "said"}, "splits": {"test": ["a", "b.csv"]}}
    data = open_data(tmp_path, "table", audio_root=str(corpus), **settings)
    assert [utterance.text for utterance in data.splits.usable("test")] == ["a", "b"]


@pytest.mark.parametrize("name", ["a.LST", "a.txt"])
def test_a_wav2letter_list_is_known_under_another_suffix(root, open_data, name):
    (root / name).write_text("first train0.wav 900 some words\n", encoding="utf-8")
    assert [utterance.text for utterance in open_data(root / name).splits.whole("train")] == [
        "some words"
    ]


def test_a_users_reader_runs_at_each_start(root, open_data):
    write_text(root / "reader.py", code_blocks("extending.md")[2])
    for text in ("one", "two"):
        (root / "test.txt").write_text(f"train0.wav {text}\n", encoding="utf-8")
        (utterance,) = open_data(root, root / "reader.py").splits.usable("test")
        assert (utterance.id, utterance.text) == ("train0", text)


def test_a_command_runs_only_when_the_config_allows_it(root, open_data):
    (root / "wav.scp").write_text("a touch ran && cat train0.wav |\n", encoding="utf-8")
    (root / "text").write_text("a hello\n", encoding="utf-8")
    with pytest.raises(InputError, match=r"wav.scp, line 1: .* data.allow_commands"):
        open_data(root).splits.usable("train")
    assert not (root / "ran").exists()
    (utterance,) = open_data(root, allow_commands=True).splits.usable("train")
    assert (root / "ran").exists()
    assert (audio.load(utterance.audio, 16000) == soundfile.read(root / "train0.wav")[0]).all()


@pytest.mark.parametrize("speakers", [0, 5])
def test_without_a_validation_split_one_is_held_out(root, open_data, speakers):
    (root / "validation.json").unlink()
    rows = read_rows(root / "train.json")
    if speakers:
        write_rows(
            root / "train.json", [{**r, "speaker": i % speakers} for i, r in enumerate(rows)]
        )
    splits = open_data(root, holdout=0.2).splits
    train, held = splits.usable("train"), splits.usable("validation")
    assert len({utterance.id for utterance in train + held}) == len(train) + len(held) == 17
    assert 2 <= len(held) <= 5
    assert {utterance.speaker for utterance in train} & {
        utterance.speaker for utterance in held
    } <= {""}
    with pytest.raises(InputError, match=r"dev\.json does not exist"):
        open_data(root, splits={"validation": ["dev"]}).splits.usable("validation")


def test_the_index_is_reused_until_a_list_or_its_audio_changes(root, open_data):
    def index():
        return open_data(root).splits.whole("train").indexes[0]

    def built_at():
        return (index().folder / "records.bin").stat().st_mtime_ns

    first = built_at()
    assert built_at() == first
    assert len(pickle.dumps(index())) < 500

    before = (root / "train.json").stat()
    (root / "train.json").write_text(
        (root / "train.json").read_text(encoding="utf-8").replace("ba", "zz"), encoding="utf-8"
    )
    os.utime(root / "train.json", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "z" in index().characters
    shutil.copy(root / "train1.wav", root / "train0.wav")
    assert index()[0].seconds == index()[1].seconds
    (index().folder / "records.bin").write_bytes(b"damaged")
    assert index()[16].id == "train16"


@pytest.mark.parametrize("edited", ["datasets/manifest.py", "asr/data/readers/tables.py", None])
def test_an_index_is_built_again_by_other_reading_code(root, open_data, monkeypatch, edited):
    def folder():
        return open_data(root, "manifest").splits.whole("train").indexes[0].folder

    def upgraded(path, **options):
        return read_text(path, **options) + ("# New." if edited and path == ROOT / edited else "")

    def identity():
        return (records := folder() / "records.bin"), records.stat().st_mtime_ns

    before, read_text = identity(), Path.read_text
    monkeypatch.setattr(Path, "read_text", upgraded)
    as_in_a_new_process = indexing._hash_of_reading_code.__wrapped__
    monkeypatch.setattr(indexing, "_hash_of_reading_code", as_in_a_new_process)
    assert (identity() != before) == bool(edited)


def test_a_large_list_is_trusted_only_while_a_sample_agrees(root, open_data, monkeypatch):
    monkeypatch.setattr(indexing, "EXHAUSTIVE_LIMIT", 5)
    monkeypatch.setattr(indexing, "_SAMPLE", 2)
    true = open_data(root).splits.whole("train").seconds.tolist()
    rows = [{**row, "duration": s} for row, s in zip(read_rows(root / "train.json"), true)]
    write_rows(root / "train.json", [{**row, "duration": 1000 * row["duration"]} for row in rows])
    assert open_data(root).splits.whole("train").seconds.tolist() == true
    write_rows(root / "train.json", rows)
    (root / "train3.wav").unlink()
    with pytest.raises(InputError, match=r"line 4: .*train3.wav does not exist"):
        open_data(root).splits.usable("train")
    shutil.copy(root / "train4.wav", root / "train3.wav")
    assert len(open_data(root).splits.usable("train")) == 17


def test_files_of_one_name_in_two_folders_get_two_ids(root, open_data):
    shutil.copytree(root, root.parent / "other")
    write_rows(
        root / "test.json", [{"audio": f"{f}/test0.wav", "text": "a"} for f in ("corpus", "other")]
    )
    corpus = open_data(root).splits.usable("test")
    assert [utterance.id for utterance in corpus] == ["test0-1", "test0-2"] and not corpus.findings
