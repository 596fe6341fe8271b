"""Matches the entries of a checkpoint to those of a target, and assembles the result."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.checkpoint import manifests, streaming
from jaxembed.checkpoint.entries import Entry, describe, features_of, is_key, is_number, keys_of, pieces
from jaxembed.checkpoint.key_maps import FIELDS
from jaxembed.checkpoint.resizing import needs_target, overlay
from jaxembed.data.validation import abridge
from jaxembed.sharding.mesh import to_host
from jaxembed.tables.managed.key_map import EMPTY_ENTRY


@dataclasses.dataclass(frozen=True)
class Skipped:
    """What the user asked not to restore."""

    tables: tuple[str, ...]
    state: tuple[str, ...]
    paths: tuple[str, ...]

    def __contains__(self, entry: Entry) -> bool:
        by_name = entry.table in self.tables or (entry.group is not None and entry.table in self.state)
        return by_name or any(map(entry.is_under, self.paths))


def check(
    manifest: Mapping[str, Any], target: Any, entries: list[Entry], skipped: Skipped, resized: tuple[str, ...]
) -> None:
    """Raises one error that lists what cannot be restored."""
    stored, leaves = manifest["arrays"], jax.tree.leaves(target)
    places = {(x["owner"], x["table"]): None for x in stored.values() if "table" in x}
    wanted = {(x.path, str(x.table)): None for x in entries if x.is_table}
    known = dict.fromkeys([*(name for _, name in places), *(x.table for x in entries if x.table is not None)])
    if unknown := [name for name in skipped.tables + skipped.state if name not in known]:
        raise ValueError(f"Cannot skip {unknown}: the tables are {abridge(known)}.")
    if unknown := [name for name in resized if name not in known]:
        raise ValueError(f"`resize_tables` names {unknown}, but the tables are {abridge(known)}.")
    if both := [name for name in resized if name in skipped.tables]:
        raise ValueError(f"`resize_tables` and `skip_tables` both name {both}; leave them out of one.")
    if unknown := [part for part in skipped.paths if not any(entry.is_under(part) for entry in entries)]:
        paths = abridge(dict.fromkeys(entry.path for entry in entries))
        raise ValueError(f"`skip_paths` names {unknown}, which is no part of the paths in `target`: {paths}.")

    missing = {name for _, name in wanted} - {name for _, name in places}  # no need to list their state too
    pruned = {(x.path, x.table) for x in entries if x.is_table and x.field == "remapping"}
    faults = [
        _fault(entry, leaves[entry.leaf], stored.get(entry.key), places, resized, pruned)
        for entry in entries
        if entry not in skipped and not entry.is_in_key_map and not (entry.group and entry.table in missing)
    ]
    owners = {owner for owner, _ in wanted}
    faults += [
        f"table {name!r} is in the checkpoint but not in `target`; to drop it, pass skip_tables=[{name!r}]"
        for owner, name in places
        if owner in owners and (owner, name) not in wanted and Entry(0, owner, table=name) not in skipped
    ]
    if found := list(dict.fromkeys(filter(None, faults))):
        more = [f"and {len(found) - 8} more"] if len(found) > 8 else []
        raise ValueError("\n- ".join(["The checkpoint does not fit `target`:", *found[:8], *more]))


def check_features(manifest: Mapping[str, Any], target: Any, restored: list[Entry]) -> None:
    """Raises if layers would be restored although the pooled output that they read has changed columns."""
    leaves = jax.tree.leaves(target)
    arrays = [x for x in restored if x.table is None and np.ndim(leaves[x.leaf])]
    layers = [x for x in arrays if not is_key(leaves[x.leaf]) and leaves[x.leaf].dtype != np.uint32]
    ours: dict[str, Any] = {"features": features_of(target), "keys": keys_of(target)}
    for owner in ours["features"] if layers else ():
        for old, new in zip(
            manifests.features(manifest, owner), manifests.features(ours, owner), strict=False
        ):
            if dataclasses.replace(old, name=new.name) != new:
                raise ValueError(
                    f"The feature {new} stands where {old} was saved, so a restored layer, such as "
                    f"{layers[0].path!r}, would get other columns of the pooled output. Give the tables "
                    "their `features` as they were, with new ones last. If no restored layer depends on "
                    "those columns, pass allow_changed_features=True."
                )


def _fault(
    entry: Entry,
    leaf: Any,
    theirs: dict[str, Any] | None,
    tables: Mapping[Any, Any],
    resized: tuple[str, ...],
    pruned: set[tuple[str, str | None]],
) -> str | None:
    option, name = ("skip_paths", entry.path) if entry.table is None else ("skip_tables", entry.table)
    if entry.group is not None:
        option = "skip_state"
    hint = f"to keep the target's, pass {option}=[{name!r}]"
    if theirs is None:
        if entry.is_table and entry.field:
            return None  # the entry of the table's rows tells what is wrong
        if entry.is_table:
            others = abridge(f"{owner}/{table}".lstrip("/") for owner, table in tables)
            if any(table == entry.table for _, table in tables):
                hint = f"nest `target` as the saved tree was, or {hint}"
            return f"{entry} is not in the checkpoint, whose tables are {others}; {hint}"
        return f"{entry} is not in the checkpoint; {hint}"
    ours, is_abstract = describe(entry, leaf), isinstance(leaf, jax.ShapeDtypeStruct)
    if "managed" in theirs and not entry.managed:
        return (
            f"{entry} was saved with managed ids, but has plain ones in `target`; give its spec "
            f"ids=jaxembed.Managed(...), or {hint}"
        )
    if entry.managed and "managed" not in theirs:
        return (
            f"{entry} was saved with plain ids, but has managed ones in `target`; restore a plain table and "
            f"give its rows keys with `assign`, or {hint}"
        )
    dtypes = {theirs["dtype"], ours["dtype"]}
    if None in dtypes and not any(str(x).startswith("key") for x in dtypes):
        dtypes = {None}  # a Python number matches any dtype that can hold it
    if entry.group is not None and theirs["dtype"] == "float16" and ours["dtype"] in ("bfloat16", "float32"):
        dtypes = {None}  # `fused` refuses some state in float16, which older checkpoints may have
    if theirs["shape"] != ours["shape"] or len(dtypes) > 1:
        is_alike = len(dtypes) == 1 and theirs["shape"] and theirs["shape"][1:] == ours["shape"][1:]
        if entry.rows is not None and is_alike and (entry.path, entry.table) not in pruned:
            if entry.table not in resized:
                what = "move its keys to new rows" if entry.managed else "restore the rows that both have"
                hint = f"to {what}, pass resize_tables=[{name!r}], or {hint}"
            elif entry.managed:
                fault = f"`target` has only a shape for {entry}; give it fresh values for the unused rows"
                return fault if entry.group and is_abstract else None
            elif ours["shape"][0] > theirs["shape"][0] and is_abstract:
                return f"`target` has only a shape for {entry}, which grows; give it values for the new rows"
            else:
                return None
        elif entry.table in resized:
            limit = "cannot resize a pruned table" if is_alike else "changes only the number of rows"
            hint = f"{hint} (`resize_tables` {limit})"
        saved, now = (f"{x['dtype'] or 'a number'}{x['shape']}" for x in (theirs, ours))
        if str(theirs["dtype"]).startswith("pruned"):
            now += f" (any `keep` with {theirs['shape'][0]} rows gives the saved number of rows)"
        return f"{entry} was saved as {saved}, but is {now} in `target`; make them agree, or {hint}"
    return None


def assemble(target: Any, entries: list[Entry], arrays: dict[str, Any]) -> Any:
    """Returns `target` with its entries replaced by those in `arrays`, which it empties to free memory.

    A large entry need not be an array. It only needs a `shape`, and indexing with a tuple of slices.
    """
    leaves, tree = jax.tree.flatten(target)
    by_leaf, by_rule = collections.defaultdict(list), {}
    for entry in entries:
        by_leaf[entry.leaf].append(entry)
        if entry.group is not None and entry.rows is None and entry.key in arrays:
            by_rule[entry.path, entry.group.rule, entry.field, arrays[entry.key].shape] = arrays[entry.key]
    for leaf, parts in by_leaf.items():
        first, old = parts[0], leaves[leaf]
        found = {part.key: arrays.pop(part.key) for part in parts if part.key in arrays}
        if first.cached is not None:  # the rows go to the store, and the slots are all free
            leaves[leaf] = jnp.zeros(old.shape, old.dtype) if isinstance(old, jax.ShapeDtypeStruct) else old
        elif found and first.rows is not None:
            leaves[leaf] = _joined(parts, found, old)
        elif found:
            leaves[leaf] = _like(first, old, _agreed([x for x in parts if x.key in found], found))
        elif (
            first.group is not None
            and (kind := (first.path, first.group.rule, first.field, old.shape)) in by_rule
        ):
            leaves[leaf] = _like(first, old, by_rule[kind])  # new tables take their rule's saved shared state
        else:
            leaves[leaf] = _kept(first, old)
    return jax.tree.unflatten(tree, leaves)


def _joined(parts: list[Entry], found: dict[str, Any], old: Any) -> Any:
    """Returns several tables' rows in one array. Rows that `found` lacks keep their values in `old`."""
    span, keys = parts[0].sharded, {part.table: part.key for part in parts}
    kept = next(
        (
            _kept(part, old)
            for part in parts
            if part.key not in found or needs_target(part, found[part.key], old)
        ),
        None,
    )
    sharding = None if span is None else span.placement.sharding(old.shape)
    is_keys = parts[0].is_in_key_map and parts[0].field == FIELDS.entries
    own, blank = {}, EMPTY_ENTRY[: old.shape[1]] if is_keys else np.zeros((), old.dtype)
    if sharding is not None and isinstance(kept, jax.Array):
        held = jax.device_put(kept, sharding).addressable_shards
        own = {streaming.explicit(x.index, old.shape): x.data for x in held}

    def former(rows: slice, *others: slice) -> np.ndarray:
        for (there, *columns), shard in own.items():
            if there.start <= rows.start < there.stop and columns == list(others):
                return streaming.fetch(shard, streaming.shifted(rows, -there.start))
        return streaming.fetch(kept, rows)[:, *others]

    def read(index: streaming.Index) -> np.ndarray:
        shape = [x.stop - x.start for x in index]
        values = np.full(shape, blank, old.dtype) if kept is None else np.array(former(*index))
        for table, rows, there in pieces(parts, index[0]):
            if keys[table] in found:
                overlay(values[there], found[keys[table]], (rows, *index[1:]))
        return values

    if sharding is not None:
        return streaming.build(old, sharding, read)
    if isinstance(kept, jax.Array):
        kept = kept if kept.is_fully_addressable else to_host(kept)
    return _built(parts[0], old, read)


