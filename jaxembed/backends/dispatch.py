"""The one place where an op becomes its XLA version or a kernel.

An op stays a single JAX primitive until it is lowered. Only then is the platform known, so CPU arrays
work on a GPU host, and only the chosen implementation is imported and traced. The primitive also gives
every kernel what it lacks by itself: `vmap`, and types under `shard_map`.
"""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxembed.backends import registry


@dataclasses.dataclass(frozen=True)
class Op:
    """A function with several implementations. Positional arguments are arrays; keywords are static.

    Each of `kernels` has a function of the same name in `jaxembed.<implementation>.<module>`. It may
    decline a case with `NotImplementedError`: the automatic choice then moves on, and a named one fails.
    That choice takes `kernels` in order, or Pallas first where `pallas_leads` of the op's arguments is true.
    """

    xla: Callable[..., Any]
    module: str
    kernels: tuple[str, ...]
    pallas_leads: Callable[..., bool] | None = None

    def __call__(self, *args: Any, implementation: str | None, **static: Any) -> Any:
        registry.check_name(implementation)
        leaves, tree = jax.tree.flatten(args)
        call = _Call(self, implementation, tree, tuple(static.items()))
        _, out_tree = _output_types(call, tuple((x.shape, x.dtype) for x in map(jax.typeof, leaves)))
        return out_tree.unflatten(_op_p.bind(*leaves, call=call))


def op(
    module: str, pallas: bool = False, pallas_leads: Callable[..., bool] | None = None
) -> Callable[[Callable[..., Any]], Op]:
    """Declares the decorated function to be the XLA version of an op that has a Triton version too."""
    return lambda xla: Op(xla, module, registry.KERNELS if pallas else ("triton",), pallas_leads)


@dataclasses.dataclass(frozen=True)
class _Call:
    op: Op
    implementation: str | None
    tree: Any
    static: tuple[tuple[str, Any], ...]
    mapped: tuple[tuple[bool, ...], ...] = ()  # per `vmap`, innermost first: which operands have its axis

    def __repr__(self) -> str:
        return self.op.xla.__name__

    def fastest_first(self, leaves: Sequence[jax.Array]) -> Sequence[str]:
        """The op's kernels, in the order that the automatic choice tries them."""
        leads = None if self.mapped else self.op.pallas_leads  # which expects no batch axes
        if leads and leads(*self.tree.unflatten(leaves), **dict(self.static)):
            return sorted(self.op.kernels, key=lambda name: name != "pallas")
        return self.op.kernels

    def function(self, implementation: str) -> Callable[..., Any]:
        """The chosen implementation, over flat operands."""
        body = self.op.xla
        if implementation != "xla":
            body = getattr(
                importlib.import_module(f"jaxembed.{implementation}.{self.op.module}"), body.__name__
            )

        def run(*leaves: jax.Array) -> Any:
            return body(*self.tree.unflatten(leaves), **dict(self.static))

        function: Callable[..., Any] = run
        for mapped in self.mapped:
            if implementation == "xla":
                function = jax.vmap(function, tuple(0 if m else None for m in mapped))
            else:
                function = functools.partial(_one_at_a_time, function, mapped)
        return function


def _one_at_a_time(function: Callable[..., Any], mapped: Sequence[bool], *leaves: jax.Array) -> Any:
    def step(slices: list[jax.Array | None]) -> Any:
        return function(
            *(whole if part is None else part for whole, part in zip(leaves, slices, strict=True))
        )

    return lax.map(step, [x if m else None for x, m in zip(leaves, mapped, strict=True)])


@functools.lru_cache(maxsize=512)
def _output_types(call: _Call, operands: tuple[tuple[Any, Any], ...]) -> tuple[list[Any], Any]:
    return jax.tree.flatten(
        jax.eval_shape(call.function("xla"), *(jax.ShapeDtypeStruct(*x) for x in operands))
    )


def _with_varying_axes(aval: Any, axes: frozenset[Any]) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


def _abstract_eval(*avals: Any, call: _Call) -> list[Any]:
    outputs, _ = _output_types(call, tuple((x.shape, x.dtype) for x in avals))
    varying = frozenset().union(*(x.manual_axis_type.varying for x in avals))
    whole = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    return [
        _with_varying_axes(jax.core.ShapedArray(x.shape, x.dtype, sharding=whole), varying) for x in outputs
    ]


def _lower(ctx: Any, *operands: Any, call: _Call, platform: str | None) -> Any:
    platform = platform or (ctx.platforms or ctx.module_context.platforms)[0]

    def run(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(_run(call, platform, leaves))

    # Within a shard the op is local, and which mesh axes a value varies over no longer matters.
    local = ctx.replace(avals_in=[_with_varying_axes(x, frozenset()) for x in ctx.avals_in])
    return mlir.lower_fun(run)(local, *operands)


def _run(call: _Call, platform: str, leaves: Sequence[jax.Array]) -> Any:
    if call.implementation is not None:
        if call.implementation not in ("xla", *call.op.kernels):
            raise NotImplementedError(
                f"implementation={call.implementation!r} has no kernel for jaxembed's {call} step; "
                "leave `implementation` as None."
            )
        if reason := registry.obstacle(call.implementation, platform):
            raise RuntimeError(f"implementation={call.implementation!r} cannot run: {reason}.")
        return call.function(call.implementation)(*leaves)
    if platform == "cuda":
        reasons: list[str] = []
        for name in call.fastest_first(leaves):
            if not registry.obstacle(name, platform):
                try:
                    return call.function(name)(*leaves)
                except NotImplementedError as declined:
                    reasons.append(f"For {call}, {declined}")
        for name in call.op.kernels:
            if reason := registry.obstacle(name, platform):
                reasons.insert(0, f"{name.title()} cannot run: {reason}.")
                break  # the first has the cure
        _warn_once(
            " ".join(["jaxembed is using XLA on this GPU, which is slower than its kernels.", *reasons])
        )
    return call.function("xla")(*leaves)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.partial(jax.jit, static_argnames="call")
def _compile_and_run(*leaves: jax.Array, call: _Call) -> list[jax.Array]:
    return _op_p.bind(*leaves, call=call)


def _impl(*leaves: jax.Array, call: _Call) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compile_and_run(*leaves, call=call)


def _batch(leaves: Sequence[jax.Array], axes: Sequence[int | None], *, call: _Call) -> tuple[Any, list[int]]:
    leading = [
        x if axis is None else jax.numpy.moveaxis(x, axis, 0) for x, axis in zip(leaves, axes, strict=True)
    ]
    mapped = (*call.mapped, tuple(axis is not None for axis in axes))
    outputs = _op_p.bind(*leading, call=dataclasses.replace(call, mapped=mapped))
    return outputs, [0] * len(outputs)


def _no_derivative(*_: Any, call: _Call) -> None:
    raise TypeError(
        f"jaxembed's {call} step cannot be differentiated. Apply jax.lax.stop_gradient to its inputs. "
        "To differentiate through a gradient or an update, use dense forms: jax.grad with a plain Optax "
        "optimizer for tables, and padded arrays for attention and softmax."
    )


_op_p = Primitive("jaxembed_op")
_op_p.multiple_results = True
_op_p.def_impl(_impl)
_op_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[_op_p] = _batch
ad.primitive_jvps[_op_p] = _no_derivative
mlir.register_lowering(_op_p, functools.partial(_lower, platform=None))
mlir.register_lowering(_op_p, functools.partial(_lower, platform="cuda"), platform="cuda")
