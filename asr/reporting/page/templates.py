"""Fill a page's template. Jinja escapes every value, and no page holds a script."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from asr.text.mistakes import AlignedPair


def fill(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"data_url": _data_url, "number": _number, "wrong": _wrong}
    return environment.get_template(template).render(values)


def _wrong(words: list[list[AlignedPair]]) -> int:
    return sum(said != heard for word in words for said, heard in word)


def _data_url(content: str | bytes, kind: str = "image/svg+xml") -> str:
    encoded = base64.b64encode(content.encode() if isinstance(content, str) else content)
    return f"data:{kind};base64,{encoded.decode()}"


def _number(value: Any, places: int = 2) -> str:
    return f"{value:,.{places}f}" if isinstance(value, int | float) else "–"
