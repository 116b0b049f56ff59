"""The commands as a user meets them, on one rank."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch

from tests.helpers import ROOT, code_blocks, read_rows, write_rows

NUMBER = r"\d+\.\d{3}"
SCORES = f"Loss {NUMBER}, CER {NUMBER}, WER {NUMBER}"
TIMERS = [
    "ds_fetch",
    "model_fwd",
    "crit_fwd",
    "bwd",
    "optim",
    "metrics",
    "train_total",
    "test_total",
]


@pytest.fixture
def root(tmp_path, corpus):
    return shutil.copytree(corpus, tmp_path / "corpus")


def edit(path, number, **changes):
    rows = read_rows(path)
    rows[number] |= changes
    write_rows(path, rows)


def evaluate(project, *words, run="run", split="test"):
    folder = project.folder / run
    project.call(
        "evaluate", "--checkpoint_path", folder, "--disable_cuda", "--split", split, *words
    )
    output = folder / "eval" / split
    return json.loads((output / "summary.json").read_text(encoding="utf-8")), read_rows(
        output / "hypotheses.jsonl"
    )


def test_the_log_lines_and_records_are_the_documented_ones(project):
    output = project.train()
    for text in (output, (project.folder / "run/train.log").read_text(encoding="utf-8")):
        for pattern in [
            r"Training tds model with [\d,]+ parameters\.",
            r"Epoch 2 started\. ",
            rf"Epoch 2 complete\. nUpdates 10, {SCORES}, Time {NUMBER} \(s\), LR 0\.010",
            rf"Validation Set: {SCORES}, Best Loss {NUMBER}, Best CER {NUMBER}, Best WER {NUMBER}",
            "Timing Info: " + ", ".join(rf"{name} : \d+\.\d\dms" for name in TIMERS),
        ]:
            assert re.search(f"^{pattern}$", text, re.MULTILINE), pattern
    last = project.epochs()[-1]
    assert list(last["timing_ms"]) == TIMERS and last["audio_seconds_per_second"] > 0
    assert (last["train"]["utterances"], last["validation"]["utterances"]) == (17, 5)


@pytest.mark.parametrize(
    ("asked", "shown"), [("null", [1, 3]), ("true", [1, 2, 3, 4]), ("false", [])]
)
def test_the_timing_table_shows_when_it_is_news_and_the_log_file_has_all(project, asked, shown):
    slow = project.module("time.sleep(0.03)")
    slower = project.callback(
        "after_step", "__import__('time').sleep(0.3 * (trainer.progress.epoch > 1))"
    )
    settings = ["optim.epochs=4", "optim.learning_rate=2e-4", "data.num_samples=8"]
    output = project.train(slow, slower, *settings, f"log.timing_table={asked}")
    epochs = output.split("started. ")[1:]
    assert [number for number, text in enumerate(epochs, 1) if "Bottleneck" in text] == shown
    assert re.search(r"^Learning rate 0.0001, [\d,]+ s of audio a second", epochs[1], re.MULTILINE)
    assert "left" in epochs[2] and "left" not in epochs[3] and "rate 2.5e-05" in epochs[3]
    assert 2 in shown or len(epochs[1].splitlines()) == 6
    assert (project.folder / "run/train.log").read_text(encoding="utf-8").count("Bottleneck") == 4


@pytest.mark.parametrize("criterion", ["ctc", "asg"])
def test_it_learns_and_keeps_the_weights_with_the_best_cer(project, criterion):
    settings = [
        "optim.epochs=30",
        "optim.step_size=20",
        "optim.learning_rate=0.1",
        "model.kernel_size=5",
    ]
    masks = [
        "data.augment.time_masks=0",
        "data.augment.frequency_masks=0",
        "data.cache_features=true",
    ]
    project.train(f"criterion_type={criterion}", *settings, *masks)
    rates = [epoch["validation"]["cer"] for epoch in project.epochs()]
    assert min(rates) < 20 < project.epochs()[0]["train"]["cer"]
    assert evaluate(project, split="validation")[0]["cer"] == min(rates)
    last, rows = evaluate(project, "--load_last", split="validation")
    assert last["loss"] == pytest.approx(project.epochs()[-1]["validation"]["loss"])
    assert [row["id"] for row in rows] == [f"validation{n}" for n in range(5)]


@pytest.mark.parametrize(
    "model",
    [
        'model={"depth":2,"tds_groups":[{"channels":2,"num_blocks":1,"stride":[2,2]}],'
        '"kernel_size":[3,3],"dropout":0.1}',
        'model={"cell_type":"gru","hidden_size":8,"num_layers":1}',
    ],
)
def test_the_other_models_train(project, model):
    project.train(f"model_type={'tds2d' if 'depth' in model else 'rnn'}", model, "optim.epochs=3")
    assert project.epochs()[-1]["train"]["loss"] < project.epochs()[0]["train"]["loss"]


@pytest.mark.parametrize("name", ["tds", "tds2d", "rnn"])
def test_gtn_applications_checkpoints_restore(project, shared, name):
    folder = shutil.copytree(
        shared / "reference" / name, project.folder / "run", copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    before, project.config = project.weights(), shared / "reference" / name / "config.json"
    settings = [f"data.data_path={shared / 'an4'}", "data.num_samples=4", "optim.learning_rate=0"]
    output = project.train("--restore", "--last_epoch", 2, *settings)
    assert "schedule set to epoch 2" in output and [e["epoch"] for e in project.epochs()] == [3]
    torch.testing.assert_close(project.weights(), before, rtol=0, atol=0)
    assert (folder / "set-aside/imported-1/model.checkpoint.best").exists()


def test_word_pieces_train_and_the_run_folder_needs_no_other_file(project):
    pieces = project.folder / "pieces"
    command = ["wordpieces", "--config", project.config, "--output", pieces, "--num_pieces"]
    assert "Lower --num_pieces" in project.call(*command, 500, status=2)
    project.call(*command, 7)
    assert "--overwrite" in project.call(*command, 7, status=2)
    assert len((pieces / "tokens.txt").read_text(encoding="utf-8").split()) == 7
    project.train(f"data.tokens={pieces}/tokens.txt", f"data.lexicon={pieces}/lexicon.txt")
    project.train(f"data.tokens={pieces}/tokens.model", "data.subword_sampling=0.2", run="sampled")
    shutil.rmtree(pieces)
    (project.folder / "run").rename(project.folder / "moved")
    references = [
        [row["reference"] for row in evaluate(project, run=r)[1]] for r in ("moved", "sampled")
    ]
    assert references[0] == references[1] and "▁" not in "".join(references[0])


def test_wrong_input_gets_a_short_message_before_anything_is_written(project, root):
    def message(*settings):
        output = project.train(f"data.data_path={root}", *settings, status=2)
        assert len(output.splitlines()) <= 3 and not (project.folder / "run").exists()
        return output

    assert "Unknown dataset manifets. Did you mean manifest?" in message("data.dataset=manifets")
    assert "No training target fits" in message("model.tds_groups.0.stride=64")
    (root / "tokens").write_text("a\nb\n▁\n", encoding="utf-8")
    assert re.search(r"train\.json, line \d+: 'c' is not in", message(f"data.tokens={root}/tokens"))
    (root / "validation2.wav").unlink()
    assert re.search(r"validation\.json, line 3: .*validation2\.wav does not exist", message())
    (root / "train.json").write_text(
        (root / "train.json").read_text(encoding="utf-8").replace('3.wav"', "3.wav"),
        encoding="utf-8",
    )
    assert "train.json, line 4: not valid JSON" in message()


def test_a_target_that_is_too_long_is_named_and_changes_no_gradient(project, root):
    settings = [f"data.data_path={root}", "optim.batch_size=17", "model.dropout=0"]
    edit(root / "train.json", 16, text="abc " * 50)
    output = project.train(*settings)
    assert re.search("1 training targets were too long .*: train16", output)
    assert [epoch["train"]["too_long"] for epoch in project.epochs()] == [1, 1]
    write_rows(root / "train.json", read_rows(root / "train.json")[:16])
    project.train(*settings, run="without")
    project.assert_same_weights("run", "without", 1e-5)


def test_unseen_characters_count_as_errors_and_text_is_normalised_alike(project, root):
    edit(root / "test.json", 0, text="AB, zzz!")
    settings = [
        f"data.data_path={root}",
        "data.text.fold_case=true",
        "data.text.remove_punctuation=true",
    ]
    project.train(*settings)
    summary, rows = evaluate(project)
    assert rows[0]["reference"] == "ab zzz" and summary["character_errors"] >= 3
    assert summary["characters"] == sum(len(row["reference"]) for row in rows)


@pytest.mark.parametrize("ranks", [1, 2])
def test_skipped_audio_is_listed_and_evaluation_counts_it_as_wrong(project, root, ranks):
    soundfile.write(root / "train1.wav", np.full(8000, np.nan), 16000, "FLOAT")
    settings = [f"data.data_path={root}", "optim.batch_size=2", f"data.num_workers={ranks - 1}"]
    output = project.train(*settings, status=2, run="stopped", ranks=ranks)
    assert output.count("train1.wav holds NaN") == 1

    (root / "train2.wav").unlink()
    (root / "validation0.wav").unlink()
    output = project.train(*settings, "data.on_error=skip", ranks=ranks)
    assert all(name in output for name in ("train1.wav", "train2.wav", "validation0.wav"))
    train, validation = (project.epochs()[-1][key] for key in ("train", "validation"))
    assert (train["utterances"], train["unreadable"]) == (15, 1)
    assert (validation["utterances"], validation["unreadable"]) == (5, 1)
    assert evaluate(project, split="validation")[1][0]["hypothesis"] == ""


def test_duration_limits_apply_to_training_alone(project, corpus):
    kept = sum(0.4 <= soundfile.info(path).duration <= 1 for path in corpus.glob("train*.wav"))
    output = project.train("data.min_duration=0.4", "data.max_duration=1")
    assert f"leave out {17 - kept} training utterances" in output
    last = project.epochs()[-1]
    assert (last["train"]["utterances"], last["validation"]["utterances"]) == (kept, 5)


def test_a_users_module_imports_its_siblings_and_survives_ranks_and_workers(project, monkeypatch):
    project.module("features = features + sibling.draw()")
    local = project.folder / "datasets"
    local.mkdir()
    (local / "sibling.py").write_text(
        "import random\ndef draw(): return random.random()\n", encoding="utf-8"
    )
    (local / "mine.py").write_text(
        "import sibling\n" + (project.folder / "mine.py").read_text(encoding="utf-8"),
        encoding="utf-8",
    )
    (local / "manifest.py").write_text("class Dataset: pass\n", encoding="utf-8")
    monkeypatch.chdir(project.folder)
    project.train("data.dataset=mine", "model.dropout=0", run="one")
    project.train("data.dataset=mine", "model.dropout=0", "data.num_workers=1", ranks=2)
    project.assert_same_weights("run", "one", 1e-4)
    assert evaluate(project)[0]["utterances"] == 4
    assert "the bundled manifest module is used" in project.train(run="bundled")


def test_a_module_whose_targets_would_not_mean_its_tokens_is_refused(project):
    (project.folder / "tokens").write_text("▁\na\nb\nc\n", encoding="utf-8")
    settings = [project.module("pass"), f"data.tokens={project.folder}/tokens"]
    assert "Add data.lexicon" in project.train(*settings, status=2)
    (project.folder / "tokens").write_text("a\nb\nc\n▁\nd\n", encoding="utf-8")
    project.train(*settings)


def test_the_librarys_documented_example_runs():
    example = {}
    exec(code_blocks("library.md")[0], example)
    assert len(example["tokens"]) == 2 and example["criterion"].transitions.grad.any()


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_the_log_file_does_not(project):
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "asr.train",
        *project.flags(project.module("time.sleep(0.03)")),
    ]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, cwd=ROOT, stderr=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError):  # The terminal closes with the process.
            while True:
                screen += os.read(ours, 4096)
    assert process.returncode == 0
    assert re.search(rb"Epoch 1/2.*loss \d.* s of audio/s .*left", screen)
    assert "\x1b" not in (project.folder / "run/train.log").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_wheel_trains_a_bundled_recipe_from_another_folder(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    assert {path.name for path in (tmp_path / "site").iterdir() if "-info" not in path.name} == {
        "asr"
    }
    assert (tmp_path / "site/asr/serving/page/index.html").is_file()
    script = "import asr.__main__ as m; assert '/site/' in m.__file__; m.main()"
    command = [sys.executable, "-c", script, "train", "--config", "digits", "--disable_cuda"]
    command += ["--override", "optim.epochs=1", "data.num_samples=32"]
    # This copy compiles its kernels anew, and need not make them fast.
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "NUMBA_OPT": "0"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert read_rows(tmp_path / "runs/digits/metrics.jsonl")[0]["train"]["utterances"] == 32
    manifests = (
        read_rows(tmp_path / f"data/digits/{name}.json") for name in ("train", "validation")
    )
    assert not set.intersection(*({row["speaker"] for row in rows} for rows in manifests))
