"""Format tables as plain text, for logs and terminals."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console, JustifyMethod
from rich.table import Column, Table
from rich.text import Text


def as_columns(rows: Iterable[Sequence[str]], gap: int = 2, justify: JustifyMethod = "left") -> str:
    """Align cells, without wrapping or markup. `justify` applies to all columns but the first."""
    table = Table.grid(Column(), padding=(0, gap))
    for row in rows:
        table.add_row(Text(row[0]), *(Text(cell, justify=justify) for cell in row[1:]))
    output = io.StringIO()
    Console(file=output, width=2**30, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
