"""Keeps the sparse gradients of successive steps in arrays of fixed size.

Only the senders' lookups are kept, as plain arrays with an axis of steps. Their ids count rows within each
table, so a checkpoint of them does not depend on how the tables are stacked or sharded.
"""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.autodiff import gradient
from jaxembed.autodiff.gradient import SparseGrad
from jaxembed.data.meshes import on_one_mesh
from jaxembed.tables.lookup_gradients import LookupGradient
from jaxembed.tables.request import Request
from jaxembed.tables.search import path_name

type Arrays = dict[str, jax.Array]

_FIX = (
    "Make `like` the gradient of the same loss on the largest batch, and give the Packer a fixed `capacity`."
)


class GradientBuffer:
    """Describes the arrays that hold `steps` gradients of one `Tables`, each no larger than `like`."""

    def __init__(self, like: SparseGrad, steps: int) -> None:
        self._layout, self._steps = gradient.layout_of(like), steps
        self._lookups: list[LookupGradient] = jax.eval_shape(_plain, like)
        self._placement = self._layout.router.by_row()

    @property
    def name(self) -> str:
        """A digest of what the arrays mean, so that a checkpoint of them restores only into their like."""

        numbers = {x.name: at for at, x in enumerate(self._layout.managed)}

        def describe(request: Request) -> list[Any]:
            return [
                x and [x.table, self._layout.whole[x.table].rows, numbers.get(x.table), x.pooling, at.column]
                for x, at in zip(request.inputs, request.plan.features, strict=True)
            ]

        about = [[x.request.plan.pooled, describe(x.request)] for x in self._lookups]
        return hashlib.sha256(json.dumps(about).encode()).hexdigest()[:12]

    def zeros(self) -> Arrays:
        """Returns an empty buffer: with offsets of zero, every bag is empty."""
        arrays = {}
        for name, x, axis in self._leaves(self._lookups):
            shape = list(x.shape)
            first = [] if axis is None else [shape.pop(axis)]
            zeros = jnp.zeros((*first, self._steps, *shape), x.dtype)
            arrays[name] = self._placement.constrain(zeros, axis is not None)
        return arrays

    def write(self, arrays: Arrays, step: jax.Array, grad: SparseGrad) -> Arrays:
        """Returns the buffer with `grad` in the place of whatever it held for `step`."""
        # A batch with a capacity of 0 logs no lookup.
        lookups = _plain(grad) or jax.tree.map(jnp.zeros_like, self._lookups)
        if gradient.layout_of(grad).arrangement != self._layout.arrangement:
            raise ValueError(f"MultiSteps got {grad!r}, but its `like` is for other tables. {_FIX}")
        if len(lookups) != len(self._lookups):
            raise ValueError(
                f"MultiSteps got a gradient of {len(lookups)} lookups, but its `like` has "
                f"{len(self._lookups)}. {_FIX}"
            )
        written = {}
        for name, x, axis in self._leaves(list(map(_padded, lookups, self._lookups))):
            is_split = axis is not None
            x = self._placement.constrain(x if axis is None else jnp.moveaxis(x, axis, 0), is_split)
            new = lax.dynamic_update_index_in_dim(*on_one_mesh(arrays[name], x), step, int(is_split))
            written[name] = self._placement.constrain(new, is_split)
        return written

    def read(self, arrays: Arrays, factor: float) -> SparseGrad:
        """Returns the sum of the buffer's gradients, times `factor`."""
        leaves = [
            arrays[name] if axis is None else jnp.moveaxis(arrays[name], 0, axis)
            for name, _, axis in self._leaves(self._lookups)
        ]
        lookups = jax.tree.unflatten(jax.tree.structure(self._lookups), leaves)
        lookups = [x._replace(cotangent=x.cotangent * factor) for x in lookups]
        return gradient.from_sent(lookups, self._layout, None)

    @staticmethod
    def _leaves(lookups: Sequence[LookupGradient]) -> list[tuple[str, Any, int | None]]:
        """Returns each array's name, the array, and the axis along which a split batch lies on the devices.

        That axis comes first in the buffer, so that each device keeps its own samples.
        """
        found = []
        for at, (cotangent, request) in enumerate(lookups):
            axes = (-2 if request.joins_samples else -3, -2) if request.is_split else (None, None)
            found.append((f"{at}.cotangent", cotangent, axes[0]))
            found += [
                (f"{at}.{path_name(path)}", x, axes[1]) for path, x in jax.tree.leaves_with_path(request)
            ]
        return found


