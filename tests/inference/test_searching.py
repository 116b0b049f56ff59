"""Hotwords, tuning and calibration, with a model that has learned the tones."""

import json
import shutil

import pytest
import torch

import asr
from tests.helpers import read_json, read_rows, write_rows, write_text


@pytest.fixture
def run(project, learned):
    return shutil.copytree(learned[0], project.folder / "run")


@pytest.fixture
def misheard(project, learned):
    """The overrides for a corpus whose texts say `cab` where its audio says `ab`."""
    corpus = shutil.copytree(learned[1], project.folder / "corpus")
    for path in corpus.glob("*.json"):
        rows = read_rows(path)
        texts = (" ".join("cab" if w == "ab" else w for w in row["text"].split()) for row in rows)
        write_rows(path, [row | {"text": text} for row, text in zip(rows, texts)])
    return ["--override", f"data.data_path={corpus}"]


def saying(corpus, word):
    row = next(row for row in read_rows(corpus / "test.json") if word in row["text"].split())
    return corpus / row["audio"], row["text"]


def test_hotwords_are_given_at_the_call_and_pass_the_lexicon(project, learned):
    run, (recording, text) = learned[0], saying(learned[1], "abba")
    recognizer = asr.Recognizer.load(run, overrides=["decode.hotword_score=6"])
    assert "aba" in recognizer.transcribe(recording, hotwords=["ABA"]).split()
    assert recognizer.transcribe(recording) == recognizer.transcribe(recording, hotwords=[]) == text
    (hotwords := project.folder / "names.txt").write_text("Aba\r\n\r\n", encoding="utf-16")
    flags = ["--checkpoint_path", run, recording, "--hotwords", hotwords]
    assert "aba" in project.call("transcribe", *flags, "--hotword_score", 6).split()
    assert "write 'a&b' as 'a b'" in project.call(
        "transcribe", *flags, "--hotwords", write_text(project.folder / "marks.txt", "a&b")
    )
    assert "Lower --beam_size" in project.call(
        "transcribe", *flags, "--beam_size", 10**15, status=2
    )
    assert project.call("transcribe", *flags, "--hotword_score", 0) == f"{recording}\t{text}\n"


def test_a_hotword_that_cannot_be_spelled_is_named(project, learned):
    run, recording = learned[0], learned[1] / "test0.wav"
    with pytest.raises(asr.InputError, match=r"cannot spell 'b2b' \(item 1, for '2'\)"):
        asr.Recognizer.load(run).transcribe(recording, hotwords=["ab", "b2b"])
    for content, message in [
        ("ab\nab zab\n??", "'ab zab' (line 2, for 'z'), '??' (line 3"),
        ("\n", "holds no hotwords"),
        ('{"id": "u", "hotwords": "ab"}', "line 1: write it as"),
        ('{"id": "u", "hotwords": ["ab"]}', "only asr.evaluate"),
    ]:
        flags = [recording, "--hotwords", write_text(project.folder / "names", content)]
        assert message in project.call("transcribe", "--checkpoint_path", run, *flags, status=2)


def test_evaluation_takes_a_list_for_each_utterance_and_counts_listed_words_apart(
    project, run, misheard
):
    flags, lists = [*misheard, "--split", "test"], project.folder / "lists.jsonl"
    rows = project.evaluate(*flags)[1]
    wrong = {row["id"]: row["hypothesis"].split().count("ab") for row in rows}
    listed = sum(row["reference"].split().count("cab") for row in rows)
    others = sum(len(row["reference"].split()) for row in rows) - listed
    flags += ["--hotwords", write_text(project.folder / "all.txt", "cab")]
    rates = project.evaluate(*flags, "--hotword_score", 0)[0]["hotwords"]
    assert (rates["b_wer"], rates["u_wer"]) == (100 * sum(wrong.values()) / listed, 0) and others

    first = next(name for name, count in wrong.items() if count)
    write_rows(lists, [{"id": first, "hotwords": ["cab"]}])
    changed = project.evaluate(*flags, "--hotwords", lists, "--hotword_score", 8)[1]
    assert [new["id"] for old, new in zip(rows, changed) if old != new] == [first]
    write_rows(lists, [{"id": "other", "hotwords": []}])
    refused = project.call(
        "evaluate", "--checkpoint_path", run, *flags, "--hotwords", lists, status=2
    )
    assert "has no list for test0" in refused


def make_lm(project, run, text):
    given, lm = write_text(project.folder / "text.txt", text), project.folder / "own.arpa"
    project.call("lm", "--checkpoint_path", run, "--text", given, "--output", lm, "--overwrite")
    return ["--lm", lm, "--override", "decode.lexicon=false"]


