import gzip
import json
import shutil

import pytest

from asr.config import TextConfig
from asr.decoding.lm.loading import open_lm
from asr.text import Preprocessor
from asr.text.fitting import TextFitter
from asr.text.tokens import TokenTable
from tests.helpers import ROOT, read_json, write_text


@pytest.fixture
def make(project):
    """Runs the command for a run over a, b and c whose corpus is gone."""
    run = shutil.copytree(ROOT / "tests/fixtures/run-format-1-adamw", project.folder / "run")
    config = read_json(run / "config.json")
    config["data"]["data_path"] = str(project.folder / "gone")
    write_text(run / "config.json", json.dumps(config))

    def make(*flags, name="lm.arpa", status=0):
        flags = ["--checkpoint_path", run, "--output", project.folder / name, "--overwrite", *flags]
        output = project.call("lm", *flags, status=status)
        return output if status else (open_lm(project.folder / name), output)

    return make


def test_text_is_written_as_the_run_writes_and_every_change_is_named(project, make):
    first = write_text(project.folder / "a.txt", "Abba, ba!\r\n\r\n* * *\r\nCAB 42 ab-ba\r\n")
    (second := project.folder / "b.gz").write_bytes(gzip.compress("bac\n".encode("utf-16")))
    lm, output = make("--text", first, second, "--order", 2, name="lm.arpa.gz")
    assert lm.words == ["42", "ab", "abba", "ba", "bac", "cab"] and lm.order == 2
    assert gzip.decompress((project.folder / "lm.arpa.gz").read_bytes()).startswith(b"\\data\\")
    assert "A, B, C" in output and "! * , -" in output and "will write them: 42." in output
    assert "no perplexity" in output


def test_a_mix_with_the_transcripts_is_measured_on_validation(project, make, corpus):
    text = write_text(project.folder / "a.txt", "ab bac\nba ab\ncc")
    data = ["--override", f"data.data_path={corpus}"]
    alone, output = make("--text", text, *data)
    assert alone.words == ["ab", "ba", "bac", "cc"] and "lacks 0 of" not in output
    mixed, output = make("--text", text, "--interpolate", *data)
    assert {"cab", "abba", "cc"} <= {*mixed.words} and "lacks 0 of" in output
    assert "weight 0.25" in make("--text", text, "--text_weight", 0.25, *data)[1]
    held = write_text(project.folder / "held.txt", "AB ca\nba ab")
    assert "lacks 1 of 4 words (25.0%)" in make("--text", text, "--validation", held)[1]


def test_characters_and_pieces_have_the_separator(project, make):
    text = write_text(project.folder / "a.txt", "abba cab abba\n" * 9)
    lm, _ = make("--text", text, "--unit", "characters")
    assert (lm.words, lm.order) == (["a", "b", "c", "▁"], 6)
    assert "▁abba" in make("--text", text, "--num_pieces", 5)[0].words


def test_a_config_needs_no_tokens_for_a_model_of_its_transcripts(project):
    flags = ["--output", project.folder / "lm", "--override", "data.tokens=not-made-yet.model"]
    assert "perplexity on" in project.call("lm", "--config", project.config, *flags)
    assert open_lm(project.folder / "lm").words == ["ab", "abba", "ba", "cab"]


def test_wrong_input_is_explained_and_leaves_no_file(project, make):
    good, empty = (
        write_text(project.folder / "good", "ab"),
        write_text(project.folder / "empty", "\n"),
    )
    (latin := project.folder / "latin").write_bytes("ab\nbé".encode("latin-1"))
    for flags, message in [
        (["--text", good, "nowhere"], "nowhere does not exist"),
        (["--text", good, empty], "empty holds no text"),
        (["--text", latin], "latin, line 2"),
        (["--text", write_text(project.folder / "marks", "?!")], "no words"),
        (["--text", good, "--prune", 2, 1], "must not fall"),
        (["--text", good, "--text_weight", "nan"], "from 0 to 1"),
        (["--interpolate"], "Give --text"),
        (["--text", good, "--output", project.folder], "Give a file"),
    ]:
        assert message in make(*flags, status=2)
    assert not (project.folder / "lm.arpa").exists()


@pytest.mark.parametrize(
    ("tokens", "language", "text", "fitted"),
    [
        ([*"DNOT'▁", "<unk>"], None, "Don’t, “not” <unk> u", "DON'T NOT <unk> u"),
        ([*"ıirmak▁"], "tr", "Irmak İki", "ırmak iki"),
        ([*"aAb,▁"], None, "Ab, aB.", "Ab, ab"),
    ],
)
def test_only_what_the_tokens_lack_is_changed(tokens, language, text, fitted):
    settings = TextConfig(language=language)
    fitter = TextFitter(Preprocessor(TokenTable(tokens), tokens, text_config=settings))
    assert fitter.fit(text) == fitter.fit(fitted) == fitted
    assert fitter.lacking(fitted) == (["u"] if "<unk>" in tokens else [])
