"""Writes optimizer state that was made elsewhere into the state of `fused`, by table name."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data.validation import abridge, check_not_donated
from jaxembed.optim.state import groups_in
from jaxembed.tables.layout import Span
from jaxembed.tables.support import check_not_offloaded


def set_state_by_table[T](state: T, values: Mapping[str, Mapping[str, Any]]) -> T:
    """Returns `state` with some tables' optimizer state replaced: the inverse of `state_by_table`.

    The new arrays keep the dtype and the sharding of the old ones. Floats are rounded to that dtype, but a
    value beyond its range, or a fraction for an integer, is an error. It works on the host, outside `jit`.

    Args:
      state: any pytree that holds the state of `fused`. For an `nnx.Optimizer`, put the result back with
        `nnx.update(optimizer, nnx.state(result))`.
      values: `{table: {field: array}}`, with the shapes that `state_by_table` gives. Whatever is left out
        keeps its value. To change a field that tables share, such as a step count, give it for each of them.

    >>> import jaxembed as je
    >>> state = je.fused(je.optim.rowwise_adagrad(0.1)).init(je.Tables.from_arrays({"t": jnp.ones((2, 4))}))
    >>> je.optim.state_by_table(set_state_by_table(state, {"t": {"sum_of_mean_squares": [3, 5]}}))
    {'t': {'sum_of_mean_squares': Array([3., 5.], dtype=float32)}}
    """
    _check_names(state, values)
    leaves, tree = jax.tree.flatten(state)
    arrays = jax.tree.leaves([list(fields.values()) for fields in values.values()])
    if any(isinstance(x, jax.core.Tracer) for x in (*leaves, *arrays)):
        raise TypeError("`state` or `values` is traced, but state is set on the host; do that outside jit.")
    check_not_donated("state", leaves)
    for _, group, indices in groups_in(state):
        for at, (field, index) in enumerate(zip(group.names, indices, strict=True)):
            old, is_by_row = leaves[index], at in group.by_row
            if not (tables := [x for x in group.span.tables if field in values.get(x.name, ())]):
                continue
            if isinstance(old, jax.ShapeDtypeStruct):
                raise TypeError(f"`state` has only a shape for {field!r}; make it with tx.init(params).")
            given = {
                x.name: _checked(
                    f"values[{x.name!r}][{field!r}]",
                    values[x.name][field],
                    (x.rows, *old.shape[1:]) if is_by_row else old.shape,
                    old.dtype,
                )
                for x in tables
            }
            leaves[index] = (
                _with_rows(old, group.span, given) if is_by_row else _shared(old, group.span, field, given)
            )
    return jax.tree.unflatten(tree, leaves)


def _check_names(state: Any, values: Any) -> None:
    if not isinstance(values, Mapping) or not all(isinstance(x, Mapping) for x in values.values()):
        raise TypeError(f"`values` must be a dict like {{table: {{field: array}}}}, but got {values!r:.80}.")
    groups = collections.defaultdict(list)
    for _, group, _ in groups_in(state):
        for table in group.span.tables:
            groups[table.name].append(group)
    if not groups:
        raise ValueError(
            f"`state` holds no table's optimizer state, but is {state!r:.80}. Pass the state of "
            "jaxembed.optimizer or jaxembed.fused; for NNX, pass the optimizer itself, and not its nnx.state."
        )
    for name, fields in values.items():
        if name not in groups:
            raise ValueError(
                f"`values` names {name!r}, but the tables that `state` trains are {abridge(groups)}; "
                "use one of those names, or leave it out."
            )
        group, *others = groups[name]
        if others:
            raise ValueError(f"`state` covers two tables named {name!r}; give each its own name.")
        check_not_offloaded(
            group.span.layout,
            [name],
            "set the state of whole tables, and restore their checkpoint with `cache`",
        )
        if unknown := [field for field in fields if field not in group.names]:
            raise ValueError(
                f"`values[{name!r}]` names {unknown}, but the fields of that table's rule are "
                f"{list(group.names)}; rename them, or leave them out."
            )


def _is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _checked(argument: str, value: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Returns `value` in `dtype`. It is a NumPy array, unless it is a random key."""
    is_key = isinstance(value, jax.Array) and _is_key(value.dtype)
    try:
        array: Any = value if is_key else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"`{argument}` is not an array ({error!s:.200}); pass a NumPy array.") from error
    if array.shape != shape:
        raise ValueError(
            f"`{argument}` has shape {array.shape}, but that state has shape {shape}; pass an array like the "
            "one that state_by_table gives."
        )
    if array.dtype == dtype:
        return array
    is_real = not is_key and (array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating))
    if not is_real or _is_key(dtype):
        raise TypeError(f"`{argument}` has dtype {array.dtype}, but that state is {dtype}; convert it.")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        is_float = jnp.issubdtype(dtype, jnp.floating)
        lost = np.isfinite(array) & ~np.isfinite(cast) if is_float else cast != array
    if lost.any():
        raise ValueError(
            f"`{argument}` holds {array[lost][0]}, which that state's {dtype} cannot hold; correct the value"
            f"{', or keep the state in a wider dtype' if is_float else ''}."
        )
    return cast


def _shared(old: Any, span: Span, field: str, given: dict[str, Any]) -> Any:
    """Returns the one value that all tables of `span` get. A table that is not in `given` asks for `old`."""

    def bits(x: Any) -> bytes:
        return np.asarray(jax.random.key_data(x) if _is_key(x.dtype) else x).tobytes()

    first, value = next(iter(given.items()))
    for name in (table.name for table in span.tables):
        if bits(theirs := given.get(name, old)) != bits(value):
            raise ValueError(
                f"`values` gives {first!r} the {field!r} {value}, but {name!r} shares that field, and "
                f"{'is given' if name in given else 'would keep'} {theirs}. Give one value for each of "
                f"{abridge(table.name for table in span.tables)}, or give the tables rules of their own with "
                "per_table."
            )
    if not isinstance(old, jax.Array):
        return value.copy()
    return jax.device_put(value.copy(), old.sharding if old.committed else None, may_alias=False)


def _with_rows(old: Any, span: Span, given: dict[str, np.ndarray]) -> Any:
    """Returns `old`, which covers `span`, with the `given` tables' rows. It copies one shard at a time."""

    def edited(shard: Any, index: tuple[slice, ...]) -> np.ndarray:
        values = np.array(shard)
        for table, rows, there in span.blocks_within(*index[0].indices(span.rows)[:2]):
            if table.name in given:
                values[there] = given[table.name][rows, *index[1:]]
        return values

    if not isinstance(old, jax.Array):
        return edited(old, (slice(None),))
    with jax.set_mesh(None):
        # Each shard is read through a temporary, since JAX caches an array's host copy.
        shards = [
            jax.device_put(
                edited(jax.device_put(x.data, may_alias=False), x.index),
                x.data.sharding if old.committed else None,
                may_alias=False,
            ).block_until_ready()
            for x in old.addressable_shards
        ]
    if not old.committed:  # a committed array in its place would make the user's step compile again
        return shards[0]
    return jax.make_array_from_single_device_arrays(old.shape, old.sharding, shards, dtype=old.dtype)
