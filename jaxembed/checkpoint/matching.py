"""Matches the entries of a checkpoint to those of a target, and assembles the result."""

import collections
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.checkpoint.entries import Entry, describe, features_of, is_key, is_number, keys_of
from jaxembed.tables.sharding import shards
from jaxembed.tables.specs import FeatureSpec, Span, abridge


@dataclasses.dataclass(frozen=True)
class Skipped:
    """What the user asked not to restore."""

    tables: tuple[str, ...]
    state: tuple[str, ...]
    paths: tuple[str, ...]

    def __contains__(self, entry: Entry) -> bool:
        by_name = entry.table in self.tables or (entry.group is not None and entry.table in self.state)
        return by_name or any(map(entry.is_under, self.paths))


def check(manifest: Mapping[str, Any], target: Any, entries: list[Entry], skipped: Skipped) -> None:
    """Raises one error that lists what cannot be restored."""
    stored, leaves = manifest["arrays"], jax.tree.leaves(target)
    places = {(x["owner"], x["table"]): None for x in stored.values() if "table" in x}
    wanted = {(x.path, str(x.table)): None for x in entries if x.is_table}
    known = dict.fromkeys(name for _, name in places | wanted)
    if unknown := [name for name in skipped.tables + skipped.state if name not in known]:
        raise ValueError(f"Cannot skip {unknown}: the tables are {abridge(known)}.")
    if unknown := [part for part in skipped.paths if not any(entry.is_under(part) for entry in entries)]:
        paths = abridge(dict.fromkeys(entry.path for entry in entries))
        raise ValueError(f"`skip_paths` names {unknown}, which is no part of the paths in `target`: {paths}.")

    missing = {name for _, name in wanted} - {name for _, name in places}  # no need to list their state too
    faults = [
        _fault(entry, describe(entry, leaves[entry.leaf]), stored.get(entry.key), places)
        for entry in entries
        if entry not in skipped and not (entry.group and entry.table in missing)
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

    if any(x.table is None and x not in skipped and np.ndim(leaves[x.leaf]) for x in entries):
        ours: dict[str, Any] = {"features": features_of(target), "keys": keys_of(target)}
        for owner in ours["features"]:
            pairs = zip(_features(manifest, owner), _features(ours, owner), strict=False)
            if changed := [(old, new) for old, new in pairs if old != new]:
                warnings.warn(
                    f"The feature {changed[0][1]} stands where {changed[0][0]} "
                    "was saved, so restored layers get other columns of the pooled output. "
                    "Pass `features` as they were.",
                    stacklevel=3,
                )


def _features(manifest: Mapping[str, Any], owner: str) -> list[FeatureSpec]:
    keys = manifest.get("keys", {}).get(owner, {})
    return [FeatureSpec(*x, key=keys.get(x[0], x[0])) for x in manifest["features"].get(owner, ())]


def _fault(
    entry: Entry, ours: dict[str, Any], theirs: dict[str, Any] | None, tables: Mapping[Any, Any]
) -> str | None:
    option, name = ("skip_paths", entry.path) if entry.table is None else ("skip_tables", entry.table)
    if entry.group is not None:
        option = "skip_state"
    cure = f"to keep the target's, pass {option}=[{name!r}]"
    if theirs is None:
        if entry.is_table and entry.field:
            return None  # the entry of the table's rows tells what is wrong
        if entry.is_table:
            others = abridge(f"{owner}/{table}".lstrip("/") for owner, table in tables)
            if any(table == entry.table for _, table in tables):
                cure = f"nest `target` as the saved tree was, or {cure}"
            return f"{entry} is not in the checkpoint, whose tables are {others}; {cure}"
        return f"{entry} is not in the checkpoint; {cure}"
    if theirs["shape"] != ours["shape"] or (
        theirs["dtype"] and ours["dtype"] and theirs["dtype"] != ours["dtype"]
    ):
        saved, now = (f"{x['dtype'] or 'a number'}{x['shape']}" for x in (theirs, ours))
        if str(theirs["dtype"]).startswith("pruned"):
            now += f" (any `keep` with {theirs['shape'][0]} rows gives the saved height)"
        return f"{entry} was saved as {saved}, but is {now} in `target`; make them agree, or {cure}"
    return None


def assemble(target: Any, entries: list[Entry], arrays: dict[str, Any]) -> Any:
    """`target` with the entries that `arrays` has replaced. Empties `arrays`, to free memory as it goes.

    An entry with rows need only take an index of slices.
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
        elif first.sharded is not None and found:
            leaves[leaf] = _dealt_out(first.sharded, parts, found, old)
        elif first.rows is not None and found:
            leaves[leaf] = _like(old, _joined(parts, found, old))
        elif found:
            value = _agreed([x for x in parts if x.key in found], found)
            _check_holds(first, old, value)
            leaves[leaf] = _like(old, value)
        elif (
            first.group is not None
            and (kind := (first.path, first.group.rule, first.field, old.shape)) in by_rule
        ):
            leaves[leaf] = _like(old, by_rule[kind])  # new tables join their rule at its current step
        else:
            leaves[leaf] = _kept(first, old)
    return jax.tree.unflatten(tree, leaves)


def _dealt_out(span: Span, parts: list[Entry], found: dict[str, Any], old: Any) -> jax.Array:
    by_table = {part.table: found[part.key] for part in parts if part.key in found}
    kept = next((_kept(part, old) for part in parts if part.key not in found), None)
    return shards.assemble(
        span, old, lambda x, at: by_table[x.name][at] if x.name in by_table else None, kept
    )


def _joined(parts: list[Entry], found: dict[str, Any], old: Any) -> np.ndarray:
    """The rows of all tables in one array. Empties `found`."""
    if len(parts) == 1:
        return found.pop(parts[0].key)[()]
    joined = np.empty(old.shape, old.dtype)
    for part in parts:
        joined[part.rows] = found.pop(part.key)[()] if part.key in found else _kept(part, old)[part.rows]
    return joined


def _agreed(parts: list[Entry], found: dict[str, np.ndarray]) -> np.ndarray:
    value = found[parts[0].key]
    for part in parts[1:]:
        if found[part.key].tobytes() != value.tobytes():
            raise ValueError(
                f"{parts[0]} and that of {part.table!r} were saved with different values, but `target` "
                f"shares one between them. Give each table its own rule, or pass skip_state=[{part.table!r}]."
            )
    return value


def _check_holds(entry: Entry, old: Any, value: np.ndarray) -> None:
    """A saved Python number fits any dtype that holds it."""
    is_exact = not (is_number(old) or is_key(old) or jnp.issubdtype(old.dtype, jnp.inexact))
    if is_exact and (value.astype(old.dtype) != value).any():
        raise ValueError(f"{entry} was saved as {value}, which {old.dtype} cannot hold; change `target`.")


def _kept(entry: Entry, leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise ValueError(f"`target` has only a shape for {entry}, which is skipped; give it real values.")
    return leaf


def _like(old: Any, value: np.ndarray) -> Any:
    """`value` as the same kind of leaf, in the same place."""
    if is_number(old):
        return value.item()
    if isinstance(old, np.ndarray | np.generic):
        return np.asarray(value, old.dtype)
    sharding = old.sharding if getattr(old, "committed", True) else None
    placed = isinstance(sharding, jax.sharding.Sharding) and not isinstance(
        getattr(sharding, "mesh", None), jax.sharding.AbstractMesh
    )
    if is_key(old):
        key = jax.random.wrap_key_data(jnp.array(value), dtype=old.dtype)
        return jax.device_put(key, sharding) if placed else key
    if placed and sharding and not sharding.is_fully_addressable:
        return jax.make_array_from_callback(value.shape, sharding, value.astype(old.dtype).__getitem__)
    # With `may_alias`, a CPU array could share NumPy's buffer, and then could not be donated.
    return jax.device_put(value.astype(old.dtype, copy=False), sharding if placed else None, may_alias=False)
