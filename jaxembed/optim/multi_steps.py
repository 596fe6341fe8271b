"""Gradient accumulation over successive steps."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxembed.autodiff import gradient
from jaxembed.autodiff.buffers import GradientBuffer
from jaxembed.autodiff.gradient import SparseGrad, is_sparse_grad
from jaxembed.backends.dtypes import widened
from jaxembed.data.validation import is_traced, whole_number
from jaxembed.optim.fusion import UpdatedTable, check_not_dense
from jaxembed.optim.microbatches import holds_tables
from jaxembed.optim.state import fused_states
from jaxembed.tables.search import path_name

_LIKE = "like=jax.eval_shape(jaxembed.value_and_grad(loss_fn), params, batch)[1] (for NNX, nnx.eval_shape)"


class MultiSteps:
    """`optax.MultiSteps` for sparse gradients: runs `opt` once in every k steps, on their mean gradient.

    The state is an `optax.MultiStepsState`. It holds the ids and output gradients of k batches, and the sum
    of their dense gradients. A step with a faulty batch, a NaN loss or an overflow under `dynamic_scale` does
    not count, as if it had never happened. Offloaded tables are refused.

    Args:
      opt: `jaxembed.optimizer`, alone or at the end of a chain. What else is in the chain sees the mean.
      every_k_schedule: k. It sets the size of the state, so it must be an int, and not a schedule.
      use_grad_mean: if False, `opt` gets the sum of the gradients.
      like: a gradient of the largest batch, or its shapes from `jax.eval_shape`, which sizes the state.
        Batches may have fewer samples and a smaller capacity. A larger one raises when the step is traced.
    """

    def __init__(
        self,
        opt: optax.GradientTransformation,
        every_k_schedule: int,
        use_grad_mean: bool = True,
        *,
        like: Any = None,
    ) -> None:
        if not isinstance(every_k_schedule, numbers.Number):
            raise TypeError(
                f"`every_k_schedule` must be an int, since it sets the size of the state, but got "
                f"{every_k_schedule!r:.80}. To change it, make a new MultiSteps and keep `inner_opt_state`."
            )
        self.inner_opt = optax.with_extra_args_support(opt)
        self._steps = whole_number("every_k_schedule", every_k_schedule, 1)
        self._factor = 1 / self._steps if use_grad_mean else 1.0
        leaves = jax.tree.leaves_with_path(like, is_leaf=is_sparse_grad)
        sparse = [x for _, x in leaves if is_sparse_grad(x)]
        if not sparse:
            raise TypeError(
                f"`like` must be a gradient that holds a SparseGrad, but got {like!r:.80}. The state's size "
                f"follows the batch, which `init` does not see, so pass {_LIKE}."
            )
        if any(map(gradient.is_for_cache, sparse)):
            raise TypeError(
                "MultiSteps cannot train offloaded tables, since the next load may move the rows that a "
                "gradient is for. Load the microbatches together, and use jaxembed.optim.accumulate."
            )
        self._names = [path_name(path) for path, _ in leaves]
        # For each leaf of a gradient: None if it is dense, or else the buffer that holds it and its stack.
        self._places: list[tuple[str, int | None] | None] = []
        self._buffers: dict[str, GradientBuffer] = {}
        for name, (_, leaf) in zip(self._names, leaves, strict=True):
            if is_sparse_grad(leaf) and not gradient.stack_of(leaf):  # NNX has a leaf for each stack
                buffer = GradientBuffer(leaf, self._steps)
                self._buffers[key := f"{name}/{buffer.name}"] = buffer
            self._places.append((key, gradient.stack_of(leaf)) if is_sparse_grad(leaf) else None)

    def init(self, params: Any) -> optax.MultiStepsState:
        """Returns the state, with nothing accumulated."""
        inner = self.inner_opt.init(params)
        if not any(fused_states(inner)):
            raise TypeError("`opt` must be jaxembed.optimizer(...), or a chain that ends with it.")
        leaves = [x for x in jax.tree.leaves(params, is_leaf=holds_tables) if jax.tree.leaves(x)]
        self._check_fits("params", list(map(holds_tables, leaves)))
        dense = {
            name: widened(jnp.zeros_like(*jax.tree.leaves(x))) for name, x in self._dense(leaves).items()
        }
        sparse = {key: buffer.zeros() for key, buffer in self._buffers.items()}
        mini_step, gradient_step = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        return optax.MultiStepsState(mini_step, gradient_step, inner, {"dense": dense, "sparse": sparse})

    def update(self, grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        """Adds `grads` to the state. Returns the updates of `opt` on every kth step, and otherwise none."""
        if params is None:
            raise ValueError("MultiSteps needs the parameters: call tx.update(grads, state, params).")
        check_not_dense(grads)
        tree: Any
        leaves, tree = jax.tree.flatten(grads, is_leaf=is_sparse_grad)
        self._check_fits("grads", list(map(is_sparse_grad, leaves)))
        wholes, counts = self._wholes(leaves)
        sparse = {
            key: buffer.write(state.acc_grads["sparse"][key], state.mini_step, wholes[key])
            for key, buffer in self._buffers.items()
        }
        dense = {
            name: state.acc_grads["dense"][name] + jnp.where(counts, widened(x), 0)
            for name, x in self._dense(leaves).items()
        }
        mini_step = state.mini_step + counts.astype(jnp.int32)
        is_due = mini_step >= self._steps

        def mean() -> Any:
            totals = {key: x.read(sparse[key], self._factor) for key, x in self._buffers.items()}
            means = [
                gradient.for_stack(totals[place[0]], place[1])
                if place
                else (dense[name] * self._factor).astype(leaf.dtype)
                for name, place, leaf in zip(self._names, self._places, leaves, strict=True)
            ]
            return jax.tree.unflatten(tree, means)

        is_table = [
            is_sparse_grad(x)
            for x, own in zip(leaves, tree.flatten_up_to(params), strict=True)
            for _ in jax.tree.leaves(own)
        ]
        updates, inner = _update_if(
            is_due,
            lambda inner, params: self.inner_opt.update(mean(), inner, params, **extra),
            state.inner_opt_state,
            params,
            is_table,
        )
        return updates, optax.MultiStepsState(
            jnp.where(is_due, 0, mini_step),
            jnp.where(is_due, optax.safe_increment(state.gradient_step), state.gradient_step),
            inner,
            {"dense": {name: jnp.where(is_due, 0, x) for name, x in dense.items()}, "sparse": sparse},
        )

    def has_updated(self, state: Any) -> jax.Array:
        """Returns whether `opt` has run, and nothing has been accumulated since."""
        # NNX keeps each count in a variable.
        waiting, updates = jax.tree.leaves((state.mini_step, state.gradient_step))
        return jnp.logical_and(waiting == 0, updates > 0)

    def gradient_transformation(self) -> optax.GradientTransformationExtraArgs:
        """Returns `init` and `update` as an Optax transform."""
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    def _check_fits(self, argument: str, is_table: list[bool]) -> None:
        if is_table != (wanted := [place is not None for place in self._places]):
            raise ValueError(
                f"`{argument}` has {sum(is_table)} sparse and {is_table.count(False)} dense leaves, but "
                f"`like` has {sum(wanted)} and {wanted.count(False)}, or another order. Pass {_LIKE}."
            )

    def _dense(self, leaves: list[Any]) -> dict[str, Any]:
        return {name: x for name, at, x in zip(self._names, self._places, leaves, strict=True) if not at}

    def _wholes(self, leaves: list[Any]) -> tuple[dict[str, SparseGrad], jax.Array]:
        """Returns the gradient for each buffer, and whether the step counts."""
        by_buffer: dict[str, list[SparseGrad]] = {key: [] for key in self._buffers}
        for place, leaf in zip(self._places, leaves, strict=True):
            if place:
                by_buffer[place[0]].append(leaf)
        _, enabled = gradient.all_or_none([x for own in by_buffer.values() for x in own])
        wholes = {}
        for key, own in by_buffer.items():
            wholes[key], *others = gradient.distinct(own)[0]
            if others:
                raise ValueError(
                    "MultiSteps keeps one gradient for all variables of an EmbeddingBags, but these were "
                    "changed one by one, or came from another jit. Call jaxembed.nnx.value_and_grad in the "
                    "same jit as the update, and move other transforms into `opt`."
                )
        return wholes, enabled


def _update_if(is_due: jax.Array, update: Any, state: Any, params: Any, is_table: list[bool]) -> Any:
    """Returns `update(state, params)` if it `is_due`, and otherwise updates that change nothing and `state`.

    It is a loop that runs at most once, because XLA updates a loop's arrays in place, but copies a `cond`'s.
    """
    tree: Any
    old, tree = jax.tree.flatten(params)
    dtypes = [jnp.result_type(x) for x in old]  # of the updates, which are known once `update` is traced

    def run(carry: Any) -> Any:
        # The carry has the tables themselves, and the updates of the other parameters.
        _, values, state = carry
        given = [x if own else y for x, y, own in zip(values, old, is_table, strict=True)]
        updates, new = update(state, jax.tree.unflatten(tree, given))
        updates = tree.flatten_up_to(updates)
        dtypes[:] = [x if own else y.dtype for x, y, own in zip(dtypes, updates, is_table, strict=True)]
        values = [
            x + y if own else y.astype(value.dtype)
            for x, y, value, own in zip(given, updates, values, is_table, strict=True)
        ]
        return False, values, jax.tree.map(lambda x, y: jnp.asarray(x, jax.typeof(y).dtype), new, state)

    values = [x if own else widened(jnp.zeros_like(x)) for x, own in zip(old, is_table, strict=True)]
    carry = is_due, values, state
    if is_traced(*jax.tree.leaves(carry)):
        carry = lax.while_loop(lambda x: x[0], run, carry)
    elif is_due:  # outside `jit`, a loop would be compiled on every call
        carry = run(carry)
    _, values, state = carry
    updates = [
        UpdatedTable(x, y) if own else y.astype(dtype)
        for x, y, dtype, own in zip(old, values, dtypes, is_table, strict=True)
    ]
    return jax.tree.unflatten(tree, updates), state
