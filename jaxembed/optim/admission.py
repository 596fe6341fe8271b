"""Refuses Optax transforms whose meaning would change if they ran on only the rows that a batch touched."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxembed.backends import optimizer_ir
from jaxembed.optim import dataflow
from jaxembed.optim.counters import refresh_largest_count
from jaxembed.optim.state import leaf_names

type Rule = optax.GradientTransformationExtraArgs

_CANNOT = "jaxembed.fused cannot run this transform, because"
_PER_TABLE = "give tables different rules with jaxembed.optim.per_table"


class _Traced(NamedTuple):
    """A rule's jaxprs, for rows of one type."""

    init: Any
    update: Any  # maps `(gradient, weights, *state)` to `(update, *state)`
    state: Any  # the types that `update` was given

    def outline(self) -> list[Any]:
        return [dataflow.outline(self.init), dataflow.outline(self.update)]


def check_rule(tx: Rule, dim: int, extra: dict[str, Any]) -> None:
    """Raises ValueError if `fused` cannot run the rule, or TypeError if it needs arguments not in `extra`."""
    rows = optimizer_ir.probe(dim)
    try:
        whole = _trace(tx, rows, extra)
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"jaxembed.fused cannot run this transform on one [rows, dim] array: {error!r:.300}. If it has a "
            f"mask or labels, {_PER_TABLE}. If it needs more arguments, pass them to `update`."
        ) from error
    both = whole.update, whole.init
    if mixing := next((name for x in both for name in optimizer_ir.mixing_primitives(x)), None):
        raise ValueError(
            f"{_CANNOT} it mixes rows (through `{mixing}`), as Optax's LAMB, LARS, Adafactor and norm "
            "clipping do. Use one that treats rows alone, such as jaxembed.optim.lamb; to clip, put "
            "jaxembed.optim.clip_by_global_norm before the optimizer."
        )
    few = jax.ShapeDtypeStruct((3, dim), rows.dtype)
    if any(map(_reads_row_index, both)) or whole.outline() != _trace(tx, few, extra).outline():
        raise ValueError(
            f"{_CANNOT} it reads the number of rows or a row's position, and it is given only the rows "
            f"that a batch touched. Write a table's size into the rule as a constant, and {_PER_TABLE}."
        )
    is_wide = not any(optimizer_ir.is_narrow(x.dtype) for x in jax.tree.leaves(whole.state))
    step = whole.update if is_wide else _trace_step(tx, dim, extra)
    if dataflow.accumulates_over_steps(step):
        raise ValueError(
            f"{_CANNOT} it keeps gradients for every nth step, as optax.MultiSteps and optax.apply_every do, "
            "and would lose the rows that the nth batch does not touch. Accumulate before the optimizer, "
            "with jaxembed.optim.MultiSteps or jaxembed.optim.accumulate."
        )
    if narrow := [x for x in step.consts if jnp.ndim(x) == 0 and optimizer_ir.is_narrow(jax.typeof(x).dtype)]:
        raise ValueError(
            f"{_CANNOT} it has a {jax.typeof(narrow[0]).dtype} hyperparameter, in which 0.999 or 1e-8 is "
            "lost. optax.inject_hyperparams rounds them to the dtype of 16-bit tables: put it inside the "
            "optimizer, or pass it hyperparam_dtype=jnp.float32."
        )
    if not is_wide:
        check_float16_state(tx, dim, extra)


def check_float16_state(tx: Rule, dim: int, extra: dict[str, Any]) -> None:
    """Raises if the update divides by float16 state that holds gradient squares or magnitudes.

    float16 rounds the square of a gradient below 2e-4 to 0, which would make the step far too large.
    """
    state = jax.eval_shape(tx.init, optimizer_ir.probe(dim))
    is_float16 = [x.dtype == jnp.float16 for x in jax.tree.leaves(state)]
    if not any(is_float16):
        return
    divides = dataflow.divides_by_magnitudes(_trace_step(tx, dim, extra))
    if lost := [
        name for name, *both in zip(leaf_names(state), is_float16, divides, strict=True) if all(both)
    ]:
        raise ValueError(
            f"The rule keeps {lost} in float16, which rounds that state to 0 for small gradients, and then "
            "divides by it. Use dtype=jnp.bfloat16, which takes as little memory, or leave that state out of "
            "`fields`."
        )


