"""Scoring data other than the run's own."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, contents, read_json, read_rows, write_rows, write_text


@pytest.fixture
def run(project):
    corpus = project.own_corpus()
    project.train("optim.epochs=1", "data.num_samples=3")
    project.call("evaluate", "--checkpoint_path", project.folder / "run")
    shutil.rmtree(corpus)
    return project.folder / "run"


def as_folder(corpus, target, splits=("train",), subfolders=False):
    for split in splits:
        for row in read_rows(corpus / f"{split}.json"):
            path = target / (split if subfolders else "") / row["audio"]
            write_text(path.with_suffix(".txt"), row["text"])
            shutil.copy(corpus / row["audio"], path)
    return target


def test_data_scores_all_of_a_corpus_in_any_layout(project, run, corpus, tmp_path):
    rows = [row | {"audio": str(corpus / row["audio"])} for row in read_rows(corpus / "test.json")]
    write_text(
        tmp_path / "kaldi/test/wav.scp", "".join(f"u{n} {r['audio']}\n" for n, r in enumerate(rows))
    )
    write_text(
        tmp_path / "kaldi/test/text", "".join(f"u{n} {r['text']}\n" for n, r in enumerate(rows))
    )
    for folder, names in [("lists", ["monday", "tuesday"]), ("tests", ["test", "test-noisy"])]:
        (tmp_path / folder).mkdir()
        write_rows(tmp_path / folder / f"{names[0]}.json", rows[:3])
        write_rows(tmp_path / folder / f"{names[1]}.json", rows[2:])
    before = contents(run)
    for path, size in [
        (as_folder(corpus, tmp_path / "flat"), 17),
        (as_folder(corpus, tmp_path / "parted", ["validation", "test"], subfolders=True), 9),
        (corpus, 26),
        (corpus / "test.json", 4),
        *((tmp_path / name, 4) for name in ("kaldi", "lists", "tests")),
    ]:
        summary, scored = project.evaluate("--data", path)
        assert summary["utterances"] == len({row["id"] for row in scored}) == size, path
        assert summary["data"]["path"] == str(path)
    assert project.evaluate("--data", corpus, "--split", "test")[0]["utterances"] == 4
    assert contents(run) == before


def test_messages_about_other_data_name_it_in_words(project, run, corpus, tmp_path):
    row = read_rows(corpus / "test.json")[0]
    rows = [row | {"audio": str(corpus / row["audio"]), "text": "\u0436"}]
    write_rows(tmp_path / "monday.json", rows)
    output = project.call("evaluate", "--checkpoint_path", run, "--data", tmp_path / "monday.json")
    assert "The given split has characters that the tokens lack" in output


def test_other_data_never_replaces_a_splits_results(project, run, corpus, tmp_path):
    new, before = as_folder(corpus, tmp_path / "new"), contents(run / "eval/validation")
    assert read_json(run / "eval/validation/summary.json")["data"]["path"] == str(
        tmp_path / "corpus"
    )
    flags = ["--checkpoint_path", run, "--override", "data.dataset=auto", f"data.data_path={new}"]
    assert "--data" in project.call("evaluate", *flags)
    assert "--data" in project.call("evaluate", *flags, "--split", "test", status=2)
    project.call("evaluate", "--checkpoint_path", run, "--data", new)
    assert contents(run / "eval/validation") == before and len(list(run.glob("eval/*-new-*"))) == 2
    flags = ["--checkpoint_path", run, "--data", new, "--split", "validation"]
    output = project.call("evaluate", *flags)
    assert "held out" in output and "give it as --data" not in output


def test_a_validation_list_needs_no_training_list(project, run, corpus, tmp_path):
    alone = shutil.copytree(corpus, tmp_path / "alone")
    (alone / "train.json").unlink()
    overrides = [f"data.data_path={alone}", "data.num_samples=null"]
    assert project.evaluate("--override", *overrides)[0]["utterances"] == 5


def test_two_recordings_with_one_id_get_two_names(project, run, corpus, tmp_path):
    rows = [{"audio": str(corpus / f"test{n}.wav"), "text": "ab", "id": "x"} for n in range(2)]
    write_rows(tmp_path / "twins.json", rows)
    assert [row["id"] for row in project.evaluate("--data", tmp_path / "twins.json")[1]] == [
        "x",
        "x#2",
    ]


@pytest.mark.slow
def test_a_read_only_run_is_scored_into_another_folder(run, corpus, tmp_path):
    # Root may write anywhere, until it gives up that capability.
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    if unprivileged and (
        not shutil.which("setpriv")
        or subprocess.run([*unprivileged, "true"], check=False).returncode
    ):
        pytest.skip("root cannot give up its right to write here")
    for path in [run, *run.rglob("*")]:
        path.chmod(0o555)
    command = [
        *unprivileged,
        sys.executable,
        "-m",
        "asr.evaluate",
        "--checkpoint_path",
        run,
        "--data",
        corpus,
    ]
    refused = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    assert refused.returncode == 2 and b"--output" in refused.stderr
    subprocess.run([*command, "--output", tmp_path / "out"], cwd=ROOT, check=True)
    assert read_json(tmp_path / "out/summary.json")["utterances"] == 26
