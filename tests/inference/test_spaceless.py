"""A model of a script without spaces: the tones, with a character for each and for the pause."""

import json
import math

import numpy as np
import pytest
import soundfile
from rapidfuzz.distance import Levenshtein

import asr
from asr import train
from asr.decoding.lm.loading import open_lm
from tests.helpers import (
    CONFORMER,
    read_json,
    read_rows,
    tiny_config,
    write_corpus,
    write_rows,
    write_text,
)

SCRIPTS = {"han": dict(zip("abc ", "天地人和")), "thai": dict(zip("abc ", ["วั", "นี้", "ก", "ม"]))}
GAP = 240  # Without one, only its length would tell a doubled character from a single one.


def in_script(corpus, script):
    for listing in corpus.glob("*.json"):
        signs = str.maketrans(SCRIPTS[script])
        write_rows(
            listing, [row | {"text": row["text"].translate(signs)} for row in read_rows(listing)]
        )
    return corpus


@pytest.fixture(scope="module")
def han(tmp_path_factory):
    """A run, and a recording of all the test utterances without a pause, with its text."""
    home = tmp_path_factory.mktemp("han")
    corpus = in_script(write_corpus(home / "corpus", (128, 6, 20), gap=GAP), "han")
    config = tiny_config(corpus)
    config["data"]["augment"] = {"frequency_masks": 0, "time_masks": 0}
    settings = [*CONFORMER, "model.dropout=0", "optim.optimizer=adamw", "optim.learning_rate=0.01"]
    settings += ["optim.epochs=12", "optim.schedule=cosine", "evaluation.monitor=loss"]
    flags = [
        "--config",
        str(write_text(home / "config.json", json.dumps(config))),
        "--disable_cuda",
    ]
    assert (
        train.main([*flags, "--checkpoint_path", str(home / "run"), "--override", *settings]) == 0
    )
    pause = np.pad(0.3 * np.sin(np.arange(1600) * 0.2), GAP)
    rows = read_rows(corpus / "test.json")
    parts = [part for row in rows for part in (soundfile.read(corpus / row["audio"])[0], pause)]
    noise = np.random.default_rng(0).normal(0, 0.01, len(pause))
    soundfile.write(
        home / "long.wav",
        np.concatenate([p + noise if p is pause else p for p in parts[:-1]]),
        16000,
    )
    return home / "run", home / "long.wav", "和".join(row["text"] for row in rows)


@pytest.mark.parametrize("window_seconds", [4, 7])
@pytest.mark.slow
def test_each_character_comes_once_whatever_the_window(han, window_seconds):
    run, recording, text = han
    assert soundfile.info(recording).duration > 2 * window_seconds
    result = asr.Recognizer.load(run, window_seconds=window_seconds).transcribe(recording)
    # The model may mishear a tone. An overlap written twice would add twenty characters.
    assert Levenshtein.distance(result, text) <= 2 and " " not in result
    assert [word.word for word in result.words] == list(result)
    assert all(word.end - word.start < 0.4 for word in result.words)


def test_a_ctm_has_each_character_and_subtitles_have_short_lines(project, han):
    run, recording, text = han
    flags = ["--checkpoint_path", run, recording, "--format"]
    assert [
        line.split()[4] for line in project.call("transcribe", *flags, "ctm").splitlines()
    ] == list(text)
    lines = project.call(
        "transcribe", *flags, "srt", "--lines", 1, "--max_cue_seconds", 60
    ).splitlines()[2::4]
    assert "".join(lines) == text and max(map(len, lines)) <= 21  # Each is two columns.
    assert len(lines) <= math.ceil(len(text) / 21) + 1


@pytest.mark.parametrize("flags", [[], ["--unit", "words"], ["--num_pieces", 6]])
def test_a_model_of_characters_segmented_words_or_pieces_steers_the_search(project, han, flags):
    run, recording, text = han
    lm, spaced = project.folder / "lm.arpa", text.replace("和", " 和 ")
    lines = spaced if "words" in flags else text
    given = write_text(project.folder / "text.txt", f"{lines}\n" * 3)
    estimating = ["lm", "--checkpoint_path", run, "--text", given, "--output", lm, *flags]
    project.call(*estimating)
    transcribing = ["transcribe", "--checkpoint_path", run, recording, "--lm", lm]
    assert Levenshtein.distance(project.call(*transcribing).split("\t")[1].strip(), text) <= 2
    # Against the audio, a model without 人 drives it out.
    write_text(given, f"{lines}\n".replace("人", "") * 3)
    project.call(*estimating, "--overwrite")
    assert "人" in text and "人" not in project.call(*transcribing, "--unknown_score", -300)


def test_a_hotword_matches_inside_a_text_without_spaces(han):
    run, recording, text = han
    recognizer = asr.Recognizer.load(run, overrides=["decode.hotword_score=30"])
    assert (
        "人人" not in text and "人人" in recognizer.transcribe(recording, hotwords=["人人"])[1:-1]
    )


def test_errors_are_analysed_by_characters(project, han):
    corpus = in_script(write_corpus(project.folder / "corpus", gap=GAP), "han")
    rows = read_rows(corpus / "test.json")
    write_rows(corpus / "test.json", [rows[0] | {"text": "山" + rows[0]["text"][1:]}, *rows[1:]])
    flags = ["--data", corpus / "test.json", "--output", project.folder / "out"]
    output = project.call("evaluate", "--checkpoint_path", han[0], *flags)
    total = sum(len(row["text"]) for row in rows)
    assert (
        f"\nCER {100 / total:.2f}% (95%" in output
        and f"{total} characters: 1 substitutions" in output
    )
    confusions = read_json(project.folder / "out/analysis.json")["confusions"]
    assert confusions == [{"reference": "山", "hypothesis": rows[0]["text"][0], "count": 1}]


def test_thai_is_aligned_with_its_marks_and_its_ngram_is_of_characters(project):
    corpus = in_script(project.own_corpus(), "thai")
    project.train("optim.epochs=1")
    flags = ["--checkpoint_path", project.folder / "run", corpus / "train0.wav", "--format", "json"]
    row = json.loads(project.call("align", *flags, "--transcript", "วันี้ก\nมวั"))
    assert [word["word"] for word in row["words"]] == ["วั", "นี้", "ก", "ม", "วั"]
    assert row["text"] == "วันี้กมวั"
    output = project.call("lm", "--config", project.config, "--output", project.folder / "lm.arpa")
    assert "This text has no words" in output and "It is of characters" in output
    assert sorted(open_lm(project.folder / "lm.arpa").words) == sorted(set("วันี้กม"))
