"""Kaldi's and NeMo's lists mean what they mean to those toolkits."""

import io
import tarfile

import numpy as np
import pytest
import soundfile

from asr.data import audio
from asr.data.corpus.shards import write_split
from asr.support.errors import InputError
from tests.helpers import write_rows

SAMPLES = np.random.default_rng(0).integers(-9000, 9000, 32000) / np.float32(2**15)


def loaded(data):
    return [audio.load(utterance.audio, 16000) for utterance in data.splits.usable("test")]


@pytest.fixture
def kaldi(tmp_path):
    def write(**files):
        (tmp_path / "test").mkdir(exist_ok=True)
        for name, text in files.items():
            (tmp_path / "test" / name.replace("_", ".")).write_text(text, encoding="utf-8")

    soundfile.write(tmp_path / "r.wav", SAMPLES, 16000)
    return write


def test_a_segment_may_end_half_a_second_past_its_recording(tmp_path, kaldi, open_data):
    kaldi(wav_scp="r r.wav", text="u a", segments="u r 1.0 2.45")
    np.testing.assert_array_equal(loaded(open_data(tmp_path, "kaldi"))[0], SAMPLES[16000:])
    kaldi(segments="u r 1.0 2.55")
    with pytest.raises(InputError, match=r"segments, line 1: the segment 1.00-2.55 s lies outside"):
        loaded(open_data(tmp_path, "kaldi"))


def test_audio_is_read_at_its_offset_in_an_archive(tmp_path, kaldi, open_data):
    archive, lines = b"", []
    for name, samples in [("a", SAMPLES[:5000]), ("b", SAMPLES[5000:])]:
        soundfile.write(wav := io.BytesIO(), samples, 16000, format="WAV")
        archive += f"{name} ".encode()
        lines.append(f"{name} wav.ark:{len(archive)}\n")
        archive += wav.getvalue()
    (tmp_path / "wav.ark").write_bytes(archive)
    kaldi(wav_scp="".join(lines), text="a x\nb y")
    first, second = loaded(open_data(tmp_path, "kaldi"))
    assert (first == SAMPLES[:5000]).all() and (second == SAMPLES[5000:]).all()

    kaldi(text="u x", segments="u b 0.5 1")
    np.testing.assert_array_equal(loaded(open_data(tmp_path, "kaldi"))[0], SAMPLES[13000:21000])
    (tmp_path / "wav.ark").write_bytes(archive[:-3000])
    with pytest.raises(InputError, match="cut short"):
        loaded(open_data(tmp_path, "kaldi"))
    kaldi(wav_scp="b wav.ark:7")
    with pytest.raises(InputError, match=r"wav.scp, line 1: .* no WAV data at byte 7"):
        loaded(open_data(tmp_path, "kaldi"))


@pytest.mark.parametrize("dataset", ["nemo", "auto"])
def test_a_nemo_duration_cuts_a_longer_file_and_says_so(tmp_path, open_data, capfd, dataset):
    soundfile.write(tmp_path / "r.flac", SAMPLES, 16000)
    rows = [{"audio_filepath": "r.flac", "duration": d, "text": "a"} for d in (1.25, 1.96, 2000, 0)]
    write_rows(tmp_path / "test.json", rows)
    data = open_data(tmp_path, dataset)
    assert [len(samples) for samples in loaded(data)] == [20000, 32000, 32000, 32000]
    assert "1 of the 4 files checked are longer than their duration" in capfd.readouterr().err
    assert data.splits.usable("test").seconds.tolist() == [1.25, 2, 2, 2]
    assert len(loaded(open_data(tmp_path, dataset, duration_cuts=False))[0]) == 32000
    assert len(loaded(open_data(tmp_path, "manifest"))[0]) == 32000

    (shard,) = write_split(data.splits.usable("test"), tmp_path, "test", 10, skip=False)
    with tarfile.open(shard) as archive:
        packed = [
            archive.extractfile(member).read() for member in archive if member.name.endswith("flac")
        ]
    assert packed.count((tmp_path / "r.flac").read_bytes()) == 3