def _plain(grad: SparseGrad) -> list[LookupGradient]:
    # Exchange sizes that were counted for one batch do not bound another's.
    return [
        LookupGradient(x.astype(jnp.float32), dataclasses.replace(request, loads=None))
        for x, request in gradient.sent_lookups(grad)
    ]


def _padded(lookup: LookupGradient, like: LookupGradient) -> LookupGradient:
    """Gives a lookup the shapes of `like`, by adding padding to its ids and empty samples to its batch."""
    (cotangent, request), wanted = lookup, like.request
    sizes, limits = ((x.ids.shape[-1], x.samples) for x in (request, wanted))
    if sizes[0] > limits[0] or sizes[1] > limits[1]:
        raise ValueError(
            f"MultiSteps got a lookup of {sizes[1]} samples with a capacity of {sizes[0]} ids, but its "
            f"`like` has room for {limits[1]} samples and {limits[0]} ids. {_FIX}"
        )
    if request.joins_samples and request.samples < wanted.samples:
        cotangent, request = _with_samples(cotangent, request, wanted.samples)
    request = dataclasses.replace(request, samples=wanted.samples)
    # Only the last axis of a request's array may be short, and only the rows of a cotangent.
    if len({jax.tree.structure(request), jax.tree.structure(wanted)}) > 1 or any(
        x.shape[:-1] != y.shape[:-1] or x.shape[-1] > y.shape[-1] or x.dtype != y.dtype
        for x, y in zip(jax.tree.leaves(request), jax.tree.leaves(wanted), strict=True)
    ):
        raise ValueError(
            "MultiSteps got a lookup that differs from that of its `like` in more than capacity and batch "
            f"size, such as in its keys, its weights, its variable batch sizes, the size of a vmap or "
            f"whether it is split. {_FIX}"
        )
    offsets = _lengthened(request.offsets, wanted.offsets.shape[-1], -1, "edge")
    request = jax.tree.map(lambda x, y: _lengthened(x, y.shape[-1], -1), request, wanted)
    cotangent = _lengthened(cotangent, like.cotangent.shape[-2], -2)
    return LookupGradient(cotangent, dataclasses.replace(request, offsets=offsets))


def _with_samples(cotangent: jax.Array, request: Request, samples: int) -> tuple[jax.Array, Request]:
    """Adds empty samples to a pooled lookup, on each device if its batch is split."""
    inputs, old = len(request.inputs), request.samples
    starts = np.arange(inputs, dtype=np.int32)[:, None] * old
    kept = np.arange(samples, dtype=np.int32)[None]
    offsets = request.offsets[..., np.append(starts + np.minimum(kept, old), np.int32(inputs * old))]
    bags = (starts + np.minimum(kept, old - 1)).ravel()  # an empty bag may have any divisor
    divisors = None if request.divisors is None else request.divisors[..., bags]
    *leading, _, width = cotangent.shape
    by_device = _lengthened(cotangent.reshape(*leading, -1, old, width), samples, -2)
    request = dataclasses.replace(request, offsets=offsets, divisors=divisors)
    return by_device.reshape(*leading, -1, width), request


def _lengthened(x: jax.Array, size: int, axis: int, mode: str = "constant") -> jax.Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return x if size == x.shape[axis] else jnp.pad(x, widths, mode)
