"""Text and HTML for `Jagged`, `KeyedJagged` and `KeyedArray`.

Those classes import this module, so it does not import them, and takes its arguments as `Any`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxembed.data.display import arrays, markup, text

_KEYS = 18
_REPR_ROWS = _REPR_VALUES = 6
_HTML_ROWS, _HTML_VALUES = 10, 12  # for a Jagged
_HTML_SAMPLES, _HTML_VALUES_PER_SAMPLE = 4, 4  # for each key of a KeyedJagged
_HTML_COLUMNS = 8  # for each key of a KeyedArray


class _Row(NamedTuple):
    length: int
    first: list[str]  # the row's first values; if those are vectors, the first number of each


class _Key(NamedTuple):
    size: int  # the number of values in all of the key's rows
    rows: list[_Row]


def _is_readable(x: Any, keys: int) -> bool:
    """False for a gradient, for keys with their own batch sizes, and for a batch with leading axes."""
    return (
        getattr(x, "batch_sizes", None) is None
        and arrays.has_numbers(x.values)
        and arrays.has_numbers(x.offsets)
        and x.offsets.dtype.kind in "iu"
        and x.values.ndim > 0
        and x.offsets.ndim == 1
        and x.offsets.size > 0
        and (x.offsets.size - 1) % keys == 0
    )


def _peek(x: Any, keys: int, rows: int, width: int) -> list[_Key]:
    """Reads the first `width` values of the first `rows` rows of each key. Invalid offsets are clipped."""
    batch = (len(x.offsets) - 1) // keys
    marks = batch * np.arange(min(keys, _KEYS))[:, None] + np.append(np.arange(min(rows, batch) + 1), batch)
    edges = arrays.read(x.offsets, marks).astype(np.int64).clip(0, x.capacity)
    lengths, sizes = np.diff(edges[:, :-1]).clip(0), (edges[:, -1] - edges[:, 0]).clip(0)
    values = np.empty((*lengths.shape, 0))
    if x.values.size:
        indices = np.minimum(edges[:, :-2, None] + np.arange(width), x.capacity - 1)
        values = arrays.read(x.values, indices, *np.zeros(x.values.ndim - 1, int))
    return [
        _Key(size, [_Row(n, list(map(text.number, row[:n]))) for n, row in zip(ns, block, strict=True)])
        for size, ns, block in zip(sizes.tolist(), lengths.tolist(), values.tolist(), strict=True)
    ]


def _row_text(row: _Row, values: Any) -> str:
    if values.ndim > 1:
        return f"<{' x '.join(map(str, (row.length, *values.shape[1:])))}>"
    return f"[{text.listing(row.first, row.length)}]"


def _tuple_text(shown: Sequence[str], total: int) -> str:
    return f"({text.listing(shown, total)}{',' * (total == 1)})"


def fields(x: Any) -> dict[str, str]:
    """Describes each field of a batch without reading any array."""
    found = {}
    if hasattr(x, "keys"):
        found["keys"] = _tuple_text([text.quoted(key) for key in x.keys[:_KEYS]], len(x.keys))
    found |= {name: arrays.type_of(getattr(x, name)) for name in ("values", "offsets") if hasattr(x, name)}
    if getattr(x, "batch_sizes", None) is not None:
        found["batch_sizes"] = arrays.type_of(x.batch_sizes)
    if hasattr(x, "dims"):
        found["dims"] = _tuple_text([str(dim) for dim in x.dims[:_KEYS]], len(x.dims))
    return found


def outline(x: Any) -> str:
    return f"{type(x).__name__}({', '.join(f'{name}={value}' for name, value in fields(x).items())})"


def _outline_html(x: Any) -> str:
    return markup.card(type(x).__name__, [], [{"field": name, "holds": y} for name, y in fields(x).items()])


def jagged_text(x: Any) -> str:
    if not _is_readable(x, 1):
        return outline(x)
    (key,) = _peek(x, 1, _REPR_ROWS, _REPR_VALUES)
    rows = text.listing([_row_text(row, x.values) for row in key.rows], len(x.offsets) - 1)
    return f"Jagged([{rows}], dtype={x.values.dtype}, capacity={x.capacity})"


def keyed_jagged_text(x: Any) -> str:
    if not _is_readable(x, len(x.keys)):
        return outline(x)
    lines = [
        f"  {text.quoted(name)}: [{text.listing([_row_text(y, x.values) for y in key.rows], x.batch_size)}],"
        for name, key in zip(x.keys, _peek(x, len(x.keys), _REPR_ROWS, _REPR_VALUES), strict=False)
    ]
    if len(lines) < len(x.keys):
        lines.append(f"  ... {len(x.keys) - len(lines):,} more keys")
    summary = f"}}, batch_size={x.batch_size}, dtype={x.values.dtype}, capacity={x.capacity})"
    return "\n".join([f"{type(x).__name__}({{", *lines, summary])


def _describe_buffer(x: Any) -> tuple[list[str], str | None]:
    """Returns facts about the values buffer, and a warning if the values overflowed it."""
    start, stop = arrays.read(x.offsets, np.array([0, len(x.offsets) - 1])).tolist()
    each = f"[{', '.join(map(str, x.values.shape[1:]))}]" if x.values.ndim > 1 else ""
    held = max(min(stop, x.capacity) - max(start, 0), 0)
    facts = [f"{text.counted(held, 'value')} of {x.values.dtype}{each}", f"capacity {x.capacity:,}"]
    warning = f"Overflow: the offsets end at {stop:,}, so values were cut off. Pass a larger capacity."
    return facts, warning if stop > x.capacity else None


def jagged_html(x: Any) -> str:
    if not _is_readable(x, 1):
        return _outline_html(x)
    (key,), count = _peek(x, 1, _HTML_ROWS, _HTML_VALUES), len(x.offsets) - 1
    facts, warning = _describe_buffer(x)
    heading = "values" if x.values.ndim == 1 else "the first number of each value"
    rows = [
        {"row": str(at), "length": f"{row.length:,}", heading: f"[{text.listing(row.first, row.length)}]"}
        for at, row in enumerate(key.rows)
    ]
    notes = [markup.more(len(rows), count, "row"), warning]
    return markup.card("Jagged", [text.counted(count, "row"), *facts], rows, notes)


def keyed_jagged_html(x: Any) -> str:
    if not _is_readable(x, len(x.keys)):
        return _outline_html(x)
    keys = _peek(x, len(x.keys), _HTML_SAMPLES, _HTML_VALUES_PER_SAMPLE)
    facts, warning = _describe_buffer(x)
    rows = [
        {"key": text.short(name), "mean length": f"{key.size / max(x.batch_size, 1):,.1f}"}
        | {f"sample {at}": _row_text(row, x.values) for at, row in enumerate(key.rows)}
        for name, key in zip(x.keys, keys, strict=False)
    ]
    counts = [text.counted(len(x.keys), "key"), text.counted(x.batch_size, "sample")]
    left_out = [markup.more(_HTML_SAMPLES, x.batch_size, "sample"), markup.more(_KEYS, len(x.keys), "key")]
    return markup.card(type(x).__name__, [*counts, *facts], rows, [*left_out, warning])


def keyed_array_html(x: Any) -> str:
    values, dims = x.values, x.dims[:_KEYS]
    if not arrays.has_numbers(values) or values.shape[-1:] != (sum(x.dims),):
        return _outline_html(x)
    starts = np.cumsum([0, *dims[:-1]])
    rows = [
        {"key": text.short(name), "columns": f"{start}:{start + dim}"}
        for name, start, dim in zip(x.keys, starts, dims, strict=False)
    ]
    if math.prod(values.shape):
        columns = np.minimum(starts[:, None] + np.arange(_HTML_COLUMNS), values.shape[-1] - 1)
        first_sample = arrays.read(values, *np.zeros(values.ndim - 1, int), columns).tolist()
        heading = "values" if values.ndim == 1 else "values of the first sample"
        for row, numbers, dim in zip(rows, first_sample, dims, strict=True):
            row[heading] = f"[{text.listing(list(map(text.number, numbers[:dim])), dim)}]"
    facts = [text.counted(len(x.keys), "key"), arrays.type_of(values)]
    return markup.card("KeyedArray", facts, rows, [markup.more(_KEYS, len(x.keys), "key")])
