"""Turns each op into its XLA version or a kernel.

An op stays a single JAX primitive until it is lowered. Only then is the platform known, so CPU arrays
work on a GPU host, and only the chosen backend is imported and traced. The primitive also gives every
kernel a `vmap` rule and correct types under `shard_map`.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxembed.backends import registry
from jaxembed.data.validation import is_symbolic

_warned: set[Hashable] = set()


class _NoKernel(NotImplementedError):
    def __init__(self, backend: str, call: "_Call") -> None:
        super().__init__(
            f"implementation={backend!r} has no kernel for jaxembed's {call} step; "
            "leave `implementation` as None."
        )


@dataclasses.dataclass(frozen=True)
class Op:
    """A function with several implementations. Positional arguments are arrays, and keywords are static.

    Attributes:
      xla: defines the op, and runs wherever no kernel does.
      module: where to look within each backend's package. A backend has a kernel for this op if that
        module exists and defines a function with the name and the arguments of `xla`.
      types: given the op's arguments, returns results of the right types. It saves tracing `xla` to learn
        them, which is slow for a model with many tables.
      ids: the index of the argument whose last array has a number for each id, if the op takes ids.
    """

    xla: Callable[..., Any]
    module: str
    types: Callable[..., Any] | None = None
    ids: int = 0

    def __call__(self, *args: Any, implementation: str | None, **static: Any) -> Any:
        registry.check_name(implementation)
        leaves, tree = jax.tree.flatten(args)
        call = _Call(self, implementation, tree, tuple(static.items()))
        _, out_tree = _output_types(call, tuple((x.shape, x.dtype) for x in map(jax.typeof, leaves)))
        return out_tree.unflatten(_op_p.bind(*leaves, call=call))


def op(module: str, types: Callable[..., Any] | None = None, ids: int = 0) -> Callable[[Any], Op]:
    """Declares the decorated function to be the XLA version of an op. See `Op` for the arguments."""
    return lambda xla: Op(xla, module, types, ids)


@dataclasses.dataclass(frozen=True)
class _Call:
    op: Op
    implementation: str | None
    tree: Any
    static: tuple[tuple[str, Any], ...]
    mapped: tuple[tuple[bool, ...], ...] = ()  # for each `vmap`, innermost first, which operands it maps

    def __repr__(self) -> str:
        return self.op.xla.__name__

    def candidates(self, platform: str) -> list[str]:
        """Returns the backends for `platform` that have this op's module, in the order to try them."""
        return [name for name in registry.for_platform(platform) if self.has_module(name)]

    def has_module(self, backend: str) -> bool:
        """Returns whether `backend` has this op's module, without importing it or its compiler."""
        parts = [registry.BACKENDS[backend].package, *self.op.module.split(".")]
        return all(map(importlib.util.find_spec, itertools.accumulate(parts, "{}.{}".format)))

    def function(self, implementation: str) -> Callable[..., Any]:
        """Returns one implementation as a function of the flattened operands."""
        body = self.op.xla
        if implementation != "xla":
            module = importlib.import_module(f"{registry.BACKENDS[implementation].package}.{self.op.module}")
            if not hasattr(module, body.__name__):
                raise _NoKernel(implementation, self)
            body = getattr(module, body.__name__)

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
    if call.op.types:
        call = dataclasses.replace(call, op=dataclasses.replace(call.op, xla=call.op.types))
    return jax.tree.flatten(
        jax.eval_shape(call.function("xla"), *(jax.ShapeDtypeStruct(*x) for x in operands))
    )


def _with_varying_axes(aval: Any, axes: frozenset[Any]) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


def _abstract_eval(*avals: Any, call: _Call) -> list[Any]:
    outputs, _ = _output_types(call, tuple((x.shape, x.dtype) for x in avals))
    varying = frozenset().union(*(x.manual_axis_type.varying for x in avals))
    meshes = [jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in avals)]
    whole = jax.NamedSharding(next((x for x in meshes if not x.empty), meshes[0]), jax.P())
    return [
        _with_varying_axes(jax.core.ShapedArray(x.shape, x.dtype, sharding=whole), varying) for x in outputs
    ]


