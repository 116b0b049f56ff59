"""A reader reads everything, and guesses no transcript."""

import io
import json
import random
import struct

import numpy as np
import pytest
import soundfile

from asr.data import audio
from asr.data.corpus.splits import EVERYTHING
from asr.data.utterance import Audio
from asr.inference.recordings import find_files, read_known_text
from asr.support.errors import InputError
from tests.helpers import write_rows, write_text


def write_noise(path, seconds=1.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(path.name.encode()))
    soundfile.write(path, rng.uniform(-0.5, 0.5, round(8000 * seconds)), 8000)
    return path


@pytest.fixture
def texts(tmp_path, open_data):
    def texts(split=EVERYTHING, path=tmp_path, **settings):
        return [utterance.text for utterance in open_data(path, **settings).splits.usable(split)]

    return texts


@pytest.mark.parametrize("seed", range(12))
def test_every_recording_is_in_one_split_or_is_named(tmp_path, open_data, capfd, seed):
    rng, names = random.Random(seed), ["ann", "bo", "train", "test", "eval", "dev", "data"]
    for number in range(14):
        folder = tmp_path.joinpath(*rng.choices(names, k=rng.randrange(4)))
        write_text(write_noise(folder / f"n{number}x.wav", 0.1).with_suffix(".txt"), f"n{number}x")
    splits = open_data(tmp_path, "folder").splits
    read = [row.text for name in splits.names() for row in splits.selected(name)]
    named = splits.subsets._indexes and capfd.readouterr().err
    count = int(named.partition(" recordings in ")[0].split()[-1]) if "in no split" in named else 0
    assert len(read) == len(set(read)) == 14 - count
    everything = {row.text for row in splits.usable(EVERYTHING)}
    assert everything >= set(read) and len(find_files([str(tmp_path)])) == 14


def test_a_speakers_test_folder_is_part_of_the_test_split(tmp_path, texts):
    for folder in ("ann", "bo", "bo/test", "cy/eval", "cy/dev"):
        write_text(
            write_noise(tmp_path / folder / f"{len(folder)}.wav").with_suffix(".txt"), folder
        )
    found = [texts(split) for split in ("train", "validation", "test")]
    assert found == [["ann", "bo"], ["cy/dev"], ["bo/test", "cy/eval"]]


def test_all_commands_follow_linked_folders_and_pass_over_hidden_ones(tmp_path, texts):
    for folder in ("far", "corpus/.trash", "corpus/__MACOSX", "corpus/near"):
        write_text(write_noise(tmp_path / folder / "a.wav").with_suffix(".txt"), folder)
    (tmp_path / "corpus/linked").symlink_to(tmp_path / "far")
    (tmp_path / "far/back").symlink_to(tmp_path / "corpus")
    assert texts(path=tmp_path / "corpus") == ["far", "corpus/near"]
    found = [str(name) for _, name in find_files([str(tmp_path / "corpus")])]
    assert found == ["linked/a.wav", "near/a.wav"]


def test_a_recording_that_no_list_has_is_named(tmp_path, texts, capfd):
    write_rows(
        tmp_path / "test.json", [{"audio": write_noise(tmp_path / "a.wav").name, "text": "a"}]
    )
    write_noise(tmp_path / "more/b.flac")
    (tmp_path / "more/c.tar").touch()
    assert texts() == ["a"] and "are in no split: more/b.flac, more/c.tar" in capfd.readouterr().err


@pytest.mark.parametrize("given", ["folder", "list"])
def test_common_voices_spontaneous_speech_is_parted_by_its_split_column(tmp_path, texts, given):
    lines = ["client_id\taudio_file\tprompt\ttranscription\tsplit"]
    for number, split in enumerate(["train", "dev", "Ｔrain", "test", "", "other"]):
        name = write_noise(tmp_path / f"audios/{number}.mp3").name
        lines.append(f"v{number}\t{name}\tWhy?\t{split and number}\t{split}")
    listing = write_text(tmp_path / "ss-corpus-xx.tsv", "\n".join(lines))
    write_text(tmp_path / "ss-corpus-xx.qa-summary.json", '{\n "rows": 6\n}')
    write_text(tmp_path / "ss-reported-audios-xx.tsv", "audio_file\treason\n0.mp3\tother\n")
    path = listing if given == "list" else tmp_path
    found = [texts(split, path) for split in ("train", "validation", "test", "other", EVERYTHING)]
    assert found == [["0", "2"], ["1"], ["3"], ["5"], ["0", "1", "2", "3", "5"]]
    assert texts("train", path, splits={"train": ["train", "other"]}) == ["0", "2", "5"]


