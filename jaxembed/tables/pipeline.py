"""The stages that every lookup goes through, whatever the tables' placement, id map and row format.

1. `request` matches the batch's keys to features, and `screening` checks its ids on the device.
2. The id map turns ids into stored rows.
3. The router takes the request to the devices that hold those rows, and brings the results back.
4. There, `derivatives.read` reads and pools the rows, decoding them if they are quantized.
"""

import dataclasses
from typing import Any

import jax

from jaxembed.backends.descriptors import UNREAD
from jaxembed.data import meshes
from jaxembed.data.keys import narrowed
from jaxembed.data.validation import float_dtype
from jaxembed.tables import derivatives, max_pooling
from jaxembed.tables.base import TableSet, check_tables
from jaxembed.tables.decay import with_decay
from jaxembed.tables.gradient_log import unless_altered, unwrapped
from jaxembed.tables.layout import Layout
from jaxembed.tables.lookup_gradients import LookupGradient, lookup_gradient
from jaxembed.tables.reporting import report_faults
from jaxembed.tables.request import Options, Request, make_request
from jaxembed.tables.support import refuse


def prepare(
    tables: TableSet, options: Options, ids: Any, weights: Any, batch_sizes: Any = None, faults: Any = None
) -> Request:
    """Runs stages 1 and 2, and returns the sender's request with its ids mapped to stored rows.

    `faults` are any that the caller has found in the lookup's other arguments.
    """
    check_tables(tables)
    layout, names = tables.layout, options.features
    if getattr(getattr(ids, "offsets", None), "ndim", 0) == 1:  # a split batch stays on its devices
        ids, weights = meshes.gathered((ids, weights))
    options = options._replace(features=names if names is None or isinstance(names, str) else tuple(names))
    if (of_map := layout.id_map.faults(layout, unwrapped(tables.stacks), ids)) is not None:
        faults = of_map if faults is None else faults | of_map
    given = narrowed(ids, as_keys=bool(layout.managed))
    request = layout.router.make_request(make_request, layout, options, given, weights, batch_sizes, faults)
    mapped = layout.id_map.apply(request, tables, ids, options.checks.implementation)
    request = report_faults(request, options.checks.bad_ids, layout)
    features = tuple(
        UNREAD if spec is None else feature._replace(rows=layout.positions[spec.table][0].rows)
        for feature, spec in zip(request.plan.features, request.inputs, strict=True)
    )
    plan = dataclasses.replace(request.plan, features=features)
    divisors = unless_altered(tables.stacks, request.divisors)
    return dataclasses.replace(request, ids=mapped.ids, keys=mapped.keys, plan=plan, divisors=divisors)


def read(tables: TableSet, request: Request, dtype: Any, decay: Any, implementation: str | None) -> jax.Array:
    """Runs stages 3 and 4 on a request from `prepare`, and returns the lookup's output."""
    layout, dtype = tables.layout, float_dtype("output_dtype", dtype)
    if request.in_maximum is not None:
        return max_pooling.read(request, lambda x, y: read(tables, x, y, decay, implementation), dtype)

    def read_locally(request: Request, dtype: Any) -> jax.Array:
        stacks = [tables.stacks[at] for at in layout.sharding_groups[request.placement]]
        return derivatives.read(
            stacks, with_decay(request, layout, decay, implementation), dtype, implementation
        )

    output = layout.router.read(layout, request, read_locally, dtype, implementation)
    # For sharded tables, each owner logs its own part of the gradient. The sender's request is logged too,
    # because only it has the ids in their original order, which `autodiff.occurrences` needs.
    is_local = request.placement in layout.sharding_groups
    return output if is_local else derivatives.log_gradient(tables.stacks, request, output)


def gradients(
    layout: Layout, request: Request, cotangent: jax.Array, implementation: str | None
) -> list[LookupGradient]:
    """Returns what the backward pass of `read` would log, given the gradient of its output.

    Like a log, the arguments may have leading axes.
    """
    if request.in_maximum is not None:
        refuse("max pooling from a cotangent", "Differentiate the lookup with jaxembed.value_and_grad.")
    if request.ids.ndim > 1 + request.is_split:
        return jax.vmap(lambda x, y: gradients(layout, x, y, implementation))(request, cotangent)
    cotangent = meshes.gathered(cotangent) if request.placement in layout.sharding_groups else cotangent
    routed = layout.router.route_gradient(layout, request, cotangent, implementation)
    return [lookup_gradient(*x) for x in (*routed, (cotangent, request))]
