"""A package whose children are folders, named by their path in hexadecimal.

A file that is imported below it cannot shadow an installed package, and any process can import it
from its name alone, as unpickling does. This module adds a finder to the process, so it is imported
only together with such a file.
"""

import importlib.machinery
import os
import sys

__path__: list[str] = []
PREFIX = f"{__name__}.folder_"


class _FolderFinder:
    @staticmethod
    def find_spec(name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        encoded = name.removeprefix(PREFIX)
        if encoded == name or "." in encoded:
            return None
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [os.fsdecode(bytes.fromhex(encoded))]
        return spec


sys.meta_path.append(_FolderFinder)
