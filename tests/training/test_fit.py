"""`asr.fit` and `asr.score`."""

import gc
import json
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import weakref
from functools import partial

import numba
import numpy as np
import pytest
import torch

import asr
from asr.support.processes import STOP_SIGNALS
from tests.helpers import code_blocks, read_json, tiny_config, write_text

PROGRAM = """
import asr, json

class Counter(asr.Callback):
    def __init__(self):
        self.epochs = []

    def on_epoch_end(self, trainer, result):
        self.epochs.append(result.epoch)

print("started")
counter = Counter()
result = asr.fit({config!r}, {run!r}, world_size=2, callbacks=[counter], disable_cuda=True)
"""
SAYS = "print('found', json.dumps([counter.epochs, result.scores['cer']]))"


class Acting(asr.Callback):
    def __init__(self, action):
        self.action = action

    def after_step(self, trainer):
        if trainer.progress.updates == 2:
            self.action()


def fit(project, *overrides, run="called", **options):
    return asr.fit(project.config, project.folder / run, overrides, disable_cuda=True, **options)


def test_a_dict_trains_as_the_command_does_and_gives_its_scores(project, corpus):
    project.train("optim.epochs=3", 'evaluation.test_sets=["test"]')
    config = tiny_config(corpus)
    config["data"]["data_path"] = corpus
    overrides = {"optim.epochs": 3, "evaluation.test_sets": ["test"]}
    with torch.no_grad():
        result = asr.fit(config, project.folder / "called", overrides, disable_cuda=True)
    project.assert_same_weights("run", "called")
    assert config["optim"]["epochs"] == 2 and result.folder == project.folder / "called"
    assert result.scores["cer"] == min(r["validation"]["cer"] for r in project.epochs("called"))
    assert asr.score(result.folder, disable_cuda=True)["cer"] == result.scores["cer"]
    scored = asr.score(result.folder, data=corpus / "test.json", world_size=2, disable_cuda=True)
    assert scored["word_errors"] == result.test_scores["test"]["word_errors"]
    assert "Epoch 3" in (result.folder / "train.log").read_text(encoding="utf-8")


