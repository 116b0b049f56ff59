"""`data.corrections`, and the file that it reads."""

import json
import os
import pickle
import random
import shutil

import pytest

from asr.data import cache
from asr.data.corpus import corrections, identity
from asr.data.corpus.corrections import Correction, CorrectionsFile
from asr.data.corpus.splits import EVERYTHING
from asr.support.errors import InputError, RunError
from tests.helpers import ROOT, contents, read_rows, write_corpus, write_rows

STORED = ROOT / "tests/fixtures/corrections-1"


@pytest.fixture
def folder(tmp_path):
    return write_corpus(tmp_path / "corpus", (6, 2, 2))


@pytest.fixture
def decide(tmp_path, folder, open_data):
    def decide(position, decision, text="", split="train", name="a.corrections"):
        corpus = open_data(folder).splits.whole(split)
        correction = Correction(identity.as_text(corpus.identity_of(position)), decision, text)
        CorrectionsFile(tmp_path / name).add(correction, corpus[position].id, corpus[position].text)
        return str(tmp_path / name)

    return decide


def rewrite(path, change):
    write_rows(path, [row | change(number, row) for number, row in enumerate(read_rows(path))])


def test_decisions_apply_to_every_split_and_the_corpus_is_untouched(
    folder, open_data, decide, capfd
):
    rewrite(folder / "train.json", lambda n, _: {"text": "é [cough]"} if n == 1 else {})
    before, plain = contents(folder), open_data(folder)
    texts = list(plain.texts())
    decide(1, "edit", "Xy  <laugh>")
    decide(2, "drop")
    decide(3, "drop")
    decide(3, "undo")
    path = decide(0, "edit", "ba ba ba ba", split="validation")
    data = open_data(folder, corrections=path, text={"fold_case": True})
    assert list(data.texts()) == [texts[0], "xy <laugh>", *texts[3:]]
    assert "accepts 0 texts, edits 2 and drops 1 utterances." in capfd.readouterr().err
    assert next(data.texts("validation", False)) == "ba ba ba ba"
    assert len(data.splits.whole(EVERYTHING)) == 9
    assert {"x", "<laugh>"} <= set(data.tokenizer.tokens) and {"é", "[cough]"}.isdisjoint(
        data.tokenizer.tokens
    )
    corpus = pickle.loads(pickle.dumps(data.utterances("train")))
    assert corpus[1].origin == f"{path}, line 1" and corpus.tags() == {"<laugh>": 1}
    for split, differs in [("validation", True), ("test", False)]:
        assert (data.examples(split).fingerprint != plain.examples(split).fingerprint) == differs
    assert contents(folder) == before


def test_a_decision_follows_its_audio_through_new_names_and_orders(
    tmp_path, folder, open_data, decide, capfd
):
    path, rows = decide(0, "edit", "cc"), read_rows(folder / "train.json")
    (folder / "train0.wav").rename(folder / "renamed.wav")
    write_rows(folder / "train.json", [*rows[1:], rows[0] | {"audio": "renamed.wav"}])
    assert list(open_data(folder, corrections=path).texts())[-1] == "cc"
    other = write_corpus(tmp_path / "other", (6, 2, 2), seed=1)
    assert "cc" not in open_data(other, corrections=path).texts()
    assert (
        f"1 decisions are about audio that this data lacks, such as {path}, line 1"
        in capfd.readouterr().err
    )


def test_a_reviewed_label_is_a_persons_and_may_be_validated_on(folder, open_data, decide):
    rewrite(folder / "validation.json", lambda *_: {"labelled_by": " Model", "text": "Ab, ba!"})
    path = decide(0, "accept", "ab ba", split="validation")
    with pytest.raises(InputError, match="line 2: a model labelled it"):
        open_data(folder, corrections=path).utterances("validation")
    decide(1, "accept", "ab cab", split="validation")  # Then another model labelled it anew.
    corpus = open_data(folder, corrections=path).utterances("validation")
    assert [utterance.text for utterance in corpus] == ["Ab, ba!", "ab cab"]
    assert not corpus.model_labelled.any()


def test_a_later_file_overrules_and_corrections_reach_a_mixed_corpus(
    tmp_path, folder, open_data, decide
):
    decide(0, "edit", "Cab!")
    paths = [decide(1, "drop"), decide(0, "accept", "cab", name="b.corrections")]
    decide(1, "edit", "cc", name="b.corrections")
    main = write_corpus(tmp_path / "main", (3, 2, 2), seed=1)
    data = open_data(main, corrections=paths, mix=[{"dataset": "auto", "data_path": str(folder)}])
    assert list(data.texts())[3:5] == ["Cab!", "cc"]