def _lower(ctx: Any, *operands: Any, call: _Call, platform: str | None) -> Any:
    platform = platform or (ctx.platforms or ctx.module_context.platforms)[0]
    # Within a shard the op is local, so it no longer matters which mesh axes a value varies over.
    avals = [_with_varying_axes(x, frozenset()) for x in ctx.avals_in]

    def lower(implementation: str) -> Any:
        function, local = call.function(implementation), ctx.replace(avals_in=avals)
        return mlir.lower_fun(lambda *leaves: jax.tree.leaves(function(*leaves)))(local, *operands)

    has_symbols = is_symbolic(*(size for x in (*avals, *ctx.avals_out) for size in x.shape))
    if (name := call.implementation) is None:
        # JAX refuses to export a GPU kernel unless it is told to, and a CPU kernel lives in this process.
        if has_symbols or ctx.module_context.lowering_parameters.for_export:
            return lower("xla")
        names = [x for x in call.candidates(platform) if _suits(registry.BACKENDS[x], call, ctx)]
        return _lower_first_that_works(lower, call, names, ctx.module_context)
    if name != "xla" and has_symbols:
        raise registry.UnsupportedCase(
            f"implementation={name!r} needs fixed shapes, but jaxembed's {call} step got symbolic ones. "
            "Export once for each batch size and capacity, or leave `implementation` as None."
        )
    if name != "xla" and not call.has_module(name):
        raise _NoKernel(name, call)
    if reason := registry.obstacle(name, platform):
        raise RuntimeError(f"implementation={name!r} cannot run: {reason}.")
    return lower(name)


def _suits(backend: registry.Backend, call: _Call, ctx: Any) -> bool:
    """Returns whether the automatic choice should try `backend` for this call.

    XLA cannot divide a kernel that lives in this process among devices or platforms. Compiling it for a few
    ids would take longer than it saves.
    """
    if not backend.fewest_ids:
        return True
    module = ctx.module_context
    ids = jax.tree.leaves(call.tree.unflatten(ctx.avals_in)[call.op.ids])[-1].shape[-1]
    is_alone = getattr(module.axis_context, "num_devices", 1) == 1  # which includes the body of a `shard_map`
    return len(module.platforms) == 1 and is_alone and ids >= backend.fewest_ids and not backend.obstacle()


def _lower_first_that_works(lower: Callable[[str], Any], call: _Call, names: list[str], context: Any) -> Any:
    """Makes the automatic choice: lowers the kernel of the first backend that works, or else XLA's version.

    A backend that is missing or declines the case is normal, so it is reported only if XLA has to run.
    A kernel that fails is always reported.
    """
    missing, declined = {}, []
    for name in names:
        if reason := registry.BACKENDS[name].obstacle():
            missing[name] = f"{name.title()} cannot run: {reason}."
            continue
        try:
            with _undone_on_error(context):
                return lower(name)
        except _NoKernel:
            continue
        except registry.UnsupportedCase as case:
            declined += [] if registry.BACKENDS[name].fewest_ids else [f"For {call}, {case}"]
        except Exception as error:
            failure = f"The {name} kernel for jaxembed's {call} step failed with jax {jax.__version__}"
            cause = f"{type(error).__name__}: {error!s:.1000}"
            _warn_once(f"{failure}, so the next implementation runs instead. {cause}", key=(call.op, name))
    if missing or declined:
        slow = "jaxembed is using XLA, which is slower than its kernels."
        hints = [missing[name] for name in registry.BACKENDS if name in missing]  # the same for every op
        _warn_once(" ".join([slow, *hints[:1], *declined]))
    return lower("xla")


@contextlib.contextmanager
def _undone_on_error(context: Any) -> Iterator[None]:
    """Removes whatever a failed lowering added to the MLIR module, and raises its error again.

    A failure leaves ops in the current block, functions without a return in the module, and entries in
    JAX's caches that refer to those functions. Undoing them costs nothing when the kernel works, whereas
    a trial in a scratch module would lower every kernel twice.
    """
    block, functions = mlir.ir.InsertionPoint.current.block, context.module.body
    old = {*block.operations, *functions.operations}
    fields = [getattr(context, field.name) for field in dataclasses.fields(context)]
    sizes = [(x, len(x)) for x in fields if isinstance(x, dict | list)]
    try:
        yield
    except Exception:
        for records, size in sizes:  # JAX only appends to its caches, and to its lists of callbacks
            while len(records) > size:
                records.popitem() if isinstance(records, dict) else records.pop()
        for parent, erase in ((block, lambda x: x.erase()), (functions, context.symbol_table.erase)):
            for added in reversed([x for x in parent.operations if x not in old]):  # users go first
                erase(added)
        raise


def _warn_once(message: str, key: Hashable = None) -> None:
    if (key or message) not in _warned:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        _warned.add(key or message)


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
# With a rule for each platform, a program for several platforms makes a separate choice for each.
for _platform in (None, "cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(_op_p, functools.partial(_lower, platform=_platform), platform=_platform)
