"""The code of docs/extending.md, as it stands there."""

import shutil

import pytest
import torch

import asr
from asr.models.registry import MODELS
from tests.helpers import code_blocks, read_rows, write_text

*OWN_CODE, REGISTRY_ENTRY = code_blocks("extending.md")


@pytest.fixture
def mine(project, corpus, monkeypatch):
    """The working folder, with the page's module, its config, and a corpus for its reader."""
    monkeypatch.chdir(project.folder)
    root = shutil.copytree(corpus, project.folder / "corpus")
    for listing in list(root.glob("*.json")):
        lines = [f"{row['audio']} {row['text']}\n" for row in read_rows(listing)]
        write_text(listing.with_suffix(".txt"), "".join(lines))
        listing.unlink()
    (config,) = code_blocks("extending.md", "yaml")
    project.config = write_text(project.folder / "mine.yaml", config)
    return write_text(project.folder / "mine.py", "\n".join(OWN_CODE))


def test_the_pages_model_criterion_and_reader_learn_alike_on_two_ranks(project, mine, corpus):
    project.train("optim.epsilon=1e-4", run="one")
    project.train("optim.epsilon=1e-4", ranks=2)
    project.assert_same_weights("run", "one", 1e-4)
    first, *_, last = project.epochs()
    assert last["validation"]["loss"] < first["validation"]["loss"]
    assert last["train"]["utterances"] == 17
    assert project.weights()["model.encoder.weight"].shape == (64, 40, 4)
    recognizer = asr.Recognizer.load(project.folder / "run", trust_code=True)
    words = recognizer.align(corpus / "test0.wav", "ab ba").words
    assert [word.word for word in words] == ["ab", "ba"]


def test_one_registry_entry_is_all_that_a_model_needs(project, mine, corpus, monkeypatch):
    monkeypatch.setitem(MODELS, "stacked", None)  # So that the page's entry goes away again.
    exec(OWN_CODE[0] + REGISTRY_ENTRY, {"__name__": __name__})
    project.train("optim.epochs=1", "criterion_type=asg", "criterion={}", run="plug-in")
    settings = ["optim.epochs=1", "criterion_type=asg", "criterion={}", "model_type=stacked"]
    assert "model.stack: Input should be greater" in project.train(
        *settings, "model.stack=0", status=2
    )
    project.train(*settings)
    torch.testing.assert_close(project.weights(), project.weights("plug-in"), rtol=0, atol=0)
    project.call("transcribe", "--checkpoint_path", project.folder / "run", corpus / "test0.wav")
