"""The cross-entropy of a target among a few sampled rows of a table, so that its gradient stays sparse."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp

from jaxembed.data import faults, keys, meshes, packing, validation
from jaxembed.data.jagged import Jagged
from jaxembed.data.specs import TableSpec
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.similarity import inverse_length, unit_length
from jaxembed.tables.base import check_tables
from jaxembed.tables.decay import PendingDecay
from jaxembed.tables.lookup import as_id_array, lookup_sequence
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.storage import Tables


def sampled_softmax(
    tables: Tables | QuantizedTables,
    feature: str,
    queries: Any,
    targets: Any,
    negatives: Any,
    *,
    key: jax.Array | None = None,
    temperature: Any = 1.0,
    normalize: bool = False,
    log_q: Any = None,
    decay: PendingDecay | None = None,
    implementation: str | None = None,
) -> Any:
    """The softmax cross-entropy of each query's target, among that target and some negatives.

    A logit is the dot product of a query and a row, over `temperature`. A negative that is the query's own
    target is left out, and so is the id -1. Only the rows that are read get a gradient. An array of uint32
    with a last axis of 2 means the keys that `split_keys` gives.

    Args:
      tables: as in `lookup`.
      feature: the name of a feature that reads the table of items.
      queries: floats `[batch, dim]`, or a `Jagged` with a query for each position of a sequence.
      targets: the id that each query should find, as `[batch]`, or packed like `queries`. With -1, its
        loss is 0.
      negatives: an int, to draw that many ids for each query, uniformly and with replacement; "batch", for
        the targets of all queries; or ids, as `[n]` for all queries or `[batch, n]` for each.
      key: a random key, if `negatives` is an int.
      temperature: a positive number, which may be traced.
      normalize: whether to scale the queries and the rows to unit length first, as `top_k` can.
      log_q: `[rows]`, the log of each id's probability of being a negative, which is taken off its logit.
        Without it, negatives from the batch make the model rank popular items too low.
      decay: as in `lookup`.
      implementation: as in `lookup`.

    Returns:
      Float32 losses `[batch]`, or for a `Jagged`, packed like `queries`.

    >>> tables = Tables.from_arrays({"item": jnp.array([[1.0], [1.0], [1.0]])})
    >>> losses = sampled_softmax(tables, "item", [[1.0], [1.0]], targets=[0, 1], negatives=[1, 2])
    >>> jnp.exp(losses).round().tolist()  # the second query's target is among the negatives
    [3.0, 2.0]
    """
    check_tables(tables)
    read = {x.name: x.table for x in tables.features}
    spec = tables.layout.whole[read[validation.one_of("feature", feature, read)]]
    options: dict[str, Any] = {"decay": decay, "implementation": implementation}
    if isinstance(queries, Jagged):
        fault = checks.check_jagged("queries", queries) | checks.check_jagged("targets", targets)
        fault |= checks.check_packed_alike("queries", queries, "targets", targets)
        ids = _id_words("targets.values", targets.values)
        ids = layout.where(layout.locate(targets.offsets, len(ids)).inside, ids, -1).astype(jnp.uint32)
        settings = {"key": key, "temperature": temperature, "normalize": normalize, "log_q": log_q, **options}
        losses = sampled_softmax(tables, feature, queries.values, ids, negatives, **settings)
        return layout.packed(faults.spoil(losses, fault), queries.offsets, fault)
    if jnp.ndim(temperature) or not (validation.is_traced(temperature) or temperature > 0):
        raise ValueError(f"`temperature` must be one positive number, but got {temperature!r:.80}.")
    (queries,) = checks.as_floats(queries=packing.as_array("queries", queries))
    checks.check_shape("queries", queries, "batch", spec.dim)
    targets = _id_words("targets", targets)
    checks.check_shape("targets", targets[..., 0], len(queries))

    def replicated(x: jax.Array) -> jax.Array:
        return tables.layout.router.by_row().constrain(meshes.gathered(x), is_row_aligned=False)

    queries, targets = replicated(queries), replicated(targets)  # as the rows of a sequence lookup are
    has_target = (targets != -1).any(1)
    negatives = replicated(_negatives(negatives, targets, spec, key))
    if negatives.ndim > 2:  # a query without a target reads no rows
        negatives = layout.where(has_target, negatives, -1)
    queries = layout.where(has_target, queries.astype(jnp.float32))
    queries = unit_length(queries) if validation.as_flag("normalize", normalize) else queries

    def logits(ids: jax.Array) -> jax.Array:
        rows = lookup_sequence(tables, ids.astype(jnp.uint32), features=[feature], **options)
        dots = queries @ rows.T if ids.ndim == 2 else jnp.einsum("bd,bnd->bn", queries, rows)
        if normalize:
            dots *= jnp.atleast_2d(inverse_length(jnp.square(rows).sum(-1, dtype=jnp.float32)))
        dots /= jnp.asarray(temperature, jnp.float32)
        return dots if log_q is None else dots - jnp.atleast_2d(_log_q(log_q, spec, ids)).astype(jnp.float32)

    right, wrong = logits(targets[:, None]), logits(negatives)
    by_query = negatives if negatives.ndim > 2 else negatives[None]
    is_left_out = (by_query == -1).all(-1) | (by_query == targets[:, None]).all(-1)
    all_logits = jnp.hstack([right, jnp.where(is_left_out, -jnp.inf, wrong)])
    return jnp.where(has_target, -jax.nn.log_softmax(all_logits)[:, 0], 0)


def _id_words(name: str, ids: Any) -> jax.Array:
    """Returns ids, or split keys, as int32 with a last axis of two words."""
    ids = packing.as_array(name, ids)
    checked = as_id_array(name, ids)  # which splits wide ids on the host
    return keys.words_of(checked, checked.ndim > ids.ndim or keys.ends_in_words(ids))


def _negatives(negatives: Any, targets: jax.Array, spec: TableSpec, key: Any) -> Any:
    """Returns their words, as `[n, 2]` or `[batch, n, 2]`."""
    if isinstance(negatives, str):
        validation.one_of("negatives", negatives, ["batch"])
        return targets
    if isinstance(negatives, numbers.Integral):
        count = validation.whole_number("negatives", negatives, 1)
        if spec.ids:
            raise TypeError(
                f"`negatives` is {count}, but table {spec.name!r} is managed, so its keys cannot be drawn. "
                'Pass "batch", or keys that you have drawn.'
            )
        if key is None:
            raise ValueError(
                f"`negatives` is {count}, but `key` is None; pass a new random key in each step."
            )
        negatives = jax.random.randint(
            validation.check_key(key), (len(targets), count), 0, spec.rows, jnp.int32
        )
    words = _id_words("negatives", negatives)
    checks.check_shape("negatives", words[..., 0], *[len(targets)] * (words.ndim > 2), "n")
    return words


def _log_q(log_q: Any, spec: TableSpec, ids: jax.Array) -> jax.Array:
    if spec.ids:
        raise TypeError(
            f"`log_q` has a number for each id, but table {spec.name!r} is managed; leave it out."
        )
    (log_q,) = checks.as_floats(log_q=packing.as_array("log_q", log_q))
    checks.check_shape("log_q", log_q, spec.rows)
    taken = layout.take(log_q, ids[..., 0])
    problem = (
        "`log_q` is not finite for a target or a negative; add one to every count before taking the log."
    )
    return faults.spoil(taken, faults.found(~jnp.isfinite(taken), problem))
