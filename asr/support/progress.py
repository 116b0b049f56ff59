"""Show how far a long task is: as a bar on a terminal, and elsewhere as a line now and then."""

import sys
import time
from collections.abc import Generator, Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

from asr.support.log import clock, log

Item = TypeVar("Item")

_REDRAW_SECONDS = 0.2
_LOG_SECONDS = 30


def with_progress(
    items: Iterable[Item], description: str, total: int | None, shown: bool = True
) -> Generator[Item, None, None]:
    show = _as_bar if sys.stderr.isatty() else _as_lines
    yield from show(items, description, total) if shown else items


def _as_bar(items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    # Loader workers are forked, which a drawing thread makes unsafe.
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
        bar.console.show_cursor()  # A process that is killed could not bring it back.
        task, drawn = bar.add_task(description, total=total), time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            if (now := time.monotonic()) - drawn >= _REDRAW_SECONDS:
                text, drawn = description if total else f"{description}: {done:,}", now
                bar.update(task, completed=done, description=text, refresh=True)


def _as_lines(items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    started = logged = before = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - logged >= _LOG_SECONDS:
            logged = now
            if total and done > 1:
                # Items may come in bursts, so the wait for this one may have paid for many more.
                left = clock((before - started) / (done - 1) * (total - done))
                log.info(f"{description}: {done:,} of {total:,}, {left} left.")
            else:
                log.info(f"{description}: {done:,} so far.")
        before = now