def test_a_tuned_search_is_kept_with_its_model_and_becomes_the_default(
    project, run, learned, misheard
):
    text = "\n".join(row["text"] for row in read_rows(project.folder / "corpus/train.json"))
    flags, (recording, said) = make_lm(project, run, text * 20), saying(learned[1], "ab")
    plain = project.evaluate(*misheard)[0]
    tuned = project.evaluate(*misheard, *flags, "--tune", "--save")[0]
    trials = read_json(project.folder / "scored/tuning.json")
    assert trials["searched"] == ["lm_weight", "word_score", "unknown_score", "spelling_weight"]
    assert tuned["wer"] == trials["trials"][0]["wer"] < plain["wer"]

    (project.folder / "own.arpa").unlink()
    moved = run.rename(project.folder / "moved")
    assert project.evaluate(*misheard, run="moved")[0]["wer"] == tuned["wer"]
    assert project.evaluate(*misheard, "--no_beam", run="moved")[0]["wer"] == plain["wer"]
    changed = project.evaluate(*misheard, "--beam_size", 3, run="moved")[0]["decode"]
    assert changed | {"lm": ""} == tuned["decode"] | {"beam_size": 3, "lm": "", "lm_order": None}
    assert asr.Recognizer.load(moved).transcribe(recording).nbest
    assert not (best := asr.Recognizer.load(moved, beam=False).transcribe(recording)).nbest
    assert best == said
    write_text(moved / "decode.json", '{"version": 1, "decode": {"lm": null, "beam_size": 0}}')
    assert "is damaged" in project.call(
        "transcribe", "--checkpoint_path", moved, recording, status=2
    )


def test_a_gain_on_one_utterance_is_chance_and_moves_no_weight(project, run, learned, misheard):
    corpus, said = project.folder / "corpus", read_rows(learned[1] / "validation.json")
    changed = [row for row in read_rows(corpus / "validation.json") if row not in said]
    write_rows(corpus / "validation.json", changed[:1])
    text = "\n".join(row["text"] for row in read_rows(corpus / "train.json"))
    flags = [*misheard, *make_lm(project, run, text * 20)]
    given, tuned = (project.evaluate(*flags, *more)[0] for more in ([], ["--tune"]))
    found = read_json(project.folder / "scored/tuning.json")
    assert tuned == given | {"tuned_on_this_data": True}
    assert found["trials"][found["chosen"]]["wer"] == given["wer"]
    assert found["trials"][0]["wer"] < given["wer"]


def test_tuning_finds_that_a_harmful_model_is_best_left_out(project, run, learned):
    # The model knows the words, and scores them far below any other.
    unigrams = [
        "-1\t<unk>",
        "-99\t<s>",
        "-1\t</s>",
        *(f"-90\t{w}" for w in ("ab", "ba", "cab", "abba")),
    ]
    arpa = "\n".join(["\\data\\", "ngram 1=7", "\\1-grams:", *unigrams, "\\end\\"])
    flags = ["--lm", write_text(project.folder / "bad.arpa", arpa), "--tune", "--save"]
    settings = ["--override", f"data.data_path={learned[1]}", "decode.lexicon=false"]
    assert "best without" in project.call("evaluate", "--checkpoint_path", run, *flags, *settings)
    stored = read_json(run / "decode.json")["decode"]
    assert (stored["lm"], stored["lm_weight"]) == (None, 0) and not list(run.glob("*.lm"))


@pytest.mark.parametrize("beam", [[], ["--beam"]])
def test_calibrated_confidences_are_kept_for_these_weights(project, run, learned, misheard, beam):
    def confidences(word):
        flags = ["--checkpoint_path", run, saying(learned[1], word)[0], "--format", "json", *beam]
        output = project.call("transcribe", *flags)
        words = json.loads(output[: output.index("\n")])["words"]
        return next(each["confidence"] for each in words if each["word"] == word), output

    before = confidences("ab")[0]
    flags = [*misheard, "evaluation.validation_sets=train", "--split", "test", *beam]
    summary, rows = project.evaluate(*flags, "--calibrate")
    found, words = summary["confidence"], [w for row in rows for w in row["hypothesis"].split()]
    assert (found["words"], found["wrong"]) == (len(words), words.count("ab"))
    assert found["nce"] > 0 > found["uncalibrated"]["nce"]
    assert project.evaluate(*flags, "--world_size", 2)[0]["confidence"]["nce"] == pytest.approx(
        found["nce"], abs=1e-2
    )
    assert confidences("ab")[0] < min(before, confidences("abba")[0])

    weights = torch.load(run / "model.checkpoint.best")
    torch.save(
        {name: 1.0001 * values for name, values in weights.items()}, run / "model.checkpoint.best"
    )
    after, output = confidences("ab")
    assert after == pytest.approx(before, abs=0.01) and "other weights" in output
