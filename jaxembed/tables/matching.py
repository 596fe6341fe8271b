"""Decides which features a lookup reads, and which key of the batch each takes its ids from."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

from jaxembed.data import packing
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.specs import FeatureSpec
from jaxembed.data.validation import abridge
from jaxembed.tables.layout import Layout

type Ids = Jagged | KeyedJagged
type Inputs = tuple[FeatureSpec | None, ...]  # in the order of the ids; None for a key that is not read


def match(
    layout: Layout, ids: Ids, names: Iterable[str] | None, pooled: bool
) -> tuple[list[Inputs], tuple[FeatureSpec, ...]]:
    """Returns the features to look up, both in the order of the input and in the order of the output.

    The first result is a list with one entry, unless features share a key. Then entry `n` has the nth feature
    that reads each key, or None.
    """
    outputs = _by_default(layout, ids, pooled) if names is None else _by_name(layout, names)
    if isinstance(ids, KeyedJagged):
        keys = ids.keys
    elif ids.key is None or len(outputs) == 1:
        return [outputs], outputs
    else:
        keys = (ids.key,)
    readers: dict[str, list[FeatureSpec]] = {key: [] for key in keys}
    if missing := [feature for feature in outputs if feature.input_key not in readers]:
        renamed = [feature.input_key for feature in missing if feature.input_key != feature.name]
        wanted = f", which read {abridge(renamed)}" if renamed else ""
        raise ValueError(
            f"`ids` has no key for the features {abridge(f.name for f in missing)}{wanted}; its keys are "
            f"{abridge(keys)}. Add them, or look up fewer features with `features=`."
        )
    for feature in outputs:
        readers[feature.input_key].append(feature)
    most = max(map(len, readers.values()))
    return [tuple(x[n] if n < len(x) else None for x in readers.values()) for n in range(most)], outputs


def only_reader(copies: list[Inputs], lookup: str) -> Inputs:
    """Returns the one feature that reads each key, and raises if two features share a key."""
    if len(copies) > 1:
        first, second = next((a, b) for a, b in zip(*copies[:2], strict=True) if a and b)
        raise ValueError(
            f"The features {first.name!r} and {second.name!r} both read the key {first.input_key!r}, but "
            f"{lookup} gives one result for a key. Call it for each, choosing with `features=`."
        )
    return copies[0]


def _by_name(layout: Layout, names: Iterable[str]) -> tuple[FeatureSpec, ...]:
    known = {feature.name: feature for feature in layout.features}
    chosen = () if isinstance(names, str) else tuple(names)
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"`features` must be a list of one or more distinct names, but got {names!r}.")
    if unknown := [name for name in chosen if name not in known]:
        raise ValueError(
            f"`features` names {abridge(unknown)}, but the tables' features are {abridge(known)}. "
            "Choose among those."
        )
    return tuple(known[name] for name in chosen)


def _by_default(layout: Layout, ids: Ids, pooled: bool) -> tuple[FeatureSpec, ...]:
    if isinstance(ids, KeyedJagged):
        keys = None if pooled else ids.keys
    else:
        keys = None if ids.key is None or len(layout.features) == 1 else (ids.key,)
    if keys is None:
        return layout.features
    read = dict.fromkeys(feature.input_key for feature in layout.features)
    if unknown := [key for key in keys if key not in read]:
        raise ValueError(
            f"`ids` names {abridge(unknown)}, but the tables' features read the keys {abridge(read)}. "
            "Choose among the features with `features=`."
        )
    places = {key: at for at, key in enumerate(keys)}
    return tuple(
        sorted((f for f in layout.features if f.input_key in places), key=lambda f: places[f.input_key])
    )


def repeat_keys(
    copies: Sequence[Inputs], offsets: jax.Array, capacity: int
) -> tuple[Inputs, tuple[int, ...], jax.Array]:
    """Describes a buffer that repeats the batch's ids once for each of `copies`, for features sharing a key.

    Returns the buffer's inputs, the index of each input's key, and its offsets. Whole buffers are
    concatenated, so no id has to be moved. Everything between the last key read in one copy and the first key
    read in the next, padding included, becomes the bags of an extra input that no feature reads.
    """
    packing.choose_capacity(len(copies) * capacity, None)
    batch = (offsets.shape[0] - 1) // len(copies[0])
    inputs: list[FeatureSpec | None] = []
    keys: list[int] = []
    pieces: list[jax.Array] = []
    for number, readers in enumerate(copies):
        read = [at for at, feature in enumerate(readers) if feature]
        if pieces:
            inputs.append(None)
            keys.append(0)
            pieces.append(jnp.repeat(pieces[-1][-1:], jax.core.max_dim(batch - 1, 0)))
        inputs += readers[read[0] : read[-1] + 1]
        keys += range(read[0], read[-1] + 1)
        own = offsets[read[0] * batch : (read[-1] + 1) * batch + 1]
        pieces.append(jnp.clip(own, 0, capacity) + number * capacity)
    return tuple(inputs), tuple(keys), jnp.concatenate(pieces)[: len(inputs) * batch + 1]
