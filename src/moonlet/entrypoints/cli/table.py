"""Columns of plain text."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading. The first column is set to the left, and the others to the right."""
    from rich.console import Console  # a server of one model starts without these
    from rich.table import Column, Table

    first, *others = rows[0]
    drawn = Table(first, *(Column(title, justify="right") for title in others), box=None, pad_edge=False)
    for row in rows[1:]:
        drawn.add_row(*row)
    console = Console(width=1000, markup=False)  # rows are never wrapped, so that the table can be piped
    with console.capture() as capture:
        console.print(drawn)
    return capture.get().rstrip("\n")
