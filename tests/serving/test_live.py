"""Live audio over the WebSocket."""

import contextlib
import json

import numpy as np
import pytest
import soundfile

from asr.data import audio
from tests.helpers import code_blocks, texts_and_samples, wait_until, with_pauses

websockets = pytest.importorskip("websockets")
connect = pytest.importorskip("websockets.sync.client").connect


def opened(server, query=""):
    return connect(f"ws{server.url[4:]}/v1/audio/stream?{query}")


def rows_until_closed(stream):
    rows = []
    with contextlib.suppress(websockets.ConnectionClosedError):
        rows.extend(map(json.loads, stream))
    return rows


def as_pcm(samples):
    return (32767 * samples).astype("<i2").tobytes()


def test_words_come_while_the_audio_does_at_any_rate_and_in_any_pieces(server, talk):
    content = as_pcm(audio.resample(soundfile.read(talk[0], dtype="float32")[0], 16000, 44100))
    with opened(server, "sample_rate=44100") as stream:
        half = len(content) // 4 * 2 + 1
        stream.send(content[:half])
        rows = [json.loads(stream.recv(60))]
        assert rows[0]["text"].startswith(talk[1][0])
        for start in range(half, len(content), 9999):
            stream.send(content[start : start + 9999])
        stream.send("finish")
        rows += rows_until_closed(stream)
    assert [row["text"] for row in rows if row["final"]] == talk[1] and stream.close_code == 1000


def test_a_streaming_model_gives_the_rows_of_the_command(project, serving, streaming):
    samples = with_pauses(texts_and_samples(streaming[1])[1][:2], 0.01)[0]
    soundfile.write(
        path := project.folder / "talk.wav", np.frombuffer(as_pcm(samples), "<i2"), 16000
    )
    flags = ["--checkpoint_path", streaming[0], "--chunk_seconds", 0.16]
    printed = project.call("transcribe", *flags, "--stream", path, "--format", "json")
    with serving(*flags) as server, opened(server) as stream:
        stream.send(as_pcm(samples))
        stream.send("finish")
        finals = [row for row in rows_until_closed(stream) if row["final"]]
    assert finals == [row for row in map(json.loads, printed.splitlines()) if row["final"]] != []


@pytest.mark.parametrize(
    ("query", "message", "complaint"),
    [
        ("sample_rate=fast", None, "whole number"),
        ("sample_rate=5", None, "sample_rate is 5"),
        ("hotwords=xyz", None, "cannot spell"),
        ("", "hello", "binary messages"),
        ("", b"RIFF\0\0\0\0WAVEfmt ", "raw 16-bit samples"),
    ],
)
def test_a_wrong_stream_is_told_why(server, query, message, complaint):
    with opened(server, query) as stream:
        if message:
            stream.send(message)
        (row,) = rows_until_closed(stream)
    assert complaint in row["error"]["message"] and stream.close_code == 1008


def test_a_stream_past_a_limit_keeps_its_text(server, talk, monkeypatch):
    monkeypatch.setattr("asr.serving.live._IDLE_SECONDS", 1)
    content = as_pcm(soundfile.read(talk[0])[0])
    for messages, complaint in [
        ([content, bytes(3_200_000)], "limit of 100 s"),
        ([content], "No audio came"),
    ]:
        with opened(server) as stream:
            for message in messages:
                stream.send(message)
            *rows, last = rows_until_closed(stream)
        assert [row["text"] for row in rows if row["final"]] == talk[1]
        assert complaint in last["error"]["message"]


def test_streams_are_limited_and_one_that_breaks_off_frees_its_place(server, monkeypatch, capfd):
    places = server.service.streams
    monkeypatch.setattr(places, "_limit", 1)
    wait_until(lambda: places.num_taken == 0)
    with opened(server) as first:
        wait_until(lambda: places.num_taken == 1)
        with opened(server) as second:
            assert "--max_streams" in rows_until_closed(second)[0]["error"]["message"]
        first.send(bytes(64000))
        first.close_socket()
    wait_until(lambda: places.num_taken == 0)
    assert "Traceback" not in capfd.readouterr().err


def test_the_manuals_clients_run(server, talk, monkeypatch, capsys):
    monkeypatch.chdir(talk[0].parent)
    content = as_pcm(soundfile.read(talk[0])[0])
    for code in code_blocks("serving.md"):
        code = code.replace("localhost:8000", server.url.removeprefix("http://"))
        exec(code.replace("Timaeus", "cab"), {"microphone": [content]})
        assert all(text in capsys.readouterr().out for text in talk[1][:1])
