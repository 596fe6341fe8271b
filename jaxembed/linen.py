"""Embedding tables for Flax Linen, trained by the stock `TrainState`."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxembed.checkpoint import flax_state
from jaxembed.data.specs import FeatureSpec, TableSpec, checked_specs
from jaxembed.sharding.plan import ShardingPlan
from jaxembed.tables.base import TableSet
from jaxembed.tables.initializers import Initializer, scaled_normal
from jaxembed.tables.layout import Layout
from jaxembed.tables.lookup import lookup, lookup_sequence
from jaxembed.tables.matching import Ids
from jaxembed.tables.storage import Tables

__all__ = ["EmbeddingBags"]


class EmbeddingBags(nn.Module):
    """Embedding tables, held as the parameter "tables". Differentiate with `jaxembed.value_and_grad`.

    The fields are the arguments of `Tables.create`, with `embedding_init` for its `init`. For serving,
    replace the parameter by its `quantize(...)`. For a `TableCache`, pass the `specs` and `features` of its
    `create_tables()`, and replace the parameter by that.

    >>> import jaxembed as je
    >>> bags = EmbeddingBags([je.TableSpec("item", 100, 8)])
    >>> ids = je.KeyedJagged.from_dict({"item": [[1, 2], [3]]})
    >>> bags.apply(bags.init(jax.random.key(0), ids), ids).shape
    (2, 8)
    """

    specs: Sequence[TableSpec]
    features: Sequence[FeatureSpec] | None = None
    dtype: Any = jnp.float32
    embedding_init: Initializer = scaled_normal
    sharding: ShardingPlan | None = None

    def __post_init__(self) -> None:
        # Tuples make the module hashable, which `jit` requires of a TrainState's `apply_fn`.
        self.specs = tuple(self.specs) if isinstance(self.specs, Iterable) else self.specs
        self.features = Layout.build(self.specs, self.features).features
        super().__post_init__()

    def setup(self) -> None:
        def create() -> Tables:
            key, init = self.make_rng("params"), self.embedding_init
            return Tables.create(
                self.specs, key, self.features, self.dtype, init=init, sharding=self.sharding
            )

        # `self.param` would compare the leaves with those of new tables, but `value_and_grad` adds leaves.
        # The attribute holds the variable, since Linen would pass bare tables through flax.serialization.
        self._variable = self.variable("params", "tables", create)
        if not isinstance(self.tables, TableSet) or (self.tables.specs, self.tables.features) != (
            checked_specs(self.specs, self.features)
        ):
            raise ValueError(
                f'The parameter "tables" is {self.tables!r:.400}, which does not match the specs of '
                "this module; build it with Tables.from_arrays(arrays, features), in the order of the specs."
            )

    @property
    def tables(self) -> Any:
        """The current weights, inside `apply` or on a bound module."""
        return self._variable.value

    def __call__(self, ids: Ids, weights: Any = None, **options: Any) -> jax.Array:
        """`jaxembed.lookup` on these tables."""
        return lookup(self.tables, ids, weights, **options)

    def sequence(self, ids: Any, weights: Any = None, **options: Any) -> Any:
        """`jaxembed.lookup_sequence` on these tables."""
        return lookup_sequence(self.tables, ids, weights, **options)


flax_state.register()
