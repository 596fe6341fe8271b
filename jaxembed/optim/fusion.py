"""Runs an Optax transform on just the rows that a batch touched, in place."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import optax

from jaxembed.autodiff import gradient
from jaxembed.backends import registry
from jaxembed.backends.arithmetic.rounding import scramble
from jaxembed.data.validation import whole_number
from jaxembed.ops.update import RowUpdate
from jaxembed.optim import admission, lifting
from jaxembed.optim.assignment import (
    AlreadyFused,
    PerTable,
    as_per_table,
    check_is_rule,
    with_standard_promotion,
)
from jaxembed.optim.counters import refresh_largest_count
from jaxembed.optim.new_rows import admit_keys
from jaxembed.optim.state import FusedState, Group
from jaxembed.tables.guards import HintInRepr
from jaxembed.tables.placement import Placement
from jaxembed.tables.search import check_trainable, find_key_maps, find_stacks, path_name
from jaxembed.tables.storage import HoldsStack, Tables
from jaxembed.tables.support import check_rules

_LEAVE_OUT = "keep it out of the optimizer's parameters, or train the Tables that it was made from"
_ONLY_TABLES = "send only tables to it, as jaxembed.optimizer(sparse=..., dense=...) does"


class UpdatedTable(metaclass=HintInRepr):
    """Stands in for a stack's update. It holds the updated stack, which `optax.apply_updates` just returns.

    It is neither an array nor a pytree, so that no later transform can change it by mistake.
    """

    hint: ClassVar[str] = (
        "jaxembed.fused has already applied this update, so it must go straight to optax.apply_updates, "
        "in the same jit: move later transforms inside fused, and use jaxembed.optim.apply_if_finite"
    )

    def __init__(self, old: jax.Array, new: jax.Array) -> None:
        self._old, self._new = old, new

    def __radd__(self, stack: Any) -> jax.Array:
        if stack is not self._old:
            raise ValueError(
                "optax.apply_updates got other tables than tx.update did; pass both the same `params`. If a "
                f"later transform added to the update: {self.hint}."
            )
        return self._new

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self.hint}.")

    __add__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __pow__ = __neg__ = _refuse
    __abs__ = __array__ = __getitem__ = astype = conj = sum = mean = min = max = ravel = _refuse
    dtype = shape = ndim = size = real = imag = property(_refuse)
    __array_ufunc__ = None

    def __repr__(self) -> str:
        return f"UpdatedTable({self.hint})"


def fused(
    tx: optax.GradientTransformation | PerTable,
    *,
    stochastic_rounding: bool = True,
    seed: int = 0,
    implementation: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Turns a transform into one that takes a `SparseGrad` and updates the touched rows in place.

    Each row that occurs in the batch is updated once, with the sum of its gradients. Other rows and
    their state are unchanged. It must come last in a chain, and the step must donate the parameters
    and the state, or XLA copies them. A step with a faulty batch or a NaN loss is skipped.

    Args:
      tx: any transform that treats rows independently, such as those in `jaxembed.optim`,
        `optax.adam` or `optax.lion`. It sees one float32 `[rows, dim]` array at a time. One that mixes
        rows, reads their number, masks by name or accumulates over steps is refused. For a rule per table,
        pass `jaxembed.optim.per_table(...)`.
      stochastic_rounding: whether to round stochastically into 16-bit tables and state, so that
        updates too small for them still count on average.
      seed: for stochastic rounding.
      implementation: "xla", "triton", "pallas" or "numba"; None picks the fastest that can run.
    """
    registry.check_name(implementation)
    seed = whole_number("seed", seed, 0) % 2**32
    assignment = as_per_table("tx", tx)
    rules = [with_standard_promotion(rule) for rule in assignment.rules]

    @functools.cache  # so that `update` does not repeat the checks that passed in `init`
    def check(rule: int, dim: int) -> None:
        admission.check_rule(rules[rule], dim, {})

    def init(params: Any) -> FusedState:
        groups = _make_groups(params, assignment, rules, check)
        with contextlib.suppress(TypeError):
            _check_names(groups, rules, params, {})

        @jax.jit  # so that no slice or float32 copy of a table is made
        def init_groups(stacks: list[jax.Array]) -> tuple[Any, ...]:
            states = tuple(lifting.init_group(rules[g.rule], g, stacks[g.leaf]) for g in groups)
            return jnp.zeros((), jnp.int32), jnp.array(seed, jnp.uint32), states

        stacks = jax.tree.leaves(params)
        step, rounding_seed, states = init_groups(stacks)
        return FusedState(step, rounding_seed, states, groups, len(stacks))

    def update(grads: Any, state: FusedState, params: Any = None, **extra: Any) -> tuple[Any, FusedState]:
        sparse, new_stacks, enabled = _sparse_gradients(grads, params)
        _check_state(state, sparse, len(new_stacks), rules)
        for rule, dim in dict.fromkeys((group.rule, group.span.dim) for group in state.groups):
            if extra:
                admission.check_rule(rules[rule], dim, extra)
            else:
                check(rule, dim)
        if extra:
            _check_names(state.groups, rules, params, extra)
        for first in [at for at, x in sparse.items() if gradient.begins_managed_tables(x)]:
            sparse, new_stacks, state = admit_keys(first, sparse, new_stacks, state, rules, implementation)
        leaves = [first + at for first, x in sparse.items() for at in range(gradient.stacks_covered(x))]
        found = gradient.row_gradients(list(sparse.values()), implementation)
        gradients = {leaf: rows for leaf, (_, rows) in zip(leaves, found, strict=True)}
        sharers = collections.Counter(group.span.owner for group in state.groups)
        by_placement, shared = collections.defaultdict[Placement, dict[int, RowUpdate]](dict), []
        seeds = scramble(scramble(state.rounding_seed) + jnp.arange(len(state.groups), dtype=jnp.uint32))
        seeds = scramble(seeds + state.step.astype(jnp.uint32))
        for at, (group, ready, noise) in enumerate(zip(state.groups, _prepare(state), seeds, strict=True)):
            span = group.span
            by_placement[span.placement][at], advanced = lifting.plan_update(
                rules[group.rule],
                group,
                new_stacks[group.leaf],
                ready,
                gradients[group.leaf].of_rows(span.first_row, span.local_rows, sharers[span.owner]),
                noise if stochastic_rounding else None,
                extra,
            )
            shared.append(advanced)
        by_row = dict[int, list[jax.Array]]()
        for placement, planned in by_placement.items():
            own = {x.stack: new_stacks[x.stack] for x in planned.values()}
            own, new = placement.apply_updates(own, list(planned.values()), implementation)
            new_stacks = [own.get(at, x) for at, x in enumerate(new_stacks)]
            by_row |= zip(planned, new, strict=True)
        states = [
            _next_state(enabled, group, by_row[at], shared[at], state.inner[at])
            for at, group in enumerate(state.groups)
        ]
        stacks = jax.tree.leaves(params)
        updates = jax.tree.unflatten(jax.tree.structure(params), list(map(UpdatedTable, stacks, new_stacks)))
        return updates, dataclasses.replace(
            state, step=state.step + enabled.astype(jnp.int32), inner=tuple(states)
        )

    return AlreadyFused(init, update)


