"""Converts the key maps of managed tables to and from safetensors. The names are part of the file format."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from jaxembed.backends.buckets import BUCKET, MOST_USES, SEEN, USES, home_of, key_hash
from jaxembed.checkpoint import key_maps, streaming, tensor_files
from jaxembed.checkpoint.tensor_files import Source, Tensor
from jaxembed.data.keys import to_words
from jaxembed.data.specs import Initializer, Managed, TableSpec
from jaxembed.tables.base import TableSet
from jaxembed.tables.initializers import scaled_normal
from jaxembed.tables.layout import Layout
from jaxembed.tables.managed import on_host
from jaxembed.tables.managed.finding import ManagedIds
from jaxembed.tables.managed.key_map import EMPTY_ENTRY, Header, KeyMap, check_map, map_span, map_types

SUFFIXES = _KEYS, _SCORES = ".keys", ".scores"


@dataclasses.dataclass(frozen=True)
class Details:
    """The metadata of one managed table."""

    policy: Managed
    header: list[int]
    default_init: bool

    @classmethod
    def parse(cls, about: dict[str, Any]) -> Self:
        self = cls(Managed(**about["policy"]), about["header"], about["default_init"])
        fits = [type(x) is int and -(2**31) <= x < 2**31 for x in self.header]
        if fits != [True] * Header.WIDTH or type(self.default_init) is not bool:
            raise ValueError(f"a table has {self}")
        return self


@dataclasses.dataclass(frozen=True)
class _UnknownInit:
    """Stands for an initializer that a file could not hold. The table serves, and training it is an error."""

    table: str

    def __call__(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"Table {self.table!r} was made with its own `init`, which a safetensors file cannot hold, and "
            "training needs it for new keys. Give load_safetensors `specs`, with `init` in this table's."
        )


def to_tensors(
    tables: TableSet, keys: Mapping[str, str], taken: Iterable[str]
) -> tuple[dict[str, Source], dict[str, Any]]:
    """Returns the tensors to write beside those named in `taken`, and the `Details` by tensor of rows."""
    layout, tensors, details = tables.layout, {}, {}
    check_map(layout, tables.key_map)
    assert isinstance(layout.id_map, ManagedIds)
    inits = dict(zip(layout.managed, layout.id_map.inits, strict=False))  # quantized tables have none
    lines = dict(zip(layout.managed, np.asarray(tables.key_map.header).tolist(), strict=True))
    for suffix in SUFFIXES if tables.key_map.candidates is not None else [_KEYS]:
        for padded, windows in streaming.by_table(tables.key_map.entries, map_span(layout)):
            table = layout.whole[padded.name]
            if (key := keys[table.name] + suffix) in taken:
                raise ValueError(
                    f"The {suffix[1:]} of table {table.name!r} would have the name of another table's "
                    'tensor; pass a `tensor_name` like "{name}.weight".'
                )
            live = _live(table, lines[table][Header.STEP], windows)
            tensors[key] = (
                Source((table.rows,), np.dtype(np.int64), map(key_maps.keys_in, live))
                if suffix == _KEYS
                else Source((table.rows, 2), np.dtype(np.int32), (x[:, SEEN:] for x in live))
            )
    for table, line in lines.items():
        assert table.ids is not None
        details[keys[table.name]] = Details(table.ids, line, inits.get(table) is scaled_normal)
    return tensors, {key: dataclasses.asdict(x) for key, x in details.items()}


def _live(table: TableSpec, step: int, windows: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields the entries of a table's rows, without the padding after them. A row with no key is empty."""
    assert table.ids is not None
    left = table.rows
    for window in windows:
        entries = key_maps.without_expired(window[:left], step, table.ids)
        entries[key_maps.keys_in(entries) == -1] = EMPTY_ENTRY[: entries.shape[1]]
        left -= len(entries)
        yield entries


def policies(details: Mapping[str, Details], specs: Sequence[TableSpec]) -> dict[str, Managed]:
    """Returns the policy of each managed table: that in the user's `specs`, or else the saved one."""
    for spec in specs:
        if spec.name in details and not spec.ids:
            raise ValueError(
                f"Table {spec.name!r} is managed in the file, but not in `specs`, and its rows mean nothing "
                f"without their keys. Give its spec ids={details[spec.name].policy}."
            )
        if spec.ids and spec.name not in details:
            raise ValueError(
                f"Table {spec.name!r} is managed in `specs`, but the file has no keys for it. Load it "
                "without `ids`, and give its rows keys with `assign` on a managed table."
            )
    return {name: x.policy for name, x in details.items()} | {x.name: x.ids for x in specs if x.ids}