def test_dropping_unreadable_audio_lets_training_start(folder, open_data, decide):
    (folder / "train2.wav").write_bytes(b"no audio")
    with pytest.raises(InputError, match=r"train2\.wav"):
        open_data(folder).utterances("train")
    assert len(open_data(folder, corrections=decide(2, "drop")).utterances("train")) == 5


def test_all_ranks_take_the_decisions_that_the_first_has_read(folder, open_data, decide):
    path = decide(0, "drop")
    assert len(open_data(folder, corrections=path).utterances("train")) == 5
    stamps = dict(cache.verified)
    decide(1, "drop")
    with cache.trusting(stamps):
        assert len(open_data(folder, corrections=path).utterances("train")) == 5
    assert len(open_data(folder, corrections=path).utterances("train")) == 4


def some_correction(rng):
    text = "".join(rng.choices('žluť "\\}{\u2028=1', k=rng.randint(0, 6)))
    decision = rng.choice(["accept", "edit", "drop", "undo"])
    return Correction(
        f"{rng.randrange(3):016x}@0-900", decision, text if decision in ("accept", "edit") else ""
    )


def test_a_file_that_is_cut_at_any_byte_keeps_its_whole_lines_and_can_be_added_to(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rng, path = random.Random(0), tmp_path / "a.corrections"
    file, states = CorrectionsFile(path), [{}]
    for _ in range(5):
        file.add(some_correction(rng), "é", "}")
        states.append(file.current().copy())
    content, last = path.read_bytes(), Correction(f"{9:016x}@0-900", "drop")

    def stored():
        return {key: each._replace(origin="") for key, each in corrections.read(path).items()}

    for size in range(len(content) + 1):
        path.write_bytes(content[:size])
        expected = states[content[: size + 1].count(b"\n")]
        assert stored() == expected
        CorrectionsFile(path).add(last, "", "")
        assert stored() == expected | {last.identity: last}


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-8", "\r"), ("utf-16", "\n")]
)
def test_a_file_that_an_editor_has_saved_loses_nothing(tmp_path, encoding, ending):
    original, path = STORED / "labels.corrections", tmp_path / "a.corrections"
    path.write_text(
        original.read_text(encoding="utf-8").rstrip(), encoding=encoding, newline=ending
    )
    added = Correction(f"{9:016x}@0-900", "edit", "č")
    expected = [each[:3] for each in corrections.read(original).values()]
    if encoding == "utf-16":
        with pytest.raises(InputError, match="Save it as UTF-8"):
            CorrectionsFile(path).add(added, "", "")
    else:
        CorrectionsFile(path).add(added, "", "")
        expected.append(added[:3])
    assert [each[:3] for each in corrections.read(path).values()] == expected


def test_a_full_disk_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    file = CorrectionsFile(tmp_path / "a.corrections")
    file.add(Correction(f"{1:016x}@0-900", "drop"), "", "")
    before = file.path.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match="Free some disk space"):
        file.add(Correction(f"{2:016x}@0-900", "drop"), "", "")
    assert file.path.read_bytes() == before and len(file.current()) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "has format version 2"),
        ({"identity": "utt1"}, "'utt1' is no identity"),
        ({"decision": "keep"}, "Write accept, edit, drop, undo"),
        ({"text": None}, 'no "text"'),
        ({"text": "a\0"}, "U\\+0000"),
        ({"version": "one"}, "not a correction"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, folder, open_data, decide, change, message):
    decide(0, "drop")
    path = decide(1, "edit", "ab")
    rewrite(tmp_path / "a.corrections", lambda number, _: change if number else {})
    with pytest.raises(InputError, match=f"a.corrections, line 2.*{message}"):
        open_data(folder, corrections=path).utterances("train")


def test_a_missing_file_is_refused_and_one_in_the_corpus_is_no_list(folder, open_data, decide):
    with pytest.raises(InputError, match=r"typo does not exist"):
        open_data(folder, corrections=str(folder / "typo")).utterances("train")
    path = shutil.move(decide(0, "drop"), folder / "train.corrections")
    assert len(open_data(folder, corrections=str(path)).splits.usable(EVERYTHING)) == 9


def test_a_stored_file_of_version_1_applies(open_data):
    assert json.loads((STORED / "labels.corrections").read_bytes().splitlines()[0])["version"] == 1
    path = str(STORED / "labels.corrections")
    corpus = open_data(STORED / "labels.json", corrections=path).splits.usable(EVERYTHING)
    assert [utterance.text for utterance in corpus] == ["ab", "Žába, ba!", "abba"]
    assert corpus.model_labelled.tolist() == [False, False, True]
