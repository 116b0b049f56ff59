"""Read tokens files and lexicons, in the forms that other toolkits write."""

import csv
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from asr.config import TextConfig
from asr.support.errors import InputError, shortlist
from asr.support.files import read_lines
from asr.text.normalise import WORDSEP, lower, unicode_form
from asr.text.scripts import TAG

_OTHER_SEPARATORS = (" ", "<space>", "|")
_NUMBER = re.compile(r"-?\d+(\.\d*)?([eE][-+]?\d+)?")


@dataclass
class TokenTable:
    tokens: list[str]
    aliases: dict[str, str] = field(default_factory=dict)  # Other spellings of a token.


def read_tokens(path: Path, config: TextConfig) -> TokenTable:
    """Read a token per line. Further fields are its index, its score, or tokens of that index."""
    rows = []
    for number, line in read_lines(path, keep_blank=True):
        # DeepSpeech's alphabets have comments, an escaped hash, and a lone space as a token.
        if line.startswith("# ") and line[2:].strip() and not _NUMBER.fullmatch(line[2:].strip()):
            continue
        fields = [line] if line == " " else unicode_form(line, config).split()
        if fields:
            rows.append((number, ["#" if token == "\\#" else token for token in fields]))
    if not rows:
        raise InputError(f"{path} holds no tokens. Write one on each line.")
    if all(len(fields) == 2 and _NUMBER.fullmatch(fields[1]) for _, fields in rows):
        if all(fields[1].isdigit() for _, fields in rows):
            rows.sort(key=lambda row: int(row[1][1]))
        rows = [(number, fields[:1]) for number, fields in rows]

    first_line: dict[str, int] = {}
    for number, fields in rows:
        for token in fields:
            if first_line.setdefault(token, number) != number:
                raise InputError(
                    f"{path}, line {number}: {token!r} is also on line {first_line[token]}. "
                    "Keep one of them."
                )
    table = TokenTable(
        tokens=[fields[0] for _, fields in rows],
        aliases={alias: fields[0] for _, fields in rows for alias in fields[1:]},
    )
    separator = next((token for token in _OTHER_SEPARATORS if token in table.tokens), None)
    if separator and WORDSEP not in table.tokens:
        table.tokens[table.tokens.index(separator)] = WORDSEP
        table.aliases[separator] = WORDSEP
    if config.fold_case and config.tags == "token":  # The text's [NOISE] has become [noise].
        tags = {lower(token, config): token for token in table.tokens if TAG.fullmatch(token)}
        table.aliases |= {folded: tag for folded, tag in tags.items() if folded not in first_line}
    return table


def read_lexicon(path: Path, table: TokenTable, config: TextConfig) -> dict[str, list[str]]:
    """Read each word's spelling: the likeliest if the file has probabilities, else the first."""
    known = set(table.tokens)
    aliases = ({} if "|" in known else {"|": WORDSEP}) | table.aliases
    lexicon: dict[str, list[str]] = {}
    probabilities: dict[str, float] = {}
    lines = [(number, unicode_form(line, config)) for number, line in read_lines(path)]
    if config.version > 1:
        lines = _without_commas(lines)
    # Where most lines have a third column, it is no part of the spelling, though it may look so.
    is_third_column = sum(bool(_middle_columns(line)) for _, line in lines) > len(lines) / 2
    for number, line in lines:
        where = f"{path}, line {number}"
        middle = _middle_columns(line)
        if middle and (is_third_column or not known.issuperset(" ".join(middle).split())):
            raise InputError(
                f"{where}: {middle[-1]!r} stands between the word and its spelling, and could "
                "belong to either. Keep one word, a tab, and its tokens."
            )
        word, probability, spelling = _parse_entry(line, where)
        spelling = [aliases.get(token, token) for token in spelling]
        if unknown := [token for token in spelling if token not in known]:
            raise InputError(
                f"{where}: {word!r} is spelled with {shortlist(map(repr, unknown))}, which the "
                "tokens lack. Set data.tokens to the file that belongs to this lexicon."
            )
        word = lower(word, config) if config.fold_case else word
        if probability > probabilities.get(word, -1):
            lexicon[word], probabilities[word] = spelling, probability
    if not lexicon:
        raise InputError(f"{path} holds no words. Write `word token token ...` on each line.")
    return lexicon


def _without_commas(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Undo a spreadsheet's `word,t o k e n s` or `word,t,o,k,e,n,s`, also with semicolons."""
    for delimiter in ",;":
        if sum(delimiter in line.split()[0][1:] for _, line in lines) > len(lines) / 2:
            rows = (
                (number, next(csv.reader([line], delimiter=delimiter))) for number, line in lines
            )
            return [(number, " ".join(cells)) for number, cells in rows if "".join(cells).strip()]
    return lines


def _middle_columns(line: str) -> list[str]:
    """Return the non-numeric tab columns between a word and its space-separated spelling."""
    columns = [column.strip() for column in line.split("\t") if column.strip()]
    if " " not in columns[-1]:
        return []
    return [column for column in columns[1:-1] if not _is_probability(column)]


def _is_probability(field: str) -> bool:
    return "." in field and bool(_NUMBER.fullmatch(field))


def _parse_entry(line: str, where: str) -> tuple[str, float, list[str]]:
    word, *spelling = line.split()
    # The Montreal Forced Aligner puts up to four numbers between a word and its phones.
    numbers = []
    while len(spelling) > 1 and _is_probability(spelling[0]):
        numbers.append(float(spelling.pop(0)))
    if not spelling:
        raise InputError(f"{where}: {word!r} has no spelling. Write its tokens after it.")
    return word, numbers[0] if numbers else 0.0, spelling


def extend_tokens(
    published: list[str], units: Collection[str], given: TokenTable | None
) -> TokenTable:
    """Return a published head's tokens and then the units they lack, unless a table is `given`.

    If the head writes in one case only, each letter also stands for that of the other case.
    """
    if given and given.tokens[: len(published)] != published:
        raise InputError(
            f"data.tokens must start with the published head's tokens ({shortlist(published)}). "
            "Remove it, and the letters that they lack are added."
        )
    letters = "".join(token for token in published if len(token) == 1)
    swapped = str.islower if letters.isupper() else str.isupper if letters.islower() else None

    def in_head_case(unit: str) -> str:
        is_letter = len(unit) == len(unit.swapcase()) == 1
        return unit.swapcase() if is_letter and swapped and swapped(unit) else unit

    table = given or TokenTable([*published, *sorted({*map(in_head_case, units)} - {*published})])
    forms = {*units, *(token.swapcase() for token in table.tokens)} - {*table.tokens}
    recased = {form: in_head_case(form) for form in sorted(forms)}
    aliases = {form: token for form, token in recased.items() if token in table.tokens}
    return TokenTable(table.tokens, aliases | table.aliases)
