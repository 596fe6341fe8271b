"""`value_and_grad` with sparse gradients for tables. `tables.gradient_log` explains the mechanism."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.autodiff import gradient, loss_scaling
from jaxembed.autodiff.loss_scaling import on_all_shards
from jaxembed.data.validation import is_traced
from jaxembed.ops.varying import varying_axes
from jaxembed.tables import gradient_log
from jaxembed.tables.lookup_gradients import LookupGradient
from jaxembed.tables.search import check_trainable, is_tables
from jaxembed.tables.storage import HoldsStack, Tables

if TYPE_CHECKING:
    from flax.training.dynamic_scale import DynamicScale

_LOST = (
    "Part of a table's gradient did not reach jaxembed.value_and_grad. If a lookup runs inside your own "
    f"jax.custom_vjp, move it out and pass its result in. Also, {gradient_log.DENSE_USE}."
)


def refusing_argnums[**P, R](transform: Callable[P, R]) -> Callable[P, R]:
    """Wraps `transform` to raise a helpful error if it is given `argnums`, as in JAX and Flax."""

    @functools.wraps(transform)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        if given := ([kwargs["argnums"]] if "argnums" in kwargs else args[1:]):
            raise TypeError(
                f"value_and_grad takes no `argnums`, but got {given[0]!r:.80}. It "
                "differentiates the first argument, so put all that is trained there, as a tuple or a dict; "
                "for NNX, choose its variables with `wrt`."
            )
        return transform(*args, **kwargs)

    return checked


@refusing_argnums
def value_and_grad(
    fun: Callable[..., Any], *, has_aux: bool = False, dynamic_scale: "DynamicScale | None" = None
) -> Callable[..., Any]:
    """Like `jax.value_and_grad`, but the gradient of each `Tables` is a `SparseGrad`.

    Differentiates with respect to the first argument, a pytree that may hold `Tables` anywhere. `fun`
    may read those through `lookup` and `lookup_sequence` only, any number of times, also under `jit`,
    `vmap`, `scan`, `cond`, `checkpoint` and `shard_map`. A cast of all leaves with `astype` leaves them as
    they are. Other uses raise. Where that cannot be seen while tracing, the loss is NaN, as it is if a
    lookup's batch is faulty. Whenever the loss is NaN, `jaxembed.optimizer` leaves the parameters and its
    state as they were.

    Args:
      fun: returns a scalar loss, or with `has_aux`, a pair of the loss and anything else.
      has_aux: as in JAX.
      dynamic_scale: Flax's `DynamicScale`, for loss scaling. As with its own `value_and_grad`, the result is
        then `(dynamic_scale, is_finite, value, grads)`. `jaxembed.optimizer` skips a step whose gradient
        overflowed. A loss that is itself not finite, as a faulty batch's is, leaves the scale as it was.
    """
    if dynamic_scale is not None:
        loss_scaling.check(dynamic_scale)

    @functools.wraps(fun)
    def run(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        leaves, tree = jax.tree.flatten(params, is_leaf=_is_trained)
        _check_differentiable(params)

        def loss_of(primals: list[Any]) -> tuple[Any, Any]:
            logged = [_with_log(*pair, owner) for owner, pair in enumerate(zip(leaves, primals, strict=True))]
            return split_result(fun(jax.tree.unflatten(tree, logged), *args, **kwargs), has_aux)

        tokens = [gradient_log.new_token(x.stacks) if is_tables(x) else x for x in leaves]
        scale = 1 if dynamic_scale is None else dynamic_scale.scale
        loss, aux, grads, logs = _finish_reading(_differentiate(loss_of, tokens, scale))
        found = {
            owner: _lookups(gradient_log.logs_of(owner, logs), grads[owner].sum())
            for owner, leaf in enumerate(leaves)
            if is_tables(leaf)
        }
        if found:
            is_sound = on_all_shards(
                functools.reduce(operator.and_, (x for _, x in found.values()), ~jnp.isnan(loss))
            )
            loss = jnp.where(is_sound, loss, jnp.nan)
            for owner, (lookups, _) in found.items():
                grads[owner] = gradient.from_lookups(lookups, leaves[owner], is_sound)
        value = (loss, aux) if has_aux else loss
        if dynamic_scale is None:
            return value, jax.tree.unflatten(tree, grads)
        return loss_scaling.finish(dynamic_scale, loss, value, jax.tree.unflatten(tree, grads))

    return run


def _is_trained(node: Any) -> bool:
    """Returns whether `node` is a `Tables`, other than one that a filter has left without any arrays."""
    return is_tables(node) and bool(jax.tree.leaves(node))


def _check_differentiable(params: Any) -> None:
    check_trainable("params", params, "pass it as a later argument")
    for path, leaf in jax.tree.leaves_with_path(params, is_leaf=lambda x: isinstance(x, Tables | HoldsStack)):
        name = f"params{jax.tree_util.keystr(path)}"
        if isinstance(leaf, HoldsStack):
            raise TypeError(
                "`params` holds NNX variables; differentiate the model with jaxembed.nnx.value_and_grad."
            )
        if isinstance(leaf, Tables):
            if isinstance(leaf.stacks[0], gradient_log.LoggedStack):
                raise TypeError(
                    "jaxembed.value_and_grad cannot be nested over the same tables; use jax.grad for both."
                )
        elif callable(leaf) or isinstance(leaf, str):
            raise TypeError(
                f"`{name}` is {leaf!r:.60}, which is not an array. Pass only the arrays, as "
                "equinox.partition(model, equinox.is_array) gives them, and combine the parts in the loss."
            )
        elif not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            raise TypeError(
                f"`{name}` has dtype {jnp.result_type(leaf)} and cannot be "
                "differentiated. Pass it as a later argument, or make it a float."
            )


def _with_log(leaf: Any, primal: Any, owner: int) -> Any:
    if not is_tables(leaf):
        return primal
    stacks = tuple(gradient_log.LoggedStack.wrap(stack, primal, owner) for stack in leaf.stacks)
    return dataclasses.replace(leaf, stacks=stacks)


def split_result(result: Any, has_aux: bool) -> tuple[Any, Any]:
    """Checks a loss function's result, and returns the loss and the aux, which is None without `has_aux`."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            f"With has_aux=True the function must return (loss, aux), but it returned {result!r:.80}."
        )
    loss, aux = result if has_aux else (result, None)
    if (
        isinstance(loss, tuple | list | dict)
        or jnp.shape(loss)
        or not jnp.issubdtype(jnp.result_type(loss), jnp.floating)
    ):
        raise TypeError(
            f"The loss must be a float scalar, but got {loss!r:.80}. Take its mean or sum, and return other "
            "values with has_aux=True."
        )
    return loss, aux


