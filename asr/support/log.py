"""Log plain lines to standard error and the run's log file. `debug` goes to the file alone."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger("asr")
log_once = functools.cache(log.warning)


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.path: Path | None = None
        self.unwritten: list[str] = []  # Lines wait here until the run folder is open.

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage() + "\n"
        # A closed terminal or a full disk must not end a run by way of its log.
        if record.levelno > logging.DEBUG:
            with contextlib.suppress(OSError):
                sys.stderr.write(line)  # Looked up each time, since a progress bar replaces it.
                sys.stderr.flush()
        self.unwritten.append(line)
        self.flush()

    def flush(self) -> None:
        if self.path and self.unwritten:
            lines, self.unwritten = self.unwritten, []
            with contextlib.suppress(OSError), self.path.open("ab") as file:
                file.write("".join(lines).encode(errors="replace"))


_handler = _Handler()


def log_to_console() -> None:
    log.addHandler(_handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False


@contextlib.contextmanager
def logging_to_console() -> Iterator[None]:
    """Log to the console within the block, and then restore the calling program's settings."""
    handlers, level, propagates = log.handlers.copy(), log.level, log.propagate
    was_disabled, log.disabled = log.disabled, False
    log_to_console()
    try:
        yield
    finally:
        log.handlers, log.propagate, log.disabled = handlers, propagates, was_disabled
        log.setLevel(level)
        _handler.path, _handler.unwritten = None, []


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


@contextlib.contextmanager
def without_repeats() -> Iterator[None]:
    """Log each line once in this block, where several jobs would make the same remarks."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(seen)
        seen.add(record.getMessage())
        return len(seen) > count

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def log_to_file(path: Path | None) -> None:
    _handler.path = path
    _handler.flush()


def clock(seconds: float) -> str:
    whole = round(seconds)
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"
