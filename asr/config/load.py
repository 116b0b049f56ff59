"""Read a config from JSON or YAML, apply overrides, and explain what is wrong with it."""

import contextlib
import json
import os
import re
import typing
from collections.abc import Iterator, Sequence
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


def read_config(path: str | Path) -> tuple[Any, str]:
    """A file's content and its path. A bundled recipe may be named, such as `an4/tds_ctc`."""
    found = _find(Path(path))
    return _parse_file(found), str(found)


def validate_config(raw: Any, overrides: Sequence[str], source: str) -> Config:
    """The keys of `model` and `criterion` are left to their registries."""
    if not isinstance(raw, dict):
        raise InputError(f"{source} must be a mapping with the keys data, model and optim.")
    # A copy, without YAML's shared anchors.
    raw = json.loads(json.dumps(raw, default=str), parse_float=_number)
    for override in overrides:
        _apply(raw, override)
    return _validate(Config, raw, source, ())


def validate_entry(
    registry: dict[str, type[SectionT]], key: str, name: str, raw: Any, source: str
) -> SectionT:
    if name not in registry:
        raise InputError(f"{source}: {key}_type: unknown {key} {name}. {suggest(name, registry)}")
    return _validate(registry[name], raw, source, (key,))


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The dotted keys whose values differ, each with its old and new value."""
    before, after = dict(flatten(old)), dict(flatten(new))
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def flatten(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _find(path: Path) -> Path:
    recipes = bundled("configs")
    relative = Path(*path.parts[1:]) if path.parts[:1] == ("configs",) else path
    for candidate in (path, recipes / relative, recipes / f"{relative}.json"):
        if candidate.exists() and not candidate.is_dir():
            return candidate
    names = [str(p.relative_to(recipes).with_suffix("")) for p in sorted(recipes.rglob("*.json"))]
    raise InputError(f"There is no config {path}. The bundled recipes are {', '.join(names)}.")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique([(key.value, None) for key, _ in node.value if isinstance(key.value, str)])
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, where 1e-3 is text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"the key {repeated[0]} is set twice in one section; keep one")
    return dict(pairs)


def _parse_file(path: Path) -> Any:
    text = read_text(path)
    try:
        if path.suffix.lower() not in (".yaml", ".yml") and text.lstrip().startswith("{"):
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
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}.") from None


def _number(text: str) -> float:
    """4.0 and 1e3 may stand for whole numbers."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _parse_value(text: str) -> Any:
    """JSON, in which .5 may stand for 0.5, or else the text itself."""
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
        lines = []
        for problem in error.errors():
            key = ".".join(map(str, prefix + problem["loc"]))
            lines.append(": ".join(filter(None, [source, key, _explain(kind, problem)])))
        raise InputError("\n".join(lines)) from None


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
    """The section class of a field, looking inside lists and optionals."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)


def overrides_for_other_data(path: str) -> list[str]:
    """Nothing that says how the run's own corpus is read or sampled applies to another."""
    if not os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111
        raise InputError(f"--data {path} does not exist. Check the path.")
    keys = ["splits", "audio_root", "columns", "tiers", "allow_commands", "duration_cuts"]
    keys += ["mix", "exclude", "num_samples", "folds", "fold", "cache_features"]
    settings = {key: DataConfig.model_fields[key].default for key in keys}
    settings |= {"dataset": "auto", "data_path": path}
    return [f"data.{key}={json.dumps(value)}" for key, value in settings.items()]
