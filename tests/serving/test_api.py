"""OpenAI's own client against the server, with `asr.transcribe` as the reference."""

import io
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
import soundfile

from tests.helpers import read_rows, save_whisper, wait_until

openai = pytest.importorskip("openai")
httpx = pytest.importorskip("httpx")

PATH = "/v1/audio/transcriptions"


def client_of(server, key="unused"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def create(server):
    client = client_of(server)
    return lambda file, **fields: client.audio.transcriptions.create(
        file=file, model="whisper-1", **fields
    )


@pytest.fixture(scope="module")
def long_talk(talk, tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "long.flac"
    soundfile.write(path, np.resize(soundfile.read(talk[0])[0], 70 * 16000), 16000)
    return path


def encoded(samples, rate, form, codec):
    av = pytest.importorskip("av")
    # A recorder in a browser cannot go back to write the length either.
    with av.open(
        file := io.BytesIO(), "w", form, options={"live": "1"} if form == "webm" else {}
    ) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], "flt", "mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def test_every_format_has_the_words_of_the_command(project, learned, talk, create):
    def command(form):
        return project.call(
            "transcribe", "--checkpoint_path", learned[0], talk[0], "--format", form
        )

    row, path = json.loads(command("json")), talk[0]
    assert row["text"] == " ".join(talk[1])
    assert create(path).text == create(path, response_format="json").text == row["text"]
    assert create(path, response_format="text") == f"{row['text']}\n"
    assert create(path, response_format="srt") == command("srt")
    assert create(path, response_format="vtt") == command("vtt")
    assert create(path, prompt="Hello.", temperature=0.2, language="en").text == row["text"]

    verbose = create(
        path, response_format="verbose_json", timestamp_granularities=["word", "segment"]
    )
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.to_dict(), strict=True)
    assert [word.to_dict() for word in verbose.words] == row["words"]
    assert verbose.duration == pytest.approx(soundfile.info(path).duration, abs=1e-3)
    assert "".join(segment.text for segment in verbose.segments) == f" {row['text']}"
    assert [segment.text.strip() for segment in verbose.segments] == talk[1]
    usual = create(path, response_format="verbose_json")
    assert usual.words is None and usual.segments == verbose.segments


def test_a_long_recording_streams_its_words_in_several_events(
    project, learned, talk, long_talk, create
):
    for path, fewest in [(talk[0], 1), (long_talk, 5)]:
        row = json.loads(
            project.call("transcribe", "--checkpoint_path", learned[0], path, "--format", "json")
        )
        *deltas, done = create(path, stream=True)
        assert done.type == "transcript.text.done" and len(deltas) >= fewest
        assert "".join(event.delta for event in deltas) == done.text == row["text"]
        assert [word for event in deltas for word in event.words] == row["words"]


@pytest.mark.parametrize(("form", "codec"), [("webm", "libopus"), ("mp4", "aac"), ("mp3", "mp3")])
def test_what_browsers_and_phones_record_is_read_whatever_its_name(
    project, learned, talk, create, form, codec
):
    content = encoded(soundfile.read(talk[0])[0], 16000, form, codec)
    (path := project.folder / f"talk.{form}").write_bytes(content)
    text = project.call("transcribe", "--checkpoint_path", learned[0], path).partition("\t")[2]
    assert create(("blob", content), response_format="text") == text != "\n"


def test_a_files_name_is_never_opened(talk, create):
    with pytest.raises(openai.BadRequestError, match="no known audio format"):
        create((str(talk[0]), b"no audio"))


