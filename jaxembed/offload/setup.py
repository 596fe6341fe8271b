"""Builds the layout, the store and the `Mover` of a `TableCache` from its arguments."""

import dataclasses
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxembed.backends import registry
from jaxembed.data.specs import FeatureSpec, SlotsSpec, TableSpec
from jaxembed.data.validation import names_of
from jaxembed.offload.cache_groups import CacheGroup, columns_of, make_groups
from jaxembed.offload.sizing import Budget
from jaxembed.offload.slot_maps import Geometry
from jaxembed.offload.store import Store
from jaxembed.offload.transfers import Mover
from jaxembed.optim.assignment import PerTable, as_per_table
from jaxembed.tables.cache_slots import STAMP_ROWS, CacheSlots
from jaxembed.tables.converting import checked_formats
from jaxembed.tables.initializers import Initializer, RowInitializer
from jaxembed.tables.layout import Layout
from jaxembed.tables.support import check_not_managed

_SAMPLE = 4  # how many initial values of a table's first row a store on disk keeps, to check `key` and `init`


def formats_of(specs: Mapping[str, TableSpec], formats: Any, current: Mapping[str, str]) -> dict[str, str]:
    """Returns each table's format. One not named in `formats` keeps its `current` format or its dtype."""
    chosen = checked_formats(Layout.build(specs.values(), None), formats)
    return {**{x.name: str(x.dtype) for x in specs.values()}, **current, **chosen}


def make_layout(
    specs: Mapping[str, TableSpec],
    features: Iterable[FeatureSpec] | None,
    rule: Any,
    formats: Mapping[str, str],
    fraction: Any,
    memory: Any,
    resident: Iterable[str],
    policy: str,
    on_disk: bool,
) -> tuple[Layout, tuple[CacheGroup, ...], Budget]:
    """Returns the cache's layout, its groups and its budget.

    Each spec must have its dtype. `formats` names every table of a quantized cache, and is empty otherwise.
    """
    whole = Layout.build(specs.values(), features, [formats.get(x.name, x.dtype) for x in specs.values()])
    check_not_managed(whole, "managed cache", "Give them a Tables and a Packer of their own.")
    kept = {whole.position("resident", name)[0] for name in names_of("resident", resident)}
    if not (offloaded := tuple(table for table in whole.tables if table not in kept)):
        raise ValueError("`resident` names every table; leave one out, or use Tables.create.")

    # A `per_table` may also name tables elsewhere in the model.
    given = PerTable({}, None) if rule is None else as_per_table("rule", rule)
    names = [table.name for table in offloaded]
    own = dataclasses.replace(given, named={x: given.named[x] for x in names if x in given.named})
    distinct = own.rules
    rules = {name: None if at is None else distinct[at] for name, at in own.indices(names).items()}
    describe = functools.cache(columns_of)
    columns = {
        table.name: describe(rules[table.name], table.dim, specs[table.name].dtype, formats.get(table.name))
        for table in offloaded
    }

    row_bytes = {name: sum(x.bytes for x in columns[name]) for name in names}
    stamped = frozenset(
        list(run)[-1]
        for tables in whole.members
        for _, run in itertools.groupby((x.name for x in tables if x not in kept), lambda x: id(rules[x]))
    )
    stamp_bytes = STAMP_ROWS * sum(row_bytes[name] for name in stamped)
    budget = Budget(offloaded, list(row_bytes.values()), stamp_bytes, policy, fraction, memory)
    slots = budget.slots()
    cached = [x if x in kept else SlotsSpec(x.name, slots[x.name], x.dim, x) for x in whole.tables]
    plain = Layout.build(
        cached, whole.features, [(x in kept, at) for x, at in zip(whole.tables, whole.stack_of, strict=True)]
    )
    layout = dataclasses.replace(
        plain, id_map=CacheSlots(offloaded, policy=policy, on_disk=on_disk, stamped=stamped)
    )
    return layout, make_groups(layout, rules, columns, on_disk), budget


def make_mover(
    specs: Mapping[str, TableSpec],
    key: jax.Array,
    init: Initializer,
    geometry: Geometry,
    groups: Sequence[CacheGroup],
    directory: str | os.PathLike[str] | None,
    existing: str,
    pin_memory: Any,
) -> Mover:
    @functools.cache
    def makers(by_row: frozenset[str]) -> list[RowInitializer]:
        return [
            RowInitializer.of(key, [specs[name] for name in cache_group.names], init, by_row)
            for cache_group in groups
        ]

    if directory is None and existing == "open":
        raise ValueError('`existing` is "open", but there is no `directory`; pass the store\'s folder.')
    if _pins(pin_memory, directory is not None, *key.devices()):
        from jaxembed.offload.pinned import PinnedMover  # needs Triton

        return PinnedMover(geometry, groups, makers(frozenset()))
    store = _make_store(specs, groups, makers, directory, existing)
    return Mover(store, geometry, groups, makers(store.init_by_row))


def _pins(pin_memory: Any, on_disk: bool, device: Any) -> bool:
    if pin_memory is not None and not isinstance(pin_memory, bool):
        raise TypeError(f"`pin_memory` must be True, False or None, but got {pin_memory!r:.80}.")
    if pin_memory and on_disk:
        raise ValueError("`pin_memory` is True, but with `directory` the rows lie on disk; pass only one.")
    platform = registry.platform_of(device)
    if pin_memory is False or (pin_memory is None and (on_disk or platform != "cuda")):
        return False
    if (reason := registry.obstacle("triton", platform)) is None:
        return True
    if platform != "cuda":
        raise ValueError(f"`pin_memory` is True, which needs an NVIDIA GPU, not {platform}; leave it out.")
    if pin_memory:
        raise ValueError(f"`pin_memory` is True, which needs Triton, but {reason}. Or leave it out.")
    if not registry.unfit_gpu("Ampere or later", 8):
        warnings.warn(
            f"TableCache copies rows with threads, which is slow, because {reason}. To accept that, pass "
            "pin_memory=False.",
            stacklevel=4,
        )
    return False


def _make_store(
    specs: Mapping[str, TableSpec],
    groups: Sequence[CacheGroup],
    makers: Callable[[frozenset[str]], list[RowInitializer]],
    directory: str | os.PathLike[str] | None,
    existing: str,
) -> Store:
    contents = {specs[name]: cache_group.columns for cache_group in groups for name in cache_group.names}
    if directory is None:
        return Store.in_memory(contents)
    if (
        not isinstance(directory, str | os.PathLike)
        or not os.fspath(directory)
        or "://" in os.fspath(directory)
    ):
        raise TypeError(f"`directory` must be the path of a local folder, but got {directory!r:.80}.")
    from jaxembed.offload.disk import DiskStore  # needs a POSIX system

    def sample(by_row: frozenset[str]) -> dict[str, list[float]]:
        samples: dict[str, list[float]] = {}
        for cache_group, maker in zip(groups, makers(by_row), strict=True):
            tables = np.arange(len(cache_group.names), dtype=np.int32)
            first = np.asarray(jax.jit(RowInitializer.make)(maker, tables, np.zeros_like(tables)))
            samples |= zip(cache_group.names, first[:, :_SAMPLE].tolist(), strict=True)
        return samples

    read_only = existing == "open" and all(cache_group.rule is None for cache_group in groups)
    return DiskStore(
        directory, contents, specs.keys() - {x.name for x in contents}, sample, existing, read_only
    )
