"""`asr.adapt` from end to end. It has minutes to spare, so that no result depends on the clock."""

import contextlib
import json
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import asr
from asr.adaptation.journal import Journal
from asr.runs.folder import RunFolder
from asr.runs.summary import summarise_runs
from asr.runs.weights import fingerprint, read_weights
from tests.adaptation.conftest import WORDS
from tests.helpers import (
    ROOT,
    contents,
    read_json,
    read_rows,
    save_encoder,
    save_published,
    save_whisper,
    write_corpus,
    write_rows,
    write_text,
)

QUICK = ["optim.learning_rate=0.01", "optim.epochs=12", "optim.precision=fp32"]
SMALL_HEAD = ["model.hidden_size=12", "model.num_layers=1", "optim.learning_rate=0.02"]
SMALL_HEAD += ["optim.epochs=12", "optim.warmup_steps=3", "optim.precision=fp32"]


def flags_of(project, data, *words, run="run", overrides=QUICK):
    output = ["--output", project.folder / run, "--disable_cuda"]
    return [data, *output, *words, "--override", *overrides]


def adapt(project, data, *words, status=0, **settings):
    return project.call("adapt", *flags_of(project, data, *words, **settings), status=status)


def findings(project, run="run"):
    return read_json(project.folder / run / "adapt.json")


def errors(scores, rate="wer"):
    return scores["normalised"][rate]


def test_the_better_model_is_fine_tuned_and_the_result_is_a_run(project, home):
    names = [str(home / "ignorant"), str(home / "knowing")]
    output = adapt(project, home / "dialect", "--models", *names)
    found, run = findings(project), project.folder / "run"
    assert (found["chosen"], found["method"]) == (names[1], "fine-tuned")
    assert list(found["baselines"]) == names[::-1]
    knowing, ignorant = map(errors, found["baselines"].values())
    assert errors(found["result"]) < knowing / 2 < ignorant / 2
    assert "\n".join(found["verdict"]) in output
    assert f"{errors(found['result']) - knowing:+.2f} points, with a 95% interval" in output
    assert project.evaluate()[0]["wer"] == found["result"]["wer"]
    assert [path.name[:7] for path in run.glob("adapt/models/*")] == ["knowing"]

    # The command that it printed trains the same weights, with no pause for timing.
    assert (run / "adapt/recipe.json").read_text(encoding="utf-8") in output
    (line,) = (line for line in output.splitlines() if " -m asr.train " in line)
    words = [word.replace("adapt/training", "by-hand") for word in shlex.split(line)[3:]]
    project.call("train", *words, "--disable_cuda")
    project.assert_same_weights("run", "run/by-hand")

    before = contents(run)
    assert adapt(project, home / "dialect", "--models", *names).endswith(
        found["verdict"][-1] + "\n"
    )
    assert "other models" in adapt(project, home / "dialect", "--models", names[0], status=2)
    assert contents(run) == before
    pytest.importorskip("matplotlib")
    project.call("report", run, "--output", project.folder / "report.html")
    page = (project.folder / "report.html").read_text(encoding="utf-8")
    parts = "fewer errors than", 'id="runs"', "<h2>Errors", "<h2>Curves", "time goes"
    assert sorted(parts, key=page.index) == list(parts)


def test_if_training_does_harm_the_run_is_the_untouched_model(project, home):
    result = asr.adapt_model(
        home / "known",
        project.folder / "run",
        models=[home / "knowing"],
        overrides={"optim.learning_rate": 0.5, "optim.epochs": 2},
        disable_cuda=True,
    )
    assert result.method == "untouched" and "does not beat the best baseline" in result.verdict
    assert result.result["wer"] == result.baselines[result.chosen]["wer"]
    project.call("convert", "--model", home / "knowing", "--output", project.folder / "base")
    best = (project.weights(run, ".best") for run in ("run", "base"))
    torch.testing.assert_close(*best, rtol=0, atol=0)
    heard = asr.Recognizer.load(result.folder, device="cpu").transcribe(home / "known/test0.wav")
    assert heard == read_rows(home / "known/test.json")[0]["text"]


def test_an_unknown_language_gets_a_new_head_on_the_encoder_that_has_none(project, home):
    (encoder := project.folder / "encoder").mkdir()
    config = read_json(home / "knowing/config.json") | {"architectures": ["Wav2Vec2Model"]}
    write_text(encoder / "config.json", json.dumps(config))
    (encoder / "model.safetensors").symlink_to(home / "knowing/model.safetensors")
    output = adapt(
        project, home / "foreign", "--models", home / "knowing", encoder, overrides=SMALL_HEAD
    )
    found = findings(project)
    assert (found["chosen"], found["method"]) == (str(encoder), "new head")
    assert "No model knows this language" in output and "Validation CER" in output
    assert (
        errors(found["result"], "cer")
        < 50
        < errors(found["baselines"][str(home / "knowing")], "cer")
    )
    assert ("decode" in found["result"]) == (project.folder / "run/decode.json").exists()
    assert project.evaluate()[0]["cer"] == found["result"]["cer"]


