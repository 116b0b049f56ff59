"""RNN-T and TDT as a task: the invariants, and every command that takes a run."""

import numpy as np
import pytest
import soundfile
import torch

import asr
from asr.data.epochs import plan_updates
from asr.runs.run import Run, load_config
from asr.tasks.building import build_task, open_data
from tests.helpers import (
    CONFORMER,
    RNN,
    learn,
    load_task,
    read_rows,
    texts_and_samples,
    with_pauses,
    write_rows,
    write_text,
)

RNNT = ["criterion_type=rnnt", 'criterion={"width":12,"predictor":"stateless","ctc_weight":0.3}']
TDT = ["criterion_type=tdt", 'criterion={"width":12,"num_layers":2,"longest_duration":2}']
ADAMW = ["optim.optimizer=adamw", "optim.learning_rate=0.003", "optim.epsilon=1e-4"]
LEARNING = ["model.width=32", "model.subsampling=4", "criterion.width=32", "optim.epochs=24"]
LEARNING += ["optim.learning_rate=0.006", "optim.max_grad_norm=1", "criterion.dropout=0"]
WORDS = ["ac", "bca", "cab", "aba", "cb"]


@pytest.fixture(scope="module")
def streaming_rnnt(tmp_path_factory):
    settings = [*RNNT, *LEARNING, "model.streaming=true", "model.left_seconds=0.4"]
    settings += ["data.augment.pause_probability=0.5", "data.augment.pause_seconds=1"]
    return learn(tmp_path_factory.mktemp("rnnt"), *settings, gap=640, words=WORDS)


@pytest.fixture(scope="module")
def tdt(tmp_path_factory):
    settings = [*TDT, *LEARNING, "criterion.num_layers=1", "criterion.ctc_weight=0.3"]
    return learn(tmp_path_factory.mktemp("tdt"), *settings, gap=320, words=WORDS)


@pytest.fixture(params=["streaming_rnnt", "tdt"])
def trained(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("settings", [[*CONFORMER, *RNNT], TDT, [*RNN, *RNNT]])
def test_an_utterance_has_one_loss_in_any_batch_also_with_dropout(project, settings):
    config = load_config(project.config, settings)
    data = open_data(config)
    task, examples = build_task(config, data.tokenizer), data.examples("train")
    rows = [examples.load(position, 0) for position in range(5)]
    alone = [task(task.batch_of([row], examples.stage)).losses for row in rows]
    torch.testing.assert_close(task(task.batch_of(rows, examples.stage)).losses, torch.cat(alone))


def test_a_target_that_is_too_long_for_ctc_still_trains_the_transducer(project):
    config = load_config(project.config, [*CONFORMER, *RNNT])
    data = open_data(config)
    task, row = build_task(config, data.tokenizer), data.examples("train").load(0, 0)
    row.target = torch.zeros(row.num_frames, dtype=torch.long)
    output = task(task.batch_of([row], data.examples("train").stage))
    output.losses.backward()
    assert output.terms["ctc"] == 0 < output.terms["final"] < torch.inf
    assert all(weight.grad.isfinite().all() for weight in task.parameters())
    assert (task.weight(row.target[:20], 2), task.weight(row.target[:21], 2)) == (1, 0)


def test_a_pass_takes_fewer_utterances_if_they_have_more_labels(project):
    config = load_config(
        project.config,
        [*TDT, "optim.batch_size=17", "optim.max_seconds_per_rank=9", "criterion.width=400"],
    )
    data = open_data(config)
    task, updates = build_task(config, data.tokenizer), plan_updates(data, config, 0)
    by_audio, updates.cost = updates.positions(0), task.cost
    assert len(updates.positions(0)) > len(by_audio)
    for piece in updates.positions(0):
        labels = max(len(data.examples("train").load(n, 0).target) for n in piece)
        assert len(piece) * task.cost(updates.seconds[piece].max(), labels) <= 9


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "kind"), [("ddp", RNNT), ("zero", TDT), ("fsdp", TDT)])
def test_two_ranks_train_the_weights_of_one_and_continue_exactly(project, strategy, kind):
    settings = [*CONFORMER, *kind, *ADAMW, f"distributed.strategy={strategy}"]
    settings += ["checkpoint.every_steps=3", "checkpoint.keep=9", "optim.max_seconds_per_rank=3"]
    project.train(*settings, run="one")
    project.train(*settings, run="unbroken", ranks=2)
    project.assert_same_weights("unbroken", "one", 1e-4)
    project.rewind("unbroken", "run", 6)
    assert "Continuing from" in project.train(*settings, "--restore", ranks=2)
    project.assert_same_weights("run", "unbroken")