def _differentiate(loss_of: Callable[..., Any], primals: list[Any], scale: Any) -> tuple[Any, ...]:
    """Returns the loss, its aux, and the gradients and logs of `scale` times the loss."""

    def forward() -> tuple[Any, ...]:
        return jax.vjp(loss_of, primals, has_aux=True)

    def backward(loss: jax.Array, pullback: Any, aux: Any) -> tuple[Any, ...]:
        with gradient_log.watching() as written:
            (grads,), logs = pullback.with_logs(jnp.ones_like(loss) * _like(scale, loss))
        if not written <= logs.keys():
            raise TypeError(_LOST)
        return loss, aux, grads, logs

    traced = forward()
    try:
        return backward(*traced)
    except ValueError:
        # Most likely a key was logged twice (see `gradient_log.retracing`). Any other fault will recur below.
        pass
    with gradient_log.retracing():
        return backward(*forward())


def _like(scale: Any, loss: jax.Array) -> jax.Array:
    return jnp.asarray(scale, jnp.float32).astype(jnp.result_type(loss))


def _finish_reading(results: Any) -> Any:
    """Orders every read of the tables before their update. Otherwise XLA may copy a whole table."""
    leaves, tree = jax.tree.flatten(results)
    arrays = {at: x for at, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}
    arrays = lax.optimization_barrier(arrays)
    return jax.tree.unflatten(tree, [arrays.get(at, x) for at, x in enumerate(leaves)])


def _lookups(logs: list[gradient_log.Log], receipts: jax.Array) -> tuple[list[LookupGradient], jax.Array]:
    """Returns a gradient's lookups, and a flag that is true if no log was lost and no batch was faulty."""

    def gather(log: gradient_log.Log) -> gradient_log.Log:
        # Tables that `shard_map` replicates get every shard's lookups, as dense parameters get a sum.
        axes = tuple(sorted(varying_axes(log.receipt) - varying_axes(receipts)))
        return lax.all_gather(log, axes, to="invarying") if axes else log

    logs = [gather(log) for log in logs]
    whole = receipts == sum(log.receipt.sum() for log in logs)
    if not is_traced(whole) and not whole:
        raise TypeError(_LOST)
    sound = (~log.lookup.request.is_faulty for log in logs)
    return [log.lookup for log in logs], functools.reduce(operator.and_, sound, whole)
