"""Chooses where tables go on a mesh."""

import collections
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import humanize
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxembed.backends import optimizer_ir
from jaxembed.backends.buckets import BUCKET
from jaxembed.data import validation
from jaxembed.data.specs import FeatureSpec, SlotsSpec, TableSpec, with_dtypes
from jaxembed.data.validation import abridge, one_of
from jaxembed.ops.quantize import checks
from jaxembed.ops.quantize.codec import Codec, as_codec
from jaxembed.optim import lifting
from jaxembed.optim.assignment import PerTable, as_per_table
from jaxembed.sharding.distribution import Distribution
from jaxembed.sharding.placement import ShardingType
from jaxembed.sharding.plan import ShardingPlan
from jaxembed.sharding.router import MeshRouter
from jaxembed.tables.layout import Layout
from jaxembed.tables.managed.key_map import BYTES_PER_ROW
from jaxembed.tables.support import check_not_managed, refuse

_CHOICES = ("auto", *get_args(ShardingType.__value__))
# Sending a byte costs as much as reading this many: an H100 reads 3,350 GB/s, and NVLink sends 450 GB/s.
_LINK = 7
_NARROWEST = 32  # a narrower row takes about as long to read as one of this dim
_CUTS = 16  # the most split points to try in a sorted list of tables


