"""The NNX module that holds tables, and the functions that reset and restore a model with one."""

import contextvars
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxembed import optim
from jaxembed.data.display import arrays, markup
from jaxembed.data.specs import FeatureSpec, TableSpec
from jaxembed.data.validation import abridge
from jaxembed.sharding.plan import ShardingPlan
from jaxembed.tables.base import check_tables
from jaxembed.tables.gradient_log import unwrapped
from jaxembed.tables.initializers import Initializer, scaled_normal
from jaxembed.tables.lookup import lookup, lookup_sequence
from jaxembed.tables.managed.key_map import KeyMap
from jaxembed.tables.matching import Ids
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.storage import HoldsStack, Tables

# `value_and_grad` runs the loss on a copy of the model and never copies tables back, so it refuses writes.
in_loss = contextvars.ContextVar("in_loss", default=False)


class TableParam(nnx.Param, HoldsStack):
    """The parameter type of tables, for NNX filters. It holds tables of one dim, or a part of their keys."""

    def __treescope_repr__(self, path: str | None, _: Any) -> Any:
        layout, stack = self.get_metadata("layout"), self.get_metadata("stack")
        names = abridge(
            table.name for table in (layout.members[stack] if stack < len(layout.members) else layout.managed)
        )
        return markup.tree_node(self, {"value": arrays.type_of(self.get_value()), "tables": names}, path)


class QuantizedVariable(nnx.Variable):
    """Holds a whole `QuantizedTables`. It is not an `nnx.Param`, so the rest of a model can be trained."""


class EmbeddingBags(nnx.Module):
    """A set of embedding tables. The arguments are those of `Tables.create`.

    >>> import jaxembed as je
    >>> bags = EmbeddingBags([je.TableSpec("item", 100, 8)], rngs=nnx.Rngs(0))
    >>> bags(je.KeyedJagged.from_dict({"item": [[1, 2], [3]]})).shape
    (2, 8)
    """

    def __init__(
        self,
        specs: Iterable[TableSpec],
        features: Iterable[FeatureSpec] | None = None,
        *,
        dtype: Any = jnp.float32,
        init: Initializer = scaled_normal,
        sharding: ShardingPlan | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"`rngs` must be an nnx.Rngs, but got {rngs!r:.80}; pass nnx.Rngs(seed).")
        self._hold(Tables.create(specs, rngs.params(), features, dtype, init=init, sharding=sharding))

    @classmethod
    def from_tables(cls, tables: Tables | QuantizedTables) -> Self:
        """A module around existing tables, such as pretrained or quantized ones. They are not copied."""
        check_tables(tables)
        self = nnx.eval_shape(lambda: cls(tables.specs, tables.features, rngs=nnx.Rngs(0)))
        self._hold(tables)
        return self

    def _hold(self, tables: Tables | QuantizedTables) -> None:
        if isinstance(tables, QuantizedTables):
            self.stacks: Any = nnx.List([QuantizedVariable(tables)])
            return
        # `nnx.Optimizer` needs a plain array in each variable.
        self.stacks = nnx.List(
            [TableParam(x, layout=tables.layout, stack=at) for at, x in enumerate(jax.tree.leaves(tables))]
        )

    @property
    def tables(self) -> Any:
        """The current weights: a `Tables`, unless the module was made from a `QuantizedTables`."""
        if isinstance(self.stacks[0], QuantizedVariable):
            return self.stacks[0].get_value()
        return as_tables(list(self.stacks))

    def __call__(self, ids: Ids, weights: Any = None, **options: Any) -> jax.Array:
        """`jaxembed.lookup` on these tables."""
        return lookup(self.tables, ids, weights, **options)

    def sequence(self, ids: Any, weights: Any = None, **options: Any) -> Any:
        """`jaxembed.lookup_sequence` on these tables."""
        return lookup_sequence(self.tables, ids, weights, **options)

    def assign(self, table: str, ids: Any, rows: Any) -> None:
        """`Tables.assign`, which changes this module."""
        if in_loss.get():
            raise TypeError(
                "EmbeddingBags.assign was called inside a loss; call it before or after the step."
            )
        tables = self.tables.assign(table, ids, rows)
        values = [tables] if isinstance(tables, QuantizedTables) else jax.tree.leaves(tables)
        for variable, value in zip(self.stacks, values, strict=True):
            variable.set_value(value)

    def _repr_html_(self) -> str:
        return self.tables._repr_html_()


def reset_rows(
    model: Any,
    optimizer: nnx.Optimizer[Any],
    ids: Mapping[str, Any],
    key: jax.Array | None = None,
    *,
    init: Initializer = scaled_normal,
) -> None:
    """`jaxembed.optim.reset_rows`, which changes `model` and `optimizer`."""
    params = nnx.state(model, optimizer.wrt)
    params, state = optim.reset_rows(optimizer.tx, params, optimizer.opt_state, ids, key, init=init)
    nnx.update(model, params)
    nnx.update(optimizer.opt_state, nnx.state(state))


def restore(directory: str | os.PathLike[str], target: Any, **options: Any) -> None:
    """`jaxembed.checkpoint.restore` into `target`, such as `(model, optimizer)`, in place."""
    from jaxembed import checkpoint  # Orbax takes a while to import

    def variables(tree: Any) -> list[Any]:
        return jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, nnx.Variable))

    held = variables(target)
    if others := [x for x in held if not isinstance(x, nnx.Variable)]:
        raise TypeError(
            f"`target` holds a {type(others[0]).__name__} outside any variable, which cannot be changed in "
            "place. Wrap it in nnx.Variable, or use jaxembed.checkpoint.restore."
        )
    for variable, restored in zip(
        held, variables(checkpoint.restore(directory, target, **options)), strict=True
    ):
        variable.set_value(restored.get_value())


def as_tables(variables: list[TableParam]) -> Tables:
    layout = variables[0].get_metadata("layout")
    values, stacks = [variable.get_value() for variable in variables], len(layout.shapes)
    if len(values) != (expected := stacks + len(KeyMap._fields) * bool(layout.managed)):
        raise ValueError(
            f"`wrt` selects {len(values)} of the {expected} variables of an EmbeddingBags; "
            "select all or none, and put tables to be frozen in a module of their own."
        )
    return Tables(
        tuple(values[:stacks]), layout, KeyMap(*unwrapped(values[stacks:])) if layout.managed else None
    )
