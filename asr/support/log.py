"""Plain log lines, on standard error and in the run's log file. `debug` goes to the file alone."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger("asr")


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.path: Path | None = None
        self.early: list[str] = []  # What was said before the run folder was open.

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage() + "\n"
        # A closed terminal or a full disk must not end a run by way of its log.
        if record.levelno > logging.DEBUG:
            with contextlib.suppress(OSError):
                sys.stderr.write(line)  # Looked up each time, since a progress bar replaces it.
                sys.stderr.flush()
        self.early.append(line)
        self.flush()

    def flush(self) -> None:
        if self.path and self.early:
            lines, self.early = self.early, []
            with contextlib.suppress(OSError), self.path.open("ab") as file:
                file.write("".join(lines).encode(errors="replace"))


_lines = _Lines()


def log_to_console() -> None:
    log.addHandler(_lines)
    log.setLevel(logging.DEBUG)
    log.propagate = False


@contextlib.contextmanager
def logging_to_console() -> Iterator[None]:
    """The same for a while, in a program that has its own ideas of logging."""
    handlers, level, propagates = log.handlers.copy(), log.level, log.propagate
    was_disabled, log.disabled = log.disabled, False
    log_to_console()
    try:
        yield
    finally:
        log.handlers, log.propagate, log.disabled = handlers, propagates, was_disabled
        log.setLevel(level)
        _lines.path, _lines.early = None, []


@contextlib.contextmanager
def silenced(is_silent: bool = True) -> Iterator[None]:
    was_disabled, log.disabled = log.disabled, log.disabled or is_silent
    try:
        yield
    finally:
        log.disabled = was_disabled


def log_to_file(path: Path | None) -> None:
    _lines.path = path
    _lines.flush()


@functools.cache
def log_once(message: str) -> None:
    log.warning(message)


def clock(seconds: float) -> str:
    whole = round(seconds)
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"
