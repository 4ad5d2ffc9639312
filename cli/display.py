"""Results on stdout and errors on stderr. Rich is imported when it is needed, so that `znn --help` is quick."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """Spell out the control characters and undecodable bytes in a name, so that a terminal does not obey them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def show_json(result: Any) -> None:
    print(json.dumps(result))


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Print a table whose first column is a name. Cells are plain text, never markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(title=Text(printable(title)) if title else None, title_justify="left", box=None, pad_edge=False)
    for i, column in enumerate(columns):
        table.add_column(Text(printable(column)), justify="right" if i else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def show_error(message: str) -> None:
    from rich.console import Console
    from rich.text import Text

    Console(stderr=True).print(Text.assemble(("Error: ", "bold red"), printable(message)), soft_wrap=True)
