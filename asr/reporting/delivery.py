"""Send each recording's result to standard output, or to a file of its own."""

import collections
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from asr.reporting.transcripts import FORMATS, TranscribedFile
from asr.support.errors import InputError
from asr.support.files import write_output
from asr.support.log import log


class Delivery:
    """Made before the work, so that a clash shows at once. `files` are (path, relative name)."""

    def __init__(self, files: Sequence[tuple[str, Path]], form: str, folder: Path | None) -> None:
        self.format, self.paths = FORMATS[form], [path for path, _ in files]
        if not folder and not self.format.joins and len(files) > 1:
            raise InputError(
                f"{form} takes one file for each recording. Give a folder as --output."
            )
        self._folder = folder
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
        self.names = _recording_names(self.paths) if form == "ctm" else [""] * len(files)

    def send(self, results: Iterable[TranscribedFile | InputError]) -> int:
        """One fault does not cost the other recordings their results. Return the exit status."""
        status = num_written = num_words = 0
        for number, result in enumerate(results):
            if isinstance(result, InputError):
                named = "" if self.paths[number] in str(result) else f"{self.paths[number]}: "
                print(f"error: {named}{result}", file=sys.stderr)
                status = 2
                continue
            rendered = self.format.render(result._replace(name=self.names[number]))
            # UTF-8 in any locale, and a file's name in the bytes that it has.
            content = rendered.encode(errors="surrogateescape")
            if self.targets:
                write_output(last := self.targets[number], content)
                num_written, num_words = num_written + 1, num_words + len(result.transcript.words)
            else:
                sys.stdout.buffer.write(content)
                sys.stdout.buffer.flush()
        if num_written:
            where = last if num_written == 1 else f"{num_written:,} files in {self._folder}"
            log.info(f"Wrote {where}, with {num_words:,} words.")
        return status


def _recording_names(paths: Sequence[str]) -> list[str]:
    """Each file's stem, or where several share one, as much of the path as tells them apart."""
    by_stem = collections.defaultdict(list)
    for path in paths:
        by_stem[_without_spaces(Path(path).stem)].append(path)
    names: dict[str, str] = {}
    for stem, group in by_stem.items():
        files = [Path(os.path.abspath(path)) for path in group]  # noqa: PTH100
        top = os.path.commonpath([file.parent for file in files])
        forms = [file.relative_to(top).with_suffix("") for file in files]
        if len(set(forms)) < len(forms):
            forms = [file.relative_to(top) for file in files]
        for path, form in zip(group, forms):
            names[path] = _without_spaces(str(form)) if len(group) > 1 else stem
    owners: dict[str, int] = {}
    for number, path in enumerate(paths):
        if (first := owners.setdefault(names[path], number)) != number:
            raise InputError(
                f"{paths[first]} and {path} would both be called {names[path]} in the CTM. "
                "Rename one, or give it once."
            )
    return [names[path] for path in paths]


def _without_spaces(name: str) -> str:
    return re.sub(r"\s", "_", name)
