"""The progress bar of an epoch, for terminals."""

import time

from rich import progress
from rich.console import Console

from asr.support.log import clock

_REDRAW_SECONDS = 0.2


class EpochBar:
    def __init__(self, epoch: int, epochs: int, done: int, total: int, epochs_left: int) -> None:
        self._bar = progress.Progress(
            progress.TextColumn(f"Epoch {epoch}/{epochs}"),
            progress.BarColumn(bar_width=16),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            console=Console(stderr=True, soft_wrap=True),
            auto_refresh=False,  # Loader workers are forked, which a drawing thread makes unsafe.
            transient=True,
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        self._first, self._last = done, total * (1 + epochs_left)
        self._started = self._drawn = time.monotonic()
        self._bar.start()
        self._bar.console.show_cursor()  # A rank that is killed could not bring it back.

    def update(self, done: int, loss: float, audio_seconds: float) -> None:
        now = time.monotonic()
        if now - self._drawn < _REDRAW_SECONDS:
            return
        elapsed, self._drawn = now - self._started, now
        left = clock(elapsed / (done - self._first) * (self._last - done))
        text = f"loss {loss:.3f}  {audio_seconds / elapsed:,.0f} s of audio/s  {left} left"
        self._bar.update(self._task, completed=done, description=text, refresh=True)

    def close(self) -> None:
        self._bar.stop()