def plan_sharding(
    specs: Iterable[TableSpec],
    mesh: jax.sharding.Mesh,
    features: Iterable[FeatureSpec] | None = None,
    *,
    placement: str | Mapping[str, str] = "auto",
    batch_size: int | None = None,
    bag_size: float | Mapping[str, float] | None = None,
    memory: int | None = None,
    dtype: Any = jnp.float32,
    rule: optax.GradientTransformation | PerTable | None = None,
    headroom: float | None = None,
    codec: Codec | str | None = None,
    gradient_codec: Codec | str | None = None,
) -> ShardingPlan:
    """Plans tables for a mesh. Pass the result as `sharding` to `Tables.create` or `EmbeddingBags`.

    Among the placements that fit in memory, it picks those with the shortest estimated step, judging by the
    bytes that the busiest device reads and sends. Every process gets the same plan from the same arguments.

    Args:
      specs: the tables.
      mesh: the mesh. Tables and samples are sharded over all its devices.
      features: as in `Tables.create`.
      placement: "table" (whole, on one device), "row", "column", "replicated" or "auto"; or a dict of those
        by table name, in which other tables are "auto".
      batch_size: the global batch size. By default, 1,024 per device.
      bag_size: the mean number of ids in a bag, for all features or by feature name. By default, 1.
      memory: the bytes that a device has for tables and their optimizer state. By default, 1.5 times the
        least that any plan needs, or 1 GiB if that is more.
      dtype: the dtype of the tables that have none in their spec.
      rule: the tables' sparse optimizer, so that its state is counted.
      headroom: sizes the exchange buffers at this multiple of the ids that `bag_size` predicts for a device.
        Use it for batches with a fixed `capacity`, as on several hosts; otherwise their buffers are sized for
        every id going to one device. A batch that overflows is an error in `split`; under `jit`, the output
        is NaN and no row is updated.
      codec: an `ops.Codec`, or its format, that compresses results sent between devices. By default, none.
      gradient_codec: the same for their gradients. By default, `codec`.
    """
    given = with_dtypes(specs, dtype)
    layout = Layout.build(given, features, [x.dtype for x in given])
    if cached := [table.name for table in layout.tables if isinstance(table, SlotsSpec)]:
        refuse(
            "sharded cache",
            "Give plan_sharding the specs of the whole tables, and use no TableCache.",
            cached,
        )
    if headroom is not None:
        check_not_managed(layout, "managed headroom", "Leave it out: the ids of new keys must all fit.")
    _check_mesh(mesh)
    batch = 1024 * mesh.size if batch_size is None else validation.whole_number("batch_size", batch_size, 1)
    lengths, chosen = _bag_sizes(layout, bag_size, headroom), _placements(layout, placement, mesh.size)
    ids_per_sample = None
    if headroom is not None:
        ids_per_sample = tuple(checks.positive_number("headroom", headroom) * length for length in lengths)
    codecs = None
    if codec is not None or gradient_codec is not None:
        forward = as_codec("codec", "float32" if codec is None else codec)
        codecs = forward, forward if gradient_codec is None else as_codec("gradient_codec", gradient_codec)

    by_stack = collections.defaultdict(list)
    for table in _describe(layout, chosen, lengths, [x.dtype.itemsize for x in given], rule):
        by_stack[layout.positions[table.spec.name][1]].append(table)
    candidates = [list(_options(tables, mesh.size, batch)) for tables in by_stack.values()]
    key_map = BYTES_PER_ROW * BUCKET * sum(-(-x.rows // (BUCKET * mesh.size)) for x in layout.managed)
    picked = _pick(candidates, None if memory is None else _byte_count(memory) - key_map, mesh.size)
    shards = {name: shard for option in picked for name, shard in option.shards.items()}
    kinds, owners = zip(*(shards[table.name] for table in layout.tables), strict=True)
    size = sum(option.size for option in picked) + key_map
    distribution = Distribution(mesh, layout.tables, layout.features, kinds, owners, ids_per_sample, codecs)
    return ShardingPlan(mesh, size, MeshRouter(distribution))


class _Table(NamedTuple):
    spec: TableSpec
    placement: str
    features: int
    ids: float  # per sample
    rule: int | None
    wide_bytes: int  # bytes per row, with its state, in the arrays that column-wise sharding splits
    narrow_bytes: int  # bytes per row in the state arrays that column-wise sharding replicates
    suits_columns: bool  # whether its optimizer is elementwise


class _Option(NamedTuple):
    """A placement for each table of one dim and dtype."""

    shards: dict[str, tuple[Any, int]]  # each table's sharding type and owner
    size: int  # bytes on a device
    cost: float


def _options(tables: Sequence[_Table], devices: int, batch: int) -> Iterator[_Option]:
    """Yields candidate placements for the tables of one dim and dtype.

    Each candidate replicates some of the smallest tables, shards some of the largest or busiest row-wise or
    column-wise, and places the rest table-wise.
    """
    free, dim = [x for x in tables if x.placement == "auto"], tables[0].spec.dim
    rows, ids = sum(x.spec.rows for x in tables), sum(x.ids for x in tables) or 1
    by_weight = sorted(tables, key=lambda x: -max(x.spec.rows / rows, x.ids / ids))
    shortest = [x.spec.name for x in sorted(free, key=lambda x: x.spec.rows)]
    heaviest = [x.spec.name for x in by_weight if x.placement == "auto"]
    # Table-wise tables of one stack must share an optimizer.
    named = [x.rule for x in tables if x.placement == "table"]
    usual = collections.Counter(named or [x.rule for x in tables]).most_common(1)[0][0]
    even, few = np.linspace(0, len(free), _CUTS), np.geomspace(1, len(free) + 1, _CUTS) - 1
    copies, cuts = (np.unique(x.round().astype(int)) if devices > 1 else [0] for x in (even, few))
    ways = ["row", "column"] if dim % devices == 0 and any(x.suits_columns for x in free) else ["row"]
    seen = set()
    for copied, order, cut, way in itertools.product(copies, (heaviest, shortest[::-1]), cuts, ways):
        kinds = {x.spec.name: x.placement for x in tables} | dict.fromkeys(shortest, "table")
        split = {*order[:cut], *(x.spec.name for x in free if x.rule != usual)}
        kinds |= {x.spec.name: way if x.suits_columns else "row" for x in free if x.spec.name in split}
        kinds |= dict.fromkeys(shortest[:copied], "replicated")
        if (key := tuple(kinds.values())) not in seen:
            seen.add(key)
            yield _estimate(by_weight, kinds, devices, batch)


def _estimate(tables: Sequence[_Table], kinds: dict[str, str], devices: int, batch: int) -> _Option:
    """Assigns owners to the table-wise tables, and estimates the memory and cost of a candidate.

    Owners are assigned greedily, so `tables` must have the largest or busiest first.
    """
    shards, dim = {name: (kind, 0) for name, kind in kinds.items()}, tables[0].spec.dim
    # Totals for the busiest device. `size` is in bytes; `sent` and `read` count float32 values per step.
    size, sent, read = 0, 0.0, 0.0
    for table in tables:
        rows, row_bytes = table.spec.rows, table.wide_bytes + table.narrow_bytes
        pooled, ids = batch * table.features * dim, batch * table.ids
        match kinds[table.spec.name]:
            case "row":
                size += -(-rows // devices) * row_bytes
                sent += 2 * pooled + ids / devices
                read += 3 * ids * max(dim, _NARROWEST) / devices
            case "column":
                size += rows * (table.wide_bytes // devices + table.narrow_bytes)
                sent += 2 * pooled / devices + ids
                read += 3 * ids * max(dim / devices, _NARROWEST)
            case "replicated":
                size += rows * row_bytes
                sent += min(2 * rows * dim, pooled + ids)
                read += ids * max(dim, _NARROWEST) / devices + min(4 * rows * dim, 2 * ids * dim)
    if whole := [table for table in tables if kinds[table.spec.name] == "table"]:
        needs = np.array([(table.spec.rows, table.features, table.ids) for table in whole], float)
        loads, totals = np.zeros((devices, 3)), np.maximum(needs.sum(0), 1)
        for table, need in zip(whole, needs, strict=True):
            # Pick the device that least increases the sum of the squared loads.
            owner = int(((loads / totals) @ (need / totals)).argmin())
            shards[table.spec.name] = "table", owner
            loads[owner] += need
        most_rows, most_features, most_ids = loads.max(0)
        size += int(most_rows) * max(table.wide_bytes + table.narrow_bytes for table in whole)
        sent += batch * (2 * most_features * dim + most_ids)
        read += 3 * batch * most_ids * max(dim, _NARROWEST)
    return _Option(shards, size, _LINK * sent + read)


def _pick(candidates: list[list[_Option]], memory: int | None, devices: int) -> list[_Option]:
    """Picks one option from each list, so that together they fit in `memory`.

    It starts with the fastest options, and repeatedly makes the swap that adds the least cost per byte saved.
    """
    least = sum(min(option.size for option in menu) for menu in candidates)
    budget = max(1.5 * least, 2**30) if memory is None else memory
    if least > budget:
        need, have = (humanize.naturalsize(x, binary=True) for x in (least, budget))
        raise ValueError(
            f"The tables do not fit: at best they take {need} ({least:,} bytes) on each of {devices} "
            f"devices, but `memory` is {have}. Use more devices, a 16-bit `dtype`, a rule with less state, "
            'or "row" for any large table that `placement` names.'
        )
    picked = [min(menu, key=lambda option: (option.cost, option.size)) for menu in candidates]
    while sum(option.size for option in picked) > budget:
        _, at, index = min(
            ((new.cost - old.cost) / (old.size - new.size), at, index)
            for at, (old, menu) in enumerate(zip(picked, candidates, strict=True))
            for index, new in enumerate(menu)
            if new.size < old.size
        )
        picked[at] = candidates[at][index]
    return picked


def _describe(
    layout: Layout, placements: dict[str, str], lengths: list[float], itemsizes: list[int], rule: Any
) -> Iterator[_Table]:
    assignment = PerTable({}, None) if rule is None else as_per_table("rule", rule)
    rules, rule_of = assignment.rules, assignment.indices(layout.positions)
    bags, needs = collections.defaultdict(list), {}
    for feature, length in zip(layout.features, lengths, strict=True):
        bags[feature.table].append(length)
    for table, itemsize in zip(layout.tables, itemsizes, strict=True):
        at, mine = rule_of[table.name], bags[table.name]
        if (at, table.dim) not in needs:
            needs[at, table.dim] = (0, 0, rule is not None) if at is None else _needs(rules[at], table.dim)
        wide, narrow, suits = needs[at, table.dim]
        wide += table.dim * itemsize
        yield _Table(table, placements[table.name], len(mine), sum(mine), at, wide, narrow, suits)


def _needs(rule: optax.GradientTransformation, dim: int) -> tuple[int, int, bool]:
    """Returns a row's bytes of per-element state and of other state, and whether `rule` is elementwise."""
    state = jax.tree.leaves(jax.eval_shape(rule.init, optimizer_ir.probe(dim)))
    sizes = [0, 0]
    for at in lifting.describe_state(rule, dim)[1]:
        sizes[state[at].shape[1:] != (dim,)] += (
            state[at].size // optimizer_ir.PROBE_ROWS * state[at].dtype.itemsize
        )
    return sizes[0], sizes[1], lifting.is_elementwise(rule, dim)


def _check_mesh(mesh: Any) -> None:
    if not isinstance(mesh, jax.sharding.Mesh) or mesh.empty:
        raise TypeError(
            f'`mesh` must be like jax.sharding.Mesh(jax.devices(), "data"), but got {mesh!r:.80}.'
        )
    if mesh.manual_axes or (mesh.explicit_axes and mesh.auto_axes):
        raise ValueError(
            f"`mesh` has axes of the types {mesh.axis_types}; make them all Auto, or all Explicit."
        )


def _byte_count(memory: Any) -> int:
    return int(checks.positive_number("memory", memory))


def _placements(layout: Layout, placement: Any, devices: int) -> dict[str, str]:
    named = placement if isinstance(placement, Mapping) else dict.fromkeys(layout.positions, placement)
    for name, kind in named.items():
        table, *_ = layout.position("placement", name)
        one_of(f"placement[{name!r}]" if named is placement else "placement", kind, _CHOICES)
        if kind == "column" and table.dim % devices:
            raise ValueError(
                f"Table {name!r} has {table.dim} columns, which {devices} devices cannot share equally. "
                'Place it by "row", or change its dim.'
            )
    return dict.fromkeys(layout.positions, "auto") | dict(named)


def _bag_sizes(layout: Layout, given: Any, headroom: Any) -> list[float]:
    given, names = {} if given is None else given, dict.fromkeys(feature.name for feature in layout.features)
    if not isinstance(given, Mapping):
        if not isinstance(given, numbers.Real):
            raise TypeError(f"`bag_size` must be a number, or a dict by feature name, but got {given!r:.80}.")
        return [checks.positive_number("bag_size", given)] * len(names)
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"`bag_size` names {abridge(unknown)}, but the features are {abridge(names)}.")
    if headroom is not None and (missing := [name for name in names if name not in given]):
        raise ValueError(f"`headroom` needs every feature's `bag_size`; add those of {abridge(missing)}.")
    return [checks.positive_number(f"bag_size[{name!r}]", given.get(name, 1)) for name in names]
