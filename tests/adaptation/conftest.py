import pytest
import torch

from tests.helpers import (
    LARGE,
    read_rows,
    save_ctc_model,
    texts_and_samples,
    write_corpus,
    write_rows,
)

TOKENS = ["<pad>", "|", "a", "b", "c"]
WORDS = "ab", "ba", "cab", "ac", "bc"


def respelled(corpus, old, new):
    for path in corpus.glob("*.json"):
        write_rows(path, [row | {"text": row["text"].replace(old, new)} for row in read_rows(path)])
    return corpus


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """Two published models, of which one has learned the tones, and corpora to adapt them to.

    `known` is in that model's language. In `dialect`, one of its letters is written as a new one.
    `foreign` has only new letters.
    """
    home = tmp_path_factory.mktemp("adaptation")
    sizes = {"conv_dim": [32] * 3, "conv_kernel": [80, 4, 4], "conv_stride": [40, 4, 4], **LARGE}
    sizes |= {"hidden_size": 32, "initializer_range": 0.02}
    save_ctc_model(home / "ignorant", TOKENS, **sizes)
    model, tokenizer = save_ctc_model(home / "knowing", TOKENS, **sizes)
    texts, clips = texts_and_samples(write_corpus(home / "lessons", (0, 0, 16), words=WORDS))
    clips = [(clip - clip.mean()) / clip.std() for clip in map(torch.from_numpy, clips)]
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for text, clip in [*zip(texts, clips)] * 7:
        model(clip[None], labels=torch.tensor([tokenizer(text).input_ids])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(home / "knowing")

    write_corpus(home / "known", (16, 12, 1), words=WORDS)
    respelled(write_corpus(home / "dialect", (16, 12, 1), words=("ab", "ba", "ac")), "c", "č")
    foreign = write_corpus(home / "foreign", (16, 12, 1), words=WORDS)
    for old, new in zip("abc", "xyz"):
        respelled(foreign, old, new)
    return home
