"""Storage that blinks is told from files that are bad."""

import errno
import pathlib

import pytest

from tests.helpers import read_rows, write_rows

SKIP = [
    "data.on_error=skip",
    "optim.epochs=3",
    "early_stopping.patience=2",
    "evaluation.monitor=loss",
]


@pytest.mark.parametrize(
    ("split", "ranks", "more"),
    [
        ("train", 1, []),
        ("train", 2, ["optim.accumulate=2", "data.num_workers=1"]),
        ("validation", 1, []),
    ],
)
@pytest.mark.slow
def test_an_outage_saves_and_stops_with_nothing_spent(project, split, ranks, more):
    corpus = project.own_corpus(in_folders=True)
    there, away, settings = corpus / split, corpus / "away", [*SKIP, *more]
    move = f"Path({str(there)!r}).rename({str(away)!r})"
    vanish = project.callback(
        "on_epoch_end", f"if trainer.rank == 0 and trainer.progress.epoch == 1: {move}"
    )
    # The timing table's advice may speak of the stride too, by whichever phase was slowest.
    output = project.train(*settings, vanish, "log.timing_table=false", ranks=ranks, status=1)
    assert "audio has gone away" in output and f"{there}/{split}" in output and "saved" in output
    assert "stride" not in output and "Traceback" not in output and len(project.epochs()) == 1
    assert "does not exist" in project.train(
        *settings, "--restore", status=2 if split == "train" else 1
    )
    away.rename(there)
    project.train(*settings, "--restore", ranks=ranks)
    project.train(*settings, run="unbroken", ranks=ranks)
    project.assert_same_weights("run", "unbroken")
    found, expected = (
        [(epoch["train"], epoch["validation"], epoch["is_best"]) for epoch in project.epochs(run)]
        for run in ("run", "unbroken")
    )
    assert found == expected


def test_a_restore_waits_for_absent_audio_until_the_list_gives_it_up(project):
    corpus = project.own_corpus()
    project.train(*SKIP, "optim.epochs=1")
    for number in range(6):
        (corpus / f"train{number}.wav").unlink()
    assert "6 of the 17 train utterances" in project.train(*SKIP, "--restore", status=1)
    write_rows(corpus / "train.json", read_rows(corpus / "train.json")[6:])
    assert "shrunk from 17 to 11" in project.train(*SKIP, "--restore")


def test_one_lost_file_is_a_bad_file(project):
    corpus = project.own_corpus()
    lose = project.callback(
        "on_start", f"Path({str(corpus / 'train3.wav')!r}).unlink(missing_ok=True)"
    )
    assert "data.on_error=skip goes on" in project.train(lose, "optim.epochs=1", status=2)
    project.own_corpus()
    assert "Skipped: " in project.train(lose, "optim.epochs=1", "data.on_error=skip", "--restore")
    assert project.epochs()[0]["train"]["utterances"] == 16


@pytest.fixture
def failures(monkeypatch):
    """How many more times each file name fails to open. The file itself does not change."""
    counts, open_path = {}, pathlib.Path.open

    def failing(path, *arguments, **options):
        if counts.get(path.name, 0) > 0:
            counts[path.name] -= 1
            raise OSError(errno.EIO, "Input/output error")
        return open_path(path, *arguments, **options)

    monkeypatch.setattr(pathlib.Path, "open", failing)
    return counts


@pytest.mark.parametrize("cached", ["index", "features"])
def test_no_cache_remembers_a_failure(project, failures, cached):
    project.own_corpus()
    settings = ["data.on_error=skip", "optim.epochs=1"]
    if cached == "features":
        project.train(*settings, run="indexed")
        settings.append("data.cache_features=true")
    failures["train3.wav"] = 999
    project.train(*settings, run="first")
    failures.clear()
    project.train(*settings, run="second")
    assert [project.epochs(run)[0]["train"]["utterances"] for run in ("first", "second")] == [
        16,
        17,
    ]


@pytest.mark.parametrize("setting", ["seed=0", "data.cache_features=true"])
def test_a_read_that_fails_briefly_is_tried_again(project, failures, setting):
    project.own_corpus()
    for run in ("indexing", "training"):
        failures["train3.wav"] = 2
        project.train("optim.epochs=1", setting if run == "training" else "seed=0", run=run)
        assert failures["train3.wav"] == 0 and project.epochs(run)[0]["train"]["utterances"] == 17


def test_a_damaged_feature_cache_is_built_again(project):
    settings = ["data.cache_features=true", f"data.cache_dir={project.folder}/cache"]
    project.train(*settings)
    for path in project.folder.glob("cache/features/*/offsets.npy"):
        path.write_bytes(b"")
    assert "Caching the features" in project.train(*settings, run="again")
    project.assert_same_weights("run", "again")


@pytest.mark.parametrize("blow", ["emptied files", "noise"])
def test_other_ways_to_lose_the_audio_are_outages_too(project, blow):
    corpus = project.own_corpus(in_folders=True)
    noise = [f"data.augment.noise_path={corpus}/test", "data.augment.noise_probability=0.5"]
    folder, action = ("test", "unlink()") if blow == "noise" else ("train", "write_bytes(b'')")
    strike = project.callback(
        "on_epoch_end", f"[path.{action} for path in Path({str(corpus / folder)!r}).iterdir()]"
    )
    assert "audio has gone away" in project.train(*SKIP, *noise, strike, status=1)
    assert len(project.epochs()) == 1
