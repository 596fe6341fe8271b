"""Initializes rows, with values that do not depend on where the rows are stored."""

import contextlib
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.data.specs import EXPECTED_INIT, Initializer, TableSpec, check_initializer
from jaxembed.tables.recipes import NotByRow, Recipe, for_one_row

_BLOCK = 2**22  # numbers initialised at a time
_SWITCHING = threading.RLock()


def scaled_normal(key: jax.Array, shape: tuple[int, int], dtype: Any) -> jax.Array:
    """The default initializer: normal, with rows of length about 1."""
    return jax.random.normal(key, shape, dtype) / shape[1] ** 0.5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RowInitializer:
    """Generates the initial values of any rows of some tables of one dim.

    Each row has its own random key, derived from its table's name and its row number. Each table uses one of
    `ways`: an initializer that is called for one row, or a `Recipe` whose constants differ by table.
    """

    key: jax.Array
    names: Any  # a 32-bit hash of each table's name
    choices: Any  # [tables, 2]: each table's index in `ways`, and its index in that way's constants
    constants: tuple[tuple[Any, ...], ...]  # for each way, stacked over its tables
    ways: tuple[Initializer | Recipe, ...] = dataclasses.field(metadata={"static": True})
    dim: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, key: jax.Array, tables: Sequence[TableSpec], init: Initializer, as_one_row: Container[str] = ()
    ) -> Self:
        """Builds the generator for `tables`. `init` serves the tables that have no initializer of their own.

        For the tables named in `as_one_row`, the initializer is always called with the shape `(1, dim)`.
        """
        check_initializer(init)
        dim, choices, members = tables[0].dim, [], dict[Any, list[tuple[Any, ...]]]()
        trace, numbers = functools.cache(functools.partial(_trace, key, dim)), dict[Any, int]()
        for table in tables:
            own = init if table.init is None else table.init
            recipe = None if own is scaled_normal or table.name in as_one_row else _recipe(table, own, trace)
            way, constants = (own, ()) if recipe is None else (recipe.program, recipe.constants)
            choices.append((numbers.setdefault(way, len(numbers)), len(members.setdefault(way, []))))
            members[way].append(constants)
        stacked = tuple(tuple(map(_stack, zip(*x, strict=True))) for x in members.values())
        return cls(key, _digests(tables), np.array(choices, np.int32), stacked, tuple(members), dim)

    def make(self, tables: jax.Array, rows: jax.Array) -> jax.Array:
        """Returns float32 rows, given each row's table index and its row number in that table."""
        return self.draw(self.table_keys()[tables], tables, rows)

    def table_keys(self) -> jax.Array:
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key, self.names)

    def draw(self, keys: jax.Array, tables: jax.Array, rows: jax.Array) -> jax.Array:
        """Does what `make` does, given a random key for each row in the place of its table's."""
        chosen, places = jnp.asarray(self.choices)[tables].T
        made = []
        for way, constants in zip(self.ways, self.constants, strict=True):
            if isinstance(way, Recipe):
                # If XLA folded these constants, a table's rounding would depend on the other tables.
                own = tuple(lax.optimization_barrier(x).at[places].get(mode="clip") for x in constants)
                made.append(jax.vmap(functools.partial(_follow, way))(own, keys, rows))
            else:
                made.append(initial_rows(keys, rows, self.dim, way))
        return lax.select_n(jnp.broadcast_to(chosen[:, None], made[0].shape), *made) if made[1:] else made[0]


def rows_for_keys(
    specs: Sequence[TableSpec], tables: jax.Array, seeds: jax.Array, words: jax.Array
) -> jax.Array:
    """Returns the first values of keys of managed tables, given each key's index in `specs`.

    `seeds` has each key's table's seed, and `words` the key itself. Both are uint32 `[keys, 2]`.
    """
    keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
    fresh = RowInitializer.of(keys[0], specs, scaled_normal)
    for salt in (jnp.asarray(fresh.names)[tables], words[:, 0], words[:, 1]):
        keys = jax.vmap(jax.random.fold_in)(keys, salt)
    return fresh.draw(keys, tables, jnp.zeros(len(tables), jnp.int32))


def initial_rows(keys: jax.Array, rows: jax.Array, dim: int, init: Initializer) -> jax.Array:
    """Calls `init` for one row at a time, given each row's number and its table's random key."""
    return jax.vmap(lambda key, row: _call(init, 1, dim, jax.random.fold_in(key, row))[0])(keys, rows)


