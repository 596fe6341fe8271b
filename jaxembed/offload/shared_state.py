"""Saves and resumes the optimizer state that all rows share, such as step counts, for a store on disk.

A table's *record* has the optimizer's `step` and its rule's shared `fields`. The record is empty if the table
has not been trained, and None if its training history is unknown.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data.validation import abridge
from jaxembed.offload.cache_groups import CacheGroup
from jaxembed.optim.state import fused_states, groups_in

type Records = Mapping[str, dict[str, Any] | None]


class _Places(NamedTuple):
    """The indices of a cache group's shared state among the leaves of a tree."""

    names: list[str]  # of the tables
    step: int
    fields: dict[str, int]


def records_of(cache_groups: Sequence[CacheGroup], tree: Any) -> Records:
    """Returns the record of each table whose optimizer state is in `tree`."""
    leaves, records = jax.tree.leaves(tree), dict[str, Any]()
    for names, step, fields in _places(cache_groups, tree):
        record = {"step": int(leaves[step]), "fields": {x: _encode(leaves[at]) for x, at in fields.items()}}
        records |= dict.fromkeys(names, record)
    return records


def resumed(cache_groups: Sequence[CacheGroup], tree: Any, records: Records) -> dict[int, jax.Array]:
    """Returns the new leaves, by index, that `tree` needs for its optimizer to resume from `records`."""
    leaves, new = jax.tree.leaves(tree), {}
    places = [(x, [y for name in x.names if (y := records.get(name))]) for x in _places(cache_groups, tree)]
    for (names, step, fields), saved in places:
        if not saved:
            continue
        latest = max(y["step"] for x, theirs in places if x.step == step for y in theirs)
        if int(leaves[step]) not in (0, latest):
            if not latest:
                continue
            raise ValueError(
                f"The optimizer state in `tree` is at step {int(leaves[step]):,}, but the store's rows of "
                f"{abridge(names)} are at step {latest:,}. Restore those tables from the checkpoint too, or "
                "pass the state from tx.init, which then takes up the store's step."
            )
        ours = {name: _encode(leaves[at]) for name, at in fields.items()}
        theirs = {name: x for name, x in saved[0]["fields"].items() if name in ours}
        if any(x["fields"] != saved[0]["fields"] for x in saved) or any(
            (x["dtype"], x["shape"]) != (ours[name]["dtype"], ours[name]["shape"])
            for name, x in theirs.items()
        ):
            raise ValueError(
                f"The store's rows of {abridge(names)} were not trained together by this `rule`. Pass the "
                "one that they were trained with, or give each table its own with optim.per_table."
            )
        # Leave state that is already at this step alone, since its hyperparameters may have been changed.
        if int(leaves[step]) != latest or any(x != ours[name] for name, x in theirs.items() if _counts(x)):
            new[step] = _like(leaves[step], np.asarray(latest))
            for name, x in theirs.items():
                data = np.frombuffer(bytes.fromhex(x["bytes"]), jnp.dtype(x["dtype"])).reshape(x["shape"])
                new[fields[name]] = _like(leaves[fields[name]], data)
    return new


def check_counted(cache_groups: Sequence[CacheGroup], tree: Any, unknown: Collection[str]) -> None:
    """Raises if the optimizer would count steps from 0 for the `unknown` tables, whose step is not stored."""
    leaves = jax.tree.leaves(tree)
    for names, _, fields in _places(cache_groups, tree):
        counts = [name for name, at in fields.items() if leaves[at].dtype == jnp.int32]
        if set(names) & set(unknown) and counts and not any(leaves[fields[name]].any() for name in counts):
            raise ValueError(
                f"The store does not say for how many steps {abridge(names)} were trained, as format 1 does "
                f"not, and the optimizer's {counts[0]!r} would start again from 0. Restore a checkpoint into "
                f"the cache, or set it with optax.tree_utils.tree_set(state, {counts[0]}=jnp.int32(steps))."
            )


def _places(cache_groups: Sequence[CacheGroup], tree: Any) -> Iterator[_Places]:
    steps = {path: leaf for path, leaf, _ in fused_states(tree)}
    for path, group, leaves in groups_in(tree):
        for cache_group in cache_groups:
            if (group.span.layout, group.span.tables) == (cache_group.span.layout, cache_group.span.tables):
                fields = {name: leaves[at] for at, name in enumerate(group.names) if at not in group.by_row}
                yield _Places(cache_group.names, steps[path], fields)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _counts(field: Mapping[str, Any]) -> bool:
    return field["dtype"] == "int32"


def _encode(leaf: Any) -> dict[str, Any]:
    array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
    return {"dtype": array.dtype.name, "shape": list(array.shape), "bytes": array.tobytes().hex()}


def _like(old: Any, data: np.ndarray) -> jax.Array:
    new = (
        jax.random.wrap_key_data(jnp.array(data), dtype=old.dtype)
        if _is_key(old)
        else jnp.array(data, old.dtype)
    )
    return jax.device_put(new, old.sharding) if getattr(old, "committed", False) else new
