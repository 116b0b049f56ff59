import contextlib
import os
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import soundfile

from tests.helpers import ROOT, texts_and_samples, wait_until, with_pauses

pytest.importorskip("fastapi")


@contextlib.contextmanager
def _serving(*words):
    from asr import serve
    from asr.serving.server import Server, listen

    args = serve.parse_flags(["--port", "0", "--disable_cuda", *map(str, words)])
    with listen(args) as listener:
        server = Server(args, listener)
        (thread := threading.Thread(target=server.work)).start()
        try:
            wait_until(lambda: server.started)
            yield server
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def _started(*words):
    command = [sys.executable, "-m", "asr.serve", "--port", "0", "--disable_cuda", *map(str, words)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=ROOT) as process:
        (watchdog := threading.Timer(120, process.kill)).start()
        try:
            lines = []
            while not (lines and (match := re.search(r" at (http\S+)", lines[-1]))):
                lines.append(process.stderr.readline())
                assert lines[-1], "".join(lines)
            process.url = match[1]
            yield process
        finally:
            watchdog.cancel()
            process.kill()


@pytest.fixture(scope="session")
def serving():
    """Runs `asr.serve` with these flags on threads of this process."""
    os.environ.pop("ASR_API_KEY", None)
    return _serving


@pytest.fixture(scope="session")
def started(serving):
    """Runs `asr.serve` as a user does, in a process that has a `url`."""
    return _started


@pytest.fixture(scope="module")
def server(serving, learned):
    with serving(
        "--checkpoint_path", learned[0], "--max_upload_mb", 4, "--max_audio_seconds", 100
    ) as server:
        yield server


@pytest.fixture(scope="session")
def talk(learned, tmp_path_factory):
    """A recording of four utterances between pauses, and their texts."""
    texts, clips = texts_and_samples(learned[1])
    path = tmp_path_factory.mktemp("talk") / "talk.wav"
    samples = with_pauses([*clips[:4], np.zeros(0)], 0.001)[0]
    soundfile.write(path, samples, 16000)
    return path, texts[:4]


@pytest.fixture
def held():
    """Keeps a server's worker busy within a block, so that requests wait."""

    @contextlib.contextmanager
    def held(server):
        from asr.serving.worker import Call

        has_begun, may_end = threading.Event(), threading.Event()
        server.service.worker.submit(Call(lambda: (has_begun.set(), may_end.wait(60)), finish=id))
        has_begun.wait(60)
        try:
            yield server.service.worker._waiting
        finally:
            may_end.set()

    return held
