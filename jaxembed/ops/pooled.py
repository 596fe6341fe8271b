"""Rearranging the columns of pooled embeddings, and bringing them to one device."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends import dtypes
from jaxembed.data import packing, validation
from jaxembed.data.keyed_array import KeyedArray, as_columns, check_same_rows
from jaxembed.ops.jagged import checks

# Up to this many blocks are copied as slices. Each slice adds compile time, so more are gathered by column.
_MOST_BLOCKS = 128


def permute_pooled_embs(pooled: Any, dims: Sequence[int], permute: Sequence[int]) -> jax.Array:
    """Block `i` of the result's columns is block `permute[i]` of `pooled`.

    Args:
      pooled: `[..., sum(dims)]`.
      dims: the width of each block, known while tracing.
      permute: block numbers, known while tracing. Blocks may be left out, or repeat; their gradients then add
        in float32.

    >>> permute_pooled_embs([[1, 2, 3]], [2, 1], [1, 0, 1]).tolist()
    [[3, 1, 2, 3]]
    """
    dims = validation.as_sizes("dims", dims)
    order = checks.as_rows("permute", validation.as_sizes("permute", permute), len(dims), "blocks")[
        0
    ].tolist()
    pooled = as_columns("pooled", pooled, sum(dims))
    if not order:
        return pooled[..., :0]
    return _regroup([pooled], [dims], [order])[0]


def regroup_keyed_tensor(arrays: Sequence[KeyedArray], groups: Sequence[Sequence[str]]) -> list[jax.Array]:
    """For each group, the columns of its keys side by side, from whichever array has them.

    Args:
      arrays: of one batch size, with no key in common.
      groups: lists of keys. Keys may be left out, or repeat; their gradients then add in float32.

    >>> sparse, dense = KeyedArray(["user", "item"], [[1, 2, 3]], [2, 1]), KeyedArray(["age"], [[4]], [1])
    >>> [x.tolist() for x in regroup_keyed_tensor([sparse, dense], [["age", "user"], ["item", "age"]])]
    [[[4, 1, 2]], [[3, 4]]]
    """
    checks.check_list("arrays", arrays, "KeyedArray")
    for at, x in enumerate(arrays):
        if not isinstance(x, KeyedArray):
            raise TypeError(
                f"`arrays[{at}]` must be a KeyedArray, but got {type(x).__name__}; name its columns with "
                "tables.by_feature(pooled) or KeyedArray(keys, values, dims)."
            )
    check_same_rows({f"arrays[{at}].values": x.values for at, x in enumerate(arrays)})
    keys = validation.as_keys("arrays", [key for x in arrays for key in x.keys])
    checks.check_list("groups", groups, "lists of keys")
    for at, group in enumerate(groups):
        checks.check_list(f"groups[{at}]", group, "keys")
    chosen = [validation.find_keys(group, keys) for group in groups]
    return _regroup([x.values for x in arrays], [x.dims for x in arrays], chosen)


def _regroup(
    arrays: Sequence[jax.Array], dims: Sequence[Sequence[int]], groups: Sequence[list[int]]
) -> list[jax.Array]:
    """Concatenates the blocks of columns that each group lists. Blocks are numbered across all the arrays.

    A block that is used twice is cast to float32, and each use is cast back. That changes no value, but
    makes the gradients of the uses add in float32.
    """
    owner = np.repeat(np.arange(len(arrays)), list(map(len, dims)))
    joints = [dtypes.joint_dtype(*(arrays[at] for at in set(owner[group]))) for group in groups]
    uses = np.bincount(np.concatenate(groups))
    if max(sum(map(len, groups)), len(owner)) <= _MOST_BLOCKS:
        blocks = [
            block for x, sizes in zip(arrays, dims, strict=True) for block in lax.split(x, sizes, x.ndim - 1)
        ]
        blocks[: len(uses)] = [_widened(x) if n > 1 else x for x, n in zip(blocks, uses, strict=False)]
        return [
            jnp.concatenate([blocks[at].astype(dtype) for at in group], -1)
            for group, dtype in zip(groups, joints, strict=True)
        ]
    wide, results = [_widened(x) for x in arrays], []
    for group, dtype in zip(groups, joints, strict=True):
        read = np.unique(owner[group])
        edges = packing.offsets_of(np.concatenate(dims) * np.isin(owner, read))
        columns = np.concatenate([np.arange(edges[at], edges[at + 1]) for at in group])
        joined = jnp.concatenate(dtypes.promoted(*(wide[at] for at in read)), -1)
        results.append(_take_columns(joined, columns).astype(dtype))
    return results


def _take_columns(x: jax.Array, columns: np.ndarray) -> jax.Array:
    """Returns `x[..., columns]`, using gathers without repeats, so that gradients add in a fixed order."""
    rounds: list[np.ndarray] = []
    left = np.arange(len(columns))
    while not rounds or len(left):
        firsts = np.sort(np.unique(columns[left], return_index=True)[1])
        rounds.append(left[firsts])
        left = np.delete(left, firsts)
    taken = jnp.concatenate([x.at[..., columns[indices]].get(unique_indices=True) for indices in rounds], -1)
    return taken if len(rounds) == 1 else _take_columns(taken, np.argsort(np.concatenate(rounds)))


def _widened(x: jax.Array) -> jax.Array:
    return dtypes.widened(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


def merge_pooled_embeddings(arrays: Sequence[Any], device: Any, axis: int = 1) -> jax.Array:
    """Moves arrays to one device, and concatenates them there.

    Args:
      arrays: on any devices. Under `jit` they must be on the same ones, and they stay there.
      device: a device, or a sharding.
      axis: along which to join them.

    >>> merge_pooled_embeddings([[[1, 2]], [[3]]], jax.devices()[0]).tolist()
    [[1, 2, 3]]
    """
    return jnp.concatenate(dtypes.promoted(*_on_one_device(arrays, device)), axis)


def sum_reduce_to_one(arrays: Sequence[Any], device: Any) -> jax.Array:
    """Moves arrays of one shape as `merge_pooled_embeddings` does, and adds them in order, floats in float32.

    >>> sum_reduce_to_one([[1.0, 2.0], [3.0, 4.0]], jax.devices()[0]).tolist()
    [4.0, 6.0]
    """
    moved = _on_one_device(arrays, device)
    for at, x in enumerate(moved):
        checks.check_shape(f"arrays[{at}]", x, *moved[0].shape)
    first, *others = dtypes.promoted(*map(_widened, moved))
    return sum(others, first).astype(dtypes.joint_dtype(*moved))


def _on_one_device(arrays: Sequence[Any], device: Any) -> list[jax.Array]:
    checks.check_list("arrays", arrays, "arrays")
    if not isinstance(device, jax.Device | jax.sharding.Sharding):
        raise TypeError(
            f"`device` must be a device or a sharding, such as jax.devices()[0], but got {device!r}."
        )
    given = [
        x if isinstance(x, jax.Array) else checks.as_dense(f"arrays[{at}]", x) for at, x in enumerate(arrays)
    ]
    return jax.device_put(given, device)
