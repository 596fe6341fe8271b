"""Reads tables, and defines the derivatives: logged and sparse in `value_and_grad`, and dense elsewhere.

A lookup is linear in the table and in the weights, so `_read` and `_weight_gradient` can be differentiated in
terms of each other. That also gives derivatives of higher order.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxembed.backends.formats import format_of
from jaxembed.ops import lookup as ops
from jaxembed.ops import varying
from jaxembed.tables import gradient_log
from jaxembed.tables.lookup_gradients import LookupGradient, lookup_gradient, sorted_gradients
from jaxembed.tables.request import Request


class _Config(NamedTuple):
    dtype: Any  # of the output
    stack_dtypes: tuple[Any, ...]
    implementation: str | None
    owner: int | None


class _Source(NamedTuple):
    stacks: tuple[jax.Array, ...]
    token: jax.Array | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Wanted:
    """Says which gradients the backward pass must compute."""

    stacks: tuple[bool, ...]
    log_key: str | None
    operand: bool  # the weights of `_read`, or the cotangent argument of `_weight_gradient`


def read(stacks: Sequence[Any], request: Request, dtype: Any, implementation: str | None) -> jax.Array:
    """Returns the output of `request`. Each stack is an array, a `PackedRows` or a `LoggedStack`."""
    if request.is_empty:
        return jnp.full(request.output_shape, jnp.where(request.is_faulty, jnp.nan, 0), dtype)
    request = varying.as_device_values(request)
    source, owner = _Source(tuple(stacks), None), None
    if logged := [stack for stack in stacks if isinstance(stack, gradient_log.LoggedStack)]:
        gradient_log.expire_traces()
        source, owner = _Source(tuple(stack.unwrap() for stack in logged), logged[0].token), logged[0].owner
        request = dataclasses.replace(request, offsets=gradient_log.force_mapped(request.offsets))
    source, request = varying.vary_alike((source, request))
    dtypes = tuple(map(format_of, stacks))
    return _read(_Config(dtype, dtypes, implementation, owner), source, request)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _read(how: _Config, source: _Source, request: Request) -> jax.Array:
    return request.run(_output, source.stacks, dtype=how.dtype, implementation=how.implementation)


def _output(stacks: Sequence[Any], request: Request, **settings: Any) -> jax.Array:
    if request.plan.pooled:
        operands = request.ids, request.offsets, request.id_weights, request.divisors, request.variable_batch
        return ops.pool(stacks, *operands, plan=request.plan, **settings)
    entries = request.entries(settings["implementation"])
    if (marks := request.divisors) is not None:  # 1 for each id, or NaN if it is faulty
        entries = entries._replace(
            id_weights=marks if entries.id_weights is None else entries.id_weights * marks
        )
    return ops.gather(stacks, entries, plan=request.plan, **settings)


def _read_forward(how: _Config, source: Any, request: Any) -> tuple[jax.Array, Any]:
    wanted = _wanted(how, source, request.weights)
    source, request = custom_vjp_primal_tree_values((source, request))
    return _read(how, source, request), (wanted, source if wanted.operand else None, request)


def _read_backward(how: _Config, residuals: Any, cotangent: Any) -> tuple[Any, Any]:
    wanted, source, request = residuals
    if isinstance(cotangent, SymbolicZero):
        return (None, None), None
    for_source, logs = _source_gradient(how, wanted, LookupGradient(cotangent, request))
    for_weights = None
    if wanted.operand:
        for_weights = _weight_gradient(how, source, dataclasses.replace(request, weights=None), cotangent)
    return (for_source, dataclasses.replace(jax.tree.map(lambda _: None, request), weights=for_weights)), logs


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _weight_gradient(how: _Config, source: _Source, request: Request, cotangent: jax.Array) -> jax.Array:
    return request.run(_dots, source.stacks, cotangent, implementation=how.implementation)


def _dots(stacks: Sequence[Any], request: Request, cotangent: jax.Array, implementation: str | None) -> Any:
    entries = request.entries(implementation)
    dots = ops.dots(stacks, entries, cotangent, plan=request.plan, implementation=implementation)
    return jnp.where(request.is_faulty, jnp.nan, dots)


def _weight_gradient_forward(
    how: _Config, source: Any, request: Any, cotangent: Any
) -> tuple[jax.Array, Any]:
    primals = custom_vjp_primal_tree_values((source, request, cotangent))
    return _weight_gradient(how, *primals), (_wanted(how, source, cotangent), *primals)


def _weight_gradient_backward(how: _Config, residuals: Any, weights: Any) -> tuple[Any, Any]:
    wanted, source, request, cotangent = residuals
    if isinstance(weights, SymbolicZero):
        return (None, None, None), None
    request = dataclasses.replace(request, weights=weights)
    for_source, logs = _source_gradient(how, wanted, LookupGradient(cotangent, request))
    return (for_source, None, _read(how, source, request) if wanted.operand else None), logs


def _wanted(how: _Config, source: Any, operand: Any) -> _Wanted:
    # The key is made here because `cond` traces a backward rule twice, and needs the same key both times.
    return _Wanted(
        tuple(jax.tree.leaves(stack)[0].perturbed for stack in source.stacks),
        gradient_log.new_log_key(how.owner) if how.owner is not None and source.token.perturbed else None,
        operand is not None and operand.perturbed,
    )


def _source_gradient(how: _Config, wanted: _Wanted, lookup: LookupGradient) -> tuple[_Source, Any]:
    lookup = lookup_gradient(*lookup)
    receipt, logs = (None, None) if wanted.log_key is None else gradient_log.make_log(wanted.log_key, lookup)
    dense: list[Any] = [None] * len(wanted.stacks)
    if any(wanted.stacks):
        gradients = sorted_gradients(
            [lookup], lookup.request.plan.shapes, lookup.request.placement, how.implementation
        )
        for stack in lookup.request.plan.stacks_read:
            if wanted.stacks[stack]:
                total = lookup.request.placement.densify(
                    gradients[stack], how.implementation, lookup.request.is_faulty
                )
                dense[stack] = total.astype(how.stack_dtypes[stack])
    return _Source(tuple(dense), receipt), logs


_read.defvjp_with_logs(_read_forward, _read_backward, symbolic_zeros=True)
_weight_gradient.defvjp_with_logs(_weight_gradient_forward, _weight_gradient_backward, symbolic_zeros=True)


def log_gradient(stacks: Sequence[Any], request: Request, output: jax.Array) -> jax.Array:
    """Returns `output`. If the stacks are `LoggedStack`s, its gradient is logged with `request`."""
    if request.is_empty or not isinstance(stack := stacks[0], gradient_log.LoggedStack):
        return output
    request = dataclasses.replace(request, offsets=gradient_log.force_mapped(request.offsets))
    return _log(stack.owner, stack.token, varying.as_device_values(request), output)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log(owner: int, token: jax.Array, request: Request, output: jax.Array) -> jax.Array:
    return output


def _log_forward(owner: int, token: Any, request: Any, output: Any) -> tuple[jax.Array, Any]:
    wanted = _Wanted((), gradient_log.new_log_key(owner) if token.perturbed else None, False)
    return output.value, (wanted, custom_vjp_primal_tree_values(request))


def _log_backward(owner: int, residuals: Any, cotangent: Any) -> tuple[Any, Any]:
    wanted, request = residuals
    if isinstance(cotangent, SymbolicZero):
        return (None, None, None), None
    logs = (
        wanted.log_key
        and gradient_log.make_log(wanted.log_key, lookup_gradient(cotangent, request), False)[1]
    )
    return (None, None, cotangent), logs


_log.defvjp_with_logs(_log_forward, _log_backward, symbolic_zeros=True)
