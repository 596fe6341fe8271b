"""Dataflow analyses of an optimizer's jaxpr, which propagate tags from its inputs to its outputs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxembed.backends.optimizer_ir import CALLS, PROBE_ROWS

type Tags = frozenset[Any]
# Computes the tags of an equation's results from the equation and its operands' tags.
type Propagate = Callable[[Any, list[Tags]], Tags]

NO_TAGS: Tags = frozenset()
_MOVES = ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "copy")


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yields every equation, including those of inner jaxprs."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def outline(jaxpr: Any) -> list[Any]:
    """Lists a jaxpr's primitives and scalar constants. Traces that differ only in shapes give equal lists."""
    numbers = [repr(x) for x in jaxpr.consts if isinstance(x, np.ndarray | np.generic) and x.size == 1]
    return numbers + [
        (each.primitive.name, *(repr(x.val) for x in each.invars if isinstance(x, Literal)))
        for each in equations(jaxpr)
    ]


def has_rows(variable: Any) -> bool:
    return PROBE_ROWS in variable.aval.shape


def follow(jaxpr: Any, inputs: Sequence[Tags], propagate: Propagate) -> list[Tags]:
    """Returns the tags of the outputs, given the tags of the inputs. A literal 0 has the tag "zero"."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Tags:
        if isinstance(atom, Literal):
            return frozenset(["zero"] * (not np.any(atom.val)))
        return known.get(atom, NO_TAGS)

    for equation in jaxpr.eqns:
        name, params, operands = equation.primitive.name, equation.params, [*map(read, equation.invars)]
        if name in CALLS:
            results = follow(params.get("jaxpr") or params["call_jaxpr"], operands, propagate)
        elif name == "cond":
            branches = [follow(branch, operands[1:], propagate) for branch in params["branches"]]
            results = [propagate(equation, [operands[0], *each]) for each in zip(*branches, strict=True)]
        else:
            results = [operands[0] if name in _MOVES else propagate(equation, operands)] * len(
                equation.outvars
            )
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def accumulates_over_steps(jaxpr: Any) -> bool:
    """Returns whether per-row state depends on a counter that wraps around, as in gradient accumulation.

    The jaxpr maps `(gradient, weights, *state)` to `(update, *state)`. Cyclic schedules do not count, because
    the counter is followed through integers and conditions, but not through arithmetic on float scalars.
    """

    def cycling(equation: Any, operands: list[Tags], resets: bool = False) -> Tags:
        name, result = equation.primitive.name, equation.outvars[0]
        is_float = jnp.issubdtype(result.aval.dtype, jnp.floating)
        if is_float and not has_rows(result) and name not in ("cond", "sub"):
            return NO_TAGS
        is_reset = resets and name in ("select_n", "cond") and any("zero" in x for x in operands[1:])
        starts = not has_rows(result) and (name == "rem" or is_reset)
        return frozenset(["cycle"] * (starts or any("cycle" in x for x in operands)))

    state = jaxpr.invars[2:]
    wrapped = follow(jaxpr, [NO_TAGS] * len(jaxpr.invars), functools.partial(cycling, resets=True))[1:]
    counters = [
        NO_TAGS if has_rows(x) or jnp.issubdtype(x.aval.dtype, jnp.floating) else tags - {"zero"}
        for x, tags in zip(state, wrapped, strict=True)
    ]
    new = follow(jaxpr, [NO_TAGS, NO_TAGS, *counters], cycling)[1:]
    return any(has_rows(x) and "cycle" in tags for x, tags in zip(state, new, strict=True))


def divides_by_magnitudes(jaxpr: Any) -> list[bool]:
    """Returns, for each state leaf, whether it holds gradient squares or magnitudes and is used as a divisor.

    The jaxpr is as for `accumulates_over_steps`.
    """
    divisors: set[Any] = set()

    def propagate(equation: Any, operands: list[Tags]) -> Tags:
        name, tags = equation.primitive.name, NO_TAGS.union(*operands) - {"zero"}
        if name in ("div", "rsqrt", "pow"):
            divisors.update(operands[name == "div"])
        is_product = name == "mul" and all("gradient" in x for x in operands)
        is_magnitude = "gradient" in tags and (is_product or name in ("square", "integer_pow", "abs"))
        return tags | {"magnitude"} if is_magnitude else tags

    leaves = range(len(jaxpr.invars) - 2)
    new = follow(jaxpr, [frozenset(["gradient"]), NO_TAGS, *(frozenset([at]) for at in leaves)], propagate)[
        1:
    ]
    return [at in divisors and "magnitude" in new[at] for at in leaves]