@pytest.mark.parametrize(
    ("cells", "train", "test"),
    [(["", "test", ""], "02", "1"), (["test"] * 3, "012", None), (["a", "b", "a"], "012", None)],
)
def test_a_split_column_counts_where_it_parts_the_rows(tmp_path, open_data, cells, train, test):
    rows = [
        {"audio": write_noise(tmp_path / f"{n}.wav").name, "text": str(n), "split": cell}
        for n, cell in enumerate(cells)
    ]
    write_rows(tmp_path / "all.jsonl", rows)
    splits = open_data(tmp_path, train_on_validation=True).splits
    found = {name: "".join(row.text for row in splits.whole(name)) for name in splits.names()}
    assert (found["train"], found.get("test")) == (train, test)


@pytest.mark.parametrize(
    "form", ["{id}|{text}", "{id}|Dr. {text}|{text}", "wavs/{id}.wav|{text}", "{id}\t{text}"]
)
@pytest.mark.parametrize("header", [False, True])
def test_lj_speechs_layout(tmp_path, texts, form, header):
    said = ['he said, "so', "the kite flew home", "it was late"]
    lines = [form.format(id=f"LJ.{n}", text=text) for n, text in enumerate(said)]
    lines[:0] = ["id|text"] if header and form == "{id}|{text}" else []
    for number in range(3):
        write_noise(tmp_path / f"wavs/LJ.{number}.wav")
    write_text(tmp_path / "metadata.csv", "\n".join(lines))
    write_text(tmp_path / "about.json", '{"reader": "unknown"}')
    assert texts() == said


def test_a_list_without_a_header_is_refused_where_its_text_is_in_doubt(tmp_path, texts):
    write_noise(tmp_path / "wavs/a.wav")
    write_text(tmp_path / "metadata.csv", "a|the kite flew home|ann\n")
    with pytest.raises(InputError, match="3 columns and no header"):
        texts()


@pytest.mark.parametrize("large", [False, True])
def test_what_save_to_disk_wrote_gives_its_samples(tmp_path, open_data, large):
    arrow = pytest.importorskip("pyarrow")
    paths = [write_noise(tmp_path / f"{number}.wav", 0.2 + number / 10) for number in range(5)]
    kind = arrow.struct(
        {"bytes": arrow.large_binary() if large else arrow.binary(), "path": arrow.string()}
    )
    for split, own in [("train", paths[:4]), ("validation", paths[4:])]:
        cells = arrow.array([{"bytes": p.read_bytes(), "path": p.name} for p in own], kind)
        table, name = (
            arrow.table({"audio": cells, "sentence": [p.stem for p in own]}),
            "data-0.arrow",
        )
        state = json.dumps({"_data_files": [{"filename": name}]})
        folder = write_text(tmp_path / "saved" / split / "state.json", state).parent
        for file in (name, "cache-1.arrow"):
            with arrow.ipc.new_stream(str(folder / file), table.schema) as writer:
                writer.write_table(table, max_chunksize=3)
    splits = open_data(tmp_path / "saved").splits
    rows = [*splits.usable("train"), *splits.usable("validation")]
    assert [row.text for row in rows] == list("01234")
    for row, path in zip(rows, paths):
        np.testing.assert_array_equal(
            audio.decode(row.audio)[0], soundfile.read(path, dtype="f4")[0]
        )


def test_a_folder_that_is_not_understood_is_what_the_message_is_about(tmp_path, texts):
    write_noise(tmp_path / "a.wav")
    write_text(tmp_path / "about.json", '{"reader": "unknown"}')
    write_text(tmp_path / "speakers.csv", "name,age\nAnn,61\n")
    with pytest.raises(InputError, match=rf"^The layout of {tmp_path} .* It has 1 \.wav, 1 \.json"):
        texts()


@pytest.mark.parametrize(
    ("header", "full", "short", "expected"),
    [
        ("path,speaker,text,note", "ann,yes no,checked", "go on,not sure", None),
        ("path,text,note", "yes no,checked", "unsure", None),
        ("path,text,note", "yes no,", "go on", "go on"),
        ("path,text,votes,accent", "yes no,2,north", "go on,3", "go on"),
        ("path,text,votes,accent", "yes no,2,north", "3,south", None),
    ],
)
def test_a_short_row_is_a_fault_where_its_text_may_be_another_cell(
    tmp_path, open_data, header, full, short, expected
):
    write_noise(tmp_path / "a.wav")
    write_text(tmp_path / "test.csv", f"{header}\na.wav,{full}\na.wav,{short}\n")
    corpus = open_data(tmp_path).splits.whole("test")
    assert [row.text for row in corpus][1:] == ([expected] if expected else [])
    assert [finding.origin[-6:] for finding in corpus.findings] == ([] if expected else ["line 3"])


@pytest.mark.parametrize("more", [{}, {"offset": 0}])
def test_a_duration_that_was_rounded_down_to_seconds_cuts_nothing(tmp_path, open_data, more):
    durations = {"a": (2.9, 2), "b": (4.5, 2), "c": (2.9, 2.5)}
    rows = [
        {"audio_filepath": write_noise(tmp_path / f"{name}.wav", true).name, "duration": stated}
        for name, (true, stated) in durations.items()
    ]
    write_rows(tmp_path / "test.json", [row | more | {"text": "a"} for row in rows])
    assert open_data(tmp_path).splits.usable("test").seconds.tolist() == [2.9, 2, 2.5]


