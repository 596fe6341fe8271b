"""Formats names, numbers, lists and tables as text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import humanize
import tabulate

_LONGEST_NAME = 60


def short(name: str) -> str:
    """Cuts the middle out of a long name, and spells out its invisible characters."""
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}...{name[-_LONGEST_NAME // 3 :]}"
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in name)


def quoted(name: str) -> str:
    return repr(name if len(name) <= _LONGEST_NAME else short(name))


def number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float | complex) else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size(count: float) -> str:
    """Formats a number of bytes, as in "3.1 MiB"."""
    return humanize.naturalsize(count, binary=True)


def listing(shown: Sequence[str], total: int) -> str:
    """Joins the first few of `total` items, and says how many were left out."""
    return ", ".join([*shown, *[f"... {total - len(shown):,} more"] * (total > len(shown))])


def table(rows: Sequence[Mapping[str, str]], style: str = "plain", headings: bool = True) -> str:
    """Lays out rows, each a dict from column heading to cell, in a style that `tabulate` knows.

    Empty columns are left out, and columns of numbers are aligned to the right. The "html" style escapes
    every cell, and "github" gives Markdown.

    >>> print(table([{"table": "user", "rows": "1,000", "note": ""}, {"table": "item", "rows": "7"}]))
    table      rows
    user      1,000
    item          7
    """
    columns = {heading: [row.get(heading, "") for row in rows] for row in rows for heading in row}
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    if not columns:
        return ""
    sides = ["right" if all(re.match(r"-?\d|$", x) for x in cells) else "left" for cells in columns.values()]
    return str(
        tabulate.tabulate(columns, "keys" if headings else (), style, disable_numparse=True, colalign=sides)
    )
