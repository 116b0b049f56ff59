"""No command replaces its input or a run, nor a person's file unless it is asked to."""

import json
import shutil
import subprocess

import pytest

from asr.curation.labelling import LabelJob
from tests.helpers import contents, read_json, read_rows, tiny_config, write_rows, write_text


@pytest.fixture
def home(project, learned, monkeypatch):
    monkeypatch.chdir(project.folder)
    shutil.copytree(learned[0], "run")
    shutil.copytree(learned[0], "other")
    shutil.copytree(learned[1], "gone")
    shutil.copy(
        "gone/test0.wav", write_text(project.folder / "talks/a.txt", "ab").with_suffix(".wav")
    )
    return project.folder


RUN = "--checkpoint_path run --override data.data_path=gone"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"label talks {RUN} --output talks/a.wav", "an input"),
        (f"label talks {RUN} --hotwords talks/a.txt --output talks/a.txt", "an input"),
        (f"segment talks {RUN} --output talks/a.txt", "an input"),
        (f"label talks {RUN} --output other/metrics.jsonl", "part of the run"),
        (f"align subtitled {RUN} --format srt --output subtitled", "an input"),
        (f"audit {RUN} --output gone/train.json", "an input"),
        (f"audit {RUN} --output link.json", "an input"),
        (f"lm {RUN} --text talks/a.txt --output talks/a.txt", "an input"),
        (f"lm {RUN} --output gone/train.json", "an input"),
        (f"lm {RUN} --output other/lm.arpa", "part of the run"),
        (f"lm {RUN} --output other/model.checkpoint.best", "part of the run"),
        ("wordpieces --config tiny.json --num_pieces 7 --output other", "part of the run"),
        (f"transcribe config.wav {RUN} --format json --output other", "part of the run"),
        (f"evaluate {RUN} --data scored/hypotheses.jsonl --output scored", "an input"),
        ("compare scored scored --output scored/hypotheses.jsonl", "an input"),
        (f"export {RUN} --output other", "holds a run"),
        ("average --checkpoint_path run --output other", "holds a run"),
        ("convert --model any --output other", "holds a run"),
    ],
)
def test_not_even_overwrite_replaces_an_input_or_a_run(project, home, command, cause):
    subtitles = write_text(home / "subtitled/a.srt", "1\n00:00:00,000 --> 00:00:01,000\nab\n")
    for copy in (subtitles.with_suffix(".wav"), "config.wav"):
        shutil.copy("talks/a.wav", copy)
    write_text(home / "scored/hypotheses.jsonl", '{"audio": "../talks/a.wav", "text": "ab"}')
    (home / "link.json").symlink_to(home / "gone/train.json")
    if command.startswith("evaluate"):
        command = command.replace(" --override data.data_path=gone", "")
    before = contents(home)
    assert cause in project.call(*command.split(), "--overwrite", status=2)
    assert contents(home) == before


def test_an_evaluation_replaces_its_own_results_and_no_edited_ones(project, home):
    for _ in range(2):
        project.call("evaluate", *RUN.split())
        project.call("evaluate", *RUN.split(), "--output", "scored")
    assert not list(home.rglob("set-aside")) and len(list(home.glob("run/eval/*"))) == 1
    edited = [
        write_text(home / f / "reference.trn", "mine") for f in ("scored", "run/eval/validation")
    ]
    assert "validation-2" in project.call("evaluate", *RUN.split())
    assert "--overwrite" in project.call("evaluate", *RUN.split(), "--output", "scored", status=2)
    assert [path.read_bytes() for path in edited] == [b"mine"] * 2
    project.call("evaluate", *RUN.split(), "--output", "scored", "--overwrite")
    assert edited[0].read_bytes() != b"mine"


def test_a_report_replaces_only_a_report_that_nobody_edited(project, home):
    pytest.importorskip("matplotlib")
    for _ in range(2):
        project.call("report", "run", "--no_audio")
    page = home / "report.html"
    page.write_bytes(edited := page.read_bytes().replace(b"<h1>asr", b"<h1>My"))
    assert "--overwrite" in project.call("report", "run", status=2) and page.read_bytes() == edited


