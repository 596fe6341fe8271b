"""What a sharding plan has decided: which device holds each row, and how many ids it has room for."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxembed.data.specs import FeatureSpec, TableSpec
from jaxembed.data.validation import abridge
from jaxembed.ops.quantize.codec import Codec
from jaxembed.sharding.placement import MeshPlacement, ShardingType
from jaxembed.tables.routing import Shards

_LEAST_ROOM = 256  # ids; below this, a closer fit would save less than compiling again costs

type Exchange = str | tuple[str, int]  # a sharding type, for pooling; with a dim, for fetching distinct rows


class Loads(NamedTuple):
    """For each exchange, a bound on the ids that any device of a split batch sends to any one other."""

    distribution: "Distribution"
    features: frozenset[FeatureSpec]  # whose ids were counted
    most: tuple[tuple[Exchange, int], ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Distribution:
    mesh: jax.sharding.Mesh
    tables: tuple[TableSpec, ...]
    features: tuple[FeatureSpec, ...]
    kinds: tuple[ShardingType, ...]
    owners: tuple[int, ...]  # the device of a table-wise table; else 0
    ids_per_sample: tuple[float, ...] | None  # to make room for in each feature, if there is a `headroom`
    codecs: tuple[Codec, Codec] | None  # for results, and for their gradients

    @functools.cached_property
    def _by_name(self) -> dict[str, tuple[TableSpec, MeshPlacement, int]]:
        placements = {kind: MeshPlacement(kind, mesh=self.mesh) for kind in self.kinds}
        each = zip(self.tables, self.kinds, self.owners, strict=True)
        return {table.name: (table, placements[kind], owner) for table, kind, owner in each}

    def shards(self, table: TableSpec) -> Shards:
        """`table` may have fewer rows than were planned for, if it has been pruned."""
        _, placement, owner = self._by_name[table.name]
        return Shards(placement, owner, -(-table.rows // (self.mesh.size if placement.kind == "row" else 1)))

    def room(self, exchange: Exchange, samples: int, loads: Loads | None) -> float:
        """How many ids of so many samples one device may send to another. It is infinite if not known."""
        if loads is not None:
            return dict(loads.most).get(exchange, 1)
        if self.ids_per_sample is None:
            return math.inf
        kind, expected = exchange if isinstance(exchange, str) else exchange[0], collections.Counter[int]()
        for feature, count in zip(self.features, self.ids_per_sample, strict=True):
            table = self._by_name[feature.table][0]
            placement, owner, rows_each = self.shards(table)
            if placement.kind == kind:
                expected[owner] += count * rows_each / table.rows  # type: ignore[assignment]
        return max(math.ceil(samples * max(expected.values(), default=0)), 1)

    def count(
        self, ids: Mapping[str, np.ndarray], readings: Iterable[Sequence[tuple[str, str]]]
    ) -> dict[Exchange, int]:
        """The most ids that one device's batch sends to one owner, in each exchange of any lookup.

        Args:
          ids: that device's, by key.
          readings: the lookups that the batch may be given to, each as pairs of a table and a key.
        """

        @functools.cache
        def ordered(keys: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
            values = np.sort(np.concatenate([ids[key] for key in keys]))
            return values, values[np.append(values[1:] != values[:-1], True)[: len(values)]]

        most: dict[Exchange, int] = {}
        for reading in readings:
            keys_of, totals = collections.defaultdict(list), dict[Exchange, np.ndarray]()
            for name, key in reading:
                keys_of[name].append(key)
            for name, keys in keys_of.items():
                table, (values, distinct) = self._by_name[name][0], ordered(tuple(keys))
                placement, owner, rows_each = self.shards(table)
                edges = np.clip((np.arange(self.mesh.size + 1) - owner) * rows_each, 0, table.rows)
                sent, fetched = (np.diff(np.searchsorted(x, edges)) for x in (values, distinct))
                if placement.kind != "row" or self.mesh.size == 1:  # whole bags travel, with their padding
                    sent[owner] = len(values)
                for exchange, counts in (
                    (str(placement.kind), sent),
                    ((str(placement.kind), table.dim), fetched),
                ):
                    totals[exchange] = totals.get(exchange, 0) + counts
            most |= {x: max(int(counts.max()), most.get(x, 0)) for x, counts in totals.items()}
        return most

    def loads(
        self, counts: Sequence[Mapping[Exchange, int]], features: Iterable[FeatureSpec], capacity: int
    ) -> Loads | None:
        """The devices' `counts`, rounded up so that batches of one workload seldom differ."""
        most = tuple((x, _rounded_up(max(each[x] for each in counts))) for x in counts[0])
        return Loads(self, frozenset(features), most) if any(room < capacity for _, room in most) else None

    def check_planned_for(self, tables: Sequence[TableSpec], features: Sequence[FeatureSpec]) -> None:
        for name, ours, planned in (("tables", tables, self.tables), ("features", features, self.features)):
            if odd := {*ours} ^ {*planned}:
                raise ValueError(
                    f"`sharding` was planned for other {name}: only one side has {min(odd, key=repr)}. "
                    "Give plan_sharding the same specs and features."
                )

    def __repr__(self) -> str:
        return f"Distribution({abridge(self._by_name)}, devices={self.mesh.size})"


def _rounded_up(count: int) -> int:
    """To a power of the square root of 2, raised by 1/16: batches tend to hover around powers of 2."""
    steps = math.ceil(2 * math.log2(max(count * 16 / 17, _LEAST_ROOM)))
    return max(math.ceil(2 ** (steps / 2) * 17 / 16), count)