def labels(tree: Any) -> Any:
    """Labels a tree for `optax.partition`: "sparse" for tables and their gradients, and otherwise "dense"."""

    def is_sparse(x: Any) -> bool:
        return isinstance(x, Tables | gradient.SparseGrad | HoldsStack)

    check_trainable("params", tree, _LEAVE_OUT)
    return jax.tree.map(lambda x: "sparse" if is_sparse(x) else "dense", tree, is_leaf=is_sparse)


def optimizer(
    sparse: optax.GradientTransformation | PerTable,
    dense: optax.GradientTransformation | None = None,
    *,
    stochastic_rounding: bool = True,
    seed: int = 0,
    implementation: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Returns one transform for a whole model: `fused(sparse)` for its tables and `dense` for the rest.

    It is `optax.partition({"sparse": fused(sparse), "dense": dense}, labels)`, except that when `fused` skips
    a step, the dense parameters and their state are left unchanged too. `dense` can be omitted if there are
    no dense parameters. The keyword arguments go to `fused`.
    """
    rules = as_per_table("sparse", sparse)
    tables = fused(rules, stochastic_rounding=stochastic_rounding, seed=seed, implementation=implementation)
    if dense is None:
        dense = optax.GradientTransformation(_nothing_dense, optax.identity().update)
    check_is_rule("dense", dense)
    both = optax.partition({"sparse": tables, "dense": with_standard_promotion(dense)}, labels)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if state.inner_states["sparse"].inner_state.stacks:
            check_not_dense(grads)
        updates, new = both.update(grads, state, params, **extra)
        # A skipped step's dense gradient is NaN, and would spoil every later step.
        taken = new.inner_states["sparse"].inner_state.step != state.inner_states["sparse"].inner_state.step
        if state.inner_states["sparse"].inner_state.stacks:
            taken &= _may_be_sound(grads)
        return unless_skipped(taken, updates, new, state)

    return AlreadyFused(both.init, update)


def _may_be_sound(grads: Any) -> jax.Array:
    """Returns False for a NaN dense gradient, if `optax.freeze` has erased the tables' record of faults.

    Otherwise XLA sees that the result is True, and does not read the dense gradients.
    """
    leaves = jax.tree.leaves(grads, is_leaf=gradient.is_sparse_grad)
    intact = (gradient.is_intact(x) for x in leaves if gradient.is_sparse_grad(x))
    has_nan = (jnp.isnan(x).any() for x in leaves if not gradient.is_sparse_grad(x))
    no = jnp.array(False)
    return functools.reduce(jnp.logical_or, intact, no) | ~functools.reduce(jnp.logical_or, has_nan, no)


def unless_skipped(taken: jax.Array, updates: Any, new_state: Any, old_state: Any) -> tuple[Any, Any]:
    """Returns `updates` and `new_state` if the step is `taken`, and otherwise zero updates and `old_state`.

    Table updates, sparse gradients and fused state pass through, because a `cond` would copy the tables. A
    skipped step leaves them unchanged by touching no rows.
    """

    def is_sparse(x: Any) -> bool:
        return isinstance(x, UpdatedTable | gradient.SparseGrad | FusedState)

    def choose(new: Any, old: Any = 0) -> Any:
        with jax.numpy_dtype_promotion("standard"):  # a transform's first step may widen its state
            return new if is_sparse(new) else jnp.where(taken, new, old)

    return (
        jax.tree.map(choose, updates, is_leaf=is_sparse),
        jax.tree.map(choose, new_state, old_state, is_leaf=is_sparse),
    )


def check_not_dense(grads: Any) -> None:
    """Raises unless `grads` has a `SparseGrad`. NNX strips the table markers from a dense gradient."""
    if not any(map(gradient.is_sparse_grad, jax.tree.leaves(grads, is_leaf=gradient.is_sparse_grad))):
        _refuse_dense_gradient()


def _refuse_dense_gradient() -> NoReturn:
    raise TypeError(
        "jaxembed.fused got a dense gradient. Differentiate with jaxembed.value_and_grad (for NNX, "
        "jaxembed.nnx.value_and_grad), in place of jax.grad, equinox.filter_value_and_grad or "
        f"DynamicScale.value_and_grad, and {_ONLY_TABLES}. To accumulate gradients, use "
        "jaxembed.optim.MultiSteps in place of optax.MultiSteps."
    )


def _nothing_dense(params: Any) -> optax.EmptyState:
    if jax.tree.leaves(params):
        raise ValueError("`params` has dense parameters; pass `dense`, such as dense=optax.adam(1e-3).")
    return optax.EmptyState()


def _make_groups(
    params: Any, assignment: PerTable, rules: list[Any], check: Callable[[int, int], None]
) -> tuple[Group, ...]:
    check_trainable("params", params, _LEAVE_OUT)
    stacks = find_stacks(params)
    known = {x.leaf for x in stacks} | {at for x in find_key_maps(params) for at in x.leaves}
    for at, leaf in enumerate(jax.tree.leaves(params)):
        if at not in known:
            raise ValueError(f"jaxembed.fused got a parameter of shape {jnp.shape(leaf)}; {_ONLY_TABLES}.")
    rule_of = assignment.indices(table.name for _, span in stacks for table in span.tables)
    for _, span in stacks:
        check_rules(span, rule_of)

    @functools.cache
    def describe(rule: int, dim: int) -> tuple[tuple[str, ...], tuple[int, ...]]:
        # A rule that needs extra arguments raises TypeError here, and is checked in `update` instead.
        with contextlib.suppress(TypeError):
            check(rule, dim)
        return lifting.describe_state(rules[rule], dim)

    return tuple(
        Group(dataclasses.replace(span, tables=tuple(tables)), leaf, rule, *describe(rule, span.dim))
        for leaf, span in stacks
        for rule, tables in itertools.groupby(span.tables, lambda table: rule_of[table.name])
        if rule is not None
    )


def _check_names(groups: tuple[Group, ...], rules: list[Any], params: Any, extra: dict[str, Any]) -> None:
    """Raises if a rule depends on parameter names. Tries each table's path in `params`, with its name."""
    stacks = [path_name(path).split("/") for path, _ in jax.tree.leaves_with_path(params)]
    paths: dict[tuple[int, int], list[tuple[str, ...]]] = collections.defaultdict(list)
    for group in groups:
        paths[group.rule, group.span.dim] += [
            (*stacks[group.leaf], table.name) for table in group.span.tables
        ]
    for (rule, dim), own in paths.items():
        admission.check_ignores_names(rules[rule], dim, own, extra)


def _sparse_gradients(
    grads: Any, params: Any
) -> tuple[dict[int, gradient.SparseGrad], list[jax.Array], jax.Array]:
    """Returns each gradient by the index of its first leaf, the leaves, and whether to take the step."""
    if params is None:
        raise ValueError("jaxembed.fused needs the parameters: call tx.update(grads, state, params).")
    tree: Any
    leaves, tree = jax.tree.flatten(grads, is_leaf=gradient.is_sparse_grad)
    if not all(map(gradient.is_sparse_grad, leaves)):
        _refuse_dense_gradient()
    stacks, firsts = list[jax.Array](), []
    for at, tables in enumerate(tree.flatten_up_to(params)):
        gradient.check_belongs(leaves[at], tables)
        leaves[at], own = gradient.unless_stale(leaves[at], jax.tree.leaves(tables))
        firsts.append(len(stacks))
        stacks += own
    leaves, enabled = gradient.all_or_none(leaves)
    return dict(zip(firsts, leaves, strict=True)), stacks, enabled


def _check_state(
    state: FusedState, sparse: dict[int, gradient.SparseGrad], leaves: int, rules: list[Any]
) -> None:
    spans = itertools.pairwise([*sparse, leaves])
    layouts = [gradient.layout_of(sparse[first]) for first, end in spans for _ in range(first, end)]
    fits = len(layouts) == state.stacks and all(
        layouts[group.leaf].arrangement == group.span.layout.arrangement
        and group.rule < len(rules)
        and lifting.describe_state(rules[group.rule], group.span.dim) == (group.names, group.by_row)
        for group in state.groups
    )
    if not fits:
        raise ValueError("`state` was made for other tables or rules; make it with tx.init(params).")


def _prepare(state: FusedState) -> list[Any]:
    """Returns each group's state, with `counter_adagrad`'s largest count refreshed across its tables."""
    by_rule: dict[int, dict[int, Any]] = collections.defaultdict(dict)
    for at, group in enumerate(state.groups):
        by_rule[group.rule][at] = state.inner[at]
    refreshed = {rule: refresh_largest_count(states) for rule, states in by_rule.items()}
    return [refreshed[group.rule][at] for at, group in enumerate(state.groups)]


def _next_state(
    enabled: jax.Array, group: Group, by_row: list[jax.Array], shared: list[jax.Array], old: Any
) -> Any:
    """Returns a group's next state. A skipped step does not advance shared state, such as a step count."""
    (leaves, tree), updated = jax.tree.flatten(old), dict(zip(group.by_row, by_row, strict=True))
    return jax.tree.unflatten(
        tree,
        [updated[at] if at in updated else jnp.where(enabled, shared[at], x) for at, x in enumerate(leaves)],
    )
