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
        """Call this before the files are written, so that a kill leaves none unaccounted for."""
        self.add_checksums(map(_checksum, contents))

    def add_checksums(self, new: Iterable[str]) -> None:
        checksums = dict.fromkeys([*self._checksums(), *new])
        write_atomically(self.path, "".join(f"{checksum}\n" for checksum in checksums))

    def foreign(self, paths: Iterable[Path]) -> list[Path]:
        """Those of the files that exist, and are not as a command wrote them."""
        ours = set(self._checksums())
        return [path for path in paths if path.is_file() and file_checksum(path) not in ours]

    def _checksums(self) -> list[str]:
        return self.path.read_bytes().decode("latin-1").split() if self.path.exists() else []


def signed(page: str) -> bytes:
    """An HTML page that ends with its own checksum, since it has no folder of its own."""
    content = bytes(as_bytes(page))
    return content + _signature(content)


def is_signed(path: Path) -> bool:
    """Whether the file is a page as `signed` made it."""
    if not path.is_file():
        return False
    content, length = path.read_bytes(), len(_signature(b""))
    return content[-length:] == _signature(content[:-length])


def set_aside(folder: Path, paths: Iterable[Path], reason: str, copy: bool = False) -> Path:
    """Put files where no command touches them, and return that place."""
    numbered = (folder / "set-aside" / f"{reason}-{n}" for n in itertools.count(1))
    place = next(path for path in numbered if not path.exists())
    with writing(place):
        place.mkdir(parents=True)
        for path in paths:
            (shutil.copy if copy else shutil.move)(path, place / path.name)
    return place


def _signature(content: bytes) -> bytes:
    return f"<!-- sha256 {_checksum(content)} -->\n".encode()


def _checksum(content: Content) -> str:
    return hashlib.sha256(as_bytes(content)).hexdigest()
