"""The lookups."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxembed import implementations
from jaxembed.jagged import Jagged, KeyedJagged
from jaxembed.packing import Capacity, float_dtype
from jaxembed.tables.bad_ids import Policy, report_bad_ids
from jaxembed.tables.decay import PendingDecay, with_decay
from jaxembed.tables.derivatives import read
from jaxembed.tables.matching import Ids
from jaxembed.tables.pruning import as_stored
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.request import Request, make_request, make_variable_request
from jaxembed.tables.sharding import routing
from jaxembed.tables.sharding.layout import ShardedLayout
from jaxembed.tables.storage import Tables


def lookup(
    tables: Tables | QuantizedTables,
    ids: Ids,
    weights: Any = None,
    *,
    features: Iterable[str] | None = None,
    output_dtype: Any = jnp.float32,
    bad_ids: Policy = "skip",
    decay: PendingDecay | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Pools the rows of each bag, for all features at once.

    Sums are taken in float32, and an empty bag gives zeros. Differentiable in the tables and the weights.

    Args:
      tables: the tables, with their features. Quantized ones are decoded as they are read.
      ids: a `KeyedJagged`, in which each feature reads its key (other keys are ignored); one key of it,
        as `ids[key]`; or a `Jagged` of `features * batch` bags, all of the first feature's bags first, as
        in FBGEMM. For sharded tables, it may also come from `ShardingPlan.split`.
      weights: one factor per id: an array shaped like `ids.values`, or packed like `ids`.
      features: the names of the features to look up, in output order. By default all, or for
        `ids[key]`, those that read the key.
      output_dtype: float32, bfloat16 or float16.
      bad_ids: an id that is negative or past its table adds nothing and trains nothing, but counts in
        its bag's divisor. "skip" says nothing; "warn" and "error" name the feature and the count, at
        the price of a call to the host.
      decay: from `jaxembed.optim.pending_decay`, for tables trained with lazy weight decay.
      implementation: "xla", "triton" or "pallas"; None picks the fastest that can run.

    Returns:
      `[batch, sum of the features' dims]`, the features side by side.

    >>> tables = Tables.from_arrays({"item": jnp.array([[1.0], [5.0], [9.0]])})
    >>> lookup(tables, Jagged.from_lists([[0, 1], [], [2]])).ravel()
    Array([6., 0., 9.], dtype=float32)
    """
    request = _make_request(tables, ids, weights, features, pooled=True)
    return _run(tables, request, output_dtype, bad_ids, decay, implementation)


def lookup_sequence[T: (Jagged, KeyedJagged)](
    tables: Tables | QuantizedTables,
    ids: T,
    weights: Any = None,
    *,
    features: Iterable[str] | None = None,
    output_dtype: Any = jnp.float32,
    bad_ids: Policy = "skip",
    decay: PendingDecay | None = None,
    implementation: str | None = None,
) -> T:
    """Replaces each id by its row, without pooling.

    The arguments are those of `lookup`, except that for a `KeyedJagged`, `features` defaults to those
    that read its keys. Only one of them may read each key.

    Returns:
      `ids` with values `[capacity, dim]`. Where dims differ, `dim` is the largest, and narrower rows
      end in zeros. Padding, bad ids and keys left out of `features` give zeros.

    >>> tables = Tables.from_arrays({"item": jnp.array([[1.0], [5.0], [9.0]])})
    >>> lookup_sequence(tables, Jagged.from_lists([[0, 1], [], [2]])).to_lists()
    [[[1.0], [5.0]], [], [[9.0]]]
    """
    request = _make_request(tables, ids, weights, features, pooled=False)
    rows = _run(tables, request, output_dtype, bad_ids, decay, implementation)
    if isinstance(ids, KeyedJagged):
        return KeyedJagged.tree_unflatten(ids.keys, (rows, ids.offsets))
    return Jagged.tree_unflatten(None, (rows, ids.offsets))


def lookup_variable_batch(
    tables: Tables | QuantizedTables,
    ids: Jagged,
    batch_sizes: Any,
    weights: Any = None,
    *,
    capacity: Capacity = None,
    features: Iterable[str] | None = None,
    output_dtype: Any = jnp.float32,
    bad_ids: Policy = "skip",
    decay: PendingDecay | None = None,
    implementation: str | None = None,
) -> Jagged:
    """`lookup` for features that each have their own number of bags, from each of several ranks.

    Args:
      tables: as in `lookup`, as are the arguments not listed here.
      ids: the bags, ordered by feature, rank, sample. Any after the last are padding.
      batch_sizes: `[features, ranks]` integers, or `[features]` for one rank. They may be traced, so
        that one compiled step serves any sizes.
      capacity: the size of the output. Required when `batch_sizes` is traced; `offsets[-1] > capacity`
        then means that bags were left out.

    Returns:
      A `Jagged` with a row for each rank and feature, in that order, holding its `[batch size, dim]`
      block flattened. So `values` is FBGEMM's output.

    >>> tables = Tables.from_arrays({"user": jnp.array([[1.0, 2.0]]), "item": jnp.array([[5.0], [9.0]])})
    >>> lookup_variable_batch(tables, Jagged.from_lists([[0], [0], [1], [0, 1]]), [1, 3]).to_lists()
    [[1.0, 2.0], [5.0, 9.0, 14.0]]
    """
    request, blocks, size = make_variable_request(tables, ids, batch_sizes, weights, features, capacity)
    output = _run(tables, request, output_dtype, bad_ids, decay, implementation)
    return Jagged.tree_unflatten(None, (output.ravel()[:size], blocks))


def _make_request(tables: Any, ids: Ids, weights: Any, features: Any, pooled: bool) -> Request:
    make = routing.home_request if routing.is_sharded(tables) else make_request
    return make(tables, ids, weights, features, pooled)


def _run(
    tables: Tables | QuantizedTables,
    request: Request,
    output_dtype: Any,
    bad_ids: Policy,
    decay: Any,
    implementation: str | None,
) -> jax.Array:
    implementations.check_name(implementation)
    dtype = float_dtype("output_dtype", output_dtype)
    if isinstance(layout := tables.layout, ShardedLayout):

        def read_bank(sent: Request) -> jax.Array:
            stacks = [tables.stacks[at] for at in layout.banks[sent.spread]]
            return read(stacks, with_decay(sent, layout, decay, implementation), jnp.float32, implementation)

        request = report_bad_ids(request, bad_ids, layout, layout.plan.mesh)
        return routing.round_trip(layout, request, read_bank, dtype, implementation)
    request = with_decay(report_bad_ids(request, bad_ids, layout), layout, decay, implementation)
    if isinstance(tables, QuantizedTables):
        request = as_stored(request, tables)
    return read(tables.stacks, request, dtype, implementation)
