"""Write docs/config.md from the schema."""

import json
from pathlib import Path

from asr.config import Config
from asr.config.load import section_in
from asr.config.section import Section
from asr.criteria.registry import CRITERIA
from asr.models.registry import MODELS

_INTRODUCTION = """# Config reference

A config is a JSON or YAML file. `--override key.path=value ...` changes it from the command line:
each value is read as JSON, else as text, and a number picks a list's entry, as in
`model.tds_groups.0.channels=8`. Relative paths start from the working folder. An unknown key is an
error. `tools/config_reference.py` writes this page from the schema.
"""


def _tables(section: type[Section], title: str, prefix: str, seen: set[type]) -> str:
    rows, below = [], []
    for name, field in section.model_fields.items():
        if (inner := section_in(field.annotation)) and inner not in seen:
            seen.add(inner)
            path = prefix + name if field.annotation is inner else f"{prefix}{name}.N"
            below.append(_tables(inner, f"`{path}`", f"{path}.", seen))
        if field.description:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            rows.append(f"| `{name}` | {default} | {field.description} |\n")
    header = f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n"
    return header + "".join(rows + below)


def render() -> str:
    parts = [_INTRODUCTION, _tables(Config, "Top level", "", set())]
    for key, entries in [("model", MODELS.items()), ("criterion", CRITERIA.items())]:
        for name, section in entries:
            parts.append(_tables(section, f"`{key}` for `{name}`", f"{key}.", set()))
    return "".join(parts)


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/config.md").write_text(render(), encoding="utf-8")