def test_speech_to_keep_is_replayed_and_no_blend_that_loses_it_is_taken(project, home):
    """The dialect writes as č what the speech to keep has as c, so no model can suit both.

    The part that is replayed has no c, and so does not hold the model back.
    """
    keep = write_corpus(project.folder / "keep", (6, 10, 0), words=("ac", "cab"), seed=1)
    write_corpus(keep, (6,), words=("ab", "ba"), seed=1)
    write_rows(keep / "train.json", [r | {"text": "X"} for r in read_rows(keep / "train.json")])
    output = adapt(project, home / "dialect", "--models", home / "knowing", "--keep", keep)
    assert findings(project)["method"] == "untouched"
    assert "lost too much of the speech to keep" in output and "At 75% of the trained" in output
    recipe = read_json(project.folder / "run/adapt/recipe.json")
    (replayed,) = (corpus["data_path"] for corpus in recipe["data"]["mix"])
    tokens = (project.folder / "run/adapt/training/tokens.txt").read_text(encoding="utf-8")
    assert replayed.endswith("adapt/replay") and "x" not in tokens.lower()


class Killed(BaseException):
    pass


def test_a_kill_at_the_end_of_each_stage_changes_nothing(project, home, monkeypatch):
    """Each stage is killed once, when its work is done and before the journal says so."""
    keep = write_corpus(project.folder / "keep", (4, 6, 0), words=("ab", "ba"), seed=1)
    words = home / "dialect", "--models", home / "knowing", "--keep", keep
    adapt(project, *words, run="unbroken")
    once, killed, done = Journal.once, [], []

    def killing(journal, stage, work):
        def dying():
            result = work()
            if stage not in killed:
                killed.append(stage)
                raise Killed
            done.append(stage)
            return result

        return once(journal, stage, dying)

    monkeypatch.setattr(Journal, "once", killing)
    while not (project.folder / "run/adapt.json").exists():
        with contextlib.suppress(Killed):
            adapt(project, *words)
    stages = {"check", "race", "plan", "kept before", "replay", "timing", "training", "blends"}
    assert {*stages, "weights", "result"} < set(killed) and sorted(done) == sorted(killed)
    broken, unbroken = findings(project), findings(project, "unbroken")
    assert broken["method"] == "fine-tuned" and broken["kept"]["after"] <= broken["kept"]["before"]
    for key in "kept", "share":
        assert broken[key] == unbroken[key]
    assert broken["result"]["weights"] == unbroken["result"]["weights"]


@pytest.mark.slow
def test_a_process_that_is_killed_in_training_continues_on_two_ranks(project, home):
    body = "(m := HERE / 'killed').exists() or trainer.progress.updates < 9 or "
    body += "m.touch() or __import__('os').kill(0, 9)"
    overrides = [*QUICK, project.callback("after_step", body)]
    words = home / "dialect", "--models", home / "knowing"
    command = [sys.executable, "-m", "asr.adapt", *flags_of(project, *words, overrides=overrides)]
    killed = subprocess.run(command, cwd=ROOT, start_new_session=True, check=False)
    assert killed.returncode == -signal.SIGKILL
    output = adapt(project, *words, "--world_size", 2, overrides=overrides)
    assert "Continuing in" in output and "--world_size 2" in output
    assert findings(project)["method"] == "fine-tuned"


def test_five_utterances_give_the_untouched_model_and_say_why(project, home, monkeypatch):
    """The run's folder lies inside the corpus, which has no validation split."""
    corpus = write_corpus(project.folder / "five", (5, 0, 0), words=WORDS)
    for row in read_rows(corpus / "train.json"):
        write_text((corpus / row["audio"]).with_suffix(".txt"), row["text"])
    for path in corpus.glob("*.json"):
        path.unlink()
    output = adapt(project, corpus, "--models", home / "knowing", run="five/run")
    assert "Nothing was trained" in output and "more transcribed speech" in output
    assert output.count("are held out") == 1
    found = findings(project, "five/run")
    assert found["method"] == "untouched" and found["result"]["utterances"] == 2
    assert (
        project.evaluate(run="five/run")[0]["data"]["content"] == found["result"]["data"]["content"]
    )


def test_with_no_time_to_train_the_best_model_that_was_tried_is_the_run(project, home):
    names = home / "knowing", home / "ignorant"
    output = adapt(project, home / "dialect", "--models", *names, "--minutes", 1e-6)
    assert list(findings(project)["baselines"]) == [str(names[0])]
    assert f"{names[1]}: not tried, since a sample would take" in output
    assert "there was too little time" in output and "more --minutes" in output