def test_it_transcribes_with_times_and_confidences_greedily_and_in_a_beam(trained):
    texts, clips = texts_and_samples(trained[1])
    for beam in (False, True):
        recognizer = asr.Recognizer.load(trained[0], beam=beam)
        transcripts = list(recognizer.transcribe_many(clips))
        assert transcripts == list(map(recognizer.transcribe, clips))
        assert sum(map(str.__eq__, transcripts, texts)) >= len(texts) - 1
        for transcript, clip in zip(transcripts, clips):
            times = [time for word in transcript.words for time in (word.start, word.end)]
            assert times == sorted(times) and times[-1] <= len(clip) / 16000 + 0.01
            assert all(0 < word.confidence <= 1 for word in transcript.words)
    assert recognizer.transcribe(clips[0], hotwords=["cab"]) == transcripts[0]


def test_a_long_recording_is_transcribed_aligned_segmented_and_labelled(project, streaming_rnnt):
    run, corpus = streaming_rnnt
    texts, clips = texts_and_samples(corpus)
    samples, spans = with_pauses(clips, 0.01)
    recognizer, text = asr.Recognizer.load(run), " ".join(texts)
    owners = [number for number, said in enumerate(texts) for _ in said.split()]
    for found in recognizer.transcribe(samples), recognizer.align(samples, text):
        assert [word.word for word in found.words] == text.split()
        for word, (start, end) in zip(found.words, spans[owners]):
            assert start - 0.3 <= word.start <= word.end <= end + 0.3
    soundfile.write(recording := project.folder / "long.wav", samples, 16000)
    for command, *words in [
        ("label",),
        ("segment", "--text", write_text(project.folder / "t", text)),
    ]:
        output = project.folder / f"{command}.jsonl"
        project.call(command, "--checkpoint_path", run, recording, *words, "--output", output)
        assert " ".join(row["text"] for row in read_rows(output)) == text


@pytest.mark.parametrize("beam", [False, True])
def test_a_stream_writes_the_utterances_however_its_samples_come(streaming_rnnt, beam):
    texts, clips = (part[:4] for part in texts_and_samples(streaming_rnnt[1]))
    samples, recognizer = (
        with_pauses(clips, 0.01)[0],
        asr.Recognizer.load(streaming_rnnt[0], beam=beam),
    )
    results = []
    for pieces in (1, 37):
        stream = recognizer.stream(pause_seconds=0.8)
        for piece in np.array_split(samples, pieces):
            stream.feed(piece)
        results.append(stream.finish())
    assert results[0].words == results[1].words and results[0] == " ".join(texts)


def test_an_audit_ranks_wrong_transcripts_first_also_of_long_recordings(project, tdt):
    run, corpus = tdt
    rows = [row | {"audio": str(corpus / row["audio"])} for row in read_rows(corpus / "test.json")]
    texts, clips = texts_and_samples(corpus)
    for name, words in [("right", texts), ("wrong", [*texts[:5], "cb cb bca aba ac", *texts[6:]])]:
        soundfile.write(project.folder / f"{name}.wav", with_pauses(clips, 0.0)[0], 16000)
        rows.append({"audio": f"{name}.wav", "text": " ".join(words)})
    rows[3]["text"] = "bbb " + rows[3]["text"]
    write_rows(manifest := project.folder / "all.json", rows)
    output = project.folder / "audit.jsonl"
    project.call("audit", "--checkpoint_path", run, "--data", manifest, "--output", output)
    regrets = {row["id"]: row["regret"] for row in read_rows(output)}
    assert set(sorted(regrets, key=regrets.get)[-2:]) == {"test3", "wrong"}


