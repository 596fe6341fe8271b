"""The decisions of a sharding plan: the owner of each row, and the sizes of the exchange buffers."""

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

# Counts of ids are rounded up to at least this. A tighter fit would save less time than recompiling costs.
_LEAST_ROOM = 256

# Names one exchange of ids: a sharding type for `pooling`, or a sharding type and a dim for `fetching`.
type Exchange = str | tuple[str, int]


class ExchangeSizes(NamedTuple):
    """For each exchange, a bound on the ids that any device of a split batch sends to any one other."""

    distribution: "Distribution"
    features: frozenset[FeatureSpec]  # the features whose ids were counted
    most: tuple[tuple[Exchange, int], ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Distribution:
    mesh: jax.sharding.Mesh
    tables: tuple[TableSpec, ...]
    features: tuple[FeatureSpec, ...]
    kinds: tuple[ShardingType, ...]
    owners: tuple[int, ...]  # for each table, its owner if it is table-wise, and otherwise 0
    # For each feature, `headroom * bag_size`. None if the plan has no `headroom`.
    ids_per_sample: tuple[float, ...] | None
    codecs: tuple[Codec, Codec] | None  # for results, and for their gradients

    @functools.cached_property
    def _by_name(self) -> dict[str, tuple[TableSpec, MeshPlacement, int]]:
        placements = {kind: MeshPlacement(kind, mesh=self.mesh) for kind in self.kinds}
        each = zip(self.tables, self.kinds, self.owners, strict=True)
        return {table.name: (table, placements[kind], owner) for table, kind, owner in each}

    def shards(self, table: TableSpec) -> Shards:
        """Returns how `table` is sharded. A pruned table may have fewer rows than were planned for."""
        _, placement, owner = self._by_name[table.name]
        return Shards(placement, owner, -(-table.rows // (self.mesh.size if placement.kind == "row" else 1)))

    def room(self, exchange: Exchange, samples: int, loads: ExchangeSizes | None) -> float:
        """Returns how many ids one device may send to another for `samples` samples, or inf if unknown."""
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
        """Returns, for each exchange, the most ids that one device sends to one owner in any lookup.

        Args:
          ids: the sending device's ids, by key.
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
                # Unless the rows are split across devices, whole bags are sent, including any padding ids.
                if placement.kind != "row" or self.mesh.size == 1:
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
    ) -> ExchangeSizes | None:
        """Returns the largest of the devices' `counts`, rounded up so that similar batches seldom recompile.

        Returns None if no bound is below `capacity`, since no buffer would then shrink.
        """
        most = tuple((x, _rounded_up(max(each[x] for each in counts))) for x in counts[0])
        return (
            ExchangeSizes(self, frozenset(features), most)
            if any(room < capacity for _, room in most)
            else None
        )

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
    """Rounds up to one of two sizes per doubling. The sizes avoid powers of 2, where counts often cluster."""
    steps = math.ceil(2 * math.log2(max(count, _LEAST_ROOM)) - 0.5)
    return max(math.ceil(2 ** (steps / 2 + 0.25)), count)