@pytest.mark.parametrize("language", [None, "qu"])
def test_whisper_hears_the_language_and_is_told_it(project, language):
    """With speech to keep, a model is fine-tuned though it does not know the language."""
    save_whisper(project.folder / "whisper")
    data = write_corpus(project.folder / "data", (4, 5, 0))
    keep = write_corpus(project.folder / "keep", (2, 2, 0), seed=1)
    words = ["--models", project.folder / "whisper", "--keep", keep]
    words += ["--language", language] * bool(language)
    output = adapt(project, data, *words, overrides=["optim.epochs=1", "optim.precision=fp32"])
    heard = output.partition("the speech sounds like ")[2][:2]
    config = read_json(project.folder / "run/adapt/training/config.json")
    told = config["data"]["text"]["language"], config["criterion"]["borrowed_language"]
    assert heard in ("en", "cs", "es") and told == (
        (language, heard) if language else (heard, None)
    )


def test_a_transducer_with_long_frames_is_fine_tuned_rather_than_given_a_head(project, home):
    save_published(project.folder / "parakeet", "TDT")
    overrides = ["optim.epochs=1", "optim.precision=fp32"]
    words = "--models", project.folder / "parakeet", "--minutes", 0.5
    adapt(project, home / "foreign", *words, overrides=overrides)
    config = read_json(project.folder / "run/adapt/training/config.json")
    assert (config["criterion_type"], config["model"]["head"]) == ("tdt", "published")


@pytest.mark.gpu
@pytest.mark.parametrize(("corpus", "method"), [("dialect", "fine-tuned"), ("foreign", "new head")])
def test_a_gpu_adapts(project, home, corpus, method):
    overrides = QUICK if corpus == "dialect" else SMALL_HEAD
    words = flags_of(project, home / corpus, "--models", home / "knowing", overrides=overrides[:-1])
    project.call("adapt", *(word for word in words if word != "--disable_cuda"))
    assert findings(project)["method"] == method


def test_wrong_input_is_named_before_any_model_is_run(project, home):
    def refusal(*words, data=home / "known", **settings):
        output = adapt(project, data, "--models", home / "knowing", *words, status=2, **settings)
        assert "Scoring" not in output
        return output

    assert "does not exist" in refusal(data=project.folder / "absent")
    assert "does not exist" in refusal("--keep", project.folder / "absent")
    assert "Give a positive number" in refusal("--minutes", "nan")
    assert "Give a code such as" in refusal("--language", "Czech please")
    assert "Did you mean epochs?" in refusal(overrides=["optim.epoch=1"])
    assert "is an input" in refusal(run=home / "known")
    broken = write_corpus(project.folder / "broken")
    write_text(broken / "train3.wav", "no audio")
    assert "train.json, line 4" in refusal(data=broken)
    save_encoder(project.folder / "bare")
    write_text(project.folder / "bare/config.json", "{}")
    assert "No model can be used" in refusal("--models", project.folder / "bare")

    project.train("optim.epochs=1", run="trained")
    before = contents(project.folder / "trained")
    assert "is a run folder" in refusal("--models", project.folder / "trained")
    assert "pass --overwrite" in refusal(run="trained")
    assert contents(project.folder / "trained") == before
    words = "--models", home / "knowing", "--minutes", 1e-6, "--overwrite"
    adapt(project, home / "known", *words, run="trained")
    aside = contents(project.folder / "trained/set-aside/overwritten-1")
    assert aside == {name: before[name] for name in before if name.name != ".written"}


def test_a_stored_adaptation_gives_its_verdict_its_scores_and_its_starting_weights(project, home):
    run = shutil.copytree(ROOT / "tests/fixtures/adapted-1", project.folder / "run")
    folder, stored = RunFolder(run), findings(project)
    assert summarise_runs([run], with_audio=False)[0].verdict == stored["verdict"]
    assert Journal(folder.adapting / "journal.json", 60).stages["chosen"] == stored["chosen"]
    flags = "--checkpoint_path", run, "--split", "validation", "--disable_cuda"
    project.call("evaluate", *flags, "--override", f"data.data_path={home / 'dialect'}")
    scores = read_json(folder.evaluation("validation") / "summary.json")
    assert scores["loss"] == pytest.approx(stored["result"]["loss"], abs=1e-4)
    project.call("average", "--checkpoint_path", run, "--start", "--share", 0)
    start = fingerprint(read_weights(RunFolder(folder.blend), best=True))
    assert start == read_rows(folder.metrics)[0]["weights"] != stored["result"]["weights"]