def check_ignores_names(tx: Rule, dim: int, paths: Iterable[Sequence[str]], extra: dict[str, Any]) -> None:
    """Raises if the rule behaves differently for a parameter at one of `paths`, as a mask by name does."""
    if not _reads_names(tx, dim, extra):
        return
    rows = optimizer_ir.probe(dim)
    unnamed = _trace(tx, rows, extra).outline()
    for path in paths:
        named: Any = rows
        for name in reversed(path):
            named = {name: named}
        if _trace(tx, named, extra).outline() != unnamed:
            raise ValueError(
                f"{_CANNOT} it chooses by the parameter's name, such as {'/'.join(path)!r}, and a rule sees "
                f"rows without names. Leave out the mask or the labels, and {_PER_TABLE}."
            )


def _trace(tx: Rule, rows: Any, extra: dict[str, Any]) -> _Traced:
    init, state = jax.make_jaxpr(tx.init, return_shape=True)(rows)
    state = jax.eval_shape(refresh_largest_count, state)
    return _Traced(init, _trace_update(tx, rows, state, extra), state)


def _trace_step(tx: Rule, dim: int, extra: dict[str, Any]) -> Any:
    """Returns the jaxpr of `update`, with 16-bit state widened."""
    rows = optimizer_ir.probe(dim)
    state = jax.eval_shape(lambda w: refresh_largest_count(tx.init(w)), rows)
    wide = jax.tree.map(lambda x: x.update(dtype=optimizer_ir.widened(x.dtype)), state)
    return _trace_update(tx, rows, wide, extra)


def _trace_update(tx: Rule, rows: Any, state: Any, extra: dict[str, Any]) -> Any:
    return jax.make_jaxpr(lambda g, w, s: tx.update(g, s, w, **extra))(rows, rows, state)


def _reads_row_index(jaxpr: Any) -> bool:
    return any(
        each.primitive.name == "iota"
        and each.params["shape"][each.params["dimension"]] == optimizer_ir.PROBE_ROWS
        for each in dataflow.equations(jaxpr)
    )


@jax.tree_util.register_pytree_with_keys_class
class _Watched:
    """A pytree with one leaf, which records whether it is ever flattened with key paths."""

    def __init__(self, leaf: Any, asked: list[bool]) -> None:
        self.leaf, self.asked = leaf, asked

    def tree_flatten(self) -> tuple[Any, list[bool]]:
        return (self.leaf,), self.asked

    def tree_flatten_with_keys(self) -> tuple[Any, list[bool]]:
        self.asked.append(True)
        return ((jax.tree_util.DictKey("rows"), self.leaf),), self.asked

    @classmethod
    def tree_unflatten(cls, asked: list[bool], leaves: Sequence[Any]) -> "_Watched":
        return cls(leaves[0], asked)


def _reads_names(tx: Rule, dim: int, extra: dict[str, Any]) -> bool:
    """Returns whether the rule reads parameter names. If not, it need not be traced once for each table."""
    asked: list[bool] = []

    def run(rows: jax.Array) -> None:
        tree: Any = _Watched(rows, asked)
        with jax.disable_jit():  # `jit` asks for its arguments' names
            tx.update(tree, refresh_largest_count(tx.init(tree)), tree, **extra)

    # A rule that accepts only a single array fails on a pytree, and cannot read names.
    with contextlib.suppress(AttributeError, TypeError):
        jax.eval_shape(run, optimizer_ir.probe(dim))
    return bool(asked)
