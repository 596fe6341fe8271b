"""The limits of a workload, and checks of the values that describe one.

A check takes a value's name and the value. It returns the value in a canonical form, or raises an error that
gives the name. `list_of` and `record` build the checks of nested JSON from those of single values.
"""

import difflib
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxembed.data.specs import FeatureSpec, TableSpec, checked_specs

type Check = Callable[[str, Any], Any]

MAX_FEATURES = 2**16
MAX_TABLE_ROWS = 2**31  # so that every id is an int32
MAX_DIM = 2**16
MAX_BATCH = 2**28  # bags, and ids, in one batch
MAX_RANKS = 2**16
DISTRIBUTIONS = ("normal", "uniform")


def number(name: str, value: Any, least: float = 0, most: float = MAX_BATCH) -> float:
    """Returns `value` as a Python number: an int if it is whole, and otherwise a float."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number, but got {value!r:.80}.")
    real: Any = value
    if not least <= real <= most:
        raise ValueError(f"`{name}` must lie between {least:,} and {most:,}, but got {value!r:.80}.")
    return int(real) if real == int(real) else float(real)


def count(name: str, value: Any, least: int = 0, most: int = MAX_BATCH) -> int:
    """Checks for a whole number, which may be written as a float."""
    if not isinstance(found := number(name, value, least, most), int):
        raise ValueError(f"`{name}` must be a whole number, but got {value!r}.")
    return found


fraction = functools.partial(number, most=1)
rows = functools.partial(count, least=1, most=MAX_TABLE_ROWS)
dim = functools.partial(count, least=1, most=MAX_DIM)
ranks = functools.partial(count, least=1, most=MAX_RANKS)


def string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` must be a string, but got {value!r:.80}.")
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be true or false, but got {value!r:.80}.")
    return bool(value)


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def each[T](name: str, values: Any, check: Callable[[str, Any], T], size: int | None = None) -> tuple[T, ...]:
    """Checks each entry of a list. `size` is the number of features, if the list must have one for each."""
    if not is_list(values):
        raise TypeError(f"`{name}` must be a list, but got {values!r:.80}.")
    if size is not None and len(values) != size:
        raise ValueError(f"`{name}` has {len(values)} entries for {size} features; give one for each.")
    values = values.tolist() if hasattr(values, "tolist") else values
    return tuple(check(f"{name}[{at}]", value) for at, value in enumerate(values))


def per_feature[T](
    name: str, value: Any, check: Callable[[str, Any], T], features: Sequence[str]
) -> tuple[T, ...]:
    """Returns a checked value for each feature, given one for all of them, a list, or a dict by name."""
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


def list_of(check: Check, size: int | None = None) -> Check:
    return functools.partial(each, check=check, size=size)


def record(required: Mapping[str, Check], optional: Mapping[str, Check]) -> Check:
    """Returns the check of a JSON object with these keys. A null counts as a missing key, and is dropped."""
    known = {**required, **optional}

    def check(name: str, data: Any) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise TypeError(f"{f'`{name}`' if name else 'The file'} must be an object, but is {data!r:.80}.")
        prefix, spellings = f"{name}." * bool(name), {key.lower(): key for key in known}
        for key in (key for key in data if key not in known):
            close = difflib.get_close_matches(key[:80].strip().lower(), spellings, 1, 0.75)
            hint = f"did you mean `{spellings[close[0]]}`?" if close else f"the keys are {' '.join(known)}."
            raise ValueError(f"`{prefix}{key:.80}` is not a key of a TBEDataConfig; {hint}")
        for key in (key for key in required if data.get(key) is None):
            raise ValueError(f"`{prefix}{key}` is missing or null; give it a value.")
        return {key: known[key](prefix + key, data[key]) for key in known if data.get(key) is not None}

    return check


def tables_and_features(specs: Any, features: Any) -> tuple[tuple[TableSpec, ...], tuple[FeatureSpec, ...]]:
    """Checks them as `Tables.create` does, except that the tables need not fit in one `Tables`."""
    specs, features = checked_specs(specs, features)
    count("len(features)", len(features), 1, MAX_FEATURES)
    for spec in specs:
        rows(f"rows of {spec.name!r}", spec.rows)
        dim(f"dim of {spec.name!r}", spec.dim)
    return specs, features
