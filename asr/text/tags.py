"""Tags such as `[noise]`, `<unk>` and `{breath}`, which note a sound and spell no word."""

import re

# The group makes `split` give the tags too, at the odd places.
TAG = re.compile(r"(\[[^\s\[\]]+(?: [^\s\[\]]+){0,2}\]|<[^\s<>]+>|\{[^\s{}]+\})")


def letters_and_tags(text: str) -> list[str]:
    units: list[str] = []
    for place, part in enumerate(TAG.split(text)):
        units += [part] if place % 2 else part
    return units
