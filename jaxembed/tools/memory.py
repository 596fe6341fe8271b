"""Reports the memory of tables, their optimizer and a compiled step, and whether the step copies a table."""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxembed.data.display import text
from jaxembed.data.validation import abridge
from jaxembed.offload.slot_maps import bookkeeping_bytes
from jaxembed.offload.store import SUM_BYTES
from jaxembed.optim.state import per_row_state
from jaxembed.tables.cache_slots import CacheSlots
from jaxembed.tables.layout import Span
from jaxembed.tables.managed.key_map import map_span
from jaxembed.tables.search import find_all, find_key_maps

_SHOWN = 20  # tables, largest first
_HLO_TYPES = {
    "float32": "f32",
    "bfloat16": "bf16",
    "float16": "f16",
    "int32": "s32",
    "uint32": "u32",
    "uint8": "u8",
}


class TableBytes(NamedTuple):
    weights: int
    optimizer_state: int


class CacheBytes(NamedTuple):
    weights: int
    optimizer_state: int
    bookkeeping: int


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryReport:
    """Sizes in bytes. Print it for a table. For sharded tables they are one device's, padding included.

    Attributes:
      tables: each table's `weights` and `optimizer_state`, by its name, or by its path if two share a
        name. For an offloaded table, these count its cache slots.
      other: the same two sizes for the remaining parameters and optimizer state.
      scratch: the temporary buffers of the step, or None if no step was given.
      problems: a sentence, with a hint, for each way in which the step holds a table twice.
      cache: the `weights` and `optimizer_state` of all slots, and their `bookkeeping`, also on the device.
      host: the offloaded tables and their state in host memory, once every row has been used.
      disk: the offloaded tables and their state on disk, after a flush.
      key_maps: the keys and scores of all managed tables.
    """

    tables: Mapping[str, TableBytes]
    other: TableBytes
    scratch: int | None
    problems: tuple[str, ...]
    cache: CacheBytes
    host: int
    disk: int
    key_maps: int

    @property
    def weights(self) -> int:
        """The bytes of all tables' weights."""
        return sum(table.weights for table in self.tables.values())

    @property
    def optimizer_state(self) -> int:
        """The bytes of all tables' optimizer state, per-row counters included."""
        return sum(table.optimizer_state for table in self.tables.values())

    @property
    def total(self) -> int:
        """The bytes on the device, apart from the step's batch and outputs, such as undonated tables."""
        held = self.weights + self.optimizer_state + sum(self.other)
        return held + self.key_maps + self.cache.bookkeeping + (self.scratch or 0)

    def __repr__(self) -> str:
        largest = sorted(self.tables.items(), key=lambda item: -sum(item[1]))
        rows: list[tuple[str, Any]] = [(repr(name), sizes) for name, sizes in largest[:_SHOWN]]
        if rest := [sizes for _, sizes in largest[_SHOWN:]]:
            rows.append((f"{len(rest)} more tables", [sum(column) for column in zip(*rest, strict=True)]))
        rows.append(("other parameters", self.other))
        cells = [{"": x, "weights": text.size(a), "optimizer state": text.size(b)} for x, (a, b) in rows]
        lines = [text.table(cells)]
        if self.key_maps:
            lines.append(f"Keys and scores of managed tables: {text.size(self.key_maps)}")
        if self.scratch is not None:
            lines.append(f"Scratch of the step: {text.size(self.scratch)}")
        if any(self.cache):
            weights, state, bookkeeping = map(text.size, self.cache)
            lines.append(f"Cache, counted above: {weights} of weights, {state} of optimizer state")
            lines.append(f"Bookkeeping of the cache: {bookkeeping}")
        lines.append(f"Total{' on the device' * any(self.cache)}: {text.size(self.total)}")
        lines += [
            f"{x}: {text.size(y)}" for x, y in (("In host memory", self.host), ("On disk", self.disk)) if y
        ]
        return "\n".join([*lines, *(f"Problem: {x}" for x in self.problems)])


def memory_report(params: Any, state: Any = None, step: Any = None) -> MemoryReport:
    """Counts the memory of tables and their optimizer, and checks that a step updates them in place.

    Nothing is run or allocated, so shapes from `jax.eval_shape` do as well as arrays.

    Args:
      params: a pytree that holds tables, which may be quantized, or an NNX model.
      state: the optimizer's state, or a `TrainState` or `nnx.Optimizer` that holds it.
      step: a jitted training step, lowered for its arguments: `step.lower(params, state, batch)`.
    """
    if hasattr(state, "params"):  # a TrainState holds both
        state = getattr(state, "opt_state", state)
    weights, states = jax.tree.leaves(params), jax.tree.leaves(state)
    stacks = [(weights[leaf], span) for leaf, span in find_all(params)]
    if not stacks:
        raise ValueError(
            f"`params` holds no tables, but is {params!r:.80}; pass the tree that has the Tables."
        )
    by_row = [(states[leaf], span) for leaf, span in per_row_state(state)]

    named = {(span.owner, table.name) for _, span in stacks for table in span.tables}
    counts = collections.Counter(name for _, name in named)
    owners = {span.owner for _, span in stacks}
    sizes: dict[str, list[int]] = collections.defaultdict(lambda: [0, 0])
    for column, arrays in enumerate((stacks, by_row)):
        for array, span in arrays:
            # Optimizer state mirrors the parameters, so its path ends with the path of its tables.
            owner = max(
                (x for x in owners if f"/{span.owner}".endswith(f"/{x}")), key=len, default=span.owner
            )
            # The rows that a cache sets aside for stamps count as its bookkeeping.
            total_rows = sum(table.rows for table in span.tables) if span.placement.kind else span.rows
            for table in span.tables:
                name = table.name if counts[table.name] < 2 else f"{owner}/{table.name}"
                sizes[name][column] += _bytes(_shard(array, span)) * table.rows // total_rows
    maps = [(x.of(weights), map_span(x.layout)) for x in find_key_maps(params)]
    keys = [(array, span) for key_map, span in maps for array in jax.tree.leaves(key_map[:-1])]
    other = [
        sum(map(_bytes, every)) - sum(_bytes(x) for x, _ in some)
        for every, some in ((weights, stacks + keys), (states, by_row))
    ]
    scratch, problems = (None, []) if step is None else _inspect(step, stacks, by_row, keys)
    tables = {name: TableBytes(*x) for name, x in sizes.items()}
    offloading, key_maps = _offloading(stacks, by_row), sum(_bytes(_shard(*x)) for x in keys)
    return MemoryReport(tables, TableBytes(*other), scratch, tuple(problems), *offloading, key_maps)


