"""AN4's test split, written out in each layout, reads back as the original."""

import csv
import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from asr.data import audio
from tests.helpers import write_rows

GAP = 4000


@pytest.fixture(scope="module")
def original(shared, open_data):
    corpus = open_data(shared / "an4", "an4").splits.whole("test")
    return [
        (utterance, soundfile.read(utterance.audio.source, dtype="float32")[0])
        for utterance in corpus
    ]


def files(folder, original, suffix="wav", **options):
    """Write each utterance's audio, and yield it with its path from the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for utterance, samples in original:
        soundfile.write(folder / f"{utterance.id}.{suffix}", samples, 16000, **options)
        yield utterance, f"{utterance.id}.{suffix}"


def joined(path, original):
    """Write one long recording, and yield each utterance with its start and duration."""
    soundfile.write(path, np.concatenate([np.pad(s, (GAP, 0)) for _, s in original]), 16000)
    end = 0
    for utterance, samples in original:
        yield utterance, (end + GAP) / 16000, len(samples) / 16000
        end += GAP + len(samples)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def manifest(root, original):
    rows = [{"audio": name, "text": u.text} for u, name in files(root, original)]
    write_rows(root / "test.json", rows)
    return "manifest"


def wsj(root, original):
    rows = [
        {"audio": n, "text": u.text, "duration": 1}
        for u, n in files(root, original, "sph", format="NIST")
    ]
    write_rows(root / "eval_92.json", rows)
    (root / "train_si284.json").touch()
    return "wsj"


def nemo_segments(root, original):
    write_rows(
        root / "test_manifest.json",
        [
            {
                "audio_filepath": "all.flac",
                "offset": start,
                "duration": length,
                "text": u.text,
                "id": u.id,
            }
            for u, start, length in joined(root / "all.flac", original)
        ],
    )
    return "nemo"


def librispeech(root, original):
    folder = root / "LibriSpeech/test-clean/1/2"
    write_lines(
        folder / "1-2.trans.txt", [f"{u.id} {u.text}" for u, _ in files(folder, original, "flac")]
    )
    return "librispeech"


def kaldi_segments(root, original):
    spans = list(joined(root / "all.wav", original))
    write_lines(root / "data/test/wav.scp", ["all all.wav"])
    write_lines(root / "data/test/segments", [f"{u.id} all {a} {a + n}" for u, a, n in spans])
    write_lines(root / "data/test/text", [f"{u.id} {u.text}" for u, _, _ in reversed(spans)])
    return "kaldi"


def kaldi_pipes(root, original):
    pipes = [
        "/no/such/sph2pipe -f wav -p -c 1 {} |",
        "sox {} -t wav -r 16000 -b16 - remix 1 |",
        "ffmpeg -v 8 -i '{}' -ar 16000 -ac 1 -f wav - |",
        "flac -cds {} |",
    ]
    written = enumerate(files(root, original, "sph", format="NIST"))
    write_lines(
        root / "test/wav.scp", [f"{u.id} {pipes[i % 4].format(n)}" for i, (u, n) in written]
    )
    write_lines(root / "test/text", [f"{u.id} {u.text}" for u, _ in original])
    return "kaldi"


def lhotse_parts(root, original):
    recording = {
        "id": "all",
        "duration": 999,
        "sources": [{"type": "file", "channels": [0], "source": "all.wav"}],
    }
    return recording, [
        {"id": u.id, "recording_id": "all", "start": start, "duration": length, "text": u.text}
        for u, start, length in joined(root / "all.wav", original)
    ]


def lhotse_cuts(root, original):
    recording, supervisions = lhotse_parts(root, original)
    cuts = [
        {
            "start": s["start"] - 0.125,
            "recording": recording,
            "supervisions": [{**s, "start": 0.125}],
        }
        for s in supervisions
    ]
    (root / "an4_cuts_test.jsonl.gz").write_bytes(
        gzip.compress("\n".join(map(json.dumps, cuts)).encode())
    )
    return "lhotse"


def lhotse_supervisions(root, original):
    recording, supervisions = lhotse_parts(root, original)
    write_rows(root / "recordings_test.jsonl", [recording])
    (root / "supervisions_test.json").write_text(
        json.dumps(supervisions, indent=2), encoding="utf-8"
    )
    return "lhotse"


def wav2letter(root, original):
    written = files(root / "my audio", original)
    write_lines(
        root / "test.lst", [f"{u.id} my audio/{n} {1000 * u.seconds} {u.text}" for u, n in written]
    )
    return "wav2letter"


def common_voice(root, original):
    rows = [f"{u.speaker}\t{n}\t{u.text}\t" for u, n in files(root / "clips", original, "mp3")]
    write_lines(root / "test.tsv", ["client_id\tpath\tsentence\tage", *rows])
    return "common_voice"


def audio_folder(root, original):
    rows = [(name, u.text) for u, name in files(root / "test", original, "ogg")]
    with (root / "test/metadata.csv").open("w", encoding="utf-8") as file:
        csv.writer(file).writerows([("file_name", "transcription"), *rows])
    (root / "train").mkdir()
    (root / "train/metadata.csv").touch()
    return "table"


def speechbrain(root, original):
    rows = [
        f"{u.id},{n},$data_root/all.wav,{round(a * 16000)},{round((a + n) * 16000)},{u.text}"
        for u, a, n in joined(root / "all.wav", original)
    ]
    write_lines(root / "test.csv", ["ID,duration,wav,start,stop,wrd", *rows])
    return "table"


def folder(root, original):
    for utterance, _ in files(root / "test", original, "flac"):
        (root / "test" / f"{utterance.id}.txt").write_text(utterance.text, encoding="utf-8")
    return "folder"


def parquet(root, original):
    rows = [
        {"audio": {"bytes": (root / name).read_bytes(), "path": name}, "sentence": u.text}
        for u, name in files(root, original, "flac")
    ]
    (root / "data").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), root / "data/test-00000-of-00001.parquet", 50)
    return "parquet"


def webdataset(root, original):
    with tarfile.open(root / "test-0.tar", "w") as archive:
        for utterance, _ in original:
            archive.add(utterance.audio.source, f"{utterance.id}.wav")
            member = tarfile.TarInfo(f"{utterance.id}.txt")
            member.size = len(utterance.text)
            archive.addfile(member, io.BytesIO(utterance.text.encode()))
    return "webdataset"


@pytest.mark.parametrize(
    "write",
    [
        manifest,
        wsj,
        nemo_segments,
        librispeech,
        kaldi_segments,
        kaldi_pipes,
        lhotse_cuts,
        lhotse_supervisions,
        wav2letter,
        common_voice,
        audio_folder,
        speechbrain,
        folder,
        parquet,
        webdataset,
    ],
)
def test_a_layout_is_recognised_and_gives_the_same_utterances(
    tmp_path, original, open_data, capfd, write
):
    module = write(tmp_path, original)
    corpus = open_data(tmp_path).splits.usable("test")
    assert f"layout of the dataset module {module}." in capfd.readouterr().err
    found = {utterance.id: utterance for utterance in corpus}
    assert len(corpus) == len(found) == len(original) == 130
    for utterance, samples in original:
        read = audio.load(found[utterance.id].audio, 16000)
        assert found[utterance.id].text == utterance.text
        assert found[utterance.id].seconds == pytest.approx(utterance.seconds, abs=0.1)
        if write in (common_voice, audio_folder):
            assert np.corrcoef(read, samples)[0, 1] > 0.97
        else:
            np.testing.assert_array_equal(read, samples)


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("train", (857, 2302.0, 4929, 16186)),
        ("validation", (91, 244.3, 513, 1668)),
        ("test", (130, 357.0, 773, 2565)),
    ],
)
def test_an4_has_its_published_sizes(shared, open_data, split, expected):
    corpus = open_data(shared / "an4").splits.usable(split)
    words, characters = sum(len(u.text.split()) for u in corpus), sum(len(u.text) for u in corpus)
    assert (len(corpus), round(corpus.seconds.sum(), 1), words, characters) == expected
