"""Differentiates an NNX model that holds tables, and keeps the changes that the loss makes to its state."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.training.dynamic_scale import DynamicScale

from jaxembed.autodiff import transform
from jaxembed.autodiff.gradient import for_stack
from jaxembed.nnx.bags import QuantizedVariable, TableParam, as_tables, in_loss
from jaxembed.optim.microbatches import scan_microbatches
from jaxembed.tables.gradient_log import LoggedStack
from jaxembed.tables.storage import Tables


@transform.refusing_argnums
def value_and_grad(
    fun: Callable[..., Any],
    *,
    has_aux: bool = False,
    wrt: Any = nnx.Param,
    dynamic_scale: DynamicScale | None = None,
) -> Callable[..., Any]:
    """Like `nnx.value_and_grad`, but tables get sparse gradients.

    Differentiates with respect to the variables of the first argument that match the filter `wrt`.
    Changes that `fun` makes to other state, such as batch statistics and random streams, are kept. If the
    step is skipped, batch statistics stay as they were. `dynamic_scale` is as in `jaxembed.value_and_grad`.
    """

    @functools.wraps(fun)
    def run(model: Any, *args: Any, **kwargs: Any) -> Any:
        _check_model(model)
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
            copies = nnx.merge(graph, as_state(params[0], map(_values, params[1])), states[1], copy=True)
            args, kwargs = jax.tree.unflatten(tree, [copies[1].get(at, x) for at, x in enumerate(leaves)])
            token = in_loss.set(True)
            try:
                loss, aux = transform.split_result(fun(copies[0], *args, **kwargs), has_aux)
            finally:
                in_loss.reset(token)
            return loss, (aux, nnx.state(copies, nnx.Not(nnx.Any(wrt, TableParam, QuantizedVariable))))

        dense_paths = list(dense)
        params = (list(dense.values()), [as_tables(held) for held in stacks.values()])
        result = transform.value_and_grad(loss_of, has_aux=True, dynamic_scale=dynamic_scale)(params)
        (loss, (aux, changed)), (dense_grads, sparse_grads) = result[-2:]
        nnx.update(nodes, _with_old_statistics(_is_skipped(result), changed, states[1]))
        by_stack = (
            [for_stack(grad, at) for at in range(len(held))]
            for grad, held in zip(sparse_grads, stacks.values(), strict=True)
        )
        value, grads = (loss, aux) if has_aux else loss, as_state(dense_grads, by_stack).get(0, nnx.State({}))
        return (value, grads) if dynamic_scale is None else result._replace(aux=value, grad=grads)

    return run


def accumulate(value_and_grad: Callable[..., Any]) -> Callable[..., Any]:
    """`jaxembed.optim.accumulate` for a function from `jaxembed.nnx.value_and_grad`.

    Each microbatch sees the batch statistics and random streams that the one before it left. An argument that
    has state, such as an `nnx.Rngs`, is passed whole to every microbatch. If the step is skipped, the batch
    statistics stay as they were before its first microbatch.
    """

    def run(model: Any, *batches: Any) -> Any:
        _check_model(model)
        leaves, tree = jax.tree.flatten(batches, is_leaf=_has_state)
        nodes = (model, {at: x for at, x in enumerate(leaves) if _has_state(x)})
        is_table = nnx.Any(TableParam, QuantizedVariable)
        graph, *states = nnx.split(nodes, is_table, ...)
        tables, others = states

        def step(others: nnx.State, batch: list[Any]) -> tuple[nnx.State, Any]:
            copies = nnx.merge(graph, tables, others, copy=True)
            args = jax.tree.unflatten(tree, [copies[1].get(at, x) for at, x in enumerate(batch)])
            result = value_and_grad(copies[0], *args)
            return nnx.state(copies, nnx.Not(is_table)), result

        arrays = [None if _has_state(x) else x for x in leaves]
        changed, result = scan_microbatches(step, others, others.get(0, {}), arrays)
        nnx.update(nodes, _with_old_statistics(_is_skipped(result), changed, others))
        return result

    return run


def _values(tables: Tables) -> list[LoggedStack]:
    """Returns the values of the tables' variables inside a loss. The key map is wrapped to survive a cast."""
    return [*tables.stacks, *(dataclasses.replace(tables.stacks[0], array=x) for x in tables.key_map or ())]


def _is_skipped(result: tuple[Any, ...]) -> jax.Array:
    """Returns whether the optimizer skips the step, given a result of `value_and_grad`."""
    *scaling, value, _ = result
    return ~scaling[1] if scaling else jnp.isnan(value[0] if isinstance(value, tuple) else value)


def _with_old_statistics(is_skipped: jax.Array, new: nnx.State, old: nnx.State) -> nnx.State:
    """Restores the old batch statistics if the step is skipped: a NaN running average never recovers."""
    before, flat = dict(nnx.to_flat_state(old)), dict(nnx.to_flat_state(new))
    for path, variable in flat.items():
        if isinstance(variable, nnx.BatchStat) and path in before:
            flat[path] = jax.tree.map(functools.partial(jnp.where, is_skipped), before[path], variable)
    return nnx.from_flat_state(flat)


def _has_state(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _check_model(model: Any) -> None:
    if not any(map(_has_state, jax.tree.leaves(model, is_leaf=_has_state))):
        raise TypeError(
            f"The first argument must be an NNX model, but got {type(model).__name__}. For plain parameters "
            "and for Linen, use jaxembed.value_and_grad."
        )
    for path, node in nnx.iter_graph(model):
        if isinstance(node.get_raw_value() if isinstance(node, nnx.Param) else node, Tables):
            raise TypeError(
                f"The model holds a Tables at {'/'.join(map(str, path))!r}, where NNX cannot train it; "
                "put jaxembed.nnx.EmbeddingBags.from_tables(tables) there."
            )
