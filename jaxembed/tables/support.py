"""Raises for unsupported combinations of capabilities. `docs/lookups.md` lists the same combinations."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from jaxembed.backends.formats import CODE_BITS
from jaxembed.data.validation import abridge
from jaxembed.tables.layout import Layout, Span

COPY_FROM_CACHE = "make whole ones with Tables.from_arrays(cache.to_arrays(tree), tables.features)"

UNSUPPORTED: dict[str, tuple[type[Exception], str]] = {
    "training quantized": (TypeError, "A QuantizedTables cannot be trained"),
    "quantized by column": (TypeError, "Rows in int8, int4, int2 or fp8 cannot be split by column"),
    "unfused rule by column": (
        ValueError,
        "A rule that cannot be fused cannot train tables that are split by column",
    ),
    "rules of table-wise tables": (ValueError, "Table-wise tables of one dim need one rule"),
    "sharded cache": (TypeError, "Offloaded tables cannot be sharded"),
    "pruned cache": (TypeError, "Offloaded tables cannot be pruned"),
    "managed cache": (TypeError, "Managed tables cannot be offloaded"),
    "pruned with managed": (TypeError, "A set of tables with managed ids cannot be pruned"),
    "managed rows alone": (TypeError, "Managed tables cannot be converted to or from rows without keys"),
    "managed headroom": (ValueError, "A plan for managed tables cannot have a headroom"),
    "whole tables from a cache": (
        TypeError,
        "Offloaded tables cannot be read or written whole through their slots",
    ),
    "max pooling from a cotangent": (
        TypeError,
        "The gradient of max pooling cannot be made from a cotangent",
    ),
    "largest count in a cache": (
        ValueError,
        "Offloaded tables cannot give counter_adagrad the largest count of all rows",
    ),
}


def refuse(case: str, hint: str, tables: Iterable[str] = ()) -> NoReturn:
    kind, reason = UNSUPPORTED[case]
    names = list(tables)
    raise kind(f"{reason}{f' (tables: {abridge(names)})' if names else ''}. {hint}")


def check_formats(layout: Layout, formats: Mapping[str, str]) -> None:
    """Raises if a column-wise table is given a packed format: int8, int4, int2 or fp8."""
    split = (x.name for x in layout.tables if layout.router.shards(x).placement.kind == "column")
    if names := [name for name in split if formats[name] in CODE_BITS]:
        refuse("quantized by column", 'Place them by "row" or "table", or choose "float16".', names)


def check_rules(span: Span, rule_of: Mapping[str, Any]) -> None:
    """Raises if the table-wise tables of one stack have different rules.

    Such tables occupy the same row numbers on different devices, and all devices run the same update.
    """
    first, *others = (table.name for table in span.tables)
    if span.placement.kind == "table" and (odd := [x for x in others if rule_of[x] != rule_of[first]]):
        hint = 'Pass the per_table(...) to plan_sharding as `rule`, or place one by "row".'
        refuse("rules of table-wise tables", hint, [first, odd[0]])


def check_unfused_rule(span: Span, cause: str) -> None:
    """Raises if tables are split by column, given that their rule has no IR because it uses `cause`."""
    if span.placement.kind == "column":
        refuse("unfused rule by column", f'Yours uses {cause}. Place the tables by "row" or "table".')


def check_not_managed(layout: Layout, case: str, hint: str) -> None:
    if layout.managed:
        refuse(case, hint, (table.name for table in layout.managed))


def check_not_offloaded(layout: Layout, names: Iterable[str], hint: str) -> None:
    """Raises if a table is offloaded, since its array holds only the cache's slots."""
    if found := [name for name in names if name in layout.id_map.offloaded]:
        refuse("whole tables from a cache", f"Instead, {hint}.", found)
