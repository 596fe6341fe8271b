"""Text and HTML for a set of tables. No weight is read."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxembed.data.display import markup, text

_TABLES, _READERS = 20, 4


class Entry(NamedTuple):
    """What is shown of one table."""

    name: str
    rows: int
    dim: int
    format: str
    bytes: int  # on the devices, counting replicas once
    remark: str  # how the table is stored, or empty if all of it is on one device


def _readers(features: Iterable[Any]) -> dict[str, list[Any]]:
    """Groups the features by the name of the table that they read."""
    readers = collections.defaultdict(list)
    for feature in features:
        readers[feature.table].append(feature)
    return readers


def _read_by(features: Sequence[Any]) -> str:
    shown = [f"{text.quoted(feature.name)} ({feature.pooling})" for feature in features[:_READERS]]
    return text.listing(shown, len(features)) or "no feature"


def as_text(title: str, entries: Sequence[Entry], features: Iterable[Any]) -> str:
    lines, readers = [f"{title}("], _readers(features)
    for x in entries[:_TABLES]:
        kind = f"{x.format}[{x.rows}, {x.dim}] {x.remark}".rstrip()
        lines.append(f"  {text.quoted(x.name)}: {kind}, read by {_read_by(readers[x.name])}")
    if len(entries) > _TABLES:
        lines.append(f"  ... {len(entries) - _TABLES:,} more tables")
    return "\n".join([*lines, ")"])


def as_html(
    title: str, entries: Sequence[Entry], features: Sequence[Any], facts: Iterable[str | None]
) -> str:
    readers = _readers(features)
    rows = [
        {
            "table": text.short(x.name),
            "rows": f"{x.rows:,}",
            "dim": f"{x.dim:,}",
            "format": x.format,
            "size": text.size(x.bytes),
            "storage": x.remark,
            "read by": _read_by(readers[x.name]),
        }
        for x in entries[:_TABLES]
    ]
    counts = [text.counted(len(entries), "table"), text.counted(len(features), "feature")]
    total = text.size(sum(x.bytes for x in entries))
    return markup.card(title, [*counts, total, *facts], rows, [markup.more(_TABLES, len(entries), "table")])


def fields(entries: Sequence[Entry], features: Sequence[Any]) -> dict[str, str]:
    """Summarizes the tables and features for `markup.tree_node`."""
    shown = [f"{text.quoted(x.name)}: {x.format}[{x.rows}, {x.dim}]" for x in entries[:_READERS]]
    names = [text.quoted(feature.name) for feature in features[:_READERS]]
    return {
        "specs": f"{{{text.listing(shown, len(entries))}}}",
        "features": f"[{text.listing(names, len(features))}]",
    }
