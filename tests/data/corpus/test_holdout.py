"""What is held out stays held out, and what was trained on stays out of validation."""

import random
import shutil

import pytest

from tests.helpers import read_rows, write_rows


@pytest.mark.parametrize("kind", ["ids", "no ids", "speakers"])
def test_adding_and_reordering_lines_moves_no_utterance(tmp_path, corpus, open_data, kind):
    rng, root = random.Random(0), tmp_path / "corpus"
    root.mkdir()
    rows = []
    for number in range(200):
        (root / f"{number}.wav").symlink_to(corpus / f"train{number % 17}.wav")
        more = {"ids": {"id": f"u{number}"}, "speakers": {"speaker": number % 40}}.get(kind, {})
        rows.append({"audio": f"{number}.wav", "text": "ab", **more})
    sides = {}
    for size in (60, 61, 100, 100, 200):
        write_rows(root / "train.json", rng.sample(rows[:size], size))
        root = root.rename(tmp_path / f"moved{rng.random()}")
        splits = open_data(root, holdout=0.2).splits
        for side in ("train", "validation"):
            assert all(sides.setdefault(row.id, side) == side for row in splits.usable(side))
    assert len(sides) == 200 and 20 <= list(sides.values()).count("validation") <= 60


@pytest.mark.parametrize("setting", ["data.holdout=0.25", "data.folds=3"])
def test_a_run_keeps_its_holdout_when_even_the_kind_of_group_changes(project, setting):
    corpus = project.own_corpus((30, 1, 1))
    (corpus / "validation.json").unlink()
    rows = [row | {"speaker": "only"} for row in read_rows(corpus / "train.json")]
    write_rows(corpus / "train.json", rows[3:23])
    project.train(setting, "optim.epochs=1")
    held = {row["id"] for row in project.evaluate()[1]}
    new = [row | {"speaker": "second"} for row in rows[:3] + rows[23:]]
    write_rows(corpus / "train.json", new[:3] + rows[3:23] + new[3:])
    project.train(setting, "--restore")
    assert {row["id"] for row in project.evaluate()[1]} == held
    assert project.epochs()[-1]["train"]["utterances"] == 30 - len(held)
    moved = shutil.move(corpus, project.folder / "moved")
    assert {
        row["id"] for row in project.evaluate("--override", f"data.data_path={moved}")[1]
    } == held


def test_a_restore_that_would_validate_on_trained_speech_is_refused(project):
    corpus = project.own_corpus()
    project.train("optim.epochs=1")
    assert "has trained on" in project.train("--restore", "data.folds=3", status=2)
    (corpus / "validation.json").unlink()
    assert "has trained on" in project.train("--restore", status=2)
