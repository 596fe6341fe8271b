"""Computes the bucket that each id belongs to, and its new id within that bucket."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.dispatch import op
from jaxembed.backends.partitions import bucket_buffer
from jaxembed.data import faults, packing, validation
from jaxembed.data.faults import Fault
from jaxembed.ops.jagged import checks, layout


class Routing(NamedTuple):
    """The arguments of `block_bucketize_sparse_features` with an entry per feature. Numbers are unsigned."""

    block_sizes: jax.Array
    total_num_blocks: jax.Array | None
    boundaries: jax.Array | None
    keep_ids: jax.Array

    def buckets(
        self, ids: jax.Array, starts: jax.Array, count: int, wrap: bool, implementation: str | None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the buckets, ready for `partition`, and the new ids.

        `starts` holds the position of each feature's first id, and then the end of the last feature.
        """
        if self.boundaries is None and len(ids):
            arrays = self.block_sizes, self.total_num_blocks, self.keep_ids
            return route_evenly(ids, starts, *arrays, count=count, wrap=wrap, implementation=implementation)
        return self.buckets_in_xla(ids, starts, count, wrap)

    def buckets_in_xla(
        self, ids: jax.Array, starts: jax.Array, count: int, wrap: bool
    ) -> tuple[jax.Array, jax.Array]:
        (feature, _, live), buffer = layout.locate(starts, len(ids)), bucket_buffer(len(ids), count)
        buckets, ids = self._route(ids, feature, count, wrap)
        buckets = layout.where(live, buckets, count).astype(buffer.dtype)
        return jnp.pad(buckets, (0, buffer.size - len(ids)), constant_values=count), layout.where(live, ids)

    def _route(
        self, given: jax.Array, feature: jax.Array, count: int, wrap: bool
    ) -> tuple[jax.Array, jax.Array]:
        """Returns each id's bucket and its new id. The bucket is below `count` even for faulty arguments."""
        ids, size = given.astype(self.block_sizes.dtype), self.block_sizes[feature]
        blocks: Any = count  # dividing by a constant is far cheaper
        per_bucket: Any = 1
        if self.total_num_blocks is not None:
            per_bucket = jnp.maximum(self.total_num_blocks // count, 1)[feature]
            blocks = per_bucket * count
        if self.boundaries is None:
            block = ids // jnp.maximum(size, 1)  # `size * blocks` might wrap
            inside = (size > 0) & (block < blocks)
            bucket = jnp.where(inside, block, ids % blocks) // per_bucket
            new = jnp.where(inside, ids - bucket * per_bucket * size, ids // blocks)
        else:
            block, (step, rest) = ids % blocks, divmod(self.boundaries[feature, -1], blocks)
            # This is `block * last boundary // blocks`, split into two terms so that it cannot overflow.
            probe = jnp.where(size > 0, ids, block * step + block * rest // blocks)
            interval = _last_at_most(self.boundaries, feature, probe)
            start = self.boundaries[feature, interval]
            inside = (start <= probe) & (interval < count)
            bucket = jnp.where(inside, interval, (probe % count).astype(jnp.int32))
            new = jnp.where(size > 0, jnp.where(inside, ids - start, ids // count), ids // blocks)
        new = new.astype(given.dtype)
        if not wrap:
            new = faults.spoil(new, (given < 0) | ((size > 0) & ~inside))
            new = jnp.where(given == -1, given, new) if given.dtype.kind == "i" else new
        return bucket.astype(jnp.int32), jnp.where(self.keep_ids[feature], given, new)


@op("routing")
def route_evenly(
    ids: jax.Array,
    starts: jax.Array,
    block_sizes: jax.Array,
    total_num_blocks: jax.Array | None,
    keep_ids: jax.Array,
    *,
    count: int,
    wrap: bool,
) -> tuple[jax.Array, jax.Array]:
    return Routing(block_sizes, total_num_blocks, None, keep_ids).buckets_in_xla(ids, starts, count, wrap)


def _last_at_most(table: jax.Array, row: jax.Array, target: jax.Array) -> jax.Array:
    """Returns, for each target, the last column of its row of `table` that is not above it, or else 0."""
    last, column = table.shape[1] - 1, jnp.zeros(len(row), jnp.int32)
    for bit in reversed(range(last.bit_length())):
        probe = jnp.minimum(column + (1 << bit), last)
        column = jnp.where(table[row, probe] <= target, probe, column)
    return column


def as_routing(
    dtype: Any, count: int, block_sizes: Any, total_num_blocks: Any, boundaries: Any, keep_ids: Any
) -> tuple[Routing, Fault]:
    """Checks the arguments, for `count` buckets and ids of `dtype`."""
    unsigned = np.dtype(f"uint{8 * dtype.itemsize}")
    sizes, fault = _as_unsigned("block_sizes", block_sizes, unsigned)
    if sizes.ndim != 1 or not sizes.size:
        raise ValueError(f"`block_sizes` has shape {sizes.shape}; pass a list with a size for each feature.")
    if total_num_blocks is not None:
        blocks, wrong = _as_unsigned("total_num_blocks", total_num_blocks, unsigned)
        checks.check_shape("total_num_blocks", blocks, len(sizes))
        total_num_blocks, bad = blocks, (blocks == 0) | (blocks % count != 0)
        if not validation.is_traced(bad) and bad.any():
            raise ValueError(
                f"`total_num_blocks[{bad.argmax()}]` is {blocks[bad.argmax()]}; make it a positive multiple "
                f"of `num_buckets`, which is {count}."
            )
        fault |= wrong | faults.found(bad, f"`total_num_blocks` must be positive multiples of {count}.")
    if boundaries is not None:
        boundaries, wrong = _as_unsigned("boundaries", boundaries, unsigned)
        checks.check_shape("boundaries", boundaries, len(sizes), count + 1)
        bad = (boundaries[:, 1:] < boundaries[:, :-1]).any(1)
        if not validation.is_traced(bad) and bad.any():
            raise ValueError(
                f"`boundaries[{bad.argmax()}]` is {boundaries[bad.argmax()].tolist()!r:.80}, which falls; "
                "pass where each shard starts, and then where the last ends."
            )
        fault |= wrong | faults.found(bad, "`boundaries` must rise along each row.")
    keep = packing.as_array("keep_ids", keep_ids)
    if keep.ndim:
        checks.check_shape("keep_ids", keep, len(sizes))
    keep = jnp.broadcast_to(keep.astype(bool), sizes.shape)
    return Routing(sizes, total_num_blocks, boundaries, keep), fault


def _as_unsigned(name: str, data: Any, dtype: np.dtype) -> tuple[Any, Fault]:
    array = packing.as_array(name, data)
    packing.check_index_vector(name, array.ravel())
    if validation.is_traced(array):
        narrow = jnp.maximum(array, 0).astype(dtype)
        problem = f"`{name}` must hold numbers from 0 up that fit in {8 * dtype.itemsize} bits."
        return narrow, faults.found(narrow.astype(array.dtype) != array, problem)
    array = np.asarray(array)
    if (outside := (array < 0) | (array.astype(np.uint64) > np.iinfo(dtype).max)).any():
        raise ValueError(
            f"`{name}` holds {array[outside][0]}; pass numbers from 0 up that fit in {8 * dtype.itemsize} "
            "bits, as the ids do."
        )
    return array.astype(dtype), False
