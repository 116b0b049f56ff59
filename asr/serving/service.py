"""Hold what all routes share: the models, their worker, and the limits on requests."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from asr.inference.recognizer import Recognizer
from asr.serving.responses import Refusal
from asr.serving.worker import Call, Worker
from asr.support.defaults import ServingLimits, SubtitleStyle
from asr.support.errors import InputError

Result = TypeVar("Result")

_OPENAI_PREFIXES = ("whisper-1", "gpt-")
_MOST_HOTWORD_CHARACTERS = 100_000


class Model(NamedTuple):
    name: str
    recognizer: Recognizer
    language: str | None  # The run's own.


class Places:
    """Counts the requests of one kind that are under way, and refuses any beyond the limit."""

    def __init__(self, limit: int, kind: str, flag: str) -> None:
        self._limit, self.num_taken = limit, 0
        self._message = (
            f"The server has {limit} {kind}, which is its limit ({flag}). Try again soon."
        )

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        if self.num_taken >= self._limit:
            raise Refusal(429, self._message, code="server_busy")
        self.num_taken += 1
        try:
            yield
        finally:
            self.num_taken -= 1


@dataclass
class Service:
    models: list[Model]
    limits: ServingLimits = field(default_factory=ServingLimits)
    style: SubtitleStyle = field(default_factory=SubtitleStyle)
    hotwords: tuple[str, ...] = ()  # Every request has these, beside its own.
    stream_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.worker = Worker(self.models[0].recognizer)
        self.requests = Places(self.limits.max_queue, "requests waiting", "--max_queue")
        self.streams = Places(self.limits.max_streams, "live streams", "--max_streams")
        self.closing = asyncio.Event()

    def model(self, name: str | None, language: str | None) -> Model:
        """Choose a request's model. Code that was written for OpenAI's models gets the first."""
        named = [model for model in self.models if model.name == name]
        if not (named or len(self.models) == 1 or not name or name.startswith(_OPENAI_PREFIXES)):
            choices = " or ".join(model.name for model in self.models)
            message = f"There is no model {name!r}. Give {choices}."
            raise Refusal(404, message, "model", "model_not_found")
        model = (named or self.models)[0]
        try:
            model.recognizer.check_language(language)
        except InputError as error:
            raise Refusal.of(error, "language") from None
        return model

    def hotwords_with(self, values: Iterable[str]) -> tuple[str, ...]:
        """Add a request's hotwords, which are parted by commas or lines."""
        if len(text := "\n".join(values)) > _MOST_HOTWORD_CHARACTERS:
            limit = f"{_MOST_HOTWORD_CHARACTERS:,} characters"
            raise Refusal(400, f"The hotwords pass the limit of {limit}. Give fewer.", "hotwords")
        phrases = map(str.strip, text.replace(",", "\n").splitlines())
        return (*self.hotwords, *filter(None, phrases))

    def check_length(self, seconds: float, what: str) -> None:
        if seconds > (limit := self.limits.max_audio_seconds):
            message = f"{what} is longer than the limit of {limit:,g} s (--max_audio_seconds)."
            raise Refusal(413, f"{message} Send it in parts.", "file", "audio_too_long")

    async def call(self, function: Callable[[], Result]) -> Result:
        """Run a function that uses a model, on the worker's thread."""
        outcomes, deliver = mailbox()
        self.worker.submit(job := Call(function, finish=deliver))
        try:
            outcome = await outcomes.get()
        finally:
            self.worker.cancel(job)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def mailbox() -> tuple[asyncio.Queue[Any], Callable[[Any], object]]:
    """Return a queue, and a function with which another thread puts something in it."""
    queue: asyncio.Queue[Any] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def deliver(item: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The server has stopped, so nobody waits for it.
            loop.call_soon_threadsafe(queue.put_nowait, item)

    return queue, deliver
