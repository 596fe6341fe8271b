"""Turns an initializer of a whole table into a `Recipe`, which computes one of its rows.

The initializer is traced at the table's shape, so numbers that it derives from the shape, such as a fan-in,
are those of the whole table. The jaxpr is then walked back from the result, and the row axis of each
operation is shrunk to one row. Tables of different sizes get equal steps and different constants, so they
share compiled code.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call")
_DRAWS = ("random_bits", "random_gamma")
_ELEMENTWISE = """
    abs acos acosh add and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow
    is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter not or pow random_fold_in
    random_unwrap random_wrap reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor
""".split()  # noqa: SIM905
_REDUCTIONS = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or")
_ALONG_ONE_AXIS = ("concatenate", "split", "stack", "sort", "cumsum", "cumprod")
_LARGEST_SHARED = 2**22  # the most elements allowed in a value that all rows share


class NotByRow(Exception):
    """The initializer cannot be run on one row. The message says what it does, starting with a verb."""


class Step(NamedTuple):
    """One operation of a recipe.

    `op` is a JAX primitive, "key" (the row's random key), "constant" (the recipe's next constant), or
    "position" (adds the row's number, times a stride, to its operand).
    """

    op: Any
    params: tuple[tuple[str, Any], ...] = ()
    operands: tuple[tuple[int, int], ...] = ()  # pairs of an earlier step's index and a result's index


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    constants: tuple[Any, ...]
    result: tuple[int, int]

    @property
    def program(self) -> "Recipe":
        """The recipe without its constants, which makes it hashable."""
        return self._replace(constants=())

    def equals(self, other: "Recipe") -> bool:
        return self.program == other.program and all(
            isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.tobytes() == b.tobytes()
            for a, b in zip(self.constants, other.constants, strict=True)
        )

    def run(self, key: jax.Array, row: jax.Array) -> jax.Array:
        """Computes row number `row`, given that row's own random key."""
        constants, results = iter(self.constants), list[Sequence[Any]]()
        for op, pairs, operands in self.steps:
            params, inputs = dict(pairs), [results[step][at] for step, at in operands]
            if op == "key":
                results.append([key])
            elif op == "constant":
                results.append([next(constants)])
            elif op == "position":
                results.append([inputs[0] + row.astype(inputs[0].dtype) * params["stride"]])
            else:
                outputs = op.bind(*inputs, **op.get_bind_params(params))
                results.append(outputs if op.multiple_results else [outputs])
        return results[self.result[0]][self.result[1]]


def for_one_row(jaxpr: Any, rows: int) -> Recipe:
    """Returns the recipe for one row, given the jaxpr of a function from a random key to `rows` rows."""
    (table,) = _inline(jaxpr, [_Value(jaxpr.in_avals[0], is_random=True)])
    writer = _Writer(rows)
    result = writer.place_of(table, 0)
    return Recipe(tuple(writer.steps), tuple(writer.constants), result)


class _Value(NamedTuple):
    """A value in the initializer's jaxpr: the random key, a constant, or one result of an equation."""

    aval: Any
    is_random: bool = False  # whether it depends on the random key
    constant: Any = None
    equation: Any = None
    operands: Sequence["_Value"] = ()
    result: int = 0


def _inline(jaxpr: Any, inputs: Sequence[_Value]) -> list[_Value]:
    known = {var: _Value(var.aval, constant=x) for var, x in zip(jaxpr.constvars, jaxpr.consts, strict=True)}
    known |= zip(jaxpr.invars, inputs, strict=True)

    def read(atoms: Sequence[Any]) -> list[_Value]:
        return [_Value(x.aval, constant=x.val) if isinstance(x, Literal) else known[x] for x in atoms]

    for equation in jaxpr.eqns:
        operands = read(equation.invars)
        if equation.primitive.name in _CALLS:
            results = _inline(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands)
        else:
            is_random = any(x.is_random for x in operands)
            results = [
                _Value(x.aval, is_random, None, equation, operands, at)
                for at, x in enumerate(equation.outvars)
            ]
        known |= zip(equation.outvars, results, strict=True)
    return read(jaxpr.outvars)


class _Writer:
    """Emits the steps and constants of a recipe.

    `axis` is the axis of a value that runs over the table's rows, or None if all rows share the value. The
    length of that axis may be a multiple of the number of rows.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.steps: list[Step] = []
        self.constants: list[Any] = []
        self._places: dict[tuple[int, int | None], int] = {}

    def place_of(self, value: _Value, axis: int | None) -> tuple[int, int]:
        if axis is None and math.prod(value.aval.shape) > _LARGEST_SHARED:
            raise NotByRow(f"makes every row from all of a {value.aval.str_short()}")
        if (id(value), axis) not in self._places:
            step = self._step(value, axis)
            self._places[id(value), axis] = len(self.steps)
            self.steps.append(step)
        return self._places[id(value), axis], value.result

    def _step(self, value: _Value, axis: int | None) -> Step:
        if value.equation is None:
            if value.is_random and axis is not None:
                raise NotByRow("makes rows of the key's bits")
            return Step("key") if value.is_random else self._constant(value.constant, value.aval, axis)
        primitive, params = value.equation.primitive, dict(value.equation.params)
        if primitive.name == "iota":
            return self._iota(value.aval, params["dimension"], axis)
        if primitive.name in _DRAWS and not value.is_random:
            raise NotByRow("draws from a key other than the one that it is given")
        if axis is None and primitive.name in _DRAWS:
            raise NotByRow("draws numbers that several rows depend on")
        if list(jaxprs_in_params(params)) and (value.is_random or axis is not None):
            raise NotByRow(f"makes its rows in a `{primitive.name}`")
        params |= {name: None for name in ("sharding", "out_sharding") if name in params}
        axes = [None] * len(value.operands) if axis is None else self._shrink(value, params, axis)
        operands = tuple(self.place_of(*pair) for pair in zip(value.operands, axes, strict=True))
        return Step(primitive, tuple(params.items()), operands)

    def _shrink(self, value: _Value, params: dict[str, Any], axis: int) -> Sequence[int | None]:
        """Returns the row axis of each operand, and changes `params` in place to those for one row."""
        name, shape = value.equation.primitive.name, value.aval.shape
        shapes = [x.aval.shape for x in value.operands]
        first = shapes[0] if shapes else ()
        if name in _ELEMENTWISE:
            return [axis if x[axis : axis + 1] == (shape[axis],) else None for x in shapes]
        if name in ("random_bits", "random_split", "random_gamma"):
            if axis >= len(first) and "shape" in params:
                params["shape"] = self._one_row(params["shape"], axis - len(first))
            return [axis if axis < len(x) else None for x in shapes]
        if name == "broadcast_in_dim":
            params["shape"], kept = self._one_row(shape, axis), list(params["broadcast_dimensions"])
            return [kept.index(axis) if axis in kept and first[kept.index(axis)] == shape[axis] else None]
        if name == "transpose":
            return [params["permutation"][axis]]
        if name in _REDUCTIONS or name == "squeeze":
            gone = params["dimensions" if name == "squeeze" else "axes"]
            return [[at for at in range(len(first)) if at not in gone][axis]]
        if name == "reshape" and params["dimensions"] is None:
            for at, size in enumerate(first):
                if size % self.rows == 0 and math.prod(first[:at]) == math.prod(shape[:axis]):
                    params["new_sizes"] = self._one_row(shape, axis)
                    return [at]
        if name == "slice" and first[axis] == shape[axis]:
            params["limit_indices"] = self._one_row(params["limit_indices"], axis)
            return [axis]
        if name in _ALONG_ONE_AXIS and (along := params.get("dimension", params.get("axis", 0))) != axis:
            return [axis - (name == "stack" and along < axis)] * len(shapes)
        if name == "pad" and not any(params["padding_config"][axis]):
            return [axis, None]
        if name == "dot_general" and axis == 0 and params["dimension_numbers"] == (((1,), (0,)), ((), ())):
            return [0, None] if len(first) > 1 else [None, 1]
        raise NotByRow(f"mixes rows or picks some out, or may do so, through `{name}`")

    def _iota(self, aval: Any, dimension: int, axis: int | None) -> Step:
        shape = aval.shape if axis is None else self._one_row(aval.shape, axis)
        self.constants.append(np.indices(shape, aval.dtype)[dimension])
        if dimension != axis:
            return Step("constant", (("type", (shape, aval.dtype)),))
        self.steps.append(Step("constant", (("type", (shape, aval.dtype)),)))
        return Step("position", (("stride", shape[axis]),), ((len(self.steps) - 1, 0),))

    def _constant(self, array: Any, aval: Any, axis: int | None) -> Step:
        is_known = not (isinstance(array, jax.core.Tracer) or jnp.issubdtype(aval.dtype, jax.dtypes.extended))
        array = np.asarray(array).astype(aval.dtype, copy=False) if is_known else array
        if axis is not None:
            parts = array.reshape(*aval.shape[:axis], self.rows, -1)
            if not is_known or (parts != parts[..., :1, :]).any():
                raise NotByRow("holds an array with values for each row")
            array = parts[..., 0, :].reshape(self._one_row(aval.shape, axis))
        self.constants.append(array)
        return Step("constant", (("type", (array.shape, aval.dtype)),))

    def _one_row(self, shape: Sequence[int], axis: int) -> tuple[int, ...]:
        return (*shape[:axis], shape[axis] // self.rows, *shape[axis + 1 :])
