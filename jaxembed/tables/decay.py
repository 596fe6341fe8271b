"""Weight decay that rows have missed since their last update, applied as a lookup reads them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.tables.layout import Layout, Span
from jaxembed.tables.request import Request


class Backlog(NamedTuple):
    """The current step and the decay settings, which determine how much weight decay a row has missed."""

    step: jax.Array
    log_kept: jax.Array  # the log of the factor that one step's decay multiplies a row by
    lower_bound: jax.Array

    def factor(self, last_step: jax.Array) -> jax.Array:
        """Returns the missed decay factor of rows last updated at `last_step`, which is 0 for never."""
        missed = jnp.where(last_step == 0, 0, self.step - last_step - 1)
        kept = jnp.exp(missed.astype(jnp.float32) * self.log_kept)
        return jnp.where(missed > 0, jnp.maximum(kept, self.lower_bound), 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PendingDecay:
    """What `jaxembed.optim.pending_decay` returns, for the `decay` argument of a lookup."""

    backlogs: tuple[Backlog, ...]
    last_steps: tuple[jax.Array, ...]
    spans: tuple[Span, ...] = dataclasses.field(metadata={"static": True})


def with_decay(request: Request, layout: Layout, decay: Any, implementation: str | None) -> Request:
    """Returns the request with per-id factors that read each row as if it had decayed on every step."""
    if decay is None:
        return request
    if not isinstance(decay, PendingDecay):
        raise TypeError(
            f"`decay` must come from jaxembed.optim.pending_decay(state), but got {type(decay).__name__}."
        )
    mine = [at for at, span in enumerate(decay.spans) if span.layout.arrangement == layout.arrangement]
    if not mine:
        raise ValueError(f"`decay` has nothing for {layout!r}; leave it out for tables with no lazy decay.")
    if len(owners := {decay.spans[at].owner for at in mine}) > 1:
        raise ValueError(
            f"`decay` is for {len(owners)} sets of tables like {layout!r}, but must be for one. Take it from "
            "the state of their optimizer, and give tables in different places different names."
        )
    stacks = layout.sharding_groups[request.placement]
    mine = [at for at in mine if decay.spans[at].stack in stacks]
    if request.is_empty or not mine:
        return request
    spans = [decay.spans[at] for at in mine]
    firsts = tuple(request.plan.first_keys[stacks.index(span.stack)] + span.first_row for span in spans)
    backlogs = request.placement.per_device([decay.backlogs[at] for at in mine])
    factors = dataclasses.replace(request, weights=None).run(
        _factors,
        [decay.last_steps[at] for at in mine],
        backlogs,
        firsts=firsts,
        implementation=implementation,
    )
    return dataclasses.replace(request, decay=lax.stop_gradient(factors))


def _factors(
    last_steps: Sequence[jax.Array],
    request: Request,
    backlogs: Sequence[Backlog],
    firsts: Sequence[int],
    implementation: str | None,
) -> jax.Array:
    keys = request.entries(implementation).keys
    factors = jnp.ones(len(keys), jnp.float32)
    for last_step, backlog, first_key in zip(last_steps, backlogs, firsts, strict=True):
        rows = keys - first_key
        factor = backlog.factor(last_step.at[rows].get(mode="clip"))
        factors = jnp.where((rows >= 0) & (rows < len(last_step)), factor, factors)
    return factors
