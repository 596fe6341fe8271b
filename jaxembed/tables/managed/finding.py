"""The id map of managed tables. A lookup only finds keys; the update, in `admitting`, gives them rows."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.buckets import Keys
from jaxembed.backends.descriptors import PADDING_ID
from jaxembed.data.keys import holds_words, words_of
from jaxembed.data.specs import Initializer, TableSpec
from jaxembed.ops.keys import find_keys
from jaxembed.tables.id_maps import IdMap
from jaxembed.tables.layout import Layout
from jaxembed.tables.managed.key_map import KeyMap, local_facts, map_span
from jaxembed.tables.request import Request


@dataclasses.dataclass(frozen=True, kw_only=True)
class ManagedIds(IdMap):
    """Finds each key in the tables' `KeyMap`. A key without a row reads zeros, but counts in a mean."""

    inits: tuple[Initializer, ...]  # what each table's new rows are drawn from; empty for quantized tables

    def id_limit(self, table: TableSpec) -> int:
        return 2**31 - 1 if table.ids else table.rows

    def apply(self, request: Request, tables: Any, ids: Any, implementation: str | None) -> Request:
        layout, numbers = tables.layout, {x.name: at for at, x in enumerate(self.tables, 1)}
        of_inputs = tuple(0 if x is None else numbers.get(x.table, 0) for x in request.inputs)
        if request.is_empty or not any(of_inputs):
            return request
        if ids.values.dtype == np.uint32 and not holds_words(ids):
            raise TypeError(
                "`ids` has one uint32 for each id, which for a managed table may be half of a key: JAX cuts "
                "uint64 to that, and from_dict reads the result of split_keys as bags of two. Pack raw keys "
                "with a Packer, or pass Jagged(split_keys(keys), offsets)."
            )
        words = words_of(ids.values, holds_words(ids))
        keys = request.bare().run(_keys_of, (), words, of_inputs=of_inputs)
        rows = find(layout, tables.key_map, keys, request.ids, implementation)
        return dataclasses.replace(request, ids=rows, keys=keys)

    def remark(self, stored: TableSpec) -> str:
        return "with managed ids"


def _keys_of(_: Any, request: Request, words: jax.Array, of_inputs: tuple[int, ...]) -> Keys:
    position = jnp.arange(request.ids.shape[0], dtype=jnp.int32)
    is_key = (position >= request.offsets[0]) & (position < request.offsets[-1]) & (request.ids != PADDING_ID)
    tables = jnp.array(of_inputs, jnp.int16).at[request.feature_of_each_id()].get(mode="clip")
    return Keys(jnp.tile(words.ravel(), len(request.readers)), jnp.where(is_key, tables, 0))


def find(
    layout: Layout, key_map: KeyMap, keys: Keys, ids: jax.Array, implementation: str | None
) -> jax.Array:
    """Returns `ids`, with the row of each key or -1 at the positions that have a managed table."""
    stored, whole = (key_map.entries, key_map.digests), (key_map.header, keys, ids)
    placement = map_span(layout).placement
    return placement.map_together(_find, stored, *whole, layout=layout, implementation=implementation)[1]


@functools.partial(jax.jit, static_argnames=("layout", "implementation"))
def _find(
    stored: Sequence[jax.Array],
    header: jax.Array,
    keys: Keys,
    ids: jax.Array,
    layout: Layout,
    implementation: str | None,
) -> tuple[Sequence[jax.Array], jax.Array]:
    operands = *stored, local_facts(layout, header), *jax.tree.map(jnp.ravel, (keys, ids))
    rows = find_keys(*operands, implementation=implementation)
    return (), map_span(layout).placement.largest(rows).reshape(ids.shape)


def find_in_table(layout: Layout, key_map: KeyMap, table: str, words: jax.Array) -> jax.Array:
    """Returns the row in one table of each key, which is given as `[keys, 2]` words, or -1."""
    none = jnp.full(len(words), -1, jnp.int32)
    if not len(words):
        return none
    number = np.int16([x.name for x in layout.managed].index(table) + 1)
    return find(layout, key_map, Keys(words.ravel(), jnp.where((words != -1).any(1), number, 0)), none, None)
