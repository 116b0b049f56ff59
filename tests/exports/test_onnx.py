"""Our own ONNX format, in onnxruntime."""

import shutil

import numpy as np
import pytest
import soundfile

import asr
from asr.config import DecodeConfig
from asr.runs import tuned
from asr.runs.folder import RunFolder
from tests.helpers import (
    CONFORMER,
    RNN,
    ROOT,
    assert_export_matches,
    code_blocks,
    load_task,
    read_json,
    texts_and_samples,
    write_text,
)

# An export's time grows with the number of blocks.
ONE_BLOCK = [*CONFORMER, "model.num_layers=1", "model.intermediate_layers=[]"]
TDS2D = (
    '{"depth":2,"tds_groups":[{"channels":2,"num_blocks":1,"stride":[2,2]}],'
    '"kernel_size":[3,3],"dropout":0.1}'
)


@pytest.mark.parametrize(
    "settings",
    [
        ["criterion_type=asg"],
        ["model_type=tds2d", f"model={TDS2D}", "data.sample_rate=8000"],
        [*RNN, "model.bidirectional=true", "model.cell_type=LSTM"],
        [*ONE_BLOCK, "criterion_type=transducer", "criterion.ngram=2", "data.centre_bins=true"],
    ],
    ids=["tds", "tds2d", "rnn", "conformer"],
)
@pytest.mark.slow
def test_every_models_export_gives_pytorchs_scores(project, corpus, settings):
    project.train(*settings, "optim.max_steps=2")
    assert_export_matches(project, soundfile.read(corpus / "test0.wav", dtype="float32")[0])


@pytest.mark.slow
def test_an_export_decodes_by_itself_and_a_wrong_one_is_not_kept(project, learned, monkeypatch):
    runtime, out = pytest.importorskip("onnxruntime"), project.folder / "export"
    run = shutil.copytree(learned[0], project.folder / "tuned")
    tuned.save_search(RunFolder(run), DecodeConfig(lm_weight=0.4), run / "lm.arpa")
    project.call("export", "--checkpoint_path", run, "--output", out)
    described, (texts, clips) = read_json(out / "model.json"), texts_and_samples(learned[1])
    assert described["decode"]["lm_weight"] == 0.4
    assert (out / described["decode"]["lm"]).read_bytes() == (run / "lm.arpa").read_bytes()
    lengths = np.array([len(clip) for clip in clips])
    batch = np.stack([np.pad(clip, (0, lengths.max() - len(clip))) for clip in clips])
    scores, counts = runtime.InferenceSession(out / "model.onnx").run(
        None, {"audio": batch, "lengths": lengths}
    )
    for path, count, text in zip(scores.argmax(-1), counts, texts):
        kept = [
            c
            for n, c in enumerate(path[:count])
            if c != described["silent_class"] and (not n or c != path[n - 1])
        ]
        assert (
            "".join(described["tokens"][c] for c in kept).replace("▁", " ").split() == text.split()
        )

    # Now PyTorch pads with zeros where the graph reflects.
    monkeypatch.setattr(
        "asr.data.features.frontend.LogMel.prepare", lambda self, samples: np.pad(samples, 200)
    )
    project.train("optim.max_steps=1")
    flags = ["--checkpoint_path", project.folder / "run", "--output", project.folder / "wrong"]
    assert "not kept" in project.call("export", *flags, status=1)
    assert not list((project.folder / "wrong").iterdir())


@pytest.mark.slow
def test_a_streaming_export_runs_as_the_manual_says(project, streaming):
    pytest.importorskip("onnxruntime")
    flags = ["--checkpoint_path", streaming[0], "--output", project.folder / "export"]
    assert "within" in project.call("export", *flags, "--chunk_seconds", 0.32)
    assert str(ROOT).encode() not in (project.folder / "export/model.onnx").read_bytes()
    exec(code_blocks("export.md")[0], manual := {})
    recognizer = asr.Recognizer.load(streaming[0])
    for clip in texts_and_samples(streaming[1])[1]:
        stream = recognizer.stream(chunk_seconds=0.32)
        stream.feed(clip)
        assert manual["transcribe"](project.folder / "export", clip) == stream.finish() != ""


@pytest.mark.slow
def test_a_users_model_that_torch_export_cannot_follow_is_refused(project, corpus):
    source = """
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from asr.models import Model

class Mine(Model):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.rnn = nn.GRU(inputs, outputs)

    def forward(self, features, lengths):
        packed = pack_padded_sequence(features.permute(2, 0, 1), lengths, enforce_sorted=False)
        return pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0], lengths

    def output_lengths(self, lengths):
        return lengths
"""
    path = write_text(project.folder / "mine.py", source)
    project.train(f"model_type={path}:Mine", "model={}", "optim.max_steps=1")
    output = project.call(
        "export", "--checkpoint_path", project.folder / "run", "--trust_code", status=2
    )
    assert "torch.export cannot follow" in output and not list(project.folder.rglob("*.onnx"))


@pytest.mark.parametrize(
    "settings",
    [
        [*ONE_BLOCK, "model.width=192", "model.subsampling_channels=32"],
        [*RNN, "model.hidden_size=192", "model.num_layers=2"],
    ],
    ids=["conformer", "rnn"],
)
@pytest.mark.slow
def test_int8_is_small_and_close_and_its_cost_is_printed(project, corpus, settings):
    runtime, run = pytest.importorskip("onnxruntime"), project.folder / "run"
    project.train(*settings, "optim.max_steps=2")
    output = project.call("export", "--checkpoint_path", run, "--int8")
    assert "On 5 utterances, CER goes from" in output
    assert (run / "export/model.onnx").stat().st_size < 0.4 * (
        run / "model.checkpoint"
    ).stat().st_size

    clip = texts_and_samples(corpus)[1][0]
    inputs = {"audio": clip[None], "lengths": np.array([len(clip)])}
    scores, _ = runtime.InferenceSession(run / "export/model.onnx").run(None, inputs)
    task = load_task(run)
    wanted = task.model(task.frontend.utterance_features(clip)[None])[0].log_softmax(-1)
    np.testing.assert_allclose(scores, wanted.detach(), atol=0.1)
