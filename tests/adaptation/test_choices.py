"""The choices that depend on sizes, speeds and scores, for the real models' sizes."""

import random
from types import SimpleNamespace

import pytest

from asr.adaptation import finishing, models, recipes, verdict
from asr.adaptation.baselines import Race
from asr.adaptation.corpus import Size
from asr.adaptation.errors import Scored
from asr.adaptation.finishing import Kept, Trial
from asr.adaptation.journal import Journal
from asr.adaptation.language import Language
from asr.adaptation.stages import Machine, Stages
from asr.adaptation.training import Trained
from asr.config.load import as_overrides
from asr.distributed.cluster import Cluster
from asr.models.pretrained.hub import Architecture
from asr.runs.folder import RunFolder
from asr.tasks.building import parse_config
from tests.helpers import read_json, skip_without_class

LAPTOP, GPU = Machine(6.5e11, 11e9, False), Machine(8e14, 68e9, True)


def published(folder, kind, **sizes):
    """The description of a model of this size, without its weights."""
    skip_without_class("ParakeetForTDT")
    library = pytest.importorskip("transformers")
    getattr(library, f"{kind}Config")(**sizes).save_pretrained(folder / kind)
    library.ParakeetFeatureExtractor().save_pretrained(folder / kind)
    return models.Model(str(folder / kind), Architecture.fetch(str(folder / kind)), True)


@pytest.fixture(scope="module")
def parakeet(tmp_path_factory):
    return published(tmp_path_factory.mktemp("sizes"), "ParakeetCTC")


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    sizes = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12}
    return published(tmp_path_factory.mktemp("sizes"), "Whisper", **sizes)


def stages_of(folder, machine, minutes=40):
    journal = Journal(folder / "journal.json", minutes)
    journal.stages["machine"] = machine
    return Stages(folder, journal, Cluster(), True)


def corpus_of(folder, minutes):
    config = SimpleNamespace(data_path=str(folder), cache_dir=str(folder))
    return SimpleNamespace(
        train=Size(int(15 * minutes) + 1, 60 * minutes),
        validation=Size(400, 1600),
        rate="wer",
        data=SimpleNamespace(config=config),
        limited=lambda key, lower: {f"data.{key}": lower},
    )


def scored(errors):
    rows = {str(n): {"speaker": "", "wer": [count, 10]} for n, count in enumerate(errors)}
    return Scored({}, rows, 1)


def test_the_sizes_and_the_languages_are_the_published_ones(parakeet, whisper):
    assert parakeet.encoder_weights == pytest.approx(609e6, rel=0.05)
    assert whisper.encoder_weights == pytest.approx(88e6, rel=0.05)
    assert (parakeet.frames_a_second, whisper.frames_a_second, whisper.window_seconds) == (
        12.5,
        50,
        30,
    )
    assert len(models.suiting(["en"])) == 5
    assert [name.split("/")[0] for name in models.suiting(["de", "cs"])] == [
        "nvidia",
        "openai",
        "openai",
    ]


@pytest.mark.parametrize(
    ("machine", "minutes", "blocks", "is_cached"),
    [
        (LAPTOP, 65, 6, True),
        (LAPTOP, 15, 12, True),
        (LAPTOP, 6000, 6, False),
        (GPU, 600, None, False),
    ],
)
def test_more_of_a_model_learns_where_time_and_memory_allow(
    tmp_path, parakeet, machine, minutes, blocks, is_cached
):
    stages, corpus = stages_of(tmp_path, machine), corpus_of(tmp_path, minutes)
    settings = recipes.fine_tuning(stages, parakeet, corpus, Size(100, 400), 0, 1800, 0).settings
    assert settings.get("model.top_blocks") == blocks
    assert settings.get("data.cache_features", False) == is_cached


@pytest.mark.parametrize("seed", range(12))
def test_any_plan_is_a_valid_config_that_outlasts_its_warm_up(tmp_path, parakeet, whisper, seed):
    rng = random.Random(seed)
    minutes, budget, size = 10 ** rng.uniform(-1, 5), 10 ** rng.uniform(0.5, 3.5), Size(50, 200)
    stages, corpus = (
        stages_of(tmp_path, rng.choice([LAPTOP, GPU]), budget),
        corpus_of(tmp_path, minutes),
    )
    plans = [recipes.new_head(stages, whisper, corpus, size, 10)]
    plans += [
        recipes.fine_tuning(stages, m, corpus, size, 0, 50 * budget, 0) for m in (parakeet, whisper)
    ]
    for plan in filter(None, plans):
        settings = ["data.dataset=auto", "data.data_path=corpus", *as_overrides(plan.settings)]
        optim = parse_config(plan.config, settings).optim
        assert optim.warmup_steps <= max(optim.max_steps / 10, 3) < optim.max_steps


