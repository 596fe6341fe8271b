"""Embedding tables for Flax NNX, trained by the stock `nnx.Optimizer`."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxembed.tables import autodiff
from jaxembed.tables.gradient import for_stack
from jaxembed.tables.lookup import lookup, lookup_sequence
from jaxembed.tables.request import Ids
from jaxembed.tables.specs import FeatureSpec, TableSpec
from jaxembed.tables.storage import HoldsStack, Initializer, Tables, scaled_normal

__all__ = ["EmbeddingBags", "TableParam", "value_and_grad"]


class TableParam(nnx.Param, HoldsStack):
    """The parameter type of tables, for NNX filters. It holds all tables of one dim and dtype."""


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
        rngs: nnx.Rngs,
    ) -> None:
        self._hold(Tables.create(specs, rngs.params(), features, dtype, init=init))

    @classmethod
    def from_tables(cls, tables: Tables) -> Self:
        """A module around existing tables, such as pretrained ones. Their arrays are not copied."""
        self = nnx.eval_shape(lambda: cls(tables.specs, tables.features, rngs=nnx.Rngs(0)))
        self._hold(tables)
        return self

    def _hold(self, tables: Tables) -> None:
        # `nnx.Optimizer` needs a plain array in each variable.
        self.stacks = nnx.List([TableParam(stack, layout=tables.layout) for stack in tables.stacks])

    @property
    def tables(self) -> Tables:
        """The current weights."""
        return _as_tables(list(self.stacks))

    def __call__(self, ids: Ids, weights: Any = None, **options: Any) -> jax.Array:
        """`jaxembed.lookup` on these tables."""
        return lookup(self.tables, ids, weights, **options)

    def sequence(self, ids: Any, weights: Any = None, **options: Any) -> Any:
        """`jaxembed.lookup_sequence` on these tables."""
        return lookup_sequence(self.tables, ids, weights, **options)


def value_and_grad(
    fun: Callable[..., Any], has_aux: bool = False, *, wrt: Any = nnx.Param
) -> Callable[..., Any]:
    """Like `nnx.value_and_grad`, but tables get sparse gradients.

    Differentiates with respect to the variables of the first argument that match the filter `wrt`.
    Changes that `fun` makes to other state, such as batch statistics and random streams, are kept.
    """

    @functools.wraps(fun)
    def run(model: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=_has_state)
        nodes = (model, {at: x for at, x in enumerate(leaves) if _has_state(x)})
        graph, *states = nnx.split(nodes, nnx.All(lambda path, _: path[0] == 0, wrt), ...)
        dense, stacks = {}, collections.defaultdict(list)
        for path, variable in nnx.to_flat_state(states[0]):
            if isinstance(variable, TableParam):
                stacks[path[:-1]].append(variable)
            else:
                dense[path] = variable

        def as_state(dense: list[Any], by_stack: Iterable[Iterable[Any]]) -> nnx.State:
            flat = dict(zip(dense_paths, dense, strict=True))
            for (parent, held), values in zip(stacks.items(), by_stack, strict=True):
                flat |= {(*parent, at): held[at].replace(value) for at, value in enumerate(values)}
            return nnx.from_flat_state(flat)

        def loss_of(params: tuple[list[Any], list[Tables]]) -> tuple[Any, Any]:
            state = as_state(params[0], (tables.stacks for tables in params[1]))
            copies = nnx.merge(graph, state, states[1], copy=True)
            args, kwargs = jax.tree.unflatten(tree, [copies[1].get(at, x) for at, x in enumerate(leaves)])
            loss, aux = autodiff.split_result(fun(copies[0], *args, **kwargs), has_aux)
            return loss, (aux, nnx.state(copies, nnx.Not(nnx.Any(wrt, TableParam))))

        dense_paths = list(dense)
        params = (list(dense.values()), [_as_tables(held) for held in stacks.values()])
        (loss, (aux, changed)), (dense_grads, sparse_grads) = autodiff.value_and_grad(loss_of, has_aux=True)(
            params
        )
        nnx.update(nodes, changed)
        by_stack = (
            [for_stack(grad, at) for at in range(len(held))]
            for grad, held in zip(sparse_grads, stacks.values(), strict=True)
        )
        return ((loss, aux) if has_aux else loss), as_state(dense_grads, by_stack).get(0, nnx.State({}))

    return run


def _has_state(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _as_tables(variables: list[TableParam]) -> Tables:
    layout = variables[0].get_metadata("layout")
    if len(variables) != len(layout.shapes):
        raise ValueError(
            f"`wrt` selects {len(variables)} of the {len(layout.shapes)} variables of an EmbeddingBags; "
            "select all or none, and put tables to be frozen in a module of their own."
        )
    return Tables(tuple(variable.get_value() for variable in variables), layout)
