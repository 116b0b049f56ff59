"""Take live audio over a WebSocket, and answer with the rows of `asr.transcribe --stream`."""

import asyncio
import contextlib

import numpy as np
from fastapi import APIRouter, WebSocket, WebSocketDisconnect, status

from asr.data.audio.piped import is_container
from asr.inference.stream import Stream
from asr.reporting.delivery import LiveRows
from asr.serving.responses import Refusal
from asr.serving.service import Service
from asr.support.files import as_json

MAX_MESSAGE_BYTES = 2**22

_PROTOCOL, _FINISH = "asr", "finish"
_IDLE_SECONDS = 60
# The most audio in one step. With more of it waiting, the socket is not read.
_BACKLOG_SECONDS = 30
_SAMPLE_BYTES = 2


def live_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.websocket("/v1/audio/stream")
    async def stream(socket: WebSocket) -> None:
        await socket.accept(_PROTOCOL if _PROTOCOL in socket.scope["subprotocols"] else None)
        with contextlib.suppress(WebSocketDisconnect):
            try:
                with service.streams.taken():
                    await _Session(socket, service, *await _open_stream(socket, service)).run()
                    is_cut_off = service.closing.is_set()
                    await socket.close(status.WS_1001_GOING_AWAY if is_cut_off else 1000)
            except WebSocketDisconnect:
                raise
            except Exception as error:
                await _send(socket, Refusal.of(error).body())
                await socket.close(status.WS_1008_POLICY_VIOLATION)

    return router


async def _open_stream(socket: WebSocket, service: Service) -> tuple[Stream, int]:
    query = socket.query_params
    recognizer = service.model(query.get("model"), language := query.get("language")).recognizer
    try:
        rate = int(query.get("sample_rate", recognizer.sample_rate))
    except ValueError:
        raise Refusal(
            400, "sample_rate must be a whole number, such as 16000.", "sample_rate"
        ) from None
    hotwords = service.hotwords_with(query.getlist("hotwords"))
    options = service.stream_options
    stream = await service.call(
        lambda: recognizer.stream(rate, hotwords, language=language, **options)
    )
    return stream, rate


class _Session:
    """One task collects the audio, while another gives the model all that has come meanwhile."""

    def __init__(self, socket: WebSocket, service: Service, stream: Stream, rate: int) -> None:
        self._socket, self._service, self._stream = socket, service, stream
        self._bytes_a_second, self._rows = _SAMPLE_BYTES * rate, LiveRows()
        self._backlog, self._backlog_limit = bytearray(), _BACKLOG_SECONDS * self._bytes_a_second
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        receiving = asyncio.create_task(self._receive())
        endings = [receiving, asyncio.create_task(self._service.closing.wait())]
        for task in endings:
            task.add_done_callback(lambda _: self._has_news.set())
        try:
            is_over = False
            while not is_over:
                await self._has_news.wait()
                self._has_news.clear()
                is_over = any(task.done() for task in endings)
                if receiving.done() and isinstance(receiving.exception(), WebSocketDisconnect):
                    receiving.result()
                while len(self._backlog) > self._backlog_limit:
                    await self._answer(is_over=False)
                await self._answer(is_over)
            if receiving.done():  # A refusal comes after the text, so that none of that is lost.
                receiving.result()
        finally:
            for task in endings:
                task.cancel()

    async def _answer(self, is_over: bool) -> None:
        size = min(len(self._backlog), self._backlog_limit) // _SAMPLE_BYTES * _SAMPLE_BYTES
        samples = np.frombuffer(bytes(self._backlog[:size]), "<i2")
        del self._backlog[:size]
        self._has_room.set()

        def step() -> list[dict[str, object]]:
            transcript = self._stream.feed(samples, catch_up=True)
            return self._rows.news(self._stream.finish() if is_over else transcript)

        for row in await self._service.call(step):
            await _send(self._socket, row)

    async def _receive(self) -> None:
        num_bytes = 0
        while (content := await self._next_audio()) is not None:
            if not num_bytes and is_container(content):
                raise Refusal(400, "Send raw 16-bit samples, and not a WAV, WebM or other file.")
            num_bytes += len(content)
            self._service.check_length(num_bytes / self._bytes_a_second, "The stream")
            self._backlog += content
            self._has_news.set()
            if len(self._backlog) > self._backlog_limit:
                self._has_room.clear()
                await self._has_room.wait()

    async def _next_audio(self) -> bytes | None:
        try:
            message = await asyncio.wait_for(self._socket.receive(), _IDLE_SECONDS)
        except TimeoutError:
            raise Refusal(408, f"No audio came for {_IDLE_SECONDS} s. Connect again.") from None
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        if message.get("text") not in (None, _FINISH):
            raise Refusal(400, f"Send samples as binary messages, and then the text `{_FINISH}`.")
        return message.get("bytes")


async def _send(socket: WebSocket, row: dict[str, object]) -> None:
    await socket.send_text(as_json(row).rstrip())
