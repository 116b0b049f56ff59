import csv
import json
import signal
import statistics
import subprocess
import sys

import pytest

from asr.data.dataset import Data
from asr.runs.run import load_config
from asr.sweeps.grid import make_trials
from asr.sweeps.results import as_csv
from tests.helpers import ROOT, read_rows, wait_until, write_corpus, write_rows


def table(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


@pytest.mark.slow
def test_a_sweep_survives_a_failed_run_and_an_interruption(project):
    out = project.folder / "sweep"
    flags = ["--config", project.config, "--output", out, "--disable_cuda", "--seeds", 0, 1]
    flags += [
        "--grid",
        "data.num_features=8",
        "optim.freeze=[],nothing",
        "--override",
        "optim.epochs=12",
    ]
    command = [sys.executable, "-m", "asr.sweep", *map(str, flags)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        wait_until(
            lambda: any(
                "Epoch 1 st" in p.read_text(encoding="utf-8") for p in out.glob("*/train.log")
            )
        )
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM
    assert [row["status"] for row in table(out / "results.csv")][1:] == ["waiting"] * 3

    output = project.call("sweep", *flags, "--final", status=1)
    runs = table(out / "results.csv")
    assert [row["status"] for row in runs] == ["done", "done", "failed", "failed"]
    assert "nothing matches no parameter" in output
    best = [
        min(e["validation"]["cer"] for e in project.epochs(f"sweep/{row['run']}"))
        for row in runs[:2]
    ]
    winner, loser = table(out / "summary.csv")
    assert float(winner["cer_mean"]) == pytest.approx(statistics.mean(best))
    assert float(winner["cer_std"]) == pytest.approx(statistics.stdev(best))
    assert (winner["runs"], loser["runs"]) == ("2", "0")
    (final,) = out.glob("final*")
    assert project.epochs(final)[0]["train"]["utterances"] == 17 + 5
    assert project.weights(final, ".best")["model.linear.bias"].equal(
        project.weights(final)["model.linear.bias"]
    )

    assert "other settings (optim.epochs)" in project.call(
        "sweep", *flags, "optim.epochs=3", status=2
    )


def test_folds_part_the_speakers_and_cover_the_corpus(project):
    corpus = write_corpus(project.folder / "corpus")
    for path in corpus.glob("*.json"):
        write_rows(
            path, [r | {"speaker": f"{path.stem}{n % 4}"} for n, r in enumerate(read_rows(path))]
        )
    held = []
    for trial in make_trials([], [], 3):
        config = load_config(project.config, [f"data.data_path={corpus}", *trial.overrides])
        splits = Data(config.data, trial.fold).splits
        train, validation = (list(splits.usable(name)) for name in ("train", "validation"))
        assert len(train) + len(validation) == 22 and 5 <= len(validation) <= 10
        assert not {utterance.speaker for utterance in train} & {
            utterance.speaker for utterance in validation
        }
        held += [utterance.id for utterance in validation]
    assert len(held) == len(set(held)) == 22


def test_a_mistake_in_any_trial_shows_before_the_first_one_trains(project):
    flags = ["--config", project.config, "--output", project.folder / "sweep"]
    assert "model.dropout" in project.call("sweep", *flags, "--grid", "model.dropout=0,2", status=2)
    assert not (project.folder / "sweep").exists()


def test_grid_values_may_be_json_and_folders_stay_inside_the_sweep():
    trials = make_trials(['a=[1,2],{"b":[3,4]},../x,1e-3,"p,q",5x'], [], None)
    assert [trial.settings["a"] for trial in trials] == [
        "[1,2]",
        '{"b":[3,4]}',
        "../x",
        "1e-3",
        '"p,q"',
        "5x",
    ]
    assert len({trial.name for trial in trials}) == 6 and "/" not in json.dumps(
        [t.name for t in trials]
    )


def test_a_cell_that_starts_like_a_formula_stays_text():
    values = ["=1+1", "+A1", "-2+3", "@SUM(1)", "\t=1", "-0.5", -3, 'a,"b"']
    (row,) = csv.DictReader(as_csv([dict(enumerate(values))]).splitlines())
    assert list(row.values()) == [*(f"'{value}" for value in values[:5]), "-0.5", "-3", 'a,"b"']
