"""Answer OpenAI's `POST /v1/audio/transcriptions`, at once or as events while the work goes on."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from asr.data.audio import AudioError
from asr.serving import formats
from asr.serving.guard import UPLOAD_PATH
from asr.serving.responses import Refusal
from asr.serving.service import Service, mailbox
from asr.serving.uploads import Upload, read_upload
from asr.serving.worker import Transcription
from asr.support.files import as_bytes, as_json
from asr.text.transcripts import Transcript


class _Part(NamedTuple):
    """The next words of a recording that is still in work."""

    transcript: Transcript


def transcription_routes(service: Service) -> APIRouter:
    router = APIRouter()

    async def until_answered() -> AsyncIterator[contextlib.ExitStack]:
        with contextlib.ExitStack() as ending:
            ending.enter_context(service.requests.taken())
            yield ending

    @router.post(UPLOAD_PATH)
    async def transcribe(
        request: Request, ending: Annotated[contextlib.ExitStack, Depends(until_answered)]
    ) -> Response:
        async with request.form(max_files=1) as data:
            upload = await run_in_threadpool(read_upload, data, service, ending)
        outcomes, deliver = mailbox()
        job = Transcription(
            upload.model.recognizer, upload.source, upload.seconds, upload.hotwords, finish=deliver
        )
        if upload.is_streamed:
            job.on_words = lambda words: deliver(_Part(words))
        service.worker.submit(job)
        ending.callback(service.worker.cancel, job)

        first = await _unless_disconnected(request, outcomes)
        if isinstance(first, Exception):
            raise _refusal(first, upload)
        if upload.is_streamed:
            return StreamingResponse(
                _events(first, outcomes, upload), media_type="text/event-stream"
            )
        settings = service.style, upload.granularities, upload.language or upload.model.language
        return await run_in_threadpool(formats.respond, first, upload.form, *settings)

    return router


async def _unless_disconnected(request: Request, outcomes: asyncio.Queue[Any]) -> Any:
    async def watch() -> None:
        await request.receive()  # After the body, the only message is that the client has left.
        outcomes.put_nowait(None)

    leaving = asyncio.create_task(watch())
    try:
        if (outcome := await outcomes.get()) is None:
            raise ClientDisconnect
        return outcome
    finally:
        leaving.cancel()


def _refusal(error: Exception, upload: Upload) -> Refusal:
    is_of_hotwords = upload.hotwords and not isinstance(error, AudioError)
    return Refusal.of(error, "hotwords" if is_of_hotwords else "file")


async def _events(
    outcome: Any, outcomes: asyncio.Queue[Any], upload: Upload
) -> AsyncIterator[bytes]:
    """Yield OpenAI's events. Ours also have the words' times, and the recording's length."""
    num_sent, extra = 0, {"duration": round(upload.seconds, 3)}

    def delta(words: Transcript) -> bytes:
        text = f" {words}" if num_sent and words.spaced[0] else words.text
        rows = formats.word_rows(words)
        return _event({"type": "transcript.text.delta", "delta": text, "words": rows} | extra)

    while isinstance(outcome, _Part):
        yield delta(outcome.transcript)
        num_sent += len(outcome.transcript.words)
        outcome = await outcomes.get()
    if isinstance(outcome, Exception):
        yield _event(_refusal(outcome, upload).body())
    elif outcome is not None:
        if rest := Transcript(outcome.words[num_sent:], (), outcome.spaced[num_sent:]):
            yield delta(rest)
        yield _event({"type": "transcript.text.done", "text": outcome.text} | extra)


def _event(content: dict[str, Any]) -> bytes:
    return bytes(as_bytes(f"data: {as_json(content)}\n"))
