"""Checks of arguments, whose errors name the argument, what arrived and the fix."""

import collections
import contextlib
import numbers
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)


def is_traced(*arrays: Any) -> bool:
    """Returns whether any array is unreadable on this host: a tracer, or one that spans other processes."""
    return any(
        isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and not x.is_fully_addressable)
        for x in arrays
    )


def is_symbolic(*sizes: Any) -> bool:
    """Returns whether any size is a symbol of `jax.export`, which `len`, `min` and `<` fail on."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def whole_number(name: str, value: Any, least: int) -> int:
    """Returns `value` as an int, and raises unless it is a static integer of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        hint = f"; write {int(value):_}" if isinstance(value, float) and value.is_integer() else ""
        raise TypeError(f"`{name}` must be an int, but got {value!r:.120}{hint}.")
    if is_traced(value):
        raise TypeError(
            f"`{name}` must be known while tracing, but is {value!r}. Make it a static argument of jit; for "
            "optax.inject_hyperparams, wrap a function of the injected values alone."
        )
    if value < least:
        raise ValueError(f"`{name}` must be at least {least}, but got {value}.")
    return operator.index(value)


def as_sizes(name: str, sizes: Any, least: int = 0) -> tuple[int, ...]:
    """Returns `sizes` as a tuple, and raises unless they are static integers of at least `least`."""
    if not isinstance(sizes, Iterable) or isinstance(sizes, Mapping) or getattr(sizes, "ndim", 1) != 1:
        raise TypeError(f"`{name}` must be a list of ints, but got {sizes!r:.80}.")
    if isinstance(sizes, jax.Array) and not is_traced(sizes):
        sizes = sizes.tolist()  # under jit, its items would be traced
    return tuple(whole_number(f"{name}[{at}]", size, least) for at, size in enumerate(sizes))


def as_keys(name: str, keys: Any) -> tuple[str, ...]:
    names = tuple(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else ()
    if not names or not all(isinstance(key, str) for key in names):
        raise ValueError(f"`{name}` must be a list of one or more distinct strings, but got {keys!r:.120}.")
    key, times = collections.Counter(names).most_common(1)[0]
    if times > 1:
        raise ValueError(f"`{name}` has the key {key!r} {times} times; keys must be distinct strings.")
    return names


def find_keys(wanted: Iterable[str], keys: Sequence[str]) -> list[int]:
    """Returns the index in `keys` of each key in `wanted`."""
    places = {key: at for at, key in enumerate(keys)}
    try:
        return [places[key] for key in wanted]
    except KeyError as error:
        raise KeyError(f"{error} is not one of the keys {list(keys)!r:.400}.") from None


def one_of[T](name: str, value: T, choices: Collection[T]) -> T:
    """Returns the choice that equals `value`, and raises if there is none."""
    if is_traced(value) or not isinstance(value, str | numbers.Integral | None) or value not in choices:
        static = "; make it a static argument of jit" if is_traced(value) else ""
        raise ValueError(f"`{name}` must be one of {tuple(choices)}, but got {value!r:.80}{static}.")
    return next(choice for choice in choices if choice == value)


def as_flag(name: str, value: Any) -> bool:
    if is_traced(value):
        raise TypeError(
            f"`{name}` must be known while tracing, but is traced. Make it a static argument of jit."
        )
    return bool(value)


def float_dtype(argument: str, dtype: Any, allowed: Sequence[Any] = FLOATS) -> np.dtype:
    """Checks that `dtype` is one that the kernels support."""
    # NumPy does not recognize some dtypes, such as "fp16" or PyTorch's.
    with contextlib.suppress(TypeError):
        if dtype is not None and jnp.dtype(dtype) in allowed:
            return jnp.dtype(dtype)
    *names, last = (jnp.dtype(x).name for x in allowed)
    raise TypeError(f"`{argument}` must be {', '.join(names)} or {last}, but got {dtype!r}.")


def check_key(key: Any) -> jax.Array:
    """Checks that `key` is a single key, from `jax.random.key` or `jax.random.PRNGKey`."""
    if isinstance(key, jax.Array | np.ndarray):
        typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if (typed and key.ndim == 0) or (not typed and key.dtype == np.uint32 and key.ndim == 1):
            return cast(jax.Array, key)
    raise TypeError(
        f"`key` must be a JAX random key, but got {key!r:.120}; pass jax.random.key(seed), or for NNX, "
        "rngs.params()."
    )


def check_not_donated(name: str, tree: Any) -> None:
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.is_deleted():
            raise ValueError(
                f"`{name}` has been donated, which deleted its arrays. Go on with what the step returned, "
                "as in `params, state = step(params, state, batch)`."
            )


def abridge(names: Iterable[str], most: int = 12) -> str:
    """Formats a list of names, shortened to fit in an error message."""
    names = list(names)
    return str(names) if len(names) <= most else f"{names[:most]} and {len(names) - most} more"


def names_of(argument: str, names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise TypeError(f"`{argument}` must be a list of names, but got {names!r}; pass [{names!r}].")
    return tuple(names)


def check_one_batch(name: str, x: Any) -> None:
    """Raises if a `Jagged` or `KeyedJagged` has leading axes, of microbatches or of devices."""
    if x.offsets.ndim != 1:
        raise ValueError(
            f"`{name}.offsets` has shape {x.offsets.shape}; map over a stack of batches with jax.vmap, or "
            "over a split batch with jax.shard_map."
        )
