"""When ranks fail, the first cause is kept in the store, so that the user reads it once."""

import json
import os
import sys
import traceback
from typing import NamedTuple

import torch.distributed as dist

from asr.support.errors import InputError, RunError

_KEY = "failure"
_LOST_CONTACT = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


class Failure(NamedTuple):
    message: str
    status: int = 1
    secondary: bool = False  # It is only the effect of another rank's death.

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        if isinstance(error, InputError):
            return cls(str(error), 2)
        if isinstance(error, RunError):
            return cls(f"rank {rank}: {error}")
        if isinstance(error, RuntimeError) and any(text in str(error) for text in _LOST_CONTACT):
            return cls(f"rank {rank} lost contact with another rank: {error}", secondary=True)
        return cls(f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")

    @classmethod
    def first(cls, store: dist.Store) -> "Failure | None":
        return cls(*json.loads(store.get(_KEY))[:3]) if store.check([_KEY]) else None

    def report(self, store: dist.Store | None, has_launcher: bool) -> None:
        """Our launcher prints the first failure. Without it, the rank that had it does."""
        try:
            entry = json.dumps([*self, os.urandom(4).hex()])  # Ranks may fail with the same words.
            is_first = store is None or store.compare_set(_KEY, "", entry).decode() == entry
        except RuntimeError:  # The store went with the process that held it.
            is_first = not self.secondary
        if is_first and not has_launcher:
            print(f"error: {self.message}", file=sys.stderr, flush=True)

    def as_error(self) -> Exception:
        return InputError(self.message) if self.status == 2 else RunError(self.message)
