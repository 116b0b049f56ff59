"""Turn Ctrl-C, SIGTERM and SIGUSR1 into a request that the loop honours between steps."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

from asr.support.processes import STOP_SIGNALS


class Stopped(Exception):
    """All ranks agreed to stop for a signal."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.status = 128 + number


class StopRequest:
    def __init__(self, is_called: bool = False) -> None:
        self.number: int | None = None
        self._is_called = is_called

    def votes(self) -> list[int]:
        """One count a signal, to be summed over the ranks."""
        return [int(self.number == number) for number in STOP_SIGNALS]

    @staticmethod
    def raise_if_agreed(votes: Sequence[int]) -> None:
        for number, count in zip(STOP_SIGNALS, votes):
            if count:
                raise Stopped(number)

    @contextlib.contextmanager
    def listening(
        self, impatient: bool, forward: Callable[[int], None] | None = None
    ) -> Iterator[None]:
        """If `impatient`, a second Ctrl-C ends this process, or only the call, and the ranks."""

        def handle(number: int, _frame: object) -> None:
            if impatient and number == signal.SIGINT and self.number is not None:
                if self._is_called:
                    raise KeyboardInterrupt
                os._exit(128 + number)
            if impatient and self.number is None:
                with contextlib.suppress(OSError):
                    os.write(2, b"\nStopping after this step. Ctrl-C again exits at once.\n")
            self.number = self.number or number
            if forward:
                forward(number)

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
