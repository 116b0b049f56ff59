"""A feature cache whose filling was cut off."""

import itertools
import shutil
import signal
import time

import numpy as np
import pytest
import soundfile

from asr.data import audio
from asr.data.features import cache
from asr.support import parallel
from tests.helpers import contents, wait_until, write_corpus


@pytest.fixture
def fill(tmp_path, corpus, open_data, monkeypatch):
    """Fills a cache, with Ctrl-C after so many utterances, and returns the audio that it read."""
    root, load, add = (
        shutil.copytree(corpus, tmp_path / "corpus"),
        audio.load,
        cache._CacheWriter.add,
    )
    monkeypatch.setattr(cache, "_SAVE_SECONDS", 0)

    def fill(name, stop_after=None, failing=""):
        read, added = [], itertools.count()

        def loading(where, rate):
            read.append(where.source.rpartition("/")[2])
            if read[-1] == failing:
                raise audio.AudioError("it is away")
            return load(where, rate)

        def adding(filling, variants):
            if next(added) == stop_after:
                filling._file.write(b"half of an utterance")
                raise KeyboardInterrupt
            add(filling, variants)

        monkeypatch.setattr(audio, "load", loading)
        monkeypatch.setattr(cache._CacheWriter, "add", adding)
        keys = {"cache_dir": str(tmp_path / name), "augment": {"speeds": [0.9, 1.0]}}
        open_data(root, cache_features=True, **keys).examples("train", training=True)
        return read

    return fill


@pytest.mark.parametrize(
    ("trouble", "left"), [("none", 6), ("outage", 13), ("audio", 17), ("note", 17), ("cut", 17)]
)
def test_it_continues_from_what_is_still_right(tmp_path, fill, trouble, left):
    with pytest.raises(KeyboardInterrupt):
        fill("cut off", stop_after=11, failing="train4.wav" if trouble == "outage" else "")
    (partial,) = tmp_path.glob("cut off/features/*.partial")
    if trouble == "audio":
        path = tmp_path / "corpus/train2.wav"
        soundfile.write(path, np.flip(soundfile.read(path)[0]), 16000)
    elif trouble in ("note", "cut"):
        path = partial / ("filled.npz" if trouble == "note" else "features.bin")
        path.write_bytes(path.read_bytes()[:100])
    assert len(fill("cut off")) == left
    fill("whole")
    found, wanted = (contents(tmp_path / name / "features") for name in ("cut off", "whole"))
    assert found == wanted and not partial.exists()


@pytest.mark.slow
def test_an_encoders_cache_shows_progress_and_continues_after_a_kill(project, encoder):
    write_corpus(project.folder / "corpus", (120, 5, 4))
    slow = """
import time
from asr.data.features import cache, waveform
from asr.support import progress
cache._SAVE_SECONDS = progress._LOG_SECONDS = 0
to_cache = waveform.Waveform.to_cache
waveform.Waveform.to_cache = lambda *arguments: time.sleep(0.1) or to_cache(*arguments)
from asr import Callback
"""
    (project.folder / "slow.py").write_text(slow, encoding="utf-8")
    settings = [*encoder[1], f"data.data_path={project.folder / 'corpus'}", "optim.epochs=1"]
    settings += ["data.cache_features=true", f"data.cache_dir={project.folder / 'cache'}"]
    with project.started(*settings, f'callbacks=["{project.folder}/slow.py:Callback"]') as job:
        wait_until(lambda: "Computing features: 10 of 120, 0:00:" in job.output())
        job.send_signal(signal.SIGKILL)
    assert "are there already" in project.train(*settings)
    project.train(*settings, f"data.cache_dir={project.folder / 'other'}", run="unbroken")
    project.assert_same_weights("run", "unbroken")


def test_a_reader_that_stops_leaves_the_queued_items_undone():
    started, stopping = [], []

    def work(item):
        started.append(item)
        if item == 16:
            wait_until(lambda: stopping)
            time.sleep(0.2)

    results = parallel._ordered_results(work, iter(range(999)), 1)
    next(results)
    stopping.append(True)
    results.close()
    assert max(started) <= 16
