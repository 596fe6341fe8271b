"""Collectives for `jax.shard_map` that send encoded values, and encoded gradients back."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.data.validation import one_of
from jaxembed.ops import varying
from jaxembed.ops.quantize import checks
from jaxembed.ops.quantize.codec import Codec, as_codec

type _Collective = Callable[[jax.Array, Codec], jax.Array]


def quantized_all_to_all(
    x: Any,
    axis_name: Hashable,
    split_axis: int,
    concat_axis: int,
    *,
    forward: Codec | str,
    backward: Codec | str | None = None,
) -> jax.Array:
    """`jax.lax.all_to_all` with `tiled=True`, in which each device's part is encoded on its own.

    Args:
      x: float32, bfloat16 or float16. The result has the same dtype.
      axis_name: a mesh axis, or a tuple of them.
      split_axis: along which `x` is cut into a part for each device.
      concat_axis: along which the parts that arrive are joined.
      forward: a `Codec`, or the name of its format, for the values.
      backward: the same for their gradient. By default, `forward`.
    """
    x = _checked(x, axis_name)
    split_axis, concat_axis = (
        _axis("split_axis", split_axis, x, axis_name),
        _axis("concat_axis", concat_axis, x),
    )
    there = functools.partial(_all_to_all, axis_name, split_axis, concat_axis)
    back = functools.partial(_all_to_all, axis_name, concat_axis, split_axis)
    return _run(there, back, x, axis_name, forward, backward)


def quantized_all_gather(
    x: Any, axis_name: Hashable, axis: int = 0, *, forward: Codec | str, backward: Codec | str | None = None
) -> jax.Array:
    """`jax.lax.all_gather` with `tiled=True`, along `axis`. The rest is as in `quantized_all_to_all`."""
    x = _checked(x, axis_name)
    axes = axis_name, _axis("axis", axis, x)
    there, back = functools.partial(_all_gather, *axes), functools.partial(_psum_scatter, *axes)
    return _run(there, back, x, axis_name, forward, backward)


def quantized_psum_scatter(
    x: Any, axis_name: Hashable, axis: int = 0, *, forward: Codec | str, backward: Codec | str | None = None
) -> jax.Array:
    """`jax.lax.psum_scatter` with `tiled=True`, along `axis`. The rest is as in `quantized_all_to_all`.

    Each device's part is encoded once, and the sum is taken in float32 where it arrives.
    """
    x = _checked(x, axis_name)
    axes = axis_name, _axis("axis", axis, x, axis_name)
    there, back = functools.partial(_psum_scatter, *axes), functools.partial(_all_gather, *axes)
    return _run(there, back, x, axis_name, forward, backward)


def _checked(x: Any, axis_name: Hashable) -> jax.Array:
    values = checks.as_values("x", x)
    if not jnp.issubdtype(dtype := getattr(x, "dtype", values.dtype), jnp.floating):
        raise TypeError(
            f"`x` has dtype {dtype}, which encoding could change; send it with jax.lax's collective."
        )
    try:
        lax.axis_size(axis_name)
    except NameError as error:
        raise ValueError(
            f"`axis_name` is {axis_name!r}, which is no axis here; call this inside jax.shard_map, "
            "with an axis of its mesh."
        ) from error
    return values


def _axis(name: str, axis: Any, x: jax.Array, split_among: Hashable = ()) -> int:
    axis = one_of(name, axis, range(-x.ndim, x.ndim)) % x.ndim
    if x.shape[axis] % (devices := lax.axis_size(split_among)):
        raise ValueError(
            f"`x` has shape {x.shape}, whose `{name}`, {axis}, cannot be split among {devices} devices; "
            f"pad it to a multiple of {devices}."
        )
    return axis


def _run(
    there: _Collective, back: _Collective, x: jax.Array, axis_name: Any, forward: Any, backward: Any
) -> jax.Array:
    codecs = as_codec("forward", forward), as_codec("backward", forward if backward is None else backward)
    x = varying.vary_like(varying.as_device_values(x), lax.axis_index(axis_name))
    return _linear(there, back, *codecs, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2, 3))
def _linear(
    there: _Collective, back: _Collective, forward: Codec, backward: Codec, x: jax.Array
) -> jax.Array:
    return there(x, forward)


_linear.defvjp(
    lambda *arguments: (_linear(*arguments), None),
    lambda there, back, forward, backward, _, cotangent: (
        _linear(back, there, backward, forward, cotangent),
    ),
)


def _exchange(axis_name: Hashable, axis: int, x: jax.Array, codec: Codec, dtype: Any) -> jax.Array:
    """Cuts `x` along `axis` and sends the parts out. Returns those that arrive, along a new first axis."""
    devices = lax.axis_size(axis_name)
    shape = (*x.shape[:axis], x.shape[axis] // devices, *x.shape[axis + 1 :])
    parts = jnp.moveaxis(x.reshape(*shape[:axis], devices, *shape[axis:]), axis, 0)
    arrived = lax.all_to_all(codec.encode(lax.collapse(parts, 1)), axis_name, 0, 0, tiled=True)
    return codec.decode(arrived, math.prod(shape), dtype).reshape(devices, *shape)


def _join(parts: jax.Array, axis: int) -> jax.Array:
    return lax.collapse(jnp.moveaxis(parts, 0, axis), axis, axis + 2)


def _all_to_all(axis_name: Hashable, split: int, concat: int, x: jax.Array, codec: Codec) -> jax.Array:
    return _join(_exchange(axis_name, split, x, codec, x.dtype), concat)


def _psum_scatter(axis_name: Hashable, axis: int, x: jax.Array, codec: Codec) -> jax.Array:
    return _exchange(axis_name, axis, x, codec, jnp.float32).sum(0).astype(x.dtype)


def _all_gather(axis_name: Hashable, axis: int, x: jax.Array, codec: Codec) -> jax.Array:
    arrived = lax.all_gather(codec.encode(x.ravel()), axis_name)
    return _join(codec.decode(arrived, x.size, x.dtype).reshape(len(arrived), *x.shape), axis)