def test_a_blank_penalty_makes_the_decoder_write_more_and_changes_no_loss(project):
    project.train(*RNNT, "optim.epochs=1")
    (plain, few), (penalised, many) = (
        project.evaluate("--override", f"criterion.blank_penalty={penalty}") for penalty in (0, 20)
    )
    assert penalised["loss"] == plain["loss"]
    assert all(len(a["hypothesis"]) < len(b["hypothesis"]) for a, b in zip(few, many))


def test_a_search_is_tuned_on_the_encoders_states(project, tdt):
    flags = ["--checkpoint_path", tdt[0], "--output", project.folder / "scored", "--beam_size", 4]
    output = project.call("evaluate", *flags, "--tune", "--override", f"data.data_path={tdt[1]}")
    assert "trials on validation" in output


def test_other_tokens_keep_the_predictor_and_the_rows_of_those_that_stay(project, tdt):
    corpus = project.own_corpus()
    for path in corpus.glob("*.json"):
        write_rows(path, [row | {"text": row["text"].replace("a", "z")} for row in read_rows(path)])
    project.config = tdt[0] / "config.json"
    settings = [f"data.data_path={corpus}", "optim.learning_rate=0", "optim.epochs=1"]
    project.train("--init_from", tdt[0], *settings)
    old, new = load_task(tdt[0]), load_task(project.folder / "run")
    assert (old.tokenizer.tokens, new.tokenizer.tokens) == (list("abc▁"), list("bcz▁"))
    assert new.head.joiner.weight[[0, 1, 3, 4, 5, 6, 7]].equal(old.head.joiner.weight[1:])
    assert new.head.predictor.lstm.weight_hh_l0.equal(old.head.predictor.lstm.weight_hh_l0)


def test_a_start_from_other_filter_banks_is_pointed_out(project):
    project.train("optim.epochs=1", run="ctc")
    flags = ["--init_from", project.folder / "ctc", *RNNT, "optim.epochs=1"]
    assert "set data.sherpa_features to false" in project.train(*flags)
    assert "filter banks" not in project.train(*flags, "data.sherpa_features=false", run="kept")
    flags = ["--checkpoint_path", project.folder / "kept", "--format", "sherpa"]
    pytest.importorskip("sherpa_onnx")
    assert "data.sherpa_features" in project.call("export", *flags, status=2)


def test_a_transducer_trains_on_a_pretrained_encoders_cache(project, encoder):
    project.train(*encoder[1], *TDT, "data.cache_features=true")
    assert Run.open(project.folder / "run").config.criterion["longest_duration"] == 2
    assert project.epochs()[1]["train"]["loss"] < project.epochs()[0]["train"]["loss"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([*CONFORMER, "model.self_conditioning=true", *RNNT], "model.self_conditioning"),
        ([*RNNT, "criterion.num_layers=2"], "needs the predictor lstm"),
        ([*RNNT, "criterion.sigma=0.1"], "criterion.sigma"),
        ([*TDT, "data.augment.consistency_weight=0.2"], "consistency_weight"),
    ],
)
def test_settings_that_a_transducer_cannot_use_are_refused(project, settings, message):
    assert message in project.train(*settings, status=2)


@pytest.mark.slow
def test_sherpa_gives_the_runs_transcripts_also_in_int8(project, trained):
    sherpa, (run, corpus) = pytest.importorskip("sherpa_onnx"), trained
    output = project.folder / "sherpa"
    flags = ["--checkpoint_path", run, "--output", output, "--data", corpus / "test.json"]
    assert "--format sherpa" in project.call("export", *flags, status=2)
    printed = project.call("export", *flags, "--format", "sherpa", "--int8")
    recognizer = eval(
        printed.partition("Load it with ")[2].splitlines()[0], {"sherpa_onnx": sherpa}
    )
    ours, streams = asr.Recognizer.load(run), isinstance(recognizer, sherpa.OnlineRecognizer)
    for clip in texts_and_samples(corpus)[1]:
        stream = recognizer.create_stream()
        stream.accept_waveform(16000, np.pad(clip, (0, 16000 * streams)))
        while streams and recognizer.is_ready(stream):
            recognizer.decode_stream(stream)
        if not streams:
            recognizer.decode_stream(stream)
        text = recognizer.get_result(stream) if streams else stream.result.text
        assert text.replace("▁", " ").split() == ours.transcribe(clip).split()
