"""Read and check the form of a transcription request, before it takes any of the model's time."""

import contextlib
import difflib
import mmap
from typing import NamedTuple, cast

from starlette.datastructures import FormData, UploadFile

from asr.data import audio
from asr.data.utterance import Audio
from asr.inference.sources import WindowSource
from asr.serving.formats import FORMATS
from asr.serving.guard import too_large
from asr.serving.responses import Refusal
from asr.serving.service import Model, Service
from asr.support.errors import InputError

_USED = (
    *("file", "model", "language", "languages", "response_format", "stream"),
    *("timestamp_granularities", "hotwords", "keywords"),
)
_UNSUPPORTED = ("include", "known_speaker_names", "known_speaker_references")


class Upload(NamedTuple):
    model: Model
    audio: Audio  # Its source is the client's name for the file, which is only shown in messages.
    content: bytes
    seconds: float
    language: str | None
    hotwords: tuple[str, ...]
    form: str
    granularities: list[str]
    is_streamed: bool

    def source(self) -> WindowSource:
        windows = self.model.recognizer.cutter.windows(self.audio, content=self.content)
        return WindowSource(windows, self.seconds, language=self.language or "")


def read_upload(data: FormData, service: Service, ending: contextlib.ExitStack) -> Upload:
    """The upload's `content` lasts until `ending` is closed."""
    fields = _text_fields(data)

    def last(name: str) -> str | None:
        return fields[name][-1] if fields.get(name) else None

    form, granularities = (
        last("response_format") or "json",
        fields.get("timestamp_granularities", []),
    )
    stream = (last("stream") or "false").lower()
    _check_choice("response_format", form, FORMATS)
    _check_choice("stream", stream, ("true", "false"))
    for granularity in granularities:
        _check_choice("timestamp_granularities", granularity, ("word", "segment"))
    if granularities and form != "verbose_json":
        message = "timestamp_granularities needs the response_format verbose_json."
        raise Refusal(400, message, "timestamp_granularities")
    if stream == "true" and form not in ("json", "text"):
        raise Refusal(400, "stream needs the response_format json or text.", "stream")
    language = last("language") or (
        last("languages") if len(fields.get("languages", ())) == 1 else None
    )
    model = service.model(last("model"), language)
    hotwords = service.hotwords_with(fields.get("hotwords", []) + fields.get("keywords", []))
    recording = _read_audio(data.get("file"), service, ending)
    return Upload(model, *recording, language, hotwords, form, granularities, stream == "true")


def _text_fields(data: FormData) -> dict[str, list[str]]:
    """Collect the fields, of which lists may be named with `[]`. Empty ones count as absent."""
    fields: dict[str, list[str]] = {}
    for written, value in data.multi_items():
        name = written.partition("[")[0]
        if name in _UNSUPPORTED:
            raise Refusal(400, f"This server does not offer {name}. Leave it out.", name)
        # Clients send fields for other servers too, so only a likely slip is refused.
        if name not in _USED and (near := difflib.get_close_matches(name[:99], _USED, 1, 0.85)):
            raise Refusal(400, f"There is no field {name!r}. Did you mean {near[0]}?", name)
        if isinstance(value, str) and value.strip():
            fields.setdefault(name, []).append(value.strip())
    return fields


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise Refusal(400, f"{name} is {value[:99]!r}. Give one of: {', '.join(choices)}.", name)


def _read_audio(
    file: UploadFile | str | None, service: Service, ending: contextlib.ExitStack
) -> tuple[Audio, bytes, float]:
    if not isinstance(file, UploadFile):
        message = (
            "Send the recording as the file `file` of a multipart form, as in -F file=@talk.wav."
        )
        raise Refusal(400, message, "file")
    limits = service.limits
    if (file.size or 0) > limits.max_upload_mb * 2**20:
        raise too_large(limits.max_upload_mb)
    # A "member" is read from the given bytes alone, never from a path of this name.
    where = Audio(repr((file.filename or "")[:200]), kind="member")
    content = b""
    if file.size:  # It waits in a temporary file without a name, which lasts as long as this map.
        mapped = mmap.mmap(file.file.fileno(), 0, access=mmap.ACCESS_READ)
        content = cast(bytes, ending.enter_context(mapped))
    try:
        seconds = audio.probe(where, content, limits.max_audio_seconds).seconds
    except InputError as error:
        raise Refusal.of(error, "file") from None
    service.check_length(seconds, where.source)
    return where, content, seconds
