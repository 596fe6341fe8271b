"""Gradient accumulation within one step."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.autodiff import gradient
from jaxembed.autodiff.gradient import is_sparse_grad
from jaxembed.backends.dtypes import widened
from jaxembed.tables.storage import HoldsStack, Tables


def mean_gradient(grads: Iterable[Any]) -> Any:
    """Returns the mean of several gradient trees, whose batches may differ in size and capacity."""
    trees = list(grads)
    if not trees:
        raise ValueError("`grads` is empty; pass a list of one or more gradient trees.")

    def mean(*leaves: Any) -> Any:
        if is_sparse_grad(leaves[0]):
            return functools.reduce(operator.add, leaves) / len(trees)
        total = functools.reduce(operator.add, map(widened, leaves))
        return jnp.asarray(total / len(trees), jnp.result_type(leaves[0]))

    return jax.tree.map(mean, *trees, is_leaf=is_sparse_grad)


def accumulate(value_and_grad: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a gradient function over microbatches, holding the activations of one at a time.

    Args:
      value_and_grad: a function `(params, *batch) -> (value, grads)`, from `jaxembed.value_and_grad`.

    Returns:
      A function `(params, *batches)`, where every array in `batches` has a leading axis of microbatches.
      It gives the mean loss and the mean gradient. Any aux is stacked along that axis. If one microbatch is
      faulty, or overflows under `dynamic_scale`, the whole step is skipped.
    """

    def run(params: Any, *batches: Any) -> Any:
        if any(isinstance(x, HoldsStack) for x in jax.tree.leaves(params, is_leaf=holds_tables)):
            raise TypeError("`params` is an NNX model, whose state may change; use jaxembed.nnx.accumulate.")
        return scan_microbatches(lambda _, x: (None, value_and_grad(params, *x)), None, params, batches)[1]

    return run


def scan_microbatches(step: Callable[[Any, Any], Any], carry: Any, params: Any, batches: Any) -> Any:
    """Scans `step(carry, batch) -> (carry, result of value_and_grad)`. Returns the carry and the mean result.

    `params` must have a leaf at the path of each dense gradient, and may have others.
    """
    counts = {jnp.shape(x)[:1] for x in jax.tree.leaves(batches)}
    if len(counts) != 1 or counts & {(), (0,)}:
        raise ValueError(
            f"The batches must share a leading axis of microbatches, but start with {sorted(counts)}. "
            "Stack batches of one capacity with jax.tree.map(lambda *x: jnp.stack(x), *batches)."
        )
    ((count,),) = counts
    traced: dict[str, Any] = {}

    # Dense gradients are summed in the carry. Sparse ones are stacked, and a stacked `SparseGrad` is their
    # sum.
    def add(carried: Any, batch: Any) -> tuple[Any, Any]:
        carry, result = step(carried[0], batch)
        leaves, tree = jax.tree.flatten_with_path(result[-1], is_leaf=is_sparse_grad)
        sparse, places = gradient.distinct(
            gradient.all_or_none([x for _, x in leaves if is_sparse_grad(x)])[0]
        )
        dense, totals = {_name(path): x for path, x in leaves if not is_sparse_grad(x)}, carried[1]
        if odd := [name for name in dense if name not in totals]:
            raise TypeError(
                f"accumulate got a dense gradient of Tables, at {odd[0]!r}. Pass it the result of "
                "jaxembed.value_and_grad, or for NNX, of jaxembed.nnx.value_and_grad."
            )
        dtypes = [(_name(path), None if is_sparse_grad(x) else x.dtype) for path, x in leaves]
        traced.update(tree=tree, places=places, dtypes=dtypes, kind=type(result))
        totals = totals | {name: totals[name] + x.astype(totals[name].dtype) for name, x in dense.items()}
        return (carry, totals), (result[:-1], sparse)

    zeros = {
        _name(path): widened(jnp.zeros_like(x))
        for path, x in jax.tree.leaves_with_path(params, is_leaf=holds_tables)
        if not holds_tables(x) and jnp.issubdtype(jnp.result_type(x), jnp.inexact)
    }
    (carry, totals), ((*scaling, values), stacked) = lax.scan(add, (carry, zeros), batches)
    means = [x / count for x in stacked]
    sparse = (gradient.for_stack(means[at], stack) for at, stack in traced["places"])
    leaves = [
        next(sparse) if dtype is None else (totals[name] / count).astype(dtype)
        for name, dtype in traced["dtypes"]
    ]
    value = (values[0].mean(), values[1]) if isinstance(values, tuple) else values.mean()
    grads = jax.tree.unflatten(traced["tree"], leaves)
    if not scaling:
        return carry, (value, grads)
    # All microbatches start from one scale, so the least of the new ones has backed off if any overflowed.
    return carry, traced["kind"](*jax.tree.map(jnp.min, scaling), value, grads)


def holds_tables(node: Any) -> bool:
    return isinstance(node, Tables | HoldsStack)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path)