def state_of_the_process():
    loggers = [logging.getLogger(name) for name in (None, "asr", "transformers")]
    return [
        [signal.getsignal(number) for number in STOP_SIGNALS],
        signal.pthread_sigmask(signal.SIG_BLOCK, []),
        [(own.level, own.handlers.copy(), own.propagate, own.disabled) for own in loggers],
        [torch.get_num_threads(), numba.get_num_threads(), gc.get_freeze_count()],
        [torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()],
        [dict(os.environ), sys.modules["__main__"], torch.is_grad_enabled()],
    ]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_caller_is_left_as_it_was_also_after_an_error(project, encoder, monkeypatch, ranks):
    log = logging.getLogger("asr")
    for name, value in {"handlers": [], "propagate": True, "level": logging.ERROR}.items():
        monkeypatch.setattr(log, name, value)
    pytest.importorskip("transformers").logging.set_verbosity_warning()
    if ranks == 1:
        monkeypatch.delenv("OMP_NUM_THREADS")
        monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    handler = signal.signal(signal.SIGUSR1, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        before = state_of_the_process()
        error = ZeroDivisionError if ranks == 1 else asr.RunError
        with pytest.raises(error, match="division by zero"):
            fit(project, *encoder[1], world_size=ranks, callbacks=[Acting(lambda: 1 / 0)])
        assert state_of_the_process() == before
        fit(project, *encoder[1], "optim.epochs=1", world_size=ranks, resume=True)
        assert state_of_the_process() == before
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
        signal.signal(signal.SIGUSR1, handler)
        log.manager._clear_cache()


def test_ctrl_c_saves_and_raises_and_a_second_one_spares_the_process(project):
    project.train()

    def press(times):
        return [Acting(lambda: [signal.raise_signal(signal.SIGINT) for _ in range(times)])]

    with pytest.raises(KeyboardInterrupt):
        fit(project, callbacks=press(1))
    assert any("-step-" in path.name for path in project.checkpoints("called"))
    fit(project, restore=True)
    project.assert_same_weights("run", "called")
    with pytest.raises(KeyboardInterrupt):
        fit(project, callbacks=press(2), overwrite=True)


def test_wrong_arguments_raise_and_write_nothing(project, corpus):
    for options, message in [
        ({"overrides": ["optim.epoch=1"]}, "Did you mean epochs"),
        ({"overrides": [("optim.epochs", 1)]}, "overrides must be like"),
        ({"world_size": 0}, "world_size is 0"),
        ({"callbacks": [Acting]}, "Give instances"),
        ({"callbacks": [Acting(threading.Lock())], "world_size": 2}, "in on_start"),
        ({"resume": True, "overwrite": True}, "rule each other out"),
        ({"checkpoint_path": None}, "Give checkpoint_path"),
    ]:
        usual = {"checkpoint_path": project.folder / "called", "disable_cuda": True}
        with pytest.raises(asr.InputError, match=message):
            asr.fit(tiny_config(corpus), **usual | options)
    assert not (project.folder / "called").exists()


def test_the_manuals_example_runs(project, monkeypatch, capfd):
    monkeypatch.chdir(project.folder)
    write_text(project.folder / "mine.yaml", project.config.read_text(encoding="utf-8"))
    (example,) = (block for block in code_blocks("library.md") if "asr.fit" in block)
    names = {}
    exec(example.replace("world_size=2", "world_size=2, disable_cuda=True"), names)
    assert len(names["watcher"].rates) == 3 and names["result"].folder.name == "mine"


def assert_as_the_command(project, output):
    project.train(ranks=2)
    project.assert_same_weights("run", "called")
    best = min(record["validation"]["cer"] for record in project.epochs())
    assert f"found {json.dumps([[1, 2], best])}" in output


def program_of(project):
    return PROGRAM.format(config=str(project.config), run=str(project.folder / "called"))


def output_of(project, program, *launcher):
    script = write_text(project.folder / "script.py", program)
    command = [sys.executable, *launcher, script]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_script_without_a_main_guard_gives_the_commands_weights(project):
    output = output_of(project, program_of(project) + SAYS)
    assert output.count("started") == 1
    assert_as_the_command(project, output)


@pytest.mark.slow
def test_under_torchrun_every_rank_returns_and_may_call_again(project):
    # One argument is one write, which the other rank's cannot split.
    scoring = "\nprint(f\"scored {asr.score(result.folder, disable_cuda=True)['cer']}\")"
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    output = output_of(
        project, program_of(project) + SAYS + scoring, *torchrun, "--nproc-per-node=2"
    )
    assert_as_the_command(project, output)
    cer = read_json(project.folder / "called/eval/validation/summary.json")["cer"]
    assert output.count(f"scored {cer}") == output.count("found") == 2


@pytest.mark.slow
def test_a_jupyter_kernel_gives_the_commands_weights_and_lives_on(project):
    pytest.importorskip("ipykernel")
    manager = pytest.importorskip("jupyter_client.manager").KernelManager()
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    client, shown = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(120)
        for cell in (program_of(project), SAYS):
            reply = client.execute_interactive(cell, timeout=300, output_hook=shown.append)
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert_as_the_command(project, "".join(own["content"].get("text", "") for own in shown))


@pytest.mark.parametrize("tf32", [True, False])
def test_a_callers_own_way_of_setting_tf32_works_and_is_put_back(project, request, tf32):
    matmul, convolution = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    for owner, value in [(matmul, "tf32"), (convolution, "ieee")]:
        request.addfinalizer(partial(setattr, owner, "fp32_precision", owner.fp32_precision))
        owner.fp32_precision = value

    class Looker(asr.Callback):
        def on_start(self, trainer):
            self.seen = {matmul.fp32_precision, convolution.fp32_precision}

    overrides, looker = {"optim.max_steps": 1, "optim.tf32": tf32}, Looker()
    asr.fit(
        project.config, project.folder / "run", overrides, callbacks=[looker], disable_cuda=True
    )
    assert looker.seen == {"tf32" if tf32 else "ieee"}
    assert (matmul.fp32_precision, convolution.fp32_precision) == ("tf32", "ieee")


def test_a_training_frees_what_the_one_before_has_left(project):
    class Earlier:
        pass

    earlier = Earlier()
    earlier.itself, alive = earlier, weakref.ref(earlier)
    del earlier
    gc.freeze()
    gc.unfreeze()  # As after a training, all objects are now in the oldest generation.
    try:
        project.train("optim.max_steps=1")
        assert alive() is None and not gc.get_freeze_count()
    finally:
        gc.freeze()