def test_the_usual_header_of_an_audio_folder_gets_no_note_on_columns(tmp_path, texts, capfd):
    write_text(
        tmp_path / "metadata.csv", f"file_name,text\n{write_noise(tmp_path / 'a.wav').name},a"
    )
    assert texts() == ["a"] and "is taken from" not in capfd.readouterr().err


def test_each_split_counts_its_own_tags(tmp_path, open_data):
    paths = [write_noise(tmp_path / f"{number}.wav") for number in range(9)]
    write_rows(
        tmp_path / "train.json", [{"audio": p.name, "text": f"a [t{p.stem}]"} for p in paths]
    )
    splits = open_data(tmp_path, text={"tags": "drop"}).splits
    for corpus in (splits.usable("train"), splits.usable("validation")):
        assert corpus.tags() == {f"[t{row.id}]": 1 for row in corpus}


@pytest.mark.parametrize("change", [("", ""), (".", ","), ("\t", ";"), ("0.500000", '"5.0E-01"')])
def test_audacitys_labels_are_utterances(tmp_path, open_data, change):
    lines = "0.500000\t1.250000\tthe kite\n\\\t100.0\t900.0\n"
    lines += "2.000000\t2.500000\t\n3.000000\t4.000000\t10 of them"
    labels = write_text(tmp_path / "talk.txt", lines.replace(*change))
    write_noise(tmp_path / "talk.wav", 5)
    for path, dataset in [(tmp_path, "auto"), (labels, "auto"), (tmp_path, "annotations")]:
        found = [(*row.audio[1:3], row.text) for row in open_data(path, dataset).splits.usable("*")]
        assert found == [(0.5, 0.75, "the kite"), (3, 1, "10 of them")]
    assert read_known_text(labels) == "the kite\n10 of them"


def test_a_label_that_was_quoted_for_its_tab_loses_the_quotes(tmp_path, texts):
    labels = write_text(tmp_path / "talk.txt", '0.500000\t1.250000\t"the\tkite"\n')
    write_noise(tmp_path / "talk.wav", 2)
    assert texts() == ["the kite"] and read_known_text(labels) == "the\tkite"


@pytest.mark.parametrize("first", ["Labels", "n/a\t1.250000\tthe kite"])
def test_a_first_line_that_is_no_label_is_named(tmp_path, texts, first):
    labels = write_text(tmp_path / "talk.txt", f"{first}\n2.000000\t2.500000\tflew home\n")
    write_noise(tmp_path / "talk.wav", 3)
    for read in (texts, lambda: read_known_text(labels)):
        with pytest.raises(InputError, match=r"talk\.txt, line 1: no label"):
            read()


@pytest.mark.parametrize(
    "text",
    [
        "[00:00.000 --> 00:02.000] the kite\n",
        "0:01 the kite\n0:04 flew home\n",
        "0 2500000 the\n2500000 4100000 kite\n",
    ],
)
def test_times_in_a_text_file_are_not_taken_for_speech(tmp_path, texts, text):
    write_text(write_noise(tmp_path / "a.wav").with_suffix(".txt"), text)
    with pytest.raises(InputError, match=r"a\.txt: its lines start with times"):
        texts()


def ogg_pages(content):
    while content:
        size = 27 + content[26] + sum(content[27 : 27 + content[26]])
        yield bytearray(content[:size])
        content = content[size:]


def with_checksum(page):
    page[22:26], value = bytes(4), 0
    for byte in page:
        value ^= byte << 24
        for _ in range(8):
            value = value << 1 ^ (0x104C11DB7 if value >> 31 else 0)
    return page[:22] + struct.pack("<I", value) + page[26:]


@pytest.mark.parametrize("kind", ["early end", "joined"])
def test_an_ogg_file_is_read_past_a_page_that_ends_its_stream(tmp_path, kind):
    pytest.importorskip("av")

    def encoded():
        samples = np.random.default_rng(0).normal(0, 0.1, 4 * 48000)
        soundfile.write(content := io.BytesIO(), samples, 48000, "OPUS", format="OGG")
        return content.getvalue()

    pages = list(ogg_pages(encoded()))
    if kind == "joined":
        pages += ogg_pages(encoded())
    else:
        for page in pages[-3:]:
            page[5] |= 4
            page[:] = with_checksum(page)
    (tmp_path / "a.ogg").write_bytes(b"".join(pages))
    samples, rate = audio.decode(Audio(str(tmp_path / "a.ogg")))
    assert len(samples) / rate == pytest.approx(8 if kind == "joined" else 4, abs=0.05)
