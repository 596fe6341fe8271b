"""Text and HTML for `Jagged`, `KeyedJagged` and `KeyedArray`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxembed.data.display import arrays, markup, text

if TYPE_CHECKING:
    from jaxembed.data.jagged import Jagged, KeyedJagged
    from jaxembed.data.keyed_array import KeyedArray

_KEYS = 18
_LISTED = 6  # rows, and values of a row, in a repr
_ROWS, _VALUES = 10, 12  # in the table of a Jagged
_CELLS, _IN_CELL = 4, 4  # samples or columns of a key, and values of a sample, in the other tables


class _Row(NamedTuple):
    length: int
    first: list[str]  # of its values; of vectors, their first numbers


class _Key(NamedTuple):
    size: int  # the values of all its rows
    rows: list[_Row]


def _is_readable(x: "Jagged | KeyedJagged", keys: int) -> bool:
    """Not so if it is a gradient, or has leading axes from `vmap` or `ShardingPlan.split`."""
    return (
        arrays.has_numbers(x.values)
        and arrays.has_numbers(x.offsets)
        and x.offsets.dtype.kind in "iu"
        and x.values.ndim > 0
        and x.offsets.ndim == 1
        and x.offsets.size > 0
        and (x.offsets.size - 1) % keys == 0
    )


def _peek(x: "Jagged | KeyedJagged", keys: int, rows: int, width: int) -> list[_Key]:
    """The first `width` values of the first `rows` rows of the first keys. Offsets may be anything."""
    batch = (len(x.offsets) - 1) // keys
    marks = batch * np.arange(min(keys, _KEYS))[:, None] + np.append(np.arange(min(rows, batch) + 1), batch)
    edges = arrays.read(x.offsets, marks).astype(np.int64).clip(0, x.capacity)
    lengths, sizes = np.diff(edges[:, :-1]).clip(0), (edges[:, -1] - edges[:, 0]).clip(0)
    values = np.empty((*lengths.shape, 0))
    if x.values.size:
        places = np.minimum(edges[:, :-2, None] + np.arange(width), x.capacity - 1)
        values = arrays.read(x.values, places, *np.zeros(x.values.ndim - 1, int))
    return [
        _Key(size, [_Row(n, list(map(text.number, row[:n]))) for n, row in zip(ns, block, strict=True)])
        for size, ns, block in zip(sizes.tolist(), lengths.tolist(), values.tolist(), strict=True)
    ]


def _listed(row: _Row, values: Any) -> str:
    if values.ndim > 1:
        return f"<{' x '.join(map(str, (row.length, *values.shape[1:])))}>"
    return f"[{text.listing(row.first, row.length)}]"


def _keys(keys: Sequence[str]) -> str:
    return f"({text.listing([text.quoted(key) for key in keys[:_KEYS]], len(keys))}{',' * (len(keys) == 1)})"


def fields(x: Any) -> dict[str, str]:
    """A description of any of the three that reads no array."""
    found = {"keys": _keys(x.keys)} if hasattr(x, "keys") else {}
    found |= {name: arrays.type_of(getattr(x, name)) for name in ("values", "offsets") if hasattr(x, name)}
    if hasattr(x, "dims"):
        listed = text.listing([str(dim) for dim in x.dims[:_KEYS]], len(x.dims))
        found["dims"] = f"({listed}{',' * (len(x.dims) == 1)})"
    return found


def outline(x: Any) -> str:
    return f"{type(x).__name__}({', '.join(f'{name}={value}' for name, value in fields(x).items())})"


def _outline_html(x: Any) -> str:
    rows = [[markup.left(name), markup.left(markup.element("code", y))] for name, y in fields(x).items()]
    return markup.card(type(x).__name__, [], ["field", "holds"], rows)


def jagged_text(x: "Jagged") -> str:
    if not _is_readable(x, 1):
        return outline(x)
    (key,) = _peek(x, 1, _LISTED, _LISTED)
    rows = text.listing([_listed(row, x.values) for row in key.rows], len(x.offsets) - 1)
    return f"Jagged([{rows}], dtype={x.values.dtype}, capacity={x.capacity})"


def keyed_jagged_text(x: "KeyedJagged") -> str:
    if not _is_readable(x, len(x.keys)):
        return outline(x)
    lines = [
        f"  {text.quoted(name)}: [{text.listing([_listed(y, x.values) for y in key.rows], x.batch_size)}],"
        for name, key in zip(x.keys, _peek(x, len(x.keys), _LISTED, _LISTED), strict=False)
    ]
    if len(lines) < len(x.keys):
        lines.append(f"  ... {len(x.keys) - len(lines):,} more keys")
    summary = f"}}, batch_size={x.batch_size}, dtype={x.values.dtype}, capacity={x.capacity})"
    return "\n".join([f"{type(x).__name__}({{", *lines, summary])


def _buffer(x: "Jagged | KeyedJagged") -> tuple[list[str], str | None]:
    """Facts about the values, and a warning if some were lost."""
    start, stop = arrays.read(x.offsets, np.array([0, len(x.offsets) - 1])).tolist()
    each = f"[{', '.join(map(str, x.values.shape[1:]))}]" if x.values.ndim > 1 else ""
    held = max(min(stop, x.capacity) - max(start, 0), 0)
    facts = [f"{text.counted(held, 'value')} of {x.values.dtype}{each}", f"capacity {x.capacity:,}"]
    warning = f"Overflow: the offsets end at {stop:,}, so values were cut off. Pass a larger capacity."
    return facts, markup.element("b", warning) if stop > x.capacity else None


def jagged_html(x: "Jagged") -> str:
    if not _is_readable(x, 1):
        return _outline_html(x)
    (key,), count, (facts, warning) = _peek(x, 1, _ROWS, _VALUES), len(x.offsets) - 1, _buffer(x)
    lines = []
    for at, row in enumerate(key.rows):
        cells = [markup.filled(value) for value in row.first]
        if row.first and row.length > len(cells):
            cells.append(markup.left(markup.faint(f"+{row.length - len(cells):,}")))
        lines.append([markup.right(markup.faint(str(at))), markup.right(f"{row.length:,}"), *cells])
    header = ["row>", "length>", "values" if x.values.ndim == 1 else "the first number of each value"]
    notes = [markup.more(len(lines), count, "row"), warning]
    return markup.card("Jagged", [text.counted(count, "row"), *facts], header, lines, notes)


def keyed_jagged_html(x: "KeyedJagged") -> str:
    if not _is_readable(x, len(x.keys)):
        return _outline_html(x)

    def cell(row: _Row) -> markup.Html:
        if not row.length:
            return markup.left()
        if x.values.ndim > 1:
            return markup.filled(
                " \N{MULTIPLICATION SIGN} ".join(map(str, (row.length, *x.values.shape[1:])))
            )
        rest = row.length - len(row.first)
        return markup.filled(", ".join(row.first), markup.faint(f" +{rest:,}") if rest else "")

    keys, (facts, warning) = _peek(x, len(x.keys), _CELLS, _IN_CELL), _buffer(x)
    largest, samples = max(1, *(key.size for key in keys)), len(keys[0].rows)
    lines = [
        [
            markup.left(markup.name(name)),
            markup.right(f"{key.size / max(x.batch_size, 1):,.1f}"),
            markup.bar(key.size / largest),
            *map(cell, key.rows),
        ]
        for name, key in zip(x.keys, keys, strict=False)
    ]
    return markup.card(
        type(x).__name__,
        [text.counted(len(x.keys), "key"), text.counted(x.batch_size, "sample"), *facts],
        ["key", "mean length>", "", *(f"sample {at}>" for at in range(samples))],
        lines,
        [markup.more(samples, x.batch_size, "sample"), markup.more(len(lines), len(x.keys), "key"), warning],
    )


def keyed_array_html(x: "KeyedArray") -> str:
    values = x.values
    if not arrays.has_numbers(values) or values.shape[-1:] != (sum(x.dims),):
        return _outline_html(x)
    dims, width = x.dims[:_KEYS], 2 * _CELLS
    starts = np.cumsum([0, *dims[:-1]])
    first: list[list[Any]] = [[]] * len(dims)
    if math.prod(values.shape):
        columns = np.minimum(starts[:, None] + np.arange(width), values.shape[-1] - 1)
        first = arrays.read(values, *np.zeros(values.ndim - 1, int), columns).tolist()
    lines = [
        [
            markup.left(markup.name(name)),
            markup.right(f"{start}:{start + dim}"),
            *(markup.filled(text.number(value)) for value in row[:dim]),
            *[markup.left(markup.faint(f"+{dim - width:,}"))] * (dim > len(row) > 0),
        ]
        for name, start, dim, row in zip(x.keys, starts, dims, first, strict=False)
    ]
    return markup.card(
        "KeyedArray",
        [text.counted(len(x.keys), "key"), arrays.type_of(values)],
        ["key", "columns>", "values" if values.ndim == 1 else "values of the first sample"],
        lines,
        [markup.more(len(lines), len(x.keys), "key")],
    )