def test_hotwords_steer_only_their_own_request(project, serving, learned, talk, held):
    (listed := project.folder / "hotwords.txt").write_text("cbc\nbaca\n", encoding="utf-8")
    flags = [
        "--checkpoint_path",
        learned[0],
        "--override",
        "decode.hotword_score=30",
        "decode.lexicon=false",
    ]
    plain, steered = (
        project.call("transcribe", talk[0], *more, *flags).split("\t")[1].strip()
        for more in ([], ["--hotwords", listed])
    )
    assert plain != steered
    fields = [{}, {"hotwords": "cbc, baca"}, {"keywords": ["cbc", "baca"]}, {"hotwords": "x"}]
    with serving(*flags) as server, ThreadPoolExecutor(4) as pool:
        create = client_of(server).audio.transcriptions.create
        with held(server) as waiting:
            answers = [pool.submit(create, file=talk[0], model="m", extra_body=f) for f in fields]
            wait_until(lambda: len(waiting) == 4)
        assert [answer.result().text for answer in answers[:3]] == [plain, steered, steered]
        assert (
            answers[3].exception().param == "hotwords"
            and "cannot spell 'x'" in answers[3].exception().message
        )


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"response_format": "diarized_json"}, "response_format", "Give one of: json, text"),
        (
            {"timestamp_granularities": ["word"]},
            "timestamp_granularities",
            "needs the response_format",
        ),
        (
            {"response_format": "verbose_json", "timestamp_granularities": ["letter"]},
            "timestamp_granularities",
            "word, segment",
        ),
        ({"response_format": "srt", "stream": True}, "stream", "json or text"),
        ({"include": ["logprobs"]}, "include", "does not offer"),
        ({"extra_body": {"hotword": "ab"}}, "hotword", "Did you mean hotwords"),
        ({"extra_body": {"hotwords": "ab," * 40_000}}, "hotwords", "limit of 100,000"),
    ],
)
def test_a_wrong_field_is_named(talk, create, fields, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as refusal:
        create(talk[0], **fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


def test_broken_requests_get_errors_in_openais_form(server, talk, create):
    content = talk[0].read_bytes()
    for broken, message in [
        (b"", "0 bytes"),
        (content[:9000], "cut short"),
        (content[:20], "'a.wav'"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            create(("a.wav", broken))
    unfinished = {
        "content": b"--a\r\nnonsense",
        "headers": {"content-type": "multipart/form-data; boundary=a"},
    }
    for request in [{}, {"json": {"file": "talk.wav"}}, {"data": {"file": "talk.wav"}}, unfinished]:
        answer = httpx.post(server.url + PATH, **request)
        assert answer.status_code == 400 and answer.json()["error"].keys() == {
            "message",
            "type",
            "param",
            "code",
        }
    assert httpx.get(server.url + PATH).json()["error"]["message"].endswith("Method Not Allowed")
    assert httpx.post(f"{server.url}/subtitles", json={"format": "doc"}).status_code == 400


def test_requests_that_wait_together_share_a_batch_and_a_bad_one_spoils_none(
    server, learned, create, held, monkeypatch
):
    rows, task, sizes = (
        read_rows(learned[1] / "test.json"),
        server.service.models[0].recognizer._task,
        [],
    )
    encode = task.encode
    monkeypatch.setattr(
        task,
        "encode",
        lambda batch, features: sizes.append(len(features)) or encode(batch, features),
    )
    soundfile.write(not_finite := io.BytesIO(), np.full(8000, np.nan), 16000, "FLOAT", format="WAV")
    files = [not_finite.getvalue(), *(learned[1] / row["audio"] for row in rows * 2)]
    with ThreadPoolExecutor(len(files)) as pool:
        with held(server) as waiting:
            bad, *answers = [pool.submit(create, file) for file in files]
            wait_until(lambda: len(waiting) == len(files))
        assert [answer.result().text for answer in answers] == [row["text"] for row in rows * 2]
    assert "NaN" in bad.exception().message and bad.exception().param == "file"
    assert min(sizes) >= 2 and len(sizes) <= len(rows)


def test_a_failure_of_the_model_costs_only_the_request_that_caused_it(
    server, learned, talk, create, held, monkeypatch, capfd
):
    task, short = server.service.models[0].recognizer._task, learned[1] / "test0.wav"
    encode = task.encode
    monkeypatch.setattr(
        task,
        "encode",
        lambda batch, features: 1 / 0 if features.shape[-1] > 150 else encode(batch, features),
    )
    with ThreadPoolExecutor(2) as pool:
        with held(server) as waiting:
            bad, good = (pool.submit(create, file) for file in (talk[0], short))
            wait_until(lambda: len(waiting) == 2)
        assert good.result().text == talk[1][0]
    assert bad.exception().status_code == 500 and "Zero" not in bad.exception().message
    assert "ZeroDivisionError" in capfd.readouterr().err


def test_a_long_recording_gives_way_to_a_short_one(server, talk, long_talk, create, held):
    finished = []
    with ThreadPoolExecutor(2) as pool, held(server) as waiting:
        for count, path in enumerate([long_talk, talk[0]], 1):
            pool.submit(create, path)
            wait_until(lambda count=count: len(waiting) == count)
        for job in waiting:
            job.finish = lambda text, finish=job.finish: (finished.append(text), finish(text))
    assert len(finished) == 2 and finished[0] == " ".join(talk[1])


def half_sent(server, content, share):
    """Open a request, and send this share of its body. Return the socket and the rest."""
    request = httpx.Request("POST", server.url + PATH, files={"file": content})
    body, address = request.read(), urlsplit(server.url)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    connection = socket.create_connection((address.hostname, address.port), 60)
    size = round(share * len(body))
    connection.sendall(f"POST {PATH} HTTP/1.1\r\n{head}\r\n".encode() + body[:size])
    return connection, body[size:]


def num_requests(server):
    return httpx.get(f"{server.url}/health").json()["requests"]


def test_a_client_that_leaves_frees_its_place_and_its_work(server, talk, held, capfd):
    with held(server) as waiting:
        connections = [half_sent(server, talk[0].read_bytes(), share)[0] for share in (0.5, 1)]
        wait_until(lambda: num_requests(server) == 2 and len(waiting) == 1)
        for connection in connections:
            connection.close()
        wait_until(lambda: num_requests(server) == 0 and not waiting)
    assert "Traceback" not in capfd.readouterr().err


def test_a_stalled_upload_is_ended(server, talk, monkeypatch):
    monkeypatch.setattr("asr.serving.guard._STALL_SECONDS", 0.1)
    with half_sent(server, talk[0].read_bytes(), 0.5)[0] as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_limits_are_refused_without_the_model(server, talk, create, held, monkeypatch):
    soundfile.write(silence := io.BytesIO(), np.zeros(101 * 8000), 8000, format="FLAC")
    with held(server):
        with half_sent(server, bytes(5 * 2**20), 0)[0] as connection:  # By its stated size alone.
            assert connection.recv(100).startswith(b"HTTP/1.1 413")
        for content, code in [
            (bytes(4 * 2**20 + 1), "file_too_large"),
            (bytes(9 * 2**20), "file_too_large"),
            (silence.getvalue(), "audio_too_long"),
            (encoded(np.zeros(103 * 8000), 8000, "webm", "libopus"), "audio_too_long"),
        ]:
            with pytest.raises(openai.APIStatusError, match="limit of") as refusal:
                create(content)
            assert (refusal.value.status_code, refusal.value.code) == (413, code)
        request = httpx.Request("POST", server.url, files={"file": bytes(5 * 2**20)})
        headers = {"content-type": request.headers["content-type"]}
        for path in (PATH, "/subtitles"):
            unstated = iter([request.read(), *[bytes(2**20)] * 12])
            assert (
                httpx.post(server.url + path, content=unstated, headers=headers).status_code == 413
            )

        monkeypatch.setattr(server.service.requests, "_limit", 1)
        wait_until(lambda: num_requests(server) == 0)
        with half_sent(server, talk[0].read_bytes(), 1)[0]:
            wait_until(lambda: num_requests(server) == 1)
            with pytest.raises(openai.RateLimitError, match="--max_queue"):
                create(talk[0])


def test_two_runs_are_chosen_by_name_and_whisper_is_told_the_language(
    project, serving, learned, talk
):
    project.convert(save_whisper)
    runs, clip = [learned[0], project.folder / "base"], learned[1] / "test0.wav"
    with serving("--checkpoint_path", *runs) as server:
        client = client_of(server)
        create = client.audio.transcriptions.create
        assert [model.id for model in client.models.list()] == ["run", "base"]
        assert (
            create(file=clip, model="whisper-1").text
            == create(file=clip, model="run").text
            == talk[1][0]
        )
        row = json.loads(
            project.call(
                "transcribe",
                "--checkpoint_path",
                runs[1],
                clip,
                "--language",
                "cs",
                "--format",
                "json",
            )
        )
        answer = create(file=clip, model="base", language="cs", response_format="verbose_json")
        assert (answer.text, answer.language) == (row["text"], "cs")
        with pytest.raises(openai.NotFoundError, match="Give run or base"):
            create(file=clip, model="bass")
        with pytest.raises(openai.BadRequestError, match="no token for the language 'xx'"):
            create(file=clip, model="base", language="xx")


@pytest.mark.slow
def test_sigterm_finishes_requests_and_streams(started, learned, talk):
    connect = pytest.importorskip("websockets.sync.client").connect
    samples, text = soundfile.read(talk[0], dtype="int16")[0], " ".join(talk[1])
    with started("--checkpoint_path", learned[0], "--pause_seconds", 9) as process:
        connection, rest = half_sent(process, talk[0].read_bytes(), 0.5)
        with connect(f"ws{process.url[4:]}/v1/audio/stream") as stream:
            stream.send(samples[: 3 * 16000].tobytes())
            assert not json.loads(stream.recv(60))["final"]
            process.send_signal(signal.SIGTERM)
            *_, last = map(json.loads, stream)
            assert (last["final"], last["text"], stream.close_code) == (True, talk[1][0], 1001)
        time.sleep(0.5)
        with connection:
            connection.sendall(rest)
            answer = connection.makefile("rb").read()
        assert json.loads(answer.partition(b"\r\n\r\n")[2])["text"] == text
        assert process.wait(60) == 0 and "Traceback" not in process.stderr.read()
