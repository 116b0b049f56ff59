import numpy as np
import pytest

from asr.text.significance import paired_bootstrap
from tests.helpers import read_json, read_rows, write_rows, write_text


def simulated(rng, num_speakers, ratio=1.0):
    """Two systems, each of which suits some speakers better. The second has `ratio` the errors."""
    speakers = np.repeat(range(num_speakers or 1), rng.integers(20, 60, num_speakers or 1))
    lengths = rng.integers(3, 35, len(speakers))
    rates = rng.lognormal(-2.5, 0.5, 40)[speakers] * rng.gamma(2, 0.5, len(speakers))
    suits = rng.lognormal(0, 0.3 if num_speakers else 0, (2, 40))[:, speakers]
    first, second = rng.binomial(lengths, (rates * suits * [[1], [ratio]]).clip(0, 1))
    return first, second, lengths, [str(name) if num_speakers else "" for name in speakers]


@pytest.mark.parametrize("num_speakers", [0, 10, 40])
def test_equally_good_systems_differ_in_one_pair_of_twenty(num_speakers):
    rng = np.random.default_rng(0)
    found = [paired_bootstrap(*simulated(rng, num_speakers)) for _ in range(1000)]
    assert 30 <= sum(each.is_significant for each in found) <= 70
    assert all(each.is_significant != (each.interval[0] <= 0 <= each.interval[1]) for each in found)


def test_a_real_gain_is_found():
    rng = np.random.default_rng(0)
    found = [paired_bootstrap(*simulated(rng, 10, ratio=0.5)) for _ in range(50)]
    assert sum(each.is_significant and each.value < 0 for each in found) >= 45


@pytest.mark.parametrize(
    ("gains", "is_significant"),
    [
        ([0] * 50, False),
        ([1] * 3 + [0] * 47, False),
        ([1] * 3, False),
        ([1] * 12, True),
        ([4], False),
    ],
)
def test_few_changes_prove_nothing(gains, is_significant):
    found = paired_bootstrap([0] * len(gains), gains, [10] * len(gains), [""] * len(gains))
    assert found.is_significant == is_significant == (found.interval[0] > 0)
    assert found.interval[0] <= found.value + 1e-6 <= found.interval[1] + 2e-6


def evaluation(folder, hypotheses, reference="a b c d"):
    folder.mkdir()
    rows = [
        {"id": f"u{n}", "reference": reference, "hypothesis": h} for n, h in enumerate(hypotheses)
    ]
    write_rows(folder / "hypotheses.jsonl", rows)
    return folder


def test_the_command_gives_the_difference_and_what_changed_most(project):
    first = evaluation(project.folder / "first", ["a b c d", "[b]x", *["a b c x"] * 18])
    second = evaluation(project.folder / "second", ["a b", *["a b c d"] * 19])
    write_rows(second / "hypotheses.jsonl", read_rows(second / "hypotheses.jsonl")[::-1])
    output = project.call("compare", first, second, "--output", project.folder / "out.json")
    found = read_json(project.folder / "out.json")
    assert [found["wer"][key] for key in ("first", "second", "difference")] == [27.5, 2.5, -25]
    assert [found[key][0]["id"] for key in ("better", "worse")] == ["u1", "u0"]
    assert "the second is better" in output and "20 utterances" in output and "[b]x" in output
    assert "no significant difference" in project.call("compare", first, first)


def test_text_without_spaces_is_compared_by_characters(project):
    folders = [evaluation(project.folder / h, [h] * 9, "天地人和") for h in ("天地", "天地人")]
    assert "By CER, at the 5% level: the second is better" in project.call("compare", *folders)


def test_what_cannot_be_compared_is_named(project):
    first = evaluation(project.folder / "first", ["a"] * 2)
    for other, message in [
        (evaluation(project.folder / "more", ["a"] * 3), "only one has u2"),
        (evaluation(project.folder / "upper", ["a"] * 2, "A B"), "different references for u0, u1"),
        (evaluation(project.folder / "empty", []), "holds no utterances"),
        (project.folder, "holds no hypotheses.jsonl"),
        (write_text(project.folder / "x/hypotheses.jsonl", '\n{"id": 1}').parent, "line 2"),
    ]:
        assert message in project.call("compare", first, other, status=2)


def test_speakers_are_the_blocks_and_the_report_compares_its_runs(project):
    pytest.importorskip("matplotlib")
    corpus, runs = project.own_corpus((17, 5, 12)), project.folder / "runs"
    rows = read_rows(corpus / "test.json")
    write_rows(corpus / "test.json", [r | {"speaker": f"s-{n % 6}"} for n, r in enumerate(rows)])
    for seed in (0, 1):
        project.train(f"seed={seed}", "optim.epochs=1", run=f"runs/{seed}")
        project.call("evaluate", "--checkpoint_path", runs / str(seed), "--split", "test")
    assert "over 6 speakers" in project.call("compare", runs / "0/eval/test", runs / "1/eval/test")
    assert "such as" in project.call("compare", runs / "0", runs / "1", status=2)
    project.call("report", runs, "--output", project.folder / "report.html")
    assert "over 6 speakers" in (project.folder / "report.html").read_text(encoding="utf-8")
