"""Tell the files that a command wrote from those that a person has written or edited."""

import hashlib
import itertools
import shutil
from collections.abc import Iterable
from pathlib import Path

from asr.support.files import Content, as_bytes, file_checksum, write_atomically, writing


class Ledger:
    """A folder's `.written`, which has the checksum of each file that a command put there."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / ".written"

    def add(self, contents: Iterable[Content]) -> None:
        """Record files before they are written, so that a kill leaves none unaccounted for."""
        self.add_checksums(map(_checksum, contents))

    def add_checksums(self, new: Iterable[str]) -> None:
        checksums = dict.fromkeys([*self._checksums(), *new])
        write_atomically(self.path, "".join(f"{checksum}\n" for checksum in checksums))

    def edited(self, paths: Iterable[Path]) -> list[Path]:
        """List the files that exist and are not as a command wrote them."""
        written = set(self._checksums())
        return [path for path in paths if path.is_file() and file_checksum(path) not in written]

    def _checksums(self) -> list[str]:
        return self.path.read_bytes().decode("latin-1").split() if self.path.exists() else []


def signed(page: str) -> bytes:
    """Append an HTML page's checksum to it, since the page has no folder for a ledger."""
    content = bytes(as_bytes(page))
    return content + _signature(content)


def is_signed(path: Path) -> bool:
    """Say whether the file is a page that `signed` made and nobody has edited."""
    if not path.is_file():
        return False
    content, length = path.read_bytes(), len(_signature(b""))
    return content[-length:] == _signature(content[:-length])


def set_aside(folder: Path, paths: Iterable[Path], reason: str, copy: bool = False) -> Path:
    """Put files where no command touches them, and return their new folder."""
    numbered = (folder / "set-aside" / f"{reason}-{n}" for n in itertools.count(1))
    backup = next(path for path in numbered if not path.exists())
    with writing(backup):
        backup.mkdir(parents=True)
        for path in paths:
            (shutil.copy if copy else shutil.move)(path, backup / path.name)
    return backup


def _signature(content: bytes) -> bytes:
    return f"<!-- sha256 {_checksum(content)} -->\n".encode()


def _checksum(content: Content) -> str:
    return hashlib.sha256(as_bytes(content)).hexdigest()
