"""Text and HTML for a set of tables. No weight is read."""

import collections
import itertools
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
    remark: str  # how it is stored, if not whole on one device


def _readers(features: Iterable[Any]) -> dict[str, list[Any]]:
    readers = collections.defaultdict(list)
    for feature in features:
        readers[feature.table].append(feature)
    return readers


def as_text(title: str, entries: Sequence[Entry], features: Iterable[Any]) -> str:
    lines, readers = [f"{title}("], _readers(features)
    for x in entries[:_TABLES]:
        shown = [f"{text.quoted(f.name)} ({f.pooling})" for f in readers[x.name][:_READERS]]
        kind = f"{x.format}[{x.rows}, {x.dim}] {x.remark}".rstrip()
        read_by = text.listing(shown, len(readers[x.name])) or "no feature"
        lines.append(f"  {text.quoted(x.name)}: {kind}, read by {read_by}")
    if len(entries) > _TABLES:
        lines.append(f"  ... {len(entries) - _TABLES:,} more tables")
    return "\n".join([*lines, ")"])


def as_html(
    title: str, entries: Sequence[Entry], features: Sequence[Any], facts: Iterable[str | None]
) -> str:
    shown, readers = entries[:_TABLES], _readers(features)
    largest, remarks = max(1, *(x.bytes for x in shown)), any(x.remark for x in shown)

    def read_by(table: str) -> markup.Html:
        names = [
            (", ", markup.name(f.name), markup.faint(f" {f.pooling}")) for f in readers[table][:_READERS]
        ]
        rest = len(readers[table]) - len(names)
        parts = [*itertools.chain(*names), markup.faint(f" +{rest:,}") if rest else ""][1:]
        return markup.left(*parts or [markup.faint("no feature")])

    lines = [
        [
            markup.left(markup.name(x.name)),
            markup.right(f"{x.rows:,}"),
            markup.right(f"{x.dim:,}"),
            markup.left(x.format),
            markup.right(text.size(x.bytes)),
            markup.bar(x.bytes / largest),
            *[markup.left(x.remark)] * remarks,
            read_by(x.name),
        ]
        for x in shown
    ]
    counts = [text.counted(len(entries), "table"), text.counted(len(features), "feature")]
    return markup.card(
        title,
        [*counts, text.size(sum(x.bytes for x in entries)), *facts],
        ["table", "rows>", "dim>", "format", "size>", "", *["storage"] * remarks, "read by"],
        lines,
        [markup.more(len(shown), len(entries), "table")],
    )


def fields(entries: Sequence[Entry], features: Sequence[Any]) -> dict[str, str]:
    """For a tree node."""
    shown = [f"{text.quoted(x.name)}: {x.format}[{x.rows}, {x.dim}]" for x in entries[:_READERS]]
    names = [text.quoted(feature.name) for feature in features[:_READERS]]
    return {
        "specs": f"{{{text.listing(shown, len(entries))}}}",
        "features": f"[{text.listing(names, len(features))}]",
    }
