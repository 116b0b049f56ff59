"""What `data.exclude` leaves out, and where a model's labels may go."""

import shutil

import pytest

from asr.support.errors import InputError
from tests.helpers import read_rows, write_rows, write_text


def ids(data, split="train"):
    return [utterance.id for utterance in data.splits.usable(split, split == "train")]


def as_labelled(corpus, path, split="test"):
    rows = read_rows(corpus / f"{split}.json")
    extra = {"labelled_by": "model"}
    write_rows(path, [row | extra | {"audio": str(corpus / row["audio"])} for row in rows])
    return path


def test_excluded_ids_leave_training_and_the_holdout_stays(corpus, open_data, tmp_path, capfd):
    whole = open_data(corpus / "train.json")
    kept, held = ids(whole), ids(whole, "validation")
    path = write_text(tmp_path / "bad.txt", f' {kept[0]} \r\n\n{{"id": "{kept[3]}"}}\n{held[0]}\n')
    data = open_data(corpus / "train.json", exclude=str(path))
    assert ids(data) == kept[1:3] + kept[4:] and ids(data, "validation") == held
    assert (
        f"leaves out 2 utterances of the train split. It has no {held[0]}" in capfd.readouterr().err
    )
    write_text(path, '{"audio": "a.wav"}')
    with pytest.raises(InputError, match=r"bad.txt, line 1: not JSON with an .id"):
        ids(open_data(corpus, exclude=str(path)))


def test_one_of_two_files_with_the_same_name_is_excluded(corpus, open_data, tmp_path):
    for speaker in "ab":
        write_text(tmp_path / f"corpus/{speaker}/take.txt", "ab")
        shutil.copy(corpus / "test0.wav", tmp_path / f"corpus/{speaker}/take.wav")
    settings = {"train_on_validation": True, "exclude": str(write_text(tmp_path / "bad", "take-1"))}
    assert ids(open_data(tmp_path / "corpus", **settings)) == ["take-2"]


def test_a_models_labels_are_trained_on_and_never_held_out(corpus, open_data, tmp_path):
    labelled = as_labelled(corpus, tmp_path / "labelled.json", "train")
    mixed = open_data(corpus, mix=[{"dataset": "auto", "data_path": str(labelled)}])
    assert mixed.splits.usable("train").model_labelled.tolist() == [False] * 17 + [True] * 17
    with pytest.raises(InputError, match=r"A model labelled all of .*data\.mix"):
        ids(open_data(labelled))
    own = [{"audio": str(corpus / f"test{number}.wav"), "text": "ab"} for number in range(4)]
    write_rows(labelled, read_rows(labelled) + own)
    for settings in ({"holdout": 0.9}, {"folds": 2}):
        held = ids(open_data(labelled, **settings), "validation")
        assert held and all(name.startswith("test") for name in held)


def test_a_models_labels_are_refused_for_validation_also_from_shards(project):
    corpus = project.own_corpus()
    as_labelled(corpus, corpus / "guessed.json")
    for setting in (
        'data.splits={"validation":"guessed"}',
        'evaluation.validation_sets=["guessed"]',
    ):
        assert "line 1: a model labelled it" in project.train(setting, status=2)
        flags = ["--config", project.config, "--override", setting]
        assert "a model labelled it" in project.call("check", *flags, status=2)
    assert not (project.folder / "run").exists()

    shards = project.folder / "shards"
    project.call(
        "pack", "--config", project.config, "--output", shards, "--splits", "train", "guessed"
    )
    settings = ["data.dataset=webdataset", f"data.data_path={shards}"]
    assert "a model labelled it" in project.train(
        *settings, 'data.splits={"validation":"guessed"}', status=2
    )
