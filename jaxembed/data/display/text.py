"""Short text for names, numbers and lists."""

from collections.abc import Sequence
from typing import Any

import humanize

_LONGEST_NAME = 60


def short(name: str) -> str:
    """A user's name, cut in the middle if it is long, with invisible characters spelled out."""
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}...{name[-_LONGEST_NAME // 3 :]}"
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in name)


def quoted(name: str) -> str:
    return repr(name if len(name) <= _LONGEST_NAME else short(name))


def number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float | complex) else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size(count: int) -> str:
    return humanize.naturalsize(count, binary=True)


def listing(shown: Sequence[str], total: int) -> str:
    """The first few of `total` items, and how many follow."""
    return ", ".join([*shown, *[f"... {total - len(shown):,} more"] * (total > len(shown))])
