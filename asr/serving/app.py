"""Put the routes together, with the page and what it asks for."""

from pathlib import Path
from typing import Literal

import pydantic
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from asr.serving import formats
from asr.serving.guard import Guard
from asr.serving.live import live_routes
from asr.serving.responses import Refusal, json_response
from asr.serving.service import Service
from asr.serving.transcriptions import transcription_routes
from asr.support.errors import InputError, RunError
from asr.text.transcripts import Transcript, Word

_PAGE = Path(__file__).with_name("page")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


class _TimedWord(pydantic.BaseModel):
    word: str = pydantic.Field(pattern=r"^\S+$")
    start: float = pydantic.Field(ge=0, le=1e9)
    end: float = pydantic.Field(ge=0, le=1e9)
    spaced: bool = True


class _Subtitles(pydantic.BaseModel):
    format: Literal["srt", "vtt"]
    duration: float = pydantic.Field(0, ge=0, le=1e9)
    words: list[_TimedWord] = pydantic.Field(max_length=200_000)


def make_app(service: Service, key: str | None, review: APIRouter | None = None) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # Its own docs load others' scripts.
    for router in filter(None, [transcription_routes(service), live_routes(service), review]):
        app.include_router(router)
    for path in _PAGE.iterdir():
        _add_file(app, "/" if path.suffix == ".html" else f"/page/{path.name}", path)
    errors = Refusal, InputError, RunError, HTTPException, RequestValidationError, ClientDisconnect
    for kind in (*errors, OSError):
        app.add_exception_handler(kind, _refuse)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if service.closing.is_set():
            return json_response({"status": "stopping"}, 503)
        load = {"requests": service.requests.num_taken, "streams": service.streams.num_taken}
        return json_response({"status": "ok"} | load)

    @app.get("/v1/models")
    async def models() -> Response:
        facts = {"object": "model", "created": 0, "owned_by": "asr"}
        rows = [{"id": model.name} | facts for model in service.models]
        return json_response({"object": "list", "data": rows})

    @app.get("/settings")
    async def settings() -> Response:
        names = [model.name for model in service.models]
        return json_response({"models": names, "has_review": bool(review)} | vars(service.limits))

    @app.post("/subtitles")
    def subtitles(given: _Subtitles) -> Response:
        words = (Word(each.word, each.start, each.end, 1.0) for each in given.words)
        transcript = Transcript(words, (), (each.spaced for each in given.words))
        transcript.seconds = given.duration
        return formats.respond(transcript, given.format, service.style)

    return Guard(app, key, service.limits.max_upload_mb)


def _add_file(app: FastAPI, address: str, path: Path) -> None:
    """Serve one of the page's files from memory. No request ever names a path."""
    if media_type := _MEDIA_TYPES.get(path.suffix):
        content = path.read_bytes()
        app.add_api_route(address, lambda: Response(content, media_type=media_type))


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error.__cause__, Refusal):  # FastAPI wraps what is raised while it reads a body.
        error = error.__cause__
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
    elif isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        error = Refusal(400, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}.")
    elif isinstance(error, ClientDisconnect):
        error = Refusal(400, "The request was cut short.")
    elif isinstance(error, OSError):
        error = Refusal(500, f"The server cannot store the request: {error.strerror}.")
    return Refusal.of(error).response()
