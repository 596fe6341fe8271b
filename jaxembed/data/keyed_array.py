"""Named blocks of columns in one array."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import GetAttrKey

from jaxembed.data import packing, validation
from jaxembed.data.display import batches, markup


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class KeyedArray:
    """An array whose last axis has a block of columns for each key, such as pooled features side by side.

    >>> x = KeyedArray(["user", "item"], [[1, 2, 3], [4, 5, 6]], dims=[2, 1])
    >>> x["item"].tolist()
    [[3], [6]]
    """

    keys: tuple[str, ...]
    values: jax.Array  # [..., sum(dims)]
    dims: tuple[int, ...]

    def __init__(self, keys: Iterable[str], values: Any, dims: Iterable[int]) -> None:
        keys, dims = validation.as_keys("keys", keys), validation.as_sizes("dims", dims)
        if len(dims) != len(keys):
            raise ValueError(f"`dims` has {len(dims)} entries for {len(keys)} keys; pass a width for each.")
        vars(self).update(keys=keys, values=as_columns("values", values, sum(dims)), dims=dims)

    @classmethod
    def from_dict(cls, arrays: Mapping[str, Any]) -> Self:
        """Puts arrays side by side, in the dict's order.

        >>> KeyedArray.from_dict({"user": [[1, 2]], "item": [[3]]}).dims
        (2, 1)
        """
        if not isinstance(arrays, Mapping) or not arrays:
            raise ValueError(f"`arrays` must be a dict with at least one key, but got {arrays!r:.80}.")
        blocks = {f"arrays[{key!r}]": x for key, x in arrays.items()}
        blocks = {name: as_columns(name, x) for name, x in blocks.items()}
        check_same_rows(blocks)
        return cls(arrays, jnp.concatenate(list(blocks.values()), -1), [x.shape[-1] for x in blocks.values()])

    def __getitem__(self, key: str) -> jax.Array:
        """Returns one key's columns."""
        (at,) = validation.find_keys([key], self.keys)
        first = sum(self.dims[:at])
        return self.values[..., first : first + self.dims[at]]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys)

    def to_dict(self) -> dict[str, jax.Array]:
        """Returns every key's columns. Its gradient is one concatenation, so prefer it to many `x[key]`."""
        blocks = lax.split(self.values, self.dims, self.values.ndim - 1)
        return collections.OrderedDict(zip(self.keys, blocks, strict=True))

    def __repr__(self) -> str:
        return batches.outline(self)

    def _repr_html_(self) -> str:
        return batches.keyed_array_html(self)

    def __treescope_repr__(self, path: str | None, _: Any) -> Any:
        return markup.tree_node(self, batches.fields(self), path)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return ((GetAttrKey("values"), self.values),), (self.keys, self.dims)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Sequence[Any]) -> Self:
        self = object.__new__(cls)  # JAX passes placeholders, so nothing is checked
        vars(self).update(keys=static[0], values=children[0], dims=static[1])
        return self


def as_columns(name: str, data: Any, width: int | None = None) -> jax.Array:
    """Converts `data` to a JAX array, and checks that it has a last axis, of size `width` if given."""
    if isinstance(data, KeyedArray):
        raise TypeError(f"`{name}` must be an array, but got a KeyedArray; pass its .values.")
    array = packing.as_array(name, data)
    if array.ndim == 0:
        raise ValueError(f"`{name}` is a scalar; pass an array of [batch, columns].")
    if width not in (None, array.shape[-1]):
        raise ValueError(
            f"`{name}` has {array.shape[-1]} columns, but the dims add up to {width}; name every block once."
        )
    if not isinstance(array, jax.Array):
        packing.check_fits(name, array)
    return jnp.asarray(array)


def check_same_rows(arrays: Mapping[str, jax.Array]) -> None:
    """Raises unless the named arrays have the same shape apart from their last axis."""
    (first, expected), *others = arrays.items()
    for name, array in others:
        if array.shape[:-1] != expected.shape[:-1]:
            raise ValueError(
                f"`{name}` has shape {array.shape}, but `{first}` has {expected.shape}; "
                "only their last axes may differ."
            )