def with_inits(layout: Layout, details: Mapping[str, Details], specs: Sequence[TableSpec]) -> Layout:
    """Returns the layout of float tables with the id map that finds their keys and initializes new rows."""
    inits: dict[str, Initializer] = {
        name: scaled_normal if x.default_init else _UnknownInit(name) for name, x in details.items()
    }
    inits |= {x.name: x.init for x in specs if x.init is not None}
    id_map = ManagedIds(layout.managed, inits=tuple(inits[x.name] for x in layout.managed))
    return dataclasses.replace(layout, id_map=id_map)


def from_tensors(
    layout: Layout,
    details: Mapping[str, Details],
    keys: Mapping[str, str],
    tensors: Mapping[str, Tensor],
    is_trainable: bool,
) -> KeyMap:
    """Reads and checks the key map of the managed tables in `layout`."""
    own = {}
    for table in layout.managed:
        file, types = tensors[keys[table.name]].file, {_KEYS: ("I64", [table.rows])}
        for suffix, wanted in (types | ({_SCORES: ("I32", [table.rows, 2])} if is_trainable else {})).items():
            found = own[table.name, suffix] = tensors.get(name := keys[table.name] + suffix)
            if found is None or (found.dtype, found.shape) != wanted:
                raise tensor_files.damage(file, f"{name!r} is missing, or does not fit its table")
        try:
            key_maps.check_header(table.name, table.rows, details[table.name].header)
        except ValueError as error:
            raise tensor_files.damage(file, str(error)) from error

    def entries(table: str, rows: slice) -> np.ndarray:
        return _checked(tensors[keys[table] + _KEYS], own.get((table, _SCORES)), details[table], rows)

    def digests(table: str, rows: slice) -> np.ndarray:
        return on_host.digests_of(tensors[keys[table] + _KEYS].read(rows))

    likes, build = map_types(layout, is_trainable), functools.partial(_build, layout)
    header = np.array([details[x.name].header for x in layout.managed], np.int32)
    return KeyMap(
        build(likes.entries, EMPTY_ENTRY[: likes.entries.shape[1]], entries),
        build(likes.digests, 0, digests),
        build(likes.candidates, 0, lambda *_: 0) if is_trainable else None,
        streaming.build(likes.header, None, header.__getitem__),
    )


def _build(layout: Layout, like: Any, blank: Any, read: Callable[[str, slice], Any]) -> Any:
    """Returns an array that covers the map's span, with what `read` gives for each table's rows, in order."""

    def window(index: streaming.Index) -> np.ndarray:
        values = np.full([x.stop - x.start for x in index], blank, like.dtype)
        for table, rows, there in map_span(layout).blocks_within(index[0].start, index[0].stop):
            stop = min(rows.stop, layout.whole[table.name].rows)
            for some in streaming.windows(map_types(layout).entries, rows.start, stop):
                values[streaming.shifted(some, there.start - rows.start)] = read(table.name, some)
        return values

    return streaming.build(like, None, window)


def _checked(keys: Tensor, scores: Tensor | None, about: Details, rows: slice) -> np.ndarray:
    """Reads some rows' entries. Raises if a search would miss a key, or if a score is impossible."""
    words, count = to_words(keys.read(rows)), keys.shape[0]
    homes, has_key = home_of(key_hash(*words.T), np.array([count])), (words != -1).any(1)
    distances = (np.arange(rows.start, rows.stop) // BUCKET - homes // BUCKET) % key_maps.buckets_in(count)
    if (has_key & (distances > about.header[Header.REACH])).any():
        raise tensor_files.damage(keys.file, f"{keys.name!r} has a key where no search would find it")
    if scores is None:
        return words
    entries = np.column_stack([words, values := scores.read(rows)])
    is_over = (entries[:, SEEN] > about.header[Header.STEP]) | (entries[:, USES] > MOST_USES)
    if (values < 0).any() or is_over.any() or values[~has_key].any():
        raise tensor_files.damage(scores.file, f"{scores.name!r} has a score that is impossible")
    return entries
