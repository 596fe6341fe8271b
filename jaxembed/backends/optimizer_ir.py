"""The optimizer IR: an optimizer's update of one row, as a list of steps that any backend can compile.

A *rule* is a function from the gradient, the rows and their optimizer state to the new rows and state. It is
traced to a jaxpr. Whatever does not depend on the rows, such as a schedule or a bias correction, is computed
once outside the kernel. The rest becomes an `OptimizerIR`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params

type Rule = Callable[..., Sequence[jax.Array]]

# Rules are traced with this many rows. It is a large prime, so that no other axis is mistaken for the rows.
PROBE_ROWS = 1_000_003

# What each step means. Floats are float32 throughout, and operands broadcast.
ELEMENTWISE: dict[str, Callable[..., jax.Array]] = {
    "abs": jnp.abs,
    "add": jnp.add,
    "and": jnp.bitwise_and,
    "ceil": jnp.ceil,
    "div": jnp.divide,
    "eq": jnp.equal,
    "exp": jnp.exp,
    "exp2": jnp.exp2,
    "floor": jnp.floor,
    "ge": jnp.greater_equal,
    "gt": jnp.greater,
    "is_finite": jnp.isfinite,
    "le": jnp.less_equal,
    "log": jnp.log,
    "lt": jnp.less,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "mul": jnp.multiply,
    "ne": jnp.not_equal,
    "neg": jnp.negative,
    "not": jnp.invert,
    "or": jnp.bitwise_or,
    "rsqrt": lax.rsqrt,
    "select_n": lambda which, false, true: jnp.where(which, true, false),
    "sign": jnp.sign,
    "sqrt": jnp.sqrt,
    "square": jnp.square,
    "sub": jnp.subtract,
}
REDUCTIONS: dict[str, Callable[..., jax.Array]] = {"reduce_sum": jnp.sum}

_NARROW_FLOATS = ("bfloat16", "float16")
_DTYPES = ("bool", "int32", "float32", *_NARROW_FLOATS)
CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call")
_IDENTITIES = ("copy", "copy_p", "pvary", "stop_gradient")
_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")


class Step(NamedTuple):
    """One instruction of the optimizer IR, which defines one value.

    `op` is a key of `ELEMENTWISE` or `REDUCTIONS`, or one of: "input" and "scalar" (`detail` is the
    index), "literal" (the number's text), and "convert" (the dtype to pass through).
    """

    op: str
    operands: tuple[int, ...]  # indices of earlier steps
    dtype: str  # "bool", "int32" or "float32"
    detail: Any = None


@dataclasses.dataclass(frozen=True)
class OptimizerIR:
    """Maps `(gradient, *rows)` to new rows. Each value is a scalar, one number per row, or a whole row."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @property
    def sums_rows(self) -> bool:
        """Whether one column of a row can affect another."""
        return any(step.op in REDUCTIONS for step in self.steps)

    def without_literals(self) -> tuple["OptimizerIR", list[float]]:
        """Returns an IR that reads its float constants as further scalars, and those constants.

        Rules that differ only in their hyperparameters, or in the dim, then have equal IRs.
        """
        steps, numbers = list(self.steps), list[float]()
        known = sum(step.op == "scalar" for step in steps)
        for at, step in enumerate(steps):
            if (step.op, step.dtype) == ("literal", "float32"):
                steps[at] = step._replace(op="scalar", detail=known + len(numbers))
                numbers.append(float(step.detail))
        return OptimizerIR(tuple(steps), self.outputs), numbers

    def run(
        self, scalars: Sequence[jax.Array], *inputs: jax.Array, axes: tuple[Any, ...] = ()
    ) -> list[jax.Array]:
        """Evaluates the steps with jax.numpy. Inputs are `[n]`, `[n, 1]` or `[n, dim]`.

        If the columns are sharded, `axes` names the mesh axes that a sum over a row must cross.
        """
        inputs_2d = [x.reshape(len(x), -1) for x in inputs]
        values: list[jax.Array] = []
        for step in self.steps:
            operands = [values[at] for at in step.operands]
            if step.op == "input":
                value = inputs_2d[step.detail]
            elif step.op == "scalar":
                value = scalars[step.detail]
            elif step.op == "literal":
                value = jnp.asarray(np.asarray(float(step.detail)).astype(step.dtype))
            elif step.op == "convert":
                value = operands[0].astype(step.detail)
            elif step.op in REDUCTIONS:
                value = REDUCTIONS[step.op](jnp.broadcast_to(operands[0], inputs[0].shape), 1, keepdims=True)
                value = lax.psum(value, axes) if axes else value
            else:
                value = ELEMENTWISE[step.op](*operands)
            values.append(value.astype(step.dtype))
        return [
            jnp.broadcast_to(values[at], flat.shape).reshape(x.shape)
            for at, flat, x in zip(self.outputs, inputs_2d[1:], inputs[1:], strict=True)
        ]


class RowRange(NamedTuple):
    """Adjacent rows of a stack, and the rule that updates them."""

    stack: int  # its index among the stacks of the update
    first_row: int
    first_key: int  # the key of that row in the sorted entries
    rows: int
    dim: int
    rule: OptimizerIR


class RuleInputs(NamedTuple):
    """What the rule of one `RowRange` reads besides the stack and the gradient."""

    state: list[jax.Array]  # each has an entry for every row of the range
    scalars: list[jax.Array]
    seed: jax.Array | None  # a uint32 for rounding stochastically into 16-bit rows; None rounds to nearest


class Untranslatable(Exception):
    """The rule uses something that the optimizer IR cannot express."""


def is_narrow(dtype: Any) -> bool:
    """Returns whether `dtype` is a 16-bit float."""
    return str(dtype) in _NARROW_FLOATS


def widened(dtype: Any) -> Any:
    """Returns the dtype in which a rule sees values that are stored as `dtype`."""
    return jnp.float32 if is_narrow(dtype) else dtype


def probe(dim: int) -> jax.ShapeDtypeStruct:
    """Returns the type of the rows on which a rule is traced."""
    return jax.ShapeDtypeStruct((PROBE_ROWS, dim), jnp.float32)


def trace(rule: Rule, dim: int, arrays: Sequence[Any]) -> Any:
    """Returns the jaxpr of `rule(gradient, *rows)`, traced with `PROBE_ROWS` rows."""
    types = [jax.ShapeDtypeStruct((PROBE_ROWS, *x.shape[1:]), widened(x.dtype)) for x in arrays]
    return jax.make_jaxpr(rule)(probe(dim), *types)


def mixing_primitives(jaxpr: Any) -> Iterator[str]:
    """Yields the primitives through which one row of a traced rule could affect another."""
    for equation in jaxpr.eqns:
        inner = list(jaxprs_in_params(equation.params))
        if inner and not equation.primitive.name.startswith("scatter"):
            for part in inner:
                yield from mixing_primitives(part)
            continue
        shapes = [x.aval.shape for x in equation.invars if PROBE_ROWS in x.aval.shape]
        if not shapes:
            continue
        along = [equation.params[name] for name in ("axis", "dimension") if name in equation.params]
        along += equation.params["dimensions"] if equation.primitive.name == "rev" else ()
        loses_rows = any(x.aval.shape.count(PROBE_ROWS) != 1 for x in equation.outvars)
        if loses_rows or shapes[0].index(PROBE_ROWS) in along:
            yield equation.primitive.name


def is_elementwise(jaxpr: Any) -> bool:
    """Returns whether a traced rule applies only element-wise primitives that the IR has to its rows."""
    simple = {*ELEMENTWISE, *_IDENTITIES, *_RESHAPES, "convert_element_type", "integer_pow"}
    return all(
        all(map(is_elementwise, jaxprs_in_params(equation.params)))
        if equation.primitive.name in CALLS
        else equation.primitive.name in simple
        for equation in jaxpr.eqns
        if any(PROBE_ROWS in x.aval.shape for x in equation.invars)
    )


def translate(jaxpr: Any) -> tuple[OptimizerIR, list[jax.Array]]:
    """Splits a traced rule into its IR and the scalars that the IR reads, or raises `Untranslatable`."""
    translator = _Translator(jaxpr.in_avals[0].shape[1])
    for aval in jaxpr.in_avals:
        translator.check(aval)
    inputs = [translator.add("input", (), x.dtype, at, rounds=False) for at, x in enumerate(jaxpr.in_avals)]
    outputs = tuple(translator.step_of(value) for value in translator.walk(jaxpr, inputs))
    return OptimizerIR(tuple(translator.steps), outputs), translator.scalars


@dataclasses.dataclass(frozen=True)
class _InIR:
    """A value that the IR computes, unlike the arrays and literals that are known outside it."""

    step: int


class _Translator:
    def __init__(self, dim: int) -> None:
        self.dim = dim
        self.steps: list[Step] = []
        self.scalars: list[jax.Array] = []

    def check(self, aval: Any) -> None:
        shapes = ((PROBE_ROWS,), (PROBE_ROWS, 1), (PROBE_ROWS, self.dim))
        if aval.shape not in shapes or str(aval.dtype) not in _DTYPES:
            raise Untranslatable(f"a value of type {aval}")

    def add(
        self, op: str, operands: Sequence[Any], dtype: Any, detail: Any = None, rounds: bool = True
    ) -> _InIR:
        narrow = is_narrow(dtype)
        self.steps.append(
            Step(op, tuple(map(self.step_of, operands)), "float32" if narrow else str(dtype), detail)
        )
        value = _InIR(len(self.steps) - 1)
        return self.add("convert", [value], "float32", str(dtype)) if narrow and rounds else value

    def step_of(self, value: Any) -> int:
        if isinstance(value, _InIR):
            return value.step
        aval: Any = value.aval if isinstance(value, Literal) else jax.typeof(value)
        if aval.size != 1 or str(aval.dtype) not in _DTYPES:
            raise Untranslatable(f"a constant of type {aval}")
        if isinstance(value, Literal):
            number = float(np.asarray(value.val).astype(aval.dtype))
            return self.add("literal", (), aval.dtype, repr(number), rounds=False).step
        scalar = self.add("scalar", (), aval.dtype, len(self.scalars), rounds=False)
        self.scalars.append(jnp.reshape(value, ()).astype(self.steps[scalar.step].dtype))
        return scalar.step

    def walk(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *inputs], strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [x if isinstance(x, Literal) else known[x] for x in atoms]

        for equation in jaxpr.eqns:
            known.update(zip(equation.outvars, self.evaluate(equation, read(equation.invars)), strict=True))
        return read(jaxpr.outvars)

    def evaluate(self, equation: Any, operands: list[Any]) -> list[Any]:
        primitive, params = equation.primitive, equation.params
        if not any(PROBE_ROWS in x.aval.shape for x in [*equation.invars, *equation.outvars]):
            arrays = [x.val if isinstance(x, Literal) else x for x in operands]
            results = primitive.bind(*arrays, **primitive.get_bind_params(params))
            return results if primitive.multiple_results else [results]
        if primitive.name in CALLS:
            return self.walk(params.get("jaxpr") or params["call_jaxpr"], operands)
        for result in equation.outvars:
            self.check(result.aval)
        return [self.row_value(equation, operands)]

    def row_value(self, equation: Any, operands: list[Any]) -> _InIR:
        name, params, dtype = equation.primitive.name, equation.params, equation.outvars[0].aval.dtype
        # `check` allows no shape in which these could move a number to another row or column.
        if name in _IDENTITIES or name in _RESHAPES:
            return _InIR(self.step_of(operands[0]))
        if name == "convert_element_type":
            return self.add("convert", operands, dtype, str(dtype), rounds=False)
        if name in REDUCTIONS and params["axes"] == (1,) and dtype == jnp.float32:
            is_whole_row = equation.invars[0].aval.shape[1] > 1
            return self.add(name, operands, dtype) if is_whole_row else operands[0]
        if name == "integer_pow" and 1 <= params["y"] <= 8:
            power = operands[0]
            for _ in range(params["y"] - 1):
                power = self.add("mul", [power, operands[0]], dtype)
            return power
        if name == "select_n" and equation.invars[0].aval.dtype != jnp.bool_:
            raise Untranslatable("select_n over integers")
        if name in ("div", "not") and dtype == jnp.int32:
            raise Untranslatable(f"{name} of integers")
        if name in ELEMENTWISE:
            return self.add(name, operands, dtype)
        raise Untranslatable(name)
