"""Which device holds each table, and how a lookup reaches it.

`Router` is for tables on one device, where there is nothing to route. `jaxembed.sharding` overrides it.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax

from jaxembed.data.specs import TableSpec
from jaxembed.tables.placement import ONE_DEVICE, Placement

if TYPE_CHECKING:
    from jaxembed.tables.layout import Layout
    from jaxembed.tables.request import Options, Request


class Shards(NamedTuple):
    """Describes how a table is sharded: its row `r` is on device `first_device + r // rows_each`."""

    placement: Placement
    first_device: int
    rows_each: int


@dataclasses.dataclass(frozen=True)
class Router:
    def shards(self, table: TableSpec) -> Shards:
        return Shards(ONE_DEVICE, 0, table.rows)

    def by_row(self) -> Placement:
        """Returns the placement that splits an array's rows over all of this router's devices."""
        return ONE_DEVICE

    def check_planned_for(self, layout: "Layout") -> None:
        """Raises if this router was planned for other tables or features."""

    def make_request(
        self, make: Callable[..., "Request"], layout: "Layout", options: "Options", ids: Any, *arrays: Any
    ) -> "Request":
        """Calls `make(layout, options, ids, *arrays)`; for a split batch, on each device."""
        return make(layout, options, ids, *arrays)

    def report(
        self, request: "Request", count: Callable[..., Any], check: Callable[..., Any], **static: Any
    ) -> Any:
        """Returns `check(request, count(request))`, with the counts summed over all devices."""
        return check(request, count(request), **static)

    def read(
        self,
        layout: "Layout",
        request: "Request",
        read: Callable[..., jax.Array],
        dtype: Any,
        implementation: Any,
    ) -> jax.Array:
        """Returns a lookup's output. `read(request, dtype)` answers a request on the owner of its rows."""
        return read(request, dtype)

    def route_gradient(
        self, layout: "Layout", request: "Request", cotangent: jax.Array, implementation: Any
    ) -> list[tuple[jax.Array, "Request"]]:
        """Sends the gradient of a lookup's output to the rows' owners, if those are other devices."""
        return []


class HasRouter(Protocol):
    """The part of a `ShardingPlan` that this package uses."""

    @property
    def router(self) -> Router: ...
