"""Decide which files a command may replace.

A command never replaces its own input or a part of a run. It replaces any other file only with
`--overwrite`, unless that file is its own earlier result and nobody has edited it since.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from asr.runs.folder import RunFolder
from asr.support.errors import InputError, shortlist
from asr.support.files import write_atomically, writing
from asr.support.ledger import Ledger, set_aside
from asr.support.log import log

Inputs = Iterable[str | Path | None]


def check_outputs(paths: Iterable[Path], overwrite: bool, inputs: Inputs = ()) -> None:
    """Raise unless the command may write these files."""
    taken = {_file_id(path): path for path in paths if path.is_file()}
    for source in filter(None, inputs) if taken else ():
        with contextlib.suppress(OSError, ValueError):  # An input may be missing.
            if path := taken.get(_file_id(source)):
                raise InputError(
                    f"{path} is an input of this command, and is never replaced. Choose another "
                    "--output."
                )
    for path in taken.values():
        for entry in [path.resolve(), *path.resolve().parents]:
            if (run := RunFolder(entry.parent)).owns(entry.name):
                raise InputError(
                    f"{path} is part of the run in {run}, and is never replaced. Choose another "
                    "--output."
                )
    if taken and not overwrite:
        raise InputError(f"{next(iter(taken.values()))} exists. Pass --overwrite to replace it.")


class ResultFiles:
    """Files that a command writes anew each time that it runs, such as an evaluation's.

    A folder that `predates_ledger` was filled before checksums were kept. Its files cannot be told
    from edited ones, so they are set aside without asking.
    """

    def __init__(self, folder: Path, names: Sequence[str], predates_ledger: bool) -> None:
        self.folder, self._ledger = folder, Ledger(folder)
        self._paths = [folder / name for name in names]
        self._predates_ledger = predates_ledger and not self._ledger.path.exists()

    def edited(self) -> list[Path]:
        """List the result files that a person has written or edited."""
        return [] if self._predates_ledger else self._ledger.edited(self._paths)

    def check(self, overwrite: bool, inputs: Inputs = ()) -> None:
        check_outputs(self._paths, True, inputs)
        if not overwrite and (edited := self.edited()):
            raise InputError(
                f"{edited[0]} exists, and is not as this command wrote it. Choose another "
                "--output, or pass --overwrite."
            )

    def write(self, files: Mapping[str, str]) -> None:
        """Write the results, after setting aside any edited ones, even if edited meanwhile."""
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            if foreign := self._ledger.edited(self._paths):
                backup = set_aside(self.folder, foreign, "replaced")
                log.info(f"{shortlist(path.name for path in foreign)}: kept in {backup}.")
            self._ledger.add(files.values())
            for path in self._paths:
                if path.name in files:
                    write_atomically(path, files[path.name])
                else:
                    path.unlink(missing_ok=True)


def _file_id(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)  # noqa: PTH116
    return status.st_dev, status.st_ino
