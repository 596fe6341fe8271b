"""Runs an Optax transform on just the rows that a batch touched, in place."""

import contextlib
from typing import Any, ClassVar, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import optax

from jaxembed import implementations, program
from jaxembed.ops.rounding import scramble
from jaxembed.ops.update import RowGradient, apply_rule
from jaxembed.packing import whole_number
from jaxembed.tables import gradient
from jaxembed.tables.guards import Advising
from jaxembed.tables.storage import HoldsStack, Tables

_ONLY_TABLES = "send only tables to it, as jaxembed.optimizer(sparse=..., dense=...) does"


class _Fused(optax.GradientTransformationExtraArgs):
    """What `fused` returns, told apart so that it is not fused again."""


class FusedState(NamedTuple):
    step: jax.Array  # updates applied
    seed: jax.Array  # with the step, decides stochastic rounding
    inner: tuple[Any, ...]  # the transform's state for each leaf of the parameters


class UpdatedTable(metaclass=Advising):
    """The "update" of a stack: the finished stack, which `optax.apply_updates` takes at no cost.

    It is neither an array nor a pytree, so that no later transform can change it by mistake.
    """

    _ADVICE: ClassVar[str] = (
        "jaxembed.fused has already applied this update, so it must go straight to optax.apply_updates, "
        "in the same jit: move later transforms inside fused, and use jaxembed.optim.apply_if_finite"
    )

    def __init__(self, old: jax.Array, new: jax.Array) -> None:
        self._old, self._new = old, new

    def __radd__(self, stack: Any) -> jax.Array:
        if stack is not self._old:
            raise ValueError(
                "optax.apply_updates got other tables than tx.update did; pass both the same `params`."
            )
        return self._new

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self._ADVICE}.")

    __add__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __pow__ = __neg__ = _refuse
    __abs__ = __array__ = astype = _refuse
    __array_ufunc__ = None

    def __repr__(self) -> str:
        return f"UpdatedTable({self._ADVICE})"


