"""The arrays that map the keys of a set of tables to rows, and where on a mesh they lie."""

import dataclasses
import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.buckets import BUCKET, SEEN, Eviction, Facts
from jaxembed.data.specs import Managed, TableSpec
from jaxembed.tables.layout import Layout, Span
from jaxembed.tables.placement import Placement
from jaxembed.tables.routing import Router, Shards

EMPTY_ENTRY = np.array([-1, -1, 0, 0], np.int32)
BYTES_PER_ROW = 21  # an entry, a digest and a candidate
MOST_TABLES = 2**15 - 1  # `Keys.tables` is int16
_EVICTIONS = {None: Eviction.NONE, "lru": Eviction.LRU, "lfu": Eviction.LFU}


class Header(enum.IntEnum):
    """The columns of `KeyMap.header`. The seed and each count take two, with the low word first."""

    STEP = 0  # the number of updates that the table has had
    REACH = 1  # as in `Facts`
    SEED = 2  # the random key that new rows are drawn from
    HITS = 4
    MISSES = 6
    ADMISSIONS = 8
    EVICTIONS = 10
    REFUSALS = 12
    WIDTH = 14


class KeyMap(NamedTuple):
    """The keys of all managed tables of a set. All but `header` cover `map_span(layout)`."""

    entries: Any  # int32 `[rows, 4]`; for quantized tables, `[rows, 2]`
    digests: Any  # uint8
    candidates: Any  # uint32: counts of keys that are not yet admitted; None for quantized tables
    header: Any  # int32 `[tables, Header.WIDTH]`


@dataclasses.dataclass(frozen=True)
class _ByBucket(Router):
    """Gives each device an equal share of every table's buckets, wherever the table's rows are."""

    placement: Placement

    def shards(self, table: TableSpec) -> Shards:
        return Shards(self.placement, 0, -(-table.rows // (BUCKET * self.placement.row_shards)) * BUCKET)


@functools.lru_cache(maxsize=64)
def map_span(layout: Layout, owner: str = "") -> Span:
    """Returns the span that a key map covers: the managed tables, each rounded up to whole buckets."""
    tables = tuple(TableSpec(x.name, -(-x.rows // BUCKET) * BUCKET, 1) for x in layout.managed)
    return Layout(tables, layout.features, (0,) * len(tables), _ByBucket(layout.router.by_row())).span(
        0, owner
    )


def map_types(layout: Layout, is_trainable: bool = True) -> KeyMap:
    """Returns the shape and dtype of each array of a key map."""
    rows, like = map_span(layout).rows, jax.ShapeDtypeStruct
    return KeyMap(
        like((rows, len(EMPTY_ENTRY) if is_trainable else SEEN), np.int32),
        like((rows,), np.uint8),
        like((rows,), np.uint32) if is_trainable else None,
        like((len(layout.managed), int(Header.WIDTH)), np.int32),
    )


def empty_map(layout: Layout, key: jax.Array) -> KeyMap:
    """Returns a map without keys, whose new rows will be drawn from `key`."""
    if len(layout.managed) > MOST_TABLES:
        raise ValueError(
            f"`specs` has {len(layout.managed):,} managed tables, past the limit of {MOST_TABLES:,}; split "
            "them among several Tables."
        )
    seed = jax.random.bits(key, (2,), jnp.uint32)
    arrays, header = map_span(layout).placement.map_together(_empty_shard, (), seed, layout=layout)
    return KeyMap._make((*arrays, header))


@functools.partial(jax.jit, static_argnames="layout")
def _empty_shard(_: Any, seed: jax.Array, layout: Layout) -> Any:
    rows, header = map_span(layout).local_rows, jnp.zeros_like(map_types(layout).header)
    arrays = jnp.tile(EMPTY_ENTRY, (rows, 1)), jnp.zeros(rows, jnp.uint8), jnp.zeros(rows, jnp.uint32)
    return arrays, header.at[:, Header.SEED : Header.SEED + 2].set(seed.astype(jnp.int32))


def check_map(layout: Layout, key_map: Any) -> None:
    """Raises unless `key_map` has the arrays that `layout` calls for."""

    def types(tree: Any) -> list[str]:
        return [f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(tree)]

    is_trainable = key_map is None or key_map.candidates is not None
    wanted = types(map_types(layout, is_trainable)) if layout.managed else []
    if types(key_map) != wanted:
        raise TypeError(
            f"`tables` has a key map of {types(key_map)}, but its managed tables call for {wanted}. Do not "
            "cast, average or replace its leaves."
        )


def policies(layout: Layout) -> list[Managed]:
    return [x.ids for x in layout.managed if x.ids]


def oldest_steps(layout: Layout, steps: Any) -> Any:
    """Returns, for each table that has had `steps` updates, the last step of its oldest unexpired key."""
    lives = np.array([x.ttl or 2**31 - 1 for x in policies(layout)], np.int32)
    return steps - lives + 1


def local_facts(layout: Layout, header: jax.Array, is_trained: Any = False) -> jax.Array:
    """Returns this device's matrix of `Facts`, inside `Placement.map_together`."""
    span, steps = map_span(layout), header[:, Header.STEP]
    held = jnp.array([span.layout.router.shards(x).rows_each for x in span.tables], jnp.int32)
    facts = Facts(
        rows=jnp.array([x.rows for x in layout.managed], jnp.int32),
        first=held * span.placement.device_index(),
        held=held,
        start=jnp.array([span.layout.positions[x.name][2] for x in span.tables], jnp.int32),
        reach=header[:, Header.REACH],
        oldest=oldest_steps(layout, steps),
        step=jnp.where(is_trained, steps + 1, 0),
        eviction=jnp.array([_EVICTIONS[x.evict].value for x in policies(layout)], jnp.int32),
    )
    return jnp.stack(facts, 1)


def add_counts(header: jax.Array, counts: jax.Array) -> jax.Array:
    """Adds `[tables, 5]` counts, from hits to refusals, to the header's 64-bit totals."""
    low, high = (header[:, Header.HITS + word :: 2].astype(jnp.uint32) for word in (0, 1))
    total = low + counts.astype(jnp.uint32)
    words = jnp.stack([total, high + (total < low).astype(jnp.uint32)], 2).reshape(len(header), -1)
    return jnp.concatenate([header[:, : Header.HITS], words.astype(jnp.int32)], 1)