def _offloading(
    stacks: list[tuple[Any, Span]], by_row: list[tuple[Any, Span]]
) -> tuple[CacheBytes, int, int]:
    """Returns the bytes of all caches, of their stores in host memory, and of their stores on disk."""
    cache, stored = [0, 0, 0], [0, 0]
    for column, arrays in enumerate((stacks, by_row)):
        for array, span in arrays:
            if span.is_offloaded and isinstance(id_map := span.layout.id_map, CacheSlots):
                rows = sum(span.layout.whole[table.name].rows for table in span.tables)
                slots, row_bytes = sum(table.rows for table in span.tables), _bytes(array) // span.rows
                cache[column] += slots * row_bytes
                cache[2] += (span.rows - slots) * row_bytes
                if is_weights := arrays is stacks and len(array.shape) == 2:
                    cache[2] += bookkeeping_bytes(rows, slots, id_map.policy)
                # On disk, each array has a checksum per row. In memory, a byte marks each written row.
                stored[id_map.on_disk] += rows * (row_bytes + (SUM_BYTES if id_map.on_disk else is_weights))
    return CacheBytes(*cache), stored[False], stored[True]


def _inspect(
    step: Any, stacks: list[tuple[Any, Span]], by_row: list[tuple[Any, Span]], keys: list[tuple[Any, Span]]
) -> tuple[int, list[str]]:
    compiled = step.compile() if hasattr(step, "compile") else step
    compiled = getattr(compiled, "compiled", compiled)  # NNX wraps it
    if not hasattr(compiled, "memory_analysis"):
        raise TypeError(
            f"`step` must be lowered, but got {step!r:.80}; "
            "pass jax.jit(step, ...).lower(params, state, batch)."
        )
    scratch, hlo = compiled.memory_analysis().temp_size_in_bytes, compiled.as_text()
    arguments = jax.tree.leaves(compiled.args_info)
    taken = collections.Counter(map(_kind, arguments))
    donated = collections.Counter(_kind(x) for x in arguments if x.donated)
    returned = collections.Counter(map(_kind, jax.tree.leaves(compiled.out_info)))

    faults: dict[tuple[str, str], dict[str, None]] = collections.defaultdict(dict)
    for what, arrays in (("the tables", stacks), ("the optimizer state of", by_row), ("the keys of", keys)):
        for array, span in arrays:
            kind, fault, array = _kind(array), None, _shard(array, span)
            # Small copies are no concern, and a small array's shape may be an activation's by chance.
            is_large = scratch >= _bytes(array) >= 2**20
            if arrays is stacks and not taken[kind]:
                fault = "closed"
            elif donated[kind] < min(taken[kind], returned[kind]):
                fault = "kept"
            elif is_large and _makes(hlo, "copy", array.shape, str(array.dtype)):
                fault = "copied"
            elif is_large and arrays is stacks and _makes(hlo, "broadcast", array.shape, "float32"):
                fault = "dense"
            if fault:
                faults[fault, what] |= dict.fromkeys(table.name for table in span.tables)
    return scratch, [
        _ADVICE[fault].format(f"{what} {abridge(names)}") for (fault, what), names in faults.items()
    ]


_ADVICE = {
    "closed": (
        "The step does not take {} as an argument. If it closes over them, they are compiled into it as "
        "constants; pass them in."
    ),
    "kept": (
        "The step returns {} without having them donated, so it copies them on every call. "
        "Name those arguments in jit's `donate_argnums`."
    ),
    "copied": (
        "The step copies {}, because old values are needed after the update. Keep lookups inside the loss, "
        "return no old values, and skip steps with jaxembed.optim.apply_if_finite."
    ),
    "dense": (
        "The step fills an array the size of {}, such as a dense gradient. "
        "Use jaxembed.value_and_grad and jaxembed.optimizer."
    ),
}


def _makes(hlo: str, opcode: str, shape: tuple[int, ...], dtype: str) -> bool:
    """Returns whether the compiled HLO has an instruction with this opcode, result shape and dtype."""
    result = re.escape(f"{_HLO_TYPES.get(dtype, dtype)}[{','.join(map(str, shape))}]")
    return re.search(rf"= {result}\S* {opcode}\(", hlo) is not None


def _shard(array: Any, span: Span) -> Any:
    """Returns the shape and dtype of one device's shard of `array`, or `array` if it is not sharded."""
    if (sharding := span.placement.sharding(array.shape)) is None:
        return array
    return jax.ShapeDtypeStruct(sharding.shard_shape(array.shape), array.dtype)


def _kind(x: Any) -> tuple[tuple[int, ...], str]:
    return tuple(x.shape), str(x.dtype)


def _bytes(x: Any) -> int:
    x = x if hasattr(x, "dtype") else np.asarray(x)
    return math.prod(x.shape) * x.dtype.itemsize
