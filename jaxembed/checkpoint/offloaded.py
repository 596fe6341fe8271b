"""Streams offloaded tables between their stores and a checkpoint, which holds them like sharded ones."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from jaxembed.checkpoint import resizing
from jaxembed.checkpoint.entries import Entry
from jaxembed.checkpoint.shards import Chunk, Stored
from jaxembed.offload.cache import TableCache, WholeTables

type Claims = dict[WholeTables, dict[str, list[Entry]]]  # the entries of each table of each cache


def claim(argument: str, entries: Sequence[Entry], cache: Any) -> Claims:
    """Finds the cache of each offloaded entry, among the caches that the user passed."""
    caches = [] if cache is None else list(cache) if isinstance(cache, list | tuple) else [cache]
    if not all(isinstance(x, TableCache) for x in caches):
        raise TypeError(f"`cache` must be a TableCache or a list of them, but got {cache!r:.80}.")
    claims: Claims = {WholeTables(x): collections.defaultdict(list) for x in caches}
    for entry in (x for x in entries if x.cached):
        assert entry.table is not None
        owners = [x for x in claims if x.layout == entry.cached]
        if not owners:
            raise ValueError(
                f"`{argument}` holds only the cached rows of {entry}; pass the TableCache that made it as "
                "`cache`."
            )
        held = claims[owners[0]][entry.table]
        if len(owners) > 1 or any(x.field == entry.field for x in held):
            raise ValueError(
                f"Two caches, or two places in `{argument}`, have {entry}. Keep one copy, or give each table "
                "its own name."
            )
        held.append(entry)
    if unused := [x for x, tables in claims.items() if not tables]:
        raise ValueError(
            f"`cache` is {unused[0].cache}, whose tables `{argument}` lacks; pass its create_tables()."
        )
    return claims


def chunks(claims: Claims) -> Iterator[Chunk]:
    """Yields the chunks of every table of these flushed caches. Unwritten rows get their initial values."""
    for cache, tables in claims.items():
        for table, entries in tables.items():
            for block, values in cache.read(table):
                for entry in entries:
                    rows = values[entry.field]
                    yield entry.key, [(block.start, block.stop), *((0, x) for x in rows.shape[1:])], rows


def restore(claims: Claims, target: Any, arrays: dict[str, Any], restored: Any) -> None:
    """Copies the entries in `arrays` to the stores. It verifies all checksums before replacing any row."""
    sources = {
        cache: {
            table: {x.field: arrays[x.key] for x in entries if x.key in arrays}
            for table, entries in tables.items()
            if any(x.key in arrays for x in entries)
        }
        for cache, tables in claims.items()
    }
    for source in (x for tables in sources.values() for fields in tables.values() for x in fields.values()):
        if isinstance(source, Stored):
            source.check()
    for cache, tables in sources.items():
        grown = [
            table
            for table, entries in claims[cache].items()
            if any(x.key in arrays and resizing.grows(x, arrays[x.key]) for x in entries)
        ]
        if grown:
            cache.cache.flush(target)  # the added rows keep their values, which may be in slots
        for table in grown:
            tables[table] = resizing.extended(tables[table], cache.read(table))
    for cache, tables in sources.items():
        cache.replace(target, tables, restored)