def fused(
    tx: optax.GradientTransformation,
    *,
    stochastic_rounding: bool = True,
    seed: int = 0,
    implementation: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Turns a transform into one that takes a `SparseGrad` and updates the touched rows in place.

    Each row that occurs in the batch is updated once, with the sum of its gradients. Other rows and
    their state keep their bits. It must come last in a chain, and the step must donate the parameters
    and the state, or XLA copies them.

    Args:
      tx: any transform that treats rows independently, such as those in `jaxembed.optim`,
        `optax.adam` or `optax.lion`. It sees one float32 `[rows, dim]` array at a time. One that mixes
        rows is refused.
      stochastic_rounding: whether to round stochastically into 16-bit tables, so that updates too
        small for them still count on average.
      seed: for stochastic rounding.
      implementation: "xla" or "triton"; None picks the fastest that can run.
    """
    implementations.check_name(implementation)
    seed = whole_number("seed", seed, 0) % 2**32
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(f"`tx` must be an Optax transform, such as jaxembed.optim.sgd(0.1), but got {tx!r}.")
    if isinstance(tx, _Fused):
        raise TypeError(
            "The transform is already fused; pass the plain one, such as jaxembed.optim.sgd(0.1)."
        )
    inner = optax.with_extra_args_support(tx)

    def init(params: Any) -> FusedState:
        stacks = jax.tree.leaves(params)
        for stack in stacks:
            if jnp.ndim(stack) != 2:
                raise ValueError(
                    f"jaxembed.fused got a parameter of shape {jnp.shape(stack)}; {_ONLY_TABLES}."
                )
            with contextlib.suppress(TypeError):  # it needs extra arguments, and is checked once it has them
                _check_rows_are_independent(inner, stack.shape[1], {})
        # Under jit the float32 copy of a 16-bit table is never made.
        states = jax.jit(lambda stacks: tuple(inner.init(x.astype(jnp.float32)) for x in stacks))(stacks)
        return FusedState(jnp.zeros((), jnp.int32), jnp.array(seed, jnp.uint32), states)

    def update(grads: Any, state: FusedState, params: Any = None, **extra: Any) -> tuple[Any, FusedState]:
        pairs = _pair_up(grads, params, implementation)
        if len(pairs) != len(state.inner):
            raise ValueError("`state` was made for other tables; call tx.init on the same `params`.")
        leaves = jax.tree.leaves(grads, is_leaf=gradient.is_sparse_grad)
        enabled = jnp.array([gradient.is_enabled(leaf) for leaf in leaves], bool).all()
        updates, states = [], []
        for at, ((stack, rows), stack_state) in enumerate(zip(pairs, state.inner, strict=True)):
            noise = scramble(scramble(scramble(state.seed) + at) + state.step.astype(jnp.uint32))
            new_stack, new_state = _update_stack(
                inner,
                stack,
                stack_state,
                rows,
                enabled,
                noise if stochastic_rounding else None,
                implementation,
                extra,
            )
            updates.append(UpdatedTable(stack, new_stack))
            states.append(new_state)
        return jax.tree.unflatten(jax.tree.structure(params), updates), FusedState(
            state.step + enabled, state.seed, tuple(states)
        )

    return _Fused(init, update)


def labels(tree: Any) -> Any:
    """The label function for `optax.partition`: "sparse" for tables and their gradients, else "dense"."""

    def is_sparse(x: Any) -> bool:
        return isinstance(x, Tables | gradient.SparseGrad | HoldsStack)

    return jax.tree.map(lambda x: "sparse" if is_sparse(x) else "dense", tree, is_leaf=is_sparse)


def optimizer(
    sparse: optax.GradientTransformation,
    dense: optax.GradientTransformation | None = None,
    *,
    stochastic_rounding: bool = True,
    seed: int = 0,
    implementation: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """One transform for a whole model: `fused(sparse)` for its tables and `dense` for the rest.

    Short for `optax.partition({"sparse": fused(sparse), "dense": dense}, labels)`. Without `dense`, the
    rest is trained by `sparse` too, in the ordinary way. The keywords go to `fused`.
    """
    tables = fused(sparse, stochastic_rounding=stochastic_rounding, seed=seed, implementation=implementation)
    both = optax.partition({"sparse": tables, "dense": sparse if dense is None else dense}, labels)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        # NNX strips the markers off a dense gradient, which would reach `dense` with no state to match.
        if state.inner_states["sparse"].inner_state.inner and "sparse" not in jax.tree.leaves(labels(grads)):
            _refuse_dense_gradient()
        return both.update(grads, state, params, **extra)

    return optax.GradientTransformationExtraArgs(both.init, update)


def _refuse_dense_gradient() -> NoReturn:
    raise TypeError(
        "jaxembed.fused got a dense gradient. Differentiate with jaxembed.value_and_grad (for NNX, "
        f"jaxembed.nnx.value_and_grad), and {_ONLY_TABLES}."
    )


def _pair_up(grads: Any, params: Any, implementation: str | None) -> list[tuple[jax.Array, RowGradient]]:
    """Each stack of `params` with its gradient."""
    if params is None:
        raise ValueError("jaxembed.fused needs the parameters: call tx.update(grads, state, params).")
    tree: Any
    leaves, tree = jax.tree.flatten(grads, is_leaf=gradient.is_sparse_grad)
    if not all(map(gradient.is_sparse_grad, leaves)):
        _refuse_dense_gradient()
    pairs: list[tuple[jax.Array, RowGradient]] = []
    for leaf, tables in zip(leaves, tree.flatten_up_to(params), strict=True):
        gradient.check_belongs(leaf, tables)
        pairs += zip(jax.tree.leaves(tables), gradient.row_gradients(leaf, implementation), strict=True)
    return pairs


def _check_rows_are_independent(
    tx: optax.GradientTransformationExtraArgs, dim: int, extra: dict[str, Any]
) -> None:
    rows = jax.ShapeDtypeStruct((program.PROBE_ROWS, dim), jnp.float32)
    jaxpr = jax.make_jaxpr(lambda g, w: tx.update(g, tx.init(w), w, **extra))(rows, rows)
    if mixing := next(program.mixing_primitives(jaxpr), None):
        raise ValueError(
            f"jaxembed.fused cannot run this transform, because it mixes rows (through `{mixing}`), as LAMB, "
            "LARS, Adafactor and norm clipping do. Use a transform that treats each row alone; to clip, put "
            "jaxembed.optim.clip_by_global_norm before the optimizer."
        )


def _update_stack(
    tx: optax.GradientTransformationExtraArgs,
    stack: jax.Array,
    state: Any,
    rows: RowGradient,
    enabled: jax.Array,
    seed: jax.Array | None,
    implementation: str | None,
    extra: dict[str, Any],
) -> tuple[jax.Array, Any]:
    """The new stack and state. State with a row per table row is updated sparsely; the rest is shared."""
    dim = stack.shape[1]
    _check_rows_are_independent(tx, dim, extra)
    leaves, tree = jax.tree.flatten(state)
    probed = jax.tree.leaves(
        jax.eval_shape(tx.init, jax.ShapeDtypeStruct((program.PROBE_ROWS, dim), jnp.float32))
    )
    by_row = [at for at, x in enumerate(probed) if x.shape[:1] == (program.PROBE_ROWS,)]
    if len(probed) != len(leaves) or any(
        leaves[at].shape != (len(stack), *probed[at].shape[1:]) for at in by_row
    ):
        raise ValueError(
            f"`state` does not fit a table of shape {stack.shape}; make it with tx.init(params)."
        )

    def step(g: jax.Array, w: jax.Array, *row_state: jax.Array) -> tuple[jax.Array, list[Any]]:
        replaced = dict(zip(by_row, row_state, strict=True))
        change, new = tx.update(
            g, jax.tree.unflatten(tree, [replaced.get(at, x) for at, x in enumerate(leaves)]), w, **extra
        )
        return (w + change).astype(jnp.float32), jax.tree.leaves(new)

    def rule(*inputs: jax.Array) -> list[jax.Array]:
        w, new = step(*inputs)
        return [w, *(new[at] for at in by_row)]

    arrays = [stack, *(leaves[at] for at in by_row)]
    new_stack, *new_by_row = apply_rule(rows, rule, arrays, seed=seed, implementation=implementation)
    # Shared state cannot depend on the rows, so a blank row advances it.
    blank = jnp.zeros((1, dim), jnp.float32)
    _, shared = step(blank, blank, *(jnp.zeros((1, *x.shape[1:]), x.dtype) for x in arrays[1:]))
    updated = dict(zip(by_row, new_by_row, strict=True))
    return new_stack, jax.tree.unflatten(
        tree,
        [
            updated[at] if at in updated else jnp.where(enabled, shared[at], old)
            for at, old in enumerate(leaves)
        ],
    )