def _agreed(parts: list[Entry], found: dict[str, np.ndarray]) -> np.ndarray:
    value = found[parts[0].key]
    for part in parts[1:]:
        if found[part.key].tobytes() != value.tobytes():
            raise ValueError(
                f"{parts[0]} and that of {part.table!r} were saved with different values, but `target` "
                f"shares one between them. Give each table its own rule, or pass skip_state=[{part.table!r}]."
            )
    return value


def _check_holds(entry: Entry, dtype: Any, value: np.ndarray) -> None:
    """Raises unless `dtype` holds a saved Python number exactly, or prints it alike, as float32 does 0.1."""
    with np.errstate(all="ignore"):
        cast = value.astype(dtype)[()]
    readings = [cast.item(), *([float(str(cast))] if jnp.issubdtype(dtype, jnp.floating) else [])]
    if value.item() not in readings and not (value != value and cast != cast):
        raise ValueError(
            f"{entry} was saved as {value}, which {dtype} cannot hold; put a Python number there in `target`."
        )


def _kept(entry: Entry, leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise ValueError(f"`target` has only a shape for {entry}, which is skipped; give it real values.")
    return leaf


def _like(entry: Entry, old: Any, value: Any) -> Any:
    """Returns `value` as the same kind of leaf as `old`, with the same sharding."""
    if is_number(old):
        return value.item()
    if is_key(old):
        key, sharding = jax.random.wrap_key_data(jnp.array(value), dtype=old.dtype), _sharding(old)
        return key if sharding is None else jax.device_put(key, sharding)
    if not old.shape and value.dtype != old.dtype:
        _check_holds(entry, old.dtype, value)
    return _built(entry, old, lambda index: np.asarray(value[index], old.dtype))


def _built(entry: Entry, old: Any, read: Callable[[streaming.Index], np.ndarray]) -> Any:
    """Returns an array like `old`, filled by `read`. It stays in NumPy if JAX would narrow it to 32 bits."""
    if not isinstance(old, np.ndarray | np.generic):
        if jax.dtypes.canonicalize_dtype(old.dtype) == old.dtype:
            return streaming.build(old, _sharding(old), read)
        if _sharding(old) is not None:
            raise ValueError(
                f"{entry} is {old.dtype}, which JAX would cut to 32 bits on a device. Turn on "
                "jax_enable_x64, or put a NumPy array there in `target`."
            )
    values, whole = np.empty(old.shape, old.dtype), streaming.explicit((), old.shape)
    for index in [(x, *whole[1:]) for x in streaming.windows(old, 0, len(values))] if whole else [()]:
        values[index] = read(index)
    return values


def _sharding(old: Any) -> jax.sharding.Sharding | None:
    """Returns the sharding of `old`, or None if `old` is uncommitted or has no concrete sharding."""
    sharding = old.sharding if getattr(old, "committed", True) else None
    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    return sharding if isinstance(sharding, jax.sharding.Sharding) and not is_abstract else None
