"""The limits of a workload, and checks of the numbers that describe one."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

MAX_FEATURES = 2**16
MAX_TABLE_ROWS = 2**31  # so that every id is an int32
MAX_DIM = 2**16
MAX_BATCH = 2**28  # bags, and ids, in one batch
MAX_RANKS = 2**16
DISTRIBUTIONS = ("normal", "uniform")


def number(name: str, value: Any, least: float = 0, most: float = MAX_BATCH) -> float:
    """`value` as a Python number, which is an int if it is whole."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number, but got {value!r:.80}.")
    real: Any = value
    if not least <= real <= most:
        raise ValueError(f"`{name}` must lie between {least:,} and {most:,}, but got {value!r:.80}.")
    return int(real) if real == int(real) else float(real)


def count(name: str, value: Any, least: int = 0, most: int = MAX_BATCH) -> int:
    """A whole `number`, which may be written as a float."""
    if not isinstance(found := number(name, value, least, most), int):
        raise ValueError(f"`{name}` must be a whole number, but got {value!r}.")
    return found


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be true or false, but got {value!r:.80}.")
    return bool(value)


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def each[T](name: str, values: Any, check: Callable[[str, Any], T], size: int | None = None) -> tuple[T, ...]:
    """The checked entries of a list. With `size`, it has one for each feature."""
    if not is_list(values):
        raise TypeError(f"`{name}` must be a list, but got {values!r:.80}.")
    if size is not None and len(values) != size:
        raise ValueError(f"`{name}` has {len(values)} entries for {size} features; give one for each.")
    values = values.tolist() if hasattr(values, "tolist") else values
    return tuple(check(f"{name}[{at}]", value) for at, value in enumerate(values))


def per_feature[T](
    name: str, value: Any, check: Callable[[str, Any], T], features: Sequence[str]
) -> tuple[T, ...]:
    """A value for each feature, from one for all, a list, or a dict by name."""
    if isinstance(value, Mapping):
        if odd := sorted(map(repr, value.keys() ^ set(features))):
            raise ValueError(
                f"`{name}` must have a key for each feature and no other, but differs in "
                f"{', '.join(odd):.120}."
            )
        return tuple(check(f"{name}[{key!r}]", value[key]) for key in features)
    return (
        each(name, value, check, len(features)) if is_list(value) else (check(name, value),) * len(features)
    )
