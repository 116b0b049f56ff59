"""Each entry gets the audio that its list means, or is named."""

import collections
import shutil

import numpy as np
import pytest
import soundfile

from asr.data import audio
from asr.data.epochs import plan_updates
from asr.inference.recordings import open_recording
from asr.runs.run import load_config
from asr.support.errors import InputError
from asr.tasks.building import open_data as open_job_data
from tests.helpers import read_rows, write_rows, write_text

RATE = 16000


def write_noise(path, seconds=1.7, channels=1, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = np.random.default_rng(seed).uniform(-0.5, 0.5, (round(seconds * RATE), channels))
    soundfile.write(path, samples, RATE)
    return soundfile.read(path, dtype="float32")[0]


def notes(corpus):
    return "\n".join(corpus.indexes[0].meta["notes"])


@pytest.mark.parametrize("lost", [0, 1])
def test_a_file_missing_from_its_lists_folder_is_missing(tmp_path, open_data, lost):
    for number in range(3):
        write_noise(tmp_path / f"clips/{number}.wav")
        if number != lost:
            write_noise(tmp_path / f"mine/clips/{number}.wav")
    write_rows(
        tmp_path / "mine/test.json", [{"audio": f"clips/{n}.wav", "text": "a"} for n in range(3)]
    )
    splits = open_data(tmp_path / "mine").splits
    with pytest.raises(InputError, match=rf"line {lost + 1}: \S*mine/clips/{lost}.wav does not"):
        splits.usable("test")
    assert f"start from {tmp_path}/mine." in notes(splits.whole("test"))


def test_a_list_whose_paths_start_above_it_names_that_folder(tmp_path, open_data):
    write_noise(tmp_path / "clips/1.wav")
    rows = [{"audio": f"clips/{n}.wav", "text": "a"} for n in range(2)]
    (tmp_path / "lists").mkdir()
    write_rows(tmp_path / "lists/test.json", rows)
    corpus = open_data(tmp_path / "lists").splits.whole("test")
    assert [row.audio.source for row in corpus] == [f"{tmp_path}/{row['audio']}" for row in rows]
    assert f"start from {tmp_path}." in notes(corpus)


def test_a_name_that_starts_with_a_tilde_is_a_file(tmp_path, open_data):
    write_noise(tmp_path / "~take1.wav")
    write_rows(tmp_path / "test.json", [{"audio": "~take1.wav", "text": "a"}])
    assert open_data(tmp_path).splits.usable("test").seconds.tolist() == [1.7]


@pytest.mark.parametrize(
    ("header", "rows", "seconds", "note"),
    [
        (
            "duration,start,end",
            ["0.wav,1.7,0.5,1.2", "1.wav,1.7,0.08,1.78"],
            [1.7, 1.7],
            "already cut",
        ),
        ("start,end", ["0.wav,310.2,311.9", "1.wav,0.5,1.2"], [1.7, 0.7], "already cut"),
        ("offset,duration", ["0.wav,12,1.7"], [1.7], "already cut"),
        (
            "duration,start,end",
            ["0.wav,1.7,0,0.5", "0.wav,1.7,0.5,1.2"],
            [0.5, 0.7],
            'data.columns.start=""',
        ),
        ("start,end", ["0.wav,,0.5", "1.wav,0.5,"], [0.5, 1.2], "start and end cut"),
        ("offset,duration", ["0.wav,0,0.5", "1.wav,,0.5"], [0.5, 0.5], "offset and duration cut"),
    ],
)
def test_times_cut_only_what_is_not_cut_yet(tmp_path, open_data, header, rows, seconds, note):
    for number in range(2):
        write_noise(tmp_path / f"{number}.wav")
    write_text(
        tmp_path / "test.csv", f"audio,{header},text\n" + "".join(f"{row},a\n" for row in rows)
    )
    corpus = open_data(tmp_path).splits.usable("test")
    assert [len(audio.load(row.audio, RATE)) / RATE for row in corpus] == seconds
    assert note in notes(corpus)
    uncut = open_data(tmp_path, columns={"start": "", "offset": ""}).splits.usable("test")
    assert set(uncut.seconds.tolist()) == {1.7}


@pytest.mark.parametrize(
    ("key", "values"),
    [("channel", [0, 1]), ("Channel", ["A", "B"]), ("channel_selector", [[0], "1"])],
)
def test_each_line_gets_its_channel(tmp_path, open_data, key, values):
    call = write_noise(tmp_path / "call.wav", channels=2)
    rows = [{"audio": "call.wav", "text": "a", key: value} for value in [*values, "Some podcast"]]
    write_rows(tmp_path / "test.json", rows)
    corpus = open_data(tmp_path).splits.usable("test")
    for row, expected in zip(corpus, [*call.T, call.mean(1)], strict=True):
        np.testing.assert_array_equal(audio.load(row.audio, RATE), expected)
    assert "all are mixed" in notes(corpus)


@pytest.mark.parametrize("gain", [-1, -0.8])
def test_channels_that_cancel_are_not_mixed(tmp_path, gain):
    mono = write_noise(tmp_path / "mono.wav")
    stereo = np.column_stack([mono, gain * mono])
    soundfile.write(tmp_path / "stereo.wav", stereo, RATE, "FLOAT")
    for recording in (tmp_path / "stereo.wav", stereo, stereo.T):
        with open_recording(recording, RATE) as (blocks, _):
            np.testing.assert_array_equal(np.concatenate(list(blocks)), mono)


@pytest.mark.parametrize("stated", [0, 8000])
def test_a_wav_file_whose_recorder_was_stopped_is_read_to_its_end(tmp_path, stated):
    path = tmp_path / "stopped.wav"
    samples, content = write_noise(path), bytearray(path.read_bytes())
    path.write_bytes(content + b"LIST" + (5000).to_bytes(4, "little") + b"x" * 5000)
    np.testing.assert_array_equal(audio.decode(audio.Audio(str(path)))[0], samples)
    content[4:8], content[40:44] = (36 + stated).to_bytes(4, "little"), stated.to_bytes(4, "little")
    path.write_bytes(content)
    np.testing.assert_array_equal(audio.decode(audio.Audio(str(path)))[0], samples)


def test_a_row_without_its_text_is_told_from_one_without_its_last_cell(tmp_path, open_data):
    write_noise(tmp_path / "a.wav")
    rows = ["speaker2", "yes no\tspeaker0", "go on", "stop\tspeaker1"]
    write_text(
        tmp_path / "test.tsv", "path\ttext\tspeaker\n" + "".join(f"a.wav\t{row}\n" for row in rows)
    )
    corpus = open_data(tmp_path).splits.whole("test")
    assert [row.text for row in corpus] == ["yes no", "go on", "stop"]
    assert [finding.origin[-6:] for finding in corpus.findings] == ["line 2"]
    assert "line 4" in notes(corpus)


def test_timits_sample_range_is_no_part_of_the_text(tmp_path, open_data):
    for name, text in [("SA1", "0 27200 She had"), ("SA2", "1 2 3"), ("SA3", "20 1984 was a year")]:
        write_noise(tmp_path / f"test/{name}.WAV")
        write_text(tmp_path / f"test/{name}.TXT", f"{text}\n")
    texts = [row.text for row in open_data(tmp_path, "folder").splits.usable("test")]
    assert texts == ["She had", "1 2 3", "20 1984 was a year"]


def test_a_variable_in_a_decoding_command_needs_no_shell(tmp_path, open_data, monkeypatch):
    write_text(tmp_path / "data/wav.scp", "u sox $CORPUS/wav/u.wav -t wav - |\n")
    write_text(tmp_path / "data/text", "u a\n")
    for seconds, folder in enumerate(["data", "here", "there"], 1):
        write_noise(tmp_path / folder / "wav/u.wav", seconds)
        if folder != "data":
            monkeypatch.setenv("CORPUS", str(tmp_path / folder))
        (row,) = open_data(tmp_path / "data").splits.usable("train")
        assert (row.audio.kind, row.seconds) == ("file", seconds)


def test_an_utterance_listed_twice_is_scored_once(tmp_path, corpus, open_data):
    root = shutil.copytree(corpus, tmp_path / "corpus")
    rows = read_rows(root / "test.json")
    write_rows(root / "test.json", [*rows, rows[0], rows[1] | {"text": "other"}])
    assert len(open_data(root).examples("test")) == 5
    assert len(open_data(root, splits={"test": ["validation"] * 2}).examples("test")) == 5


@pytest.mark.parametrize("weight", [3, 2.5])
def test_each_copy_of_a_weighted_utterance_has_its_own_augmentation_and_batch(project, weight):
    project.own_corpus((24, 1, 1))
    settings = [f"data.weight={weight}", "data.augment.speeds=[0.9,1.0,1.1]", "optim.batch_size=6"]
    config = load_config(project.config, [*settings, "data.augment.noise_probability=1"])
    updates = plan_updates(open_job_data(config), config, 0)
    copies = collections.defaultdict(list)
    for number in range(len(updates)):
        (batch,) = updates[number]
        assert len(set(batch.ids)) == len(batch.ids)
        for row, name in enumerate(batch.ids):
            copies[name].append(
                (int(batch.lengths[row]), float(batch.inputs[row, 0]), str(batch.masks[row]))
            )
    assert len(copies) == 24 and {len(drawn) for drawn in copies.values()} == {int(weight), 3}
    lengths, noises, masks = (
        [len(set(column)) for column in columns]
        for columns in zip(*(zip(*drawn) for drawn in copies.values()))
    )
    assert noises == masks == [len(drawn) for drawn in copies.values()]
    assert sum(count > 1 for count in lengths) > 12
