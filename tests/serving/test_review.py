"""A review's routes, and what it makes of audits and manifests."""

import io
import shutil

import numpy as np
import pytest
import soundfile

from tests.helpers import contents, read_json, read_rows, write_rows, write_text

httpx = pytest.importorskip("httpx")


@pytest.fixture
def audit(project, learned):
    """An audit of a copy of the test split, whose fourth text is wrong."""
    corpus = shutil.copytree(learned[1], project.folder / "corpus")
    rows = read_rows(corpus / "test.json")
    rows[3]["text"] = "cab cab cab cab"
    write_rows(corpus / "test.json", rows)
    flags = ["--checkpoint_path", learned[0], "--data", corpus / "test.json"]
    assert "--review" in project.call("audit", *flags, "--output", project.folder / "audit.jsonl")
    return project.folder / "audit.jsonl"


def present(answer):
    state = answer.raise_for_status().json()
    return next(item for item in state["items"] if item["number"] == state["number"])


def test_an_audit_is_corrected_from_its_most_suspect_line(project, serving, learned, audit):
    corpus, right = project.folder / "corpus", read_rows(learned[1] / "test.json")[3]["text"]
    before = contents(corpus)
    with (
        serving("--checkpoint_path", learned[0], "--review", audit) as server,
        httpx.Client(base_url=server.url) as client,
    ):
        item = present(client.get("/review"))
        assert (item["id"], item["text"], item["hypothesis"]) == ("test3", "cab cab cab cab", right)
        heard = soundfile.read(io.BytesIO(client.get("/review/0/audio").content))[0]
        np.testing.assert_allclose(heard, soundfile.read(corpus / "test3.wav")[0], atol=1e-4)

        def decide(text, **changes):
            return client.put(
                "/review/0",
                json={"identity": item["identity"], "decision": "accept", "text": text} | changes,
            )

        assert present(decide("cab cab\ncab cab "))["decision"] == "accept"
        assert present(decide("ab 12"))["unknown"] == ["1", "2"]
        assert present(decide(right))["decision"] == "edit"
        assert decide("a", identity="0000000000000001@0-5").status_code == 409
        assert decide("a\0").status_code == decide("a", decision="keep").status_code == 400
        assert {client.get(f"/review/{n}/audio").status_code for n in (-1, 12)} == {404}
        assert present(client.get("/review"))["number"] == 1
    assert len(read_rows(audit.with_suffix(".corrections"))) == 3 and contents(corpus) == before

    setting = f"data.corrections={audit.with_suffix('.corrections')}"
    flags = ["--data", corpus / "test.json"]
    assert project.evaluate(*flags, run=learned[0])[0]["wer"] > 0
    assert project.evaluate(*flags, "--override", setting, run=learned[0])[0]["wer"] == 0


def test_an_audit_without_audio_takes_it_from_the_corpus_and_never_runs_a_command(
    project, serving, learned, audit
):
    rows, witness = read_rows(audit), project.folder / "ran"
    released = ("id", "reference", "hypothesis", "score", "regret", "sparseness", "origin")
    command = {"source": f"touch {witness}", "kind": "command"}
    write_rows(audit, [{key: rows[0][key] for key in released}, rows[1] | {"audio": command}])
    flags = ["--checkpoint_path", learned[0], "--review", audit]
    assert "Give its corpus as --data" in project.call("serve", *flags, "--port", 0, status=2)
    with serving(*flags, "--data", project.folder / "corpus/test.json") as server:
        items = httpx.get(f"{server.url}/review").json()["items"]
        assert [item["identity"] for item in items] == [row["identity"] for row in rows[:2]]
        assert httpx.get(f"{server.url}/review/1/audio").content.startswith(b"fLaC")
    assert not witness.exists()


def test_the_validation_error_is_that_of_the_served_weights(project, serving, learned):
    run = shutil.copytree(learned[0], project.folder / "run")
    corpus = shutil.copytree(learned[1], project.folder / "corpus")

    def shown():
        with serving("--checkpoint_path", run, "--review", corpus / "test.json") as server:
            return httpx.get(f"{server.url}/review").json()["validation"]

    records = [
        record["validation"]
        for record in read_rows(run / "metrics.jsonl")
        if record.get("validation")
    ]
    best = min(records, key=lambda scores: scores["loss"])
    assert (shown()["wer"], shown()["words"]) == (best["wer"], best["words"])
    write_rows(
        corpus / "validation.json",
        [row | {"text": "cc"} for row in read_rows(corpus / "validation.json")],
    )
    flags = ["--override", f"data.data_path={corpus}", "--output", run / "eval/validation"]
    project.call("evaluate", "--checkpoint_path", run, *flags)
    assert shown()["wer"] == read_json(run / "eval/validation/summary.json")["wer"] > best["wer"]
    shutil.rmtree(run / "eval")
    (run / "metrics.jsonl").unlink()
    (run / "best.json").unlink(missing_ok=True)
    assert shown() is None


def test_a_file_that_cannot_be_reviewed_is_named_and_nothing_is_written(project, learned, audit):
    def refusal(path, *more):
        return project.call(
            "serve", "--checkpoint_path", learned[0], "--port", 0, "--review", path, *more, status=2
        )

    before = audit.read_bytes()
    assert "line 1: not a correction" in refusal(audit, "--corrections", audit)
    assert audit.read_bytes() == before
    assert "Give a place that you can write to" in refusal(
        audit, "--corrections", audit.parent / "no/a"
    )
    assert "does not exist" in refusal(project.folder / "typo.json")
    assert "is a folder" in refusal(project.folder)
    assert "is empty" in refusal(write_text(project.folder / "empty.json", ""))
    audit.write_bytes(before + b'{"id": "a"}\n')
    assert 'line 13: its "hypothesis" is missing' in refusal(audit)
    audit.write_bytes(b"# Mine\n" + before)
    assert "line 1: not a line of JSON" in refusal(audit)
    assert not list(project.folder.glob("*.corrections"))
