import collections
import re
import shutil

import numpy as np
import pytest
import soundfile

from asr.curation.survey import survey
from asr.runs.run import load_config
from tests.helpers import read_rows, write_rows


def test_a_clean_corpus_gets_a_description_and_no_finding(project):
    output = project.call("check", "--config", project.config)
    for part in ["train: 17 utterances", "16000 Hz (17)", "' abc'", "durations:", "No problems"]:
        assert part in output


def test_each_defect_is_reported_with_its_line(project, corpus, tmp_path):
    root = shutil.copytree(corpus, tmp_path / "corpus")
    rows, test_rows = read_rows(root / "train.json"), read_rows(root / "test.json")
    (root / "train0.wav").unlink()
    (root / "train1.wav").write_text("<html>Not found</html>", encoding="utf-8")
    (root / "train2.wav").write_bytes((root / "train2.wav").read_bytes()[:2000])
    (root / "train3.wav").write_bytes(b"")
    soundfile.write(root / "train4.wav", np.zeros(16000), 16000)
    soundfile.write(root / "train5.wav", np.full(16000, np.nan), 16000, "FLOAT")
    rows[7]["id"] = rows[6]["id"] = "twice"
    rows[8]["text"] = "ab " * 100
    rows[9]["text"] = "ab é"
    rows[10]["text"] = ""
    rows[11]["speaker"] = test_rows[1]["speaker"] = "same"
    soundfile.write(root / "test0.flac", soundfile.read(root / "train12.wav")[0], 16000)
    test_rows[0] = {"audio": "test0.flac", "text": "ab"}
    write_rows(root / "train.json", [*rows, {"text": "no audio"}])
    write_rows(root / "test.json", test_rows)
    (root / "tokens").write_text("a\nb\nc\n▁\n", encoding="utf-8")
    (root / "lexicon").write_text(
        "".join(f"{w} ▁ {' '.join(w)}\n" for w in ["ab", "ba", "cab", "abba"]), encoding="utf-8"
    )

    overrides = [
        f"data.data_path={root}",
        f"data.tokens={root}/tokens",
        f"data.lexicon={root}/lexicon",
    ]
    output = project.call("check", "--config", project.config, "--override", *overrides, status=2)
    found = re.findall(r"^([\w -]+): \S+/(\w+)\.json, line (\d+): ", output, re.MULTILINE)
    assert sorted((name, int(line), kind) for kind, name, line in found) == [
        ("test", 1, "shared audio"),
        ("test", 2, "shared speaker"),
        ("train", 1, "missing audio"),
        ("train", 2, "unreadable audio"),
        ("train", 3, "truncated audio"),
        ("train", 4, "empty audio"),
        ("train", 5, "silent audio"),
        ("train", 6, "non-finite audio"),
        ("train", 8, "duplicate id"),
        ("train", 9, "target too long"),
        ("train", 10, "unknown token"),
        ("train", 10, "word missing from the lexicon"),
        ("train", 11, "empty text"),
        ("train", 18, "broken line"),
    ]
    assert "rare: 'é' (U+00E9) x1" in output


@pytest.mark.parametrize(
    ("path", "utterances", "seconds", "defects"),
    [
        ("librispeech", 2, 9.63, {"shared audio": 1}),
        ("kaldi/plain", 7, 12.9, {"shared speaker": 1}),
        ("kaldi/flac_pipes", 38, 18.315, {"missing audio": 35}),
        ("kaldi/sox_pipes", 0, 0, {"command not allowed": 3, "bad segment": 1, "no alphabet": 1}),
        ("kaldi/bad_segments", 2, 0, {"bad segment": 5}),
        ("lhotse/cuts/test/fixtures/ami", 2, 2.36, {}),
        ("lhotse/cuts/test/fixtures/ljspeech/cuts.json", 2, 3.137, {}),
        ("lhotse/recordings", 1, 0.3, {"missing text": 3, "bad segment": 1}),
        ("lhotse/jsonl_gz", 0, 0, {"command not allowed": 38, "no alphabet": 1}),
        ("nemo", 4, 23.232, {}),
        ("wav2letter", 3, 9.0, {"shared audio": 1}),
        ("common_voice", 6, 0, {"empty audio": 6}),
        ("speechbrain/tests/samples/annotation", 2, 6.02, {}),
        ("deepspeech", 1, 5.667, {}),
        ("audiofolder", 3, 54.99, {}),
        ("pipe_csv", 8, 50.329, {}),
        ("sidecar/fleurs", 6, 96.9, {}),
        ("sidecar/lab", 3, 26.271, {}),
    ],
)
def test_public_samples_read_or_show_their_known_defects(
    shared, project, path, utterances, seconds, defects
):
    overrides = ["data.dataset=auto", f"data.data_path={shared / 'formats' / path}"]
    splits, findings = survey(
        load_config(project.config, [*overrides, "model.tds_groups.0.stride=1"]), None
    )
    assert sum(split.utterances for split in splits) == utterances
    assert sum(sum(split.seconds) for split in splits) == pytest.approx(seconds, abs=0.01)
    assert collections.Counter(finding.kind for finding in findings) == defects
