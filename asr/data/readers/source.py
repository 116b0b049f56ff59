"""Give a dataset module its view of a corpus, and record what it reads so the index is reusable."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from asr.config import CorpusConfig, TextConfig
from asr.data.audio import SUFFIXES
from asr.data.readers.split_names import OTHER_NAMES, USUAL_SPLITS
from asr.data.readers.walking import files_below
from asr.support.errors import Finding, InputError
from asr.support.files import file_state, is_visible, read_lines

_PLACEHOLDER = re.compile(r"^(\$?\{\w+\}|<\w+>|\$\w+)[/\\]")
_OTHER_SPLITS = [name for name in USUAL_SPLITS if name != "train"]
# Common Voice keeps its audio in clips/ or audios/, and LJ Speech in wavs/.
_AUDIO_FOLDERS = ("clips", "wavs", "audios", "audio")
_FOLDERS_ABOVE = 6
_MAX_WATCHED = 100_000


class MissingSplit(InputError):
    """The corpus has no subset of this name."""


class Source:
    def __init__(
        self,
        config: CorpusConfig,
        text: TextConfig | None = None,
        base_indices: dict[Path, int] | None = None,
    ) -> None:
        """Pass the `base_indices` of an earlier reading to start from the folders that it found."""
        self.config, self.text = config, text or TextConfig()
        self.root = Path(config.data_path)
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.consulted: dict[str, list[int]] = {}  # Each path's state when it was read.
        self.variables: dict[str, str | None] = {}  # The environment variables that were read.
        self.reusable = True
        # For each list, this is the index in `search_order` of the nearest folder with its audio.
        self.base_indices = base_indices or {}
        self.must_read_again = False  # True if a list's base folder changed after it was used.
        self._num_faulty = 0
        # These endings turn an id into a file name. The one that last matched comes first.
        self._endings = ["", ".wav", *sorted(SUFFIXES - {".wav"})]
        self._located: set[Path] = set()  # These lists have had a relative path resolved.
        self._bases: dict[Path, list[str]] = {}

    def lines(self, path: Path, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
        """Return a text file's lines with their numbers, whatever its encoding and line ends."""
        self.depends_on(path)
        return read_lines(path, keep_blank)

    def entries(self, folder: Path) -> list[Path]:
        """List a folder's files and folders in sorted order, without the hidden ones."""
        self.depends_on(folder)
        if not folder.is_dir():
            return []
        return sorted(p for p in folder.iterdir() if is_visible(p.name))

    def walk(self, folder: Path) -> Iterator[Path]:
        """Iterate over every file below a folder."""
        self.depends_on(folder)
        if not folder.is_dir():
            return iter(())
        return map(Path, files_below(str(folder), lambda inner: self.depends_on(Path(inner))))

    def depends_on(self, path: Path) -> None:
        """Have the index rebuilt when this path changes, appears or disappears."""
        self.consulted.setdefault(str(path), file_state(str(path)))

    def find(self, name: str, patterns: Iterable[str], folder: Path | None = None) -> Path:
        """Return a subset's first existing path. `{}` in each pattern stands for its name.

        The usual other names of a split (dev, valid, eval) and a `.gz` ending are tried too.
        """
        folder, patterns = folder or self.root, list(patterns)
        for alias in (name, *OTHER_NAMES.get(name, ())):
            for pattern in patterns:
                for ending in ("", ".gz"):
                    path = folder / (pattern.replace("{}", alias) + ending)
                    self.depends_on(path)
                    if path.is_dir() if pattern.endswith("/") else path.is_file():
                        return path
        expected = folder / patterns[0].replace("{}", name)
        raise MissingSplit(f"{expected} does not exist. Check data.data_path, or set data.splits.")

    def folder_of(self, name: str) -> Path:
        """Return a subset's folder. A corpus with no `train` folder is itself the training set."""
        try:
            return self.find(name, ["{}/", "data/{}/"])
        except MissingSplit:
            if name == "train":
                return self.root
            raise

    def files_of(self, name: str) -> list[Path]:
        """List a subset's files: those in its folder, and in folders such as `SPEAKER/test`."""
        named = [subset for subsets in self.config.splits.values() for subset in subsets]
        subsets = USUAL_SPLITS | {subset: subset for subset in named if subset not in USUAL_SPLITS}
        try:
            top, missing = self.folder_of(name), None
        except MissingSplit as error:
            top, missing = self.root, error
        files = [] if top == self.root else list(self.walk(top))
        # Only a corpus without a `train` folder trains on all that names no other subset.
        default = "train" if top == self.root else None
        for path in self.walk(self.root) if name in USUAL_SPLITS.values() else ():
            folders = path.relative_to(self.root).parts[:-1][:2]
            subset = next((subsets[folder] for folder in folders if folder in subsets), default)
            if subset == name and (top == self.root or not path.is_relative_to(top)):
                files.append(path)
        if missing and not files:
            raise missing
        return files

    def inside_split(self, path: Path, name: str) -> Path:
        """Return the path of a subset's file, without the folders that only name the subset."""
        for alias in (name, *OTHER_NAMES.get(name, ())):
            for folder in (self.root / alias, self.root / "data" / alias):
                if path.is_relative_to(folder):
                    return path.relative_to(folder)
        return path.relative_to(self.root.parent if self.root.is_file() else self.root)

    def named_for(self, name: str, paths: Iterable[Path]) -> list[Path]:
        """Return the paths with the subset's name as a word, as `cuts_dev.jsonl` for validation.

        If no path names the training set, it gets all the paths that name no other split.
        """
        paths = list(paths)

        def having(*words: str) -> list[Path]:
            pattern = re.compile(f"(?<![a-z])({'|'.join(map(re.escape, words))})(?![a-z])")
            inside = self.root.parent if self.root.is_file() else self.root
            return [path for path in paths if pattern.search(str(path.relative_to(inside)))]

        matches = having(name, *OTHER_NAMES.get(name, ()))
        if name == "train" and not matches:
            others = having(*_OTHER_SPLITS)
            matches = [path for path in paths if path not in others or path == self.root]
        if not matches or (self.root.is_file() and name != "train"):
            raise MissingSplit(
                f"{self.root} has no files of a subset {name}. Check data.data_path and "
                "data.dataset, or set data.splits."
            )
        return matches

    def list_file(
        self, name: str, suffixes: Iterable[str], is_list: Callable[[Path], bool] | None = None
    ) -> Path:
        """Return a subset's list file. A `data_path` that is itself a file is the training set.

        `is_list` tells lists of utterances from other files with these suffixes.
        """
        suffixes = list(suffixes)
        if self.root.is_file() and name == "train":
            return self.root
        folder = self.root.parent if self.root.is_file() else self.root
        if (folder / name).is_file():
            return folder / name
        suffixes += [suffix.upper() for suffix in suffixes]
        forms = ["{}", "{}_manifest", "manifest_{}", "{}-manifest"]
        try:
            path = self.find(name, [form + end for form in forms for end in suffixes], folder)
        except MissingSplit:
            endings = (*suffixes, *(f"{suffix}.gz" for suffix in suffixes))
            lists = [entry for entry in self.entries(folder) if entry.name.endswith(endings)]
            if is_list and name == "train" and len(lists) > 1:
                lists = list(filter(is_list, lists))
            # One list alone, whatever its name, is the training set, unless it is another split's.
            if name != "train" or len(lists) != 1 or lists[0].name.split(".")[0] in _OTHER_SPLITS:
                raise
            path = lists[0]
            self.note(f"{path} is the only list, so it is the training set.")
        if path == self.root:
            raise MissingSplit(f"{path} is the training set. Name the {name} set in data.splits.")
        return path

    def locate(self, written: str, listed_in: Path) -> str:
        """Return the absolute path of the audio that a list names, whether it exists or not.

        All of a list's relative paths start from one folder: the nearest that holds any of them.
        This runs once an utterance, so it works on strings: pathlib would triple its time.
        """
        written = _expand_path(written)
        if written.startswith("/"):
            return written
        if path := self._resolve(written, listed_in):
            return path
        self._located.add(listed_in)
        bases, nearest = self.search_order(listed_in), self.base_indices.get(listed_in)
        for base in bases if nearest is None else bases[: nearest + 1]:
            self.watch_faulty(f"{base}/{written}")
        return f"{bases[nearest or 0]}/{written}"

    def locate_recording(self, written: str, listed_in: Path) -> str:
        """Locate audio whose `written` name is a path or an id: a file name without its suffix."""
        if written[written.rfind(".") :].strip().lower() in SUFFIXES:
            return self.locate(written, listed_in)
        name = _expand_path(written)
        for ending in self._endings:
            path = name + ending if name[:1] == "/" else self._resolve(name + ending, listed_in)
            if path and os.path.isfile(path):  # noqa: PTH113
                self._endings.insert(0, self._endings.pop(self._endings.index(ending)))
                return path
        return self.locate(name + self._endings[0], listed_in)

    def _resolve(self, written: str, listed_in: Path) -> str | None:
        bases, nearest = self.search_order(listed_in), self.base_indices.get(listed_in)
        forms = (written, written.replace("\\", "/")) if "\\" in written else (written,)
        for index, base in enumerate(bases if nearest is None else bases[: nearest + 1]):
            for form in forms:
                if os.path.exists(path := f"{base}/{form}"):  # noqa: PTH110
                    if index != nearest:
                        self.base_indices[listed_in] = index
                        has_moved = index != (nearest or 0)
                        self.must_read_again |= has_moved and listed_in in self._located
                        self._located.add(listed_in)
                    return os.path.normpath(path) if "./" in path and "../" not in path else path
        return None

    def note_audio_folders(self) -> None:
        for listed_in, index in self.base_indices.items():
            base = self.search_order(listed_in)[index]
            is_beside = base == str(listed_in.parent)
            subject = "Relative audio paths" if is_beside else f"The audio paths in {listed_in}"
            self.note(f"{subject} start from {base}.")

    def expand_variables(self, text: str) -> str:
        """Expand each `$NAME` and `${NAME}` that the environment sets."""
        self.variables |= {name: os.environ.get(name) for name in re.findall(r"\$\{?(\w+)", text)}
        return os.path.expandvars(text)

    def watch_faulty(self, path: str) -> None:
        """Have the index rebuilt when faulty audio is mended, or always if there is too much."""
        self._num_faulty += 1
        self.reusable &= self._num_faulty <= _MAX_WATCHED
        if self.reusable:
            self.depends_on(Path(path))

    def reject(self, origin: str, message: str, kind: str = "broken line") -> None:
        """Report an entry that cannot become an utterance. `data.on_error` decides what follows."""
        self.findings.append(Finding(kind, origin, message))

    def note(self, message: str) -> None:
        """Tell the user of a choice made in reading."""
        if message not in self.notes:
            self.notes.append(message)

    def search_order(self, listed_in: Path) -> list[str]:
        """Return the folders that a list's relative paths may start from, nearest first."""
        if listed_in not in self._bases:
            self._bases[listed_in] = self._folders_around(listed_in)
        return self._bases[listed_in]

    def _folders_around(self, listed_in: Path) -> list[str]:
        if self.config.audio_root:
            return [self.config.audio_root]
        folders = [listed_in.parent, *listed_in.parent.parents[:_FOLDERS_ABOVE], Path.cwd()]
        folders[1:1] = [p for name in _AUDIO_FOLDERS if (p := listed_in.parent / name).is_dir()]
        if (listed_in.parent / "clips").is_dir() and listed_in.suffix == ".tsv":
            folders[:2] = folders[1::-1]
        return [str(folder).rstrip("/") for folder in folders]


def _expand_path(written: str) -> str:
    """Expand a listed path's `~`, and remove a leading placeholder."""
    written = written.strip()
    if written.startswith("~"):
        written = os.path.expanduser(written)  # noqa: PTH111
    return _PLACEHOLDER.sub("", written) if written[:1] in "{<$" else written
