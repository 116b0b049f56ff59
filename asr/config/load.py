"""Read a config from JSON or YAML, apply overrides, and explain what is wrong with it."""

import collections
import contextlib
import copy
import json
import os
import re
import typing
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from asr.config.data import DataConfig
from asr.config.schema import Config
from asr.config.section import Section
from asr.support.errors import InputError, suggest
from asr.support.files import bundled, read_text

SectionT = TypeVar("SectionT", bound=Section)
# Overrides are strings as --override takes them, or a value for each dotted key.
Overrides = Sequence[str] | Mapping[str, Any]

_LONGEST_FILE = 2**20  # Characters.
_MOST_VALUES, _DEEPEST = 100_000, 32
# Spaces that come along from a web page or a word processor, and that look like plain ones.
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u205f\u3000]")
_SPACE_IN_A_NAME = re.compile(rf"(?<=[\w/]){_ODD_SPACE.pattern}(?=\w)")


def as_overrides(overrides: Overrides) -> list[str]:
    if isinstance(overrides, Mapping):
        return [f"{key}={json.dumps(value, default=str)}" for key, value in overrides.items()]
    settings = [overrides] if isinstance(overrides, str) else list(overrides)
    if not all(isinstance(setting, str) for setting in settings):
        raise InputError('overrides must be like ["optim.epochs=3"], or like {"optim.epochs": 3}.')
    return settings


def read_config(path: str | Path) -> tuple[Any, str]:
    """Return the content and the path of a file, or of a bundled recipe such as `an4/tds_ctc`."""
    path, recipes = Path(path), bundled("configs")
    relative = Path(*path.parts[1:]) if path.parts[:1] == ("configs",) else path
    for candidate in (path, recipes / relative, recipes / f"{relative}.json"):
        if candidate.exists() and not candidate.is_dir():
            return _parse_file(candidate), str(candidate)
    names = [str(p.relative_to(recipes).with_suffix("")) for p in sorted(recipes.rglob("*.json"))]
    raise InputError(f"There is no config {path}. The bundled recipes are {', '.join(names)}.")


def validate_config(raw: Any, overrides: Sequence[str], source: str) -> Config:
    """Apply overrides and validate. The registries check the keys of `model` and `criterion`."""
    if not isinstance(raw, dict):
        raise InputError(f"{source} must be a mapping with the keys data, model and optim.")
    _check_size(raw, source)
    _check_size(raw := with_overrides(raw, overrides), "--override")
    return _validate(Config, raw, source, ())


def with_overrides(raw: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return a changed copy, which lacks YAML's shared anchors."""
    raw = json.loads(json.dumps(raw, default=str), parse_float=_number)
    for override in overrides:
        _apply(raw, override)
    return raw


def validate_entry(
    registry: dict[str, type[SectionT]], key: str, name: str, raw: Any, source: str
) -> SectionT:
    if name not in registry:
        raise InputError(f"{source}: {key}_type: unknown {key} {name}. {suggest(name, registry)}")
    return _validate(registry[name], raw, source, (key,))


def idle_keys(section: Section, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """Yield each dotted key that is set and has no effect, with its default and what it needs."""
    for keys, holds, need in section.conditions():
        for key in () if holds else keys.split():
            if getattr(section, key) != (default := type(section).model_fields[key].default):
                yield prefix + key, default, need
    for key, value in section:
        if isinstance(value, Section):
            yield from idle_keys(value, f"{prefix}{key}.")


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Map each dotted key whose values differ to its old and its new value."""
    before, after = dict(flatten(old)), dict(flatten(new))
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def differ_in(keys: tuple[str, ...], old: Section, new: Section) -> bool:
    """Say whether the sections differ in a dotted key that starts with one of `keys`."""
    return any(key.startswith(keys) for key in differences(old.model_dump(), new.model_dump()))


def flatten(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _check_size(raw: Any, source: str) -> None:
    """Refuse a huge config: YAML aliases can refer to themselves, or expand a billionfold."""
    waiting, count = [(raw, 0)], 0
    while waiting:
        value, depth = waiting.pop()
        if isinstance(value, dict):
            if odd := [key for key in value if not isinstance(key, str | int | float | None)]:
                raise InputError(f"{source}: the key {odd[0]} is no name. Put it in quotes.")
            value = list(value.values())
        children = value if isinstance(value, list | tuple) else []
        if depth > _DEEPEST or (count := count + len(children)) > _MOST_VALUES:
            raise InputError(
                f"{source} passes the limit of {_DEEPEST} levels or {_MOST_VALUES:,} values. Check "
                "it, and any aliases in it."
            )
        waiting += [(child, depth + 1) for child in children]


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique([(key.value, None) for key, _ in node.value if isinstance(key.value, str)])
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > _MOST_VALUES:  # Each level of `<<` can multiply them.
            raise ValueError(f"its aliases pass the limit of {_MOST_VALUES:,} values")


# PyYAML follows YAML 1.1, where 1e-3 is text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = collections.Counter(key for key, _ in pairs)
    if repeated := [key for key, count in counts.items() if count > 1]:
        raise ValueError(f"the key {repeated[0]} is set twice in one section; keep one")
    return dict(pairs)


def _parse_file(path: Path) -> Any:
    text = read_text(path, _LONGEST_FILE)
    _refuse_odd_spaces(path, text)
    looks_like_json = text.lstrip().startswith(("{", "//", "/*"))
    try:
        if looks_like_json and path.suffix.lower() not in (".yaml", ".yml"):
            return json.loads(text, object_pairs_hook=_unique)
        return yaml.load(text, _Loader)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). "
            "Look for a stray comma, a comment or a missing quote."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: not valid YAML ({error.problem}).") from None
    except RecursionError:
        raise InputError(f"{path} passes the limit of {_DEEPEST} levels. Check it.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}.") from None


def _refuse_odd_spaces(path: Path, text: str) -> None:
    """Refuse look-alike spaces, except within a path, a quoted text or a comment."""
    for number, line in enumerate(text.split("\n"), 1):
        bare = re.sub(r"""\"(?:[^"\\]|\\.)*"|'[^']*'|(^| )#.*""", "", line)
        bare = _SPACE_IN_A_NAME.sub("", bare) if "/" in bare else bare
        if space := _ODD_SPACE.search(bare):
            raise InputError(
                f"{path}, line {number}: it has a {unicodedata.name(space[0]).lower()} "
                f"(U+{ord(space[0]):04X}). Replace it with a plain space, or put its value in "
                "quotes."
            )