def test_samples_grow_only_for_the_models_that_are_still_level(tmp_path, parakeet):
    rng, asked = random.Random(0), []
    common = [rng.randrange(3) for _ in range(400)]
    # The first looks best on the smallest sample, and is worse on the rest.
    errors = {
        "lucky": [count + (number > 24 and number % 9 == 0) for number, count in enumerate(common)],
        "poor": [count + 3 for count in common],
        "best": [count + (number == 3) for number, count in enumerate(common)],
    }

    def score(model, corpus, count, settings):
        asked.append((model.name, count))
        return scored(errors[model.name][:count])

    stages = stages_of(tmp_path, GPU)
    stages.score_untouched = score
    race = Race(stages, corpus_of(tmp_path, 20), Language(None, None, []))
    ranking = race.run([parakeet._replace(name=name) for name in errors])
    assert [model.name for model in ranking] == ["best", "lucky", "poor"]
    assert asked == [*((name, 24) for name in errors), ("lucky", 96), ("best", 96)]


def test_models_that_all_lack_the_language_are_ranked_by_their_letters(tmp_path, parakeet):
    errors = {"silent": (10, 50), "near": (11, 14), "far": (13, 20)}

    def score(model, corpus, count, settings):
        words, letters = errors[model.name]
        return Scored(
            {}, {str(n): {"wer": [words, 10], "cer": [letters, 50]} for n in range(24)}, 1
        )

    stages = stages_of(tmp_path, GPU)
    stages.score_untouched = score
    race = Race(stages, corpus_of(tmp_path, 20), Language(None, None, []))
    ranking = race.run([parakeet._replace(name=name) for name in errors])
    assert [model.name for model in ranking] == ["near", "far", "silent"]


def test_a_blend_is_taken_for_a_clear_gain_or_for_the_speech_to_keep():
    good, lost, base = scored([1] * 50), scored([1] * 45 + [2] * 5), [2] * 50
    trials = [Trial(1, scored(base), lost), Trial(0.75, scored([1, 1, 1, *base[3:]]), good)]
    assert finishing.best_blend(trials, None, "wer").share == 1
    assert finishing.best_blend(trials, Kept(None, good, "wer"), "wer").share == 0.75
    assert finishing.best_blend(trials[:1], Kept(None, good, "wer"), "wer") is None
    trials.append(Trial(0.5, scored([1] * 5 + base[5:]), good))
    assert finishing.best_blend(trials, None, "wer").share == 0.5


@pytest.mark.parametrize("gains", [False, True])
def test_a_language_model_stays_only_if_it_gains(project, home, gains):
    """The errors without a search are made out to be higher, or to be none."""
    folder = RunFolder(project.folder / "run")
    settings = f"data.data_path={home / 'dialect'}", "optim.precision=fp32"
    project.call(
        "convert", "--model", home / "knowing", "--output", folder, "--override", *settings
    )
    stages = Stages(folder.adapting, Journal(folder.adapting / "journal.json", 60), Cluster(), True)
    plain = stages.score("plain", lambda: finishing.open_run(folder.path, {}), None)
    for row in plain.rows.values():
        row["wer"][0] = row["wer"][0] + 1 if gains else 0
    result = finishing.settle_decoding(stages, folder, plain, "wer", True)
    assert (
        folder.search.exists() == bool(folder.tuned_lms()) == ("decode" in result.scores) == gains
    )
    assert read_json(folder.evaluation("validation") / "summary.json") == result.scores


def test_calibration_must_gain_more_than_its_fitting_would_by_chance():
    def gains(words, wrong, nce):
        quality = {"words": words, "wrong": wrong, "nce": nce, "uncalibrated": {"nce": 0.2}}
        return finishing._calibration_gains(quality)

    assert gains(1000, 100, 0.25) and not gains(100, 10, 0.25) and not gains(100, 0, None)


@pytest.mark.parametrize(
    ("share", "blend"), [(1, ""), (0.25, " and blended with 75% of its starting weights")]
)
def test_the_verdict_says_which_weights_fell_short(share, blend):
    baseline, corpus = scored([1] * 10), SimpleNamespace(rate="wer", train=Size(10, 60))
    outcome = verdict.Outcome(corpus, {"base": baseline}, {}, trainee="base", chosen="base")
    outcome.trained, outcome.attempt = Trained(2, True), Trial(share, scored([2] * 10), None)
    said = " ".join(verdict.lines(outcome, baseline, "run"))
    assert f"Trained for 2.0 epochs{blend}, base gave 20.00 on 10 utterances" in said
