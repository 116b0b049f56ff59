"""Send each recording's result to standard output, or to a file of its own."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from asr.errors import InputError
from asr.files import refuse_to_replace, write_output
from asr.reporting.transcripts import FORMATS, Result


class Delivery:
    """Made before the work, so that a clash shows at once. `files` are (path, relative name)."""

    def __init__(
        self, files: Sequence[tuple[str, Path]], form: str, folder: Path | None, overwrite: bool
    ) -> None:
        self.format, self.paths = FORMATS[form], [path for path, _ in files]
        if not folder and not self.format.joins and len(files) > 1:
            raise InputError(
                f"{form} takes one file for each recording. Give a folder as --output."
            )
        self.targets = [
            folder / name.with_suffix(self.format.suffix) for _, name in files if folder
        ]
        owners: dict[Path, str] = {}
        for path, target in zip(self.paths, self.targets):
            if owners.setdefault(target, path) != path:
                raise InputError(
                    f"{owners[target]} and {path} would both be written to {target}. Give the "
                    "folder above both, or rename one."
                )
        refuse_to_replace(self.targets, overwrite)

    def send(self, results: Iterable[Result | InputError]) -> int:
        """One fault does not cost the other recordings their results. Return the exit status."""
        status = 0
        for number, result in enumerate(results):
            if isinstance(result, InputError):
                named = "" if self.paths[number] in str(result) else f"{self.paths[number]}: "
                print(f"error: {named}{result}", file=sys.stderr)
                status = 2
                continue
            # UTF-8 in any locale, and a file's name in the bytes that it has.
            content = self.format.render(result).encode(errors="surrogateescape")
            if self.targets:
                write_output(self.targets[number], content)
            else:
                sys.stdout.buffer.write(content)
                sys.stdout.buffer.flush()
        return status