def test_a_job_that_continues_replaces_only_its_own_whole_manifest(project, home):
    def label(folder, *words, status):
        flags = ["--checkpoint_path", "run", "--output", "out.json", "--min_score", 0]
        return project.call("label", folder, *flags, *words, status=status)

    for number in range(6):
        shutil.copy(f"gone/test{number}.wav", "talks")
    write_text(home / "talks/broken.wav", "no audio")
    assert "broken.wav" in label("talks", status=2)
    rows, written = read_rows(home / "out.json"), (home / "out.json").read_bytes()
    assert rows and "--overwrite" in label("gone", status=2)  # Those recordings would be lost.
    (home / "talks/broken.wav").unlink()
    write_rows(home / "out.json", [row | {"checked": True} for row in rows])
    assert "--overwrite" in label("talks", status=2) and read_rows(home / "out.json")[0]["checked"]
    (home / "out.json").write_bytes(written)
    assert "Continuing" in label("talks", status=0)


def test_a_manifest_that_appears_while_a_job_runs_is_left_alone(project, home, monkeypatch):
    monkeypatch.setattr(LabelJob, "check", lambda *_: write_text(home / "out.json", "mine"))
    flags = ["talks", "--checkpoint_path", "run", "--output", "out.json"]
    assert "has changed while" in project.call("label", *flags, status=2)
    assert (home / "out.json").read_bytes() == b"mine"


@pytest.mark.parametrize("change", ["language model", "precision"])
def test_a_job_that_continues_notices_a_changed_input(project, home, change):
    write_text(home / "talks/broken.wav", "no audio")
    shutil.copy("run/lm.arpa", "my.arpa")
    flags = ["talks", "--checkpoint_path", "run", "--output", "out.json", "--lm", "my.arpa"]
    project.call("label", *flags, status=2)
    if change == "precision":
        flags += ["--precision", "bf16"]
    else:
        project.call("lm", *RUN.split(), "--order", 3, "--output", "my.arpa", "--overwrite")
    assert f"done with other {change}" in project.call("label", *flags, status=2)


def test_a_config_in_the_run_folder_stays_the_users(project, corpus):
    project.config = write_text(project.folder / "run/config.json", json.dumps(tiny_config(corpus)))
    written = project.config.read_bytes()
    project.train("optim.epochs=1", "data.num_samples=3")
    project.train("--restore", "data.num_samples=4")
    assert project.config.read_bytes() == written
    assert project.evaluate()[0]["utterances"] == 4


def test_a_new_run_replaces_a_persons_file_only_when_asked(project):
    tokens = write_text(project.folder / "run/tokens.txt", "mine")
    assert "--overwrite" in project.train(status=2) and tokens.read_bytes() == b"mine"
    project.train("--overwrite", "optim.epochs=1")
    assert [p.read_bytes() for p in tokens.parent.glob("set-aside/*/tokens.txt")] == [b"mine"]


def test_provenance_holds_the_code_that_the_run_used_and_no_other_file(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for name in (".env", "unused.py"):
        write_text(project.folder / name, "TOKEN = None\n")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *words], check=True)
    for name in (".env", "unused.py", "canary.txt"):
        write_text(project.folder / name, "TOKEN = 'canary'\n")
    helper = write_text(
        project.folder / "counting.py", "def count(texts):\n    return len(texts)\n"
    )
    source = "from .counting import count\n\ndef size(said, heard):\n    return count(said)\n"
    metric = write_text(project.folder / "measures.py", source)
    project.train("optim.epochs=1", 'evaluation.metrics={"size":"measures.py:size"}')
    (start,) = read_json(project.folder / "run/provenance.json")["starts"]
    assert start["code"] == {str(p): p.read_text(encoding="utf-8") for p in (helper, metric)}
    assert "canary" not in json.dumps(start["git"][0]) + json.dumps(start | {"git": None})


@pytest.mark.parametrize("part", ["own", "mixed"])
def test_a_corpus_that_has_lost_most_of_itself_is_an_outage(project, corpus, part):
    folder = project.folder / "speakers"
    for number, row in enumerate(read_rows(corpus / "train.json")[:8]):
        path = write_text(folder / f"train/s{number // 2}/{number}.txt", row["text"])
        shutil.copy(corpus / row["audio"], path.with_suffix(".wav"))
    shutil.copy(corpus / "test0.wav", write_text(folder / "dev/a.txt", "a").with_suffix(".wav"))
    keys = {"dataset": "auto", "data_path": str(folder)}
    settings = [f"data.{key}={value}" for key, value in keys.items()]
    settings = settings if part == "own" else [f"data.mix={json.dumps([keys])}"]
    project.train(*settings, "optim.epochs=1")
    for speaker in ("s1", "s2", "s3"):
        shutil.move(folder / "train" / speaker, project.folder / speaker)
    assert "shrunk from 8 to 2" in project.train(*settings, "--restore", status=1)
    shutil.move(project.folder / "s1", folder / "train/s1")
    project.train(*settings, "--restore")