@contextlib.contextmanager
def compiling_quickly() -> Iterator[None]:
    """Lets programs for a GPU call JAX's ready-made kernel for random bits, which gives the same bits.

    Otherwise XLA compiles the generator anew for each shape, which takes most of a second for each stack.
    JAX offers this setting only for the whole process, so threads take turns, and it is restored afterwards.
    """
    name = "jax_threefry_gpu_kernel_lowering"
    with _SWITCHING:
        before = getattr(jax.config, name)
        jax.config.update(name, before or jax.default_backend() == "gpu")
        try:
            yield
        finally:
            jax.config.update(name, before)


def fill(shape: tuple[int, int], dtype: Any, dim: int, make: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Builds an array in blocks of rows, each `make(row_numbers)`. `dim` determines the size of a block."""
    num_rows = shape[0]
    block = min(max(_BLOCK // dim, 1), num_rows)
    if block == num_rows:
        return make(jnp.arange(block, dtype=jnp.int32)).astype(dtype)

    def step(index: jax.Array, stack: jax.Array) -> jax.Array:
        first = jnp.minimum(index * block, num_rows - block)  # the last block overlaps the one before
        rows = make(first + jnp.arange(block, dtype=jnp.int32))
        return lax.dynamic_update_slice_in_dim(stack, rows.astype(dtype), first, 0)

    return lax.fori_loop(jnp.int32(0), jnp.int32(-(-num_rows // block)), step, jnp.zeros(shape, dtype))


def _recipe(table: TableSpec, init: Initializer, trace: Callable[..., Recipe | None]) -> Recipe | None:
    """Returns the recipe for one row of `table`, or None if `init` should be called directly for each row."""
    try:
        recipe = trace(init, table.rows)
    except NotByRow as reason:
        if table.rows == 1:
            return None
        raise ValueError(
            f"`init` of table {table.name!r} {reason}, but tables are made a few rows at a time. Call it "
            f"yourself, as init(key, {(table.rows, table.dim)}, jnp.float32), and pass the result to "
            "Tables.from_arrays, or for an offloaded table, to TableCache.assign. If each row is to be made "
            "alone, pass lambda key, shape, dtype: init(key, (1, shape[1]), dtype)."
        ) from None
    # A table's own initializer keeps its recipe: equal recipes compile once, but distinct functions do not.
    if recipe is None or table.init is not None or any(step.op == "position" for step in recipe.steps):
        return recipe
    # An initializer that ignores the number of rows is called directly, which keeps its values bitwise exact.
    with contextlib.suppress(NotByRow, TypeError, ValueError, ArithmeticError, LookupError):
        if (alone := trace(init, 1)) and recipe.equals(alone):
            return None
    return recipe


def _trace(key: jax.Array, dim: int, init: Initializer, rows: int) -> Recipe | None:
    like = jax.ShapeDtypeStruct(key.shape, key.dtype)
    jaxpr = jax.make_jaxpr(functools.partial(_call, init, rows, dim))(like)
    return for_one_row(jaxpr, rows) if jaxpr.out_avals[0].shape[0] == rows else None


def _call(init: Initializer, rows: int, dim: int, key: jax.Array) -> jax.Array:
    """Calls `init` for `(rows, dim)`, and returns float32. An initializer may also return just one row."""
    try:
        values = init(key, (rows, dim), jnp.float32)
        return jnp.asarray(values.reshape(1 if values.size == dim else rows, dim), jnp.float32)
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"{EXPECTED_INIT}, but {init!r:.80} gave no array of {(rows, dim)}: {error}"
        ) from error


def _follow(program: Recipe, constants: tuple[Any, ...], key: jax.Array, row: jax.Array) -> jax.Array:
    return program._replace(constants=constants).run(jax.random.fold_in(key, row), row)[0]


def _digests(tables: Iterable[TableSpec]) -> np.ndarray:
    digests = b"".join(hashlib.blake2b(table.name.encode(), digest_size=4).digest() for table in tables)
    return np.frombuffer(digests, "<u4")


def _stack(arrays: Sequence[Any]) -> Any:
    return np.stack(arrays) if all(isinstance(x, np.ndarray) for x in arrays) else jnp.stack(arrays)
