import html
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch

from asr.alignment.aligner import Aligner
from asr.criteria import CTC
from asr.curation.auditing import CERTAIN, MAX_SPARSENESS, Suspicion, ranking
from asr.decoding.hypothesis import Frames
from asr.decoding.paths import Labels
from asr.text import Preprocessor
from asr.text.tokens import TokenTable
from tests.helpers import read_rows, write_rows

EVIL = "<img/src=x/onerror=alert(1)>"


def audit(project, run, *words, name="audit"):
    output = project.folder / f"{name}.jsonl"
    project.call("audit", "--checkpoint_path", run, "--output", output, "--disable_cuda", *words)
    return read_rows(output)


def test_a_corpus_in_another_style_than_the_models_is_judged_by_its_words(project, learned):
    corpus = shutil.copytree(learned[1], project.folder / "corpus")
    rows = read_rows(corpus / "test.json")
    rows[3]["text"] = rows[3]["text"].replace("cab", "ba")
    write_rows(corpus / "test.json", rows)
    usual = audit(project, learned[0], "--data", corpus / "test.json")
    write_rows(corpus / "test.json", [row | {"text": row["text"].upper()} for row in rows])
    shouted = audit(project, learned[0], "--data", corpus / "test.json", name="upper")
    assert shouted[0]["id"] == "test3" and shouted[0]["text"] == "ABBA BA ABBA"
    assert shouted[0]["regret"] > 5 and usual[0]["id"] == "test3"
    assert max(row["regret"] for row in shouted[1:]) < 1


@pytest.mark.slow
def test_planted_faults_come_first_on_any_ranks_and_can_be_excluded(project, learned, open_data):
    corpus = shutil.copytree(learned[1], project.folder / "corpus")
    rows = sorted(read_rows(corpus / "train.json"), key=lambda row: -len(row["text"]))
    rows[0] |= {"text": rows[0]["text"].split()[0], "id": EVIL}
    rows[20]["text"] += " cab"
    rows[-1]["text"] = "cab " * 40
    write_rows(corpus / "train.json", rows)
    flags = ["--data", corpus / "train.json", "--min_suspicion", 1, "--top", 5]
    ranked = audit(project, learned[0], *flags)

    planted = [rows[-1]["audio"][:-4], EVIL, rows[20]["audio"][:-4]]
    assert len(ranked) == 48 and sorted(row["id"] for row in ranked[:3]) == sorted(planted)
    assert ranked[0]["score"] == CERTAIN and "too long" in ranked[0]["error"]
    assert [row["reference"] != row["hypothesis"] for row in ranked] == [True] * 3 + [False] * 45
    on_two = audit(project, learned[0], *flags, "--world_size", 2, name="two")
    assert [row["id"] for row in on_two[:3]] == [row["id"] for row in ranked[:3]]
    assert {r["id"]: r["score"] for r in on_two} == pytest.approx(
        {r["id"]: r["score"] for r in ranked}, abs=0.01
    )

    page = (project.folder / "audit.html").read_text(encoding="utf-8")
    assert page.count("<audio") == 5 and EVIL not in page and EVIL in html.unescape(page)
    assert [row["id"] for row in ranked if row["sparseness"] >= 1] == [EVIL]
    assert page.count("Listen for words that it lacks") == 1
    data = open_data(corpus, exclude=str(project.folder / "audit.exclude.txt"))
    kept = {utterance.id for utterance in data.splits.usable("train")}
    assert kept == {row["id"] for row in ranked[3:]}
    flags = ["--checkpoint_path", learned[0], "--output", project.folder / "audit.jsonl"]
    assert "--overwrite" in project.call("audit", *flags, status=2)


@pytest.mark.parametrize("criterion", ["asg", "transducer"])
def test_a_runs_own_training_split_is_audited_with_its_criterion(project, criterion):
    corpus = project.own_corpus()
    (project.folder / "bad.txt").write_text("train0\n", encoding="utf-8")
    exclude = f"data.exclude={project.folder / 'bad.txt'}"
    project.train(f"criterion_type={criterion}", "optim.epochs=1", exclude)
    soundfile.write(corpus / "train1.wav", [], 16000)
    ranked = audit(project, project.folder / "run", "--override", "data.on_error=skip")
    assert len(ranked) == 17 and ranked[0]["id"] == "train1" and "no samples" in ranked[0]["error"]
    assert all(0 <= row["score"] < CERTAIN for row in ranked[1:])


def test_hard_audio_is_less_suspect_than_a_wrong_word_though_its_loss_is_higher():
    preprocessor, criterion = Preprocessor(TokenTable(list("abc▁")), "abc▁"), CTC(4)
    said = torch.eye(5)[[0, 4, 1, 4, 2, 4, 3, 4] * 5 + [0, 4]]
    criterion.num_outputs = 5
    texts = ["abc abc abc abc abc a", "abc abc abc abc abb a"]
    emissions, lengths = torch.stack([1.2 * said, 9 * said]), torch.tensor([42, 42])
    targets, labels = list(map(preprocessor.to_index, texts)), Labels("abc▁", 4)
    losses, path = criterion.loss(emissions, targets, lengths), said.argmax(1).numpy()
    aligner, best = Aligner(criterion, preprocessor, labels), labels.hypothesis(path, 0.0 * path)
    hard, wrong = (
        aligner.loss_regret(target, replace(best, frames=Frames(path, None, row)))
        for target, row in zip(targets, emissions.numpy())
    )
    assert losses[0] > losses[1] and hard == 0
    assert wrong == pytest.approx(9, abs=0.3 * math.sqrt(21))


@pytest.mark.parametrize("seed", range(5))
def test_a_cut_text_that_the_model_has_learned_comes_first_but_is_not_excluded(seed):
    rng = np.random.default_rng(seed)
    seconds, rate = rng.uniform(1, 15, 200), rng.uniform(5, 16)
    letters = rate * seconds + rng.normal(size=200) * np.sqrt(rate * seconds)
    seconds[:3], letters[:3] = 15, [7 * rate, 0, 30 * rate]
    texts = ["a" * max(round(count), 0) for count in letters]
    found = [Suspicion(number, text, text, 0) for number, text in enumerate(texts)]
    unreadable = Suspicion(200, "a", "", CERTAIN, error="No such file.")
    first, *others = ranking([*found, unreadable], np.append(seconds, math.nan))
    assert first == unreadable and {own.position for own in others[:2]} == {0, 1}
    assert others[0].score == others[0].sparseness == MAX_SPARSENESS
    scores = {own.position: own.score for own in others}
    assert scores[2] == 0 and list(scores.values()).count(0) > 150


def test_the_ranking_of_no_text_or_of_even_texts_is_that_of_the_model():
    unreadable = Suspicion(0, "a", "", CERTAIN, error="No such file.")
    assert ranking([unreadable], np.array([math.nan])) == [unreadable]
    even = [Suspicion(number, "a" * 20, "", number) for number in range(3)]
    assert ranking(even, np.array([2, 2, 2.1])) == even[::-1]
