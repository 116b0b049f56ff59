"""Scores without case and punctuation: their rules, when they lead, and other systems' files."""

import json
import random
import shutil

import pytest

from asr.config import Config
from asr.runs.progress import Progress
from asr.text import normalised
from asr.text.mistakes import right_words
from asr.text.normalised import alphabet_of, differ_in_style, normaliser_for
from tests.helpers import read_json, read_rows, tiny_config, write_rows, write_text


@pytest.mark.parametrize(
    ("language", "written", "plain"),
    [
        ("cs", "„Co je to?“ — Loď, LC-10…", "co je to loď lc 10"),
        (None, "It’s [noise] SEVEN.", "it's seven"),
        ("tr", "ILIK İş", "ılık iş"),
        ("hi", "नमस्ते, दुनिया।", "नमस्ते दुनिया"),
        ("en-GB", "Mr. Brown won’t pay twenty-five dollars, um.", "mister brown will not pay $25"),
    ],
)
def test_each_language_loses_its_case_and_punctuation_and_keeps_its_letters(
    language, written, plain
):
    if language == "en-GB":
        pytest.importorskip("transformers")
    assert normaliser_for(language).apply(written) == plain


def test_english_without_transformers_says_that_it_has_the_plain_rules(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    assert normaliser_for.__wrapped__("en").rules == "plain"


@pytest.mark.parametrize("seed", range(5))
def test_case_and_marks_alone_are_never_normalised_errors(seed):
    rng = random.Random(seed)
    words = rng.choices(["žluť", "kůň", "don't", "a", "мир"], k=30)
    styled = [
        rng.choice([str.upper, str.title, str])(w) + rng.choice(["", ",", "?!", " –"])
        for w in words
    ]
    scores = normalised.normalised_scores([(" ".join(styled), " ".join(words))], None, True)
    assert (scores["words"], scores["word_errors"], scores["character_errors"]) == (30, 0, 0)


@pytest.mark.parametrize(
    ("first", "second", "differ"),
    [
        (["HE SAID SO"], ["He said so."], True),
        (["he said so"], ["he said, so"], True),
        (["He said so."], ["She left!"], False),
        (["it's well-known"], ["it is"], False),
        (["A <unk> [noise]"], alphabet_of(["<s>", "A", "B", "'"]), False),
        (["he said"] * 999 + ["I."], ["he said"], False),
        (["He said."], ["", ""], False),
        (["天地。"], ["天地"], True),
    ],
)
def test_styles_differ_only_altogether(first, second, differ):
    assert differ_in_style(first, second) == differ == differ_in_style(second, first)


@pytest.mark.parametrize("leads", [False, True])
def test_the_score_that_leads_chooses_the_best_weights(leads):
    config, progress = Config.model_validate(tiny_config("corpus")), Progress()
    improved = []
    for written, hypothesis in [(50.0, "a b"), (20.0, "a")]:
        part = normalised.normalised_scores([("a b", hypothesis)], None, leads)
        scores = {"loss": 1.0, "cer": written, "wer": written, "normalised": part}
        improved.append(progress.note_validation(scores, config))
    assert improved == [True, not leads]


def test_an_evaluation_in_another_style_leads_with_the_normalised_score(project, learned):
    run, corpus = learned
    rows = [row | {"audio": str(corpus / row["audio"])} for row in read_rows(corpus / "test.json")]
    summaries = []
    for name, style in [("plain", str), ("styled", lambda text: f"{text.title()}.")]:
        write_rows(
            path := project.folder / f"{name}.json", [r | {"text": style(r["text"])} for r in rows]
        )
        flags = ["--data", path, "--output", project.folder / name]
        output = project.call("evaluate", "--checkpoint_path", run, *flags)
        summaries.append(read_json(project.folder / name / "summary.json"))
    plain, styled = summaries
    assert (plain["normalised"]["is_headline"], styled["normalised"]["is_headline"]) == (
        False,
        True,
    )
    assert styled["wer"] >= 100 and styled["normalised"]["wer"] == plain["wer"] < 50
    assert read_json(project.folder / "styled/analysis.json")["wer"] == plain["wer"]
    assert (
        "Without case and punctuation" in output and len(plain["normalised"]["wer_interval"]) == 2
    )
    folders = project.folder / "plain", project.folder / "styled"
    assert "0 better and 0 worse" in project.call("compare", *folders)
    assert "different references" in project.call("compare", *folders, "--as_written", status=2)


def test_confidences_and_hotwords_are_judged_alike_in_any_style(project, learned):
    run, corpus = shutil.copytree(learned[0], project.folder / "copy"), learned[1]
    hotwords, summaries = write_text(project.folder / "hotwords.txt", "ab\n"), []
    for name, style in [("plain", str), ("styled", lambda text: f"{text.upper()}.")]:
        data = shutil.copytree(corpus, project.folder / name)
        rows = read_rows(path := data / "validation.json")
        rows[0]["text"] = "ba"  # A calibration needs some wrong words.
        write_rows(path, [row | {"text": style(row["text"])} for row in rows])
        flags = ["--data", data, "--split", "validation", "--output", data / "out", "--calibrate"]
        project.call("evaluate", "--checkpoint_path", run, *flags, "--hotwords", hotwords)
        summaries.append(read_json(data / "out/summary.json"))
    plain, styled = summaries
    assert styled["wer"] >= 100 and 0 < plain["confidence"]["wrong"] < plain["confidence"]["words"]
    assert styled["confidence"] == plain["confidence"]
    assert styled["hotwords"] == plain["hotwords"] and plain["hotwords"]["listed_words"]


def test_a_word_that_normalising_cuts_is_right_only_as_a_whole():
    apply = normaliser_for("en").apply
    verdicts = right_words("MISTER LEE IS WELL KNOWN", "Mr. Leigh — is well-known.", apply)
    assert verdicts == [True, False, True, True, True]
    assert right_words("WELL KNOWN", "Well-grown", apply) == [False]


THEIRS = {"u0": "Seven, cats!", "u1": "", "u2": "7 DOGS"}
FORMS = {
    "kaldi.txt": "".join(f"{name} {text}\r\n" for name, text in THEIRS.items()),
    "ours.tsv": "".join(f"clips/{name}.wav\t{text}\n" for name, text in THEIRS.items()),
    "sclite.trn": "".join(f"{text} (all-{name})\n" for name, text in THEIRS.items()),
    "sheet.csv": "\ufeffFile;Text\n" + "".join(f"C:\\a\\{n}.WAV;{t}\n" for n, t in THEIRS.items()),
    "nemo.json": "".join(
        json.dumps({"audio_filepath": f"/a/{name}.flac", "text": "no", "pred_text": text}) + "\n"
        for name, text in THEIRS.items()
    ),
}


@pytest.fixture
def ours(project):
    rows = [{"id": name, "reference": "seven cats", "hypothesis": "seven cats"} for name in THEIRS]
    write_rows(write_text(project.folder / "ours/hypotheses.jsonl", ""), rows)
    return project.folder / "ours"


@pytest.mark.parametrize("form", [*FORMS, "folder"])
def test_another_systems_transcripts_are_normalised_as_ours_are(project, ours, form):
    theirs, output = project.folder / form, project.folder / "out.json"
    for name, text in (
        [(f"{form}/{n}.txt", t) for n, t in THEIRS.items()]
        if form == "folder"
        else [(form, FORMS[form])]
    ):
        write_text(project.folder / name, text)
    project.call("compare", theirs, ours, "--output", output)
    assert [read_json(output)["wer"][side] for side in ("first", "second")] == [400 / 6, 0]
    pytest.importorskip("transformers")
    assert "rules for English" in project.call(
        "compare", ours, theirs, "--language", "en", "--output", output, "--overwrite"
    )
    assert read_json(output)["wer"]["second"] == 50


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("u0 a\nu1 b\nx c\n", "no transcript for u2. It has x"),
        ("u0 a\nu1 b\nu2 c\nu1.wav d\n", "line 4: u1 has a transcript already"),
        ('{"id": "u0", "words": "a"}\n', "line 1: it needs an `id`"),
        ("", "no transcript for u0"),
        ("id\nu0\nu1\nu2\n", "has ids, but no text"),
        ('{"id": "u0", "text": "a"}\n{"id": "u1", "text": "b",}\n', "line 2: not "),
    ],
)
def test_faulty_transcripts_of_another_system_are_named(project, ours, content, message):
    theirs = write_text(project.folder / "theirs.txt", content)
    assert message in project.call("compare", ours, theirs, status=2)
    assert "Neither" in project.call("compare", theirs, theirs, status=2)
