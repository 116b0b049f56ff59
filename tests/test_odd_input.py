"""Odd input, names and locales give a result or a message, never a traceback or a hang."""

import ast
import json
import os
import shutil
import subprocess
import sys

import pytest

from asr.runs.run import load_config
from tests.helpers import ROOT, read_rows, write_rows, write_text

C_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture
def transcribe(project):
    project.train("optim.epochs=1", "data.num_pieces=7")
    return lambda *words, status=0: project.call(
        "transcribe", "--checkpoint_path", project.folder / "run", *words, status=status
    )


def test_files_may_follow_overrides_and_a_missing_one_costs_only_itself(
    transcribe, corpus, tmp_path
):
    first, second = corpus / "test0.wav", corpus / "test1.wav"
    output = transcribe(first, "--override", "decode.beam_size=4", "seed=1", second)
    assert [line.split("\t")[0] for line in output.splitlines()] == [str(first), str(second)]
    (tmp_path / "empty").mkdir()
    broken = transcribe(first, "nowhere.wav", tmp_path / "empty", second, status=2)
    assert (
        output in broken and "nowhere.wav does not exist" in broken and "holds no audio" in broken
    )


def test_two_recordings_never_share_a_name_in_a_ctm(project, transcribe, corpus, tmp_path):
    paths = [tmp_path / "in" / name for name in ("first/take.wav", "second/take.wav", "other.wav")]
    for path in paths:
        write_text(path.with_suffix(".txt"), "ab")
        shutil.copy(corpus / "test0.wav", path)
    flags = ["--checkpoint_path", project.folder / "run", "--every_word"]
    names = [line.split()[0] for line in project.call("align", *flags, *paths).splitlines()]
    assert names == ["first/take", "second/take", "other"]
    assert "would both be called" in transcribe(paths[0], paths[0], "--format", "ctm", status=2)


def test_a_text_that_is_not_heard_is_forced_and_its_recording_named(project, transcribe, corpus):
    recording = corpus / "test0.wav"
    flags = ["--checkpoint_path", project.folder / "run", recording, "--transcript", "ab"]
    output = project.call("align", *flags)
    assert f"finds almost none of the text in {recording}," in output
    assert project.call("align", *flags, "--every_word") in output


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_damaged_piece_model_is_named(project, transcribe, corpus, share):
    path = project.folder / "run/tokens.model"
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert "tokens.model" in transcribe(corpus / "test0.wav", status=2)


def test_infinite_times_name_their_flag(project):
    flags = ["--checkpoint_path", "run", "a.wav", "--window_seconds", "inf"]
    assert "--window_seconds: must be" in project.call("transcribe", *flags, status=2)
    assert "--timeout: must be" in project.train("--timeout", "inf", ranks=2, status=2)


def test_a_number_may_start_with_its_point(project):
    overrides = ["optim.learning_rate=.5", "data.augment.speeds=[.9,1]", "log.wandb=run.5"]
    config = load_config(project.config, overrides)
    assert (config.optim.learning_rate, config.data.augment.speeds, config.log.wandb) == (
        0.5,
        [0.9, 1],
        "run.5",
    )


def test_half_a_character_is_a_faulty_entry(project):
    with (project.own_corpus() / "train.json").open("a", encoding="ascii") as file:
        file.write(json.dumps({"audio": "train0.wav", "text": "go \ud83d"}))
    assert "train.json, line 18: its text has U+D83D" in project.train(status=2)


def test_a_file_name_that_is_no_text_trains_and_is_reported(project, corpus):
    root, name = project.folder / "folder", os.fsdecode(b"caf\xe9")
    for split in ("train", "validation"):
        write_text(root / split / f"{name}.txt", "ab")
        shutil.copy(corpus / f"{split}0.wav", root / split / f"{name}.wav")
    project.train("data.dataset=folder", f"data.data_path={root}", "log.tensorboard=true")
    assert [row["id"] for row in project.evaluate()[1]] == [name]
    project.call("report", project.folder / "run", "--output", project.folder / "report.html")


@pytest.mark.slow
def test_the_commands_read_and_print_any_script_in_the_c_locale(project):
    corpus = project.own_corpus()
    rows = [
        row | {"text": row["text"].replace("a", "ä")} for row in read_rows(corpus / "train.json")
    ]
    (corpus / rows[0]["audio"]).rename(corpus / os.fsdecode("größe.wav".encode()))
    write_rows(corpus / "train.json", [rows[0] | {"audio": "größe.wav"}, *rows[1:]])

    def command(*words):
        words = [word if isinstance(word, bytes) else os.fsencode(word) for word in words]
        done = subprocess.run(
            [sys.executable, "-m", *words],
            cwd=ROOT,
            env=os.environ | C_LOCALE,
            capture_output=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    run = os.fsencode(project.folder) + "/läuft".encode()
    command("asr.train", "--config", project.config, "--checkpoint_path", run, "--disable_cuda")
    recording = os.fsencode(corpus) + "/größe.wav".encode()
    words = command(
        "asr", "align", "--checkpoint_path", run, recording, "--transcript", "äb".encode()
    ).split()
    assert (words[0], words[4]) == ("größe", "äb")


def test_every_text_file_is_opened_with_its_encoding():
    """ruff's rule sees only the paths whose type it can infer."""
    faults = []
    for folder in ("asr", "datasets", "examples", "tools", "tests"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if (
                    isinstance(node, ast.Call)
                    and _opens_text(node)
                    and "encoding" not in [k.arg for k in node.keywords]
                ):
                    faults.append(f"{path}, line {node.lineno}")
    assert faults == []


def _opens_text(call):
    name = getattr(call.func, "attr", "")
    modes = [getattr(argument, "value", "b") for argument in call.args]
    is_text_mode = not modes or (
        len(modes) == 1 and isinstance(modes[0], str) and "b" not in modes[0]
    )
    opens_a_file = name == "open" and ast.unparse(call.func) != "Run.open"
    return name in ("read_text", "write_text") or (opens_a_file and is_text_mode)


FORKING = """
import multiprocessing, sys, torch, asr
torch.set_num_threads(2)
recognizer = asr.Recognizer.load(sys.argv[1])
def transcribe(path):
    return recognizer.transcribe(path).words
expected = transcribe(sys.argv[2])
with multiprocessing.get_context("fork").Pool(1) as pool:
    found = pool.apply_async(transcribe, sys.argv[2:]).get(120)
assert [word[:3] for word in found] == [word[:3] for word in expected]
"""


@pytest.mark.slow
def test_a_program_that_forks_after_it_has_transcribed_goes_on(project, corpus):
    project.train("optim.epochs=1", "criterion_type=asg")
    command = [sys.executable, "-c", FORKING, project.folder / "run", corpus / "test0.wav"]
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    assert (
        subprocess.run(command, cwd=ROOT, env=environment, timeout=240, check=False).returncode == 0
    )