def _number(text: str) -> float:
    """Parse a float, and return an int for a whole number such as 4.0 or 1e3."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _parse_value(text: str) -> Any:
    """Parse JSON, in which .5 may stand for 0.5, or else return the text itself."""
    for form in (text, re.sub(r"(?<![\w.])\.(?=\d)", "0.", text)):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(form, parse_float=_number)
    return text


def _apply(raw: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted:
        raise InputError(f"--override {override}: write it as key.path=value.")
    value = _parse_value(text)
    *parents, last = dotted.split(".")
    node: Any = raw
    try:
        for key in parents:
            node = node[int(key)] if isinstance(node, list) else node.setdefault(key, {})
        node[int(last) if isinstance(node, list) else last] = value
    except (AttributeError, IndexError, TypeError, ValueError):
        raise InputError(f"--override {override}: the config has no such place.") from None


def _validate(kind: type[SectionT], raw: Any, source: str, prefix: tuple[str, ...]) -> SectionT:
    try:
        return kind.model_validate(raw)
    except ValidationError as error:
        if _unquote_numbers(raw := copy.deepcopy(raw), error):
            return _validate(kind, raw, source, prefix)
        lines = []
        for problem in error.errors():
            key = ".".join(map(str, prefix + problem["loc"]))
            lines.append(": ".join(filter(None, [source, key, _explain(kind, problem)])))
        raise InputError("\n".join(lines)) from None


def _unquote_numbers(raw: Any, error: ValidationError) -> bool:
    """Unquote the numbers that failed validation as text. Return True if there were any."""
    has_changed = False
    for problem in error.errors():
        if problem["type"] != "extra_forbidden" and isinstance(problem["input"], str):
            parent, last, node = None, None, raw
            for key in problem["loc"]:  # Its end may name one of a union's types.
                if isinstance(node, dict | list):
                    parent, last, node = node, key, node[key]  # type: ignore[index]
            if isinstance(node, str) and type(number := _parse_value(node.strip())) in (int, float):
                parent[last], has_changed = number, True  # type: ignore[index]
    return has_changed


def _explain(kind: type[Section], problem: Any) -> str:
    if problem["type"] == "extra_forbidden":
        *parents, key = problem["loc"]
        for parent in parents:
            if parent in kind.model_fields:
                kind = section_in(kind.model_fields[parent].annotation) or kind
        return f"unknown key. {suggest(str(key), kind.model_fields)}"
    if problem["type"] == "missing":
        return "this key is required. Add it."
    if problem["type"] == "value_error":
        return f"{problem['ctx']['error']}."
    return f"{problem['msg']}, not {json.dumps(problem['input'])}."


def section_in(annotation: Any) -> type[Section] | None:
    """Return the section class of a field, looking inside lists and optionals."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)


def overrides_for_other_data(path: str) -> list[str]:
    """Point a config at another corpus, and reset the keys that read or sample the run's own."""
    if not os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111
        raise InputError(f"The corpus {path} does not exist. Check the path.")
    keys = ["splits", "audio_root", "columns", "tiers", "allow_commands", "duration_cuts"]
    keys += ["mix", "exclude", "num_samples", "minutes", "score_by", "folds", "fold"]
    keys += ["corrections", "cache_features"]
    settings = {key: DataConfig.model_fields[key].default for key in keys}
    settings |= {"dataset": "auto", "data_path": path}
    return [f"data.{key}={json.dumps(value)}" for key, value in settings.items()]
