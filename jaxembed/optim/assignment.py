"""Assigns an optimizer to each table."""

import dataclasses
from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import Any

import jax
import optax

from jaxembed.data.validation import abridge

type Choice = optax.GradientTransformation | None


@dataclasses.dataclass(frozen=True, eq=False)
class PerTable:
    """What `per_table` returns."""

    named: Mapping[str, Choice]
    default: Choice | EllipsisType

    @property
    def rules(self) -> list[optax.GradientTransformation]:
        """The distinct rules."""
        every = [*self.named.values(), self.default]
        return list({id(rule): rule for rule in every if rule is not None and rule is not ...}.values())

    def indices(self, tables: Iterable[str]) -> dict[str, int | None]:
        """Returns each table's index in `rules`, or None for a frozen table."""
        chosen = {name: self.named.get(name, self.default) for name in tables}
        if unknown := [name for name in self.named if name not in chosen]:
            raise ValueError(f"`rules` names {abridge(unknown)}, but the tables are {abridge(chosen)}.")
        if missing := [name for name, rule in chosen.items() if rule is ...]:
            raise ValueError(
                f"`rules` has nothing for the tables {abridge(missing)}. "
                "Give each a rule, or None to freeze it, or pass `default`."
            )
        index = {id(rule): at for at, rule in enumerate(self.rules)}
        return {name: index.get(id(rule)) for name, rule in chosen.items()}


def per_table(rules: Mapping[str, Choice], default: Choice | EllipsisType = ...) -> PerTable:
    """Gives tables different rules. Pass the result to `fused`, or as the `sparse` of `optimizer`.

    Each rule keeps state for its own tables only. Rules that differ only in their hyperparameters share
    Triton's kernels.

    Args:
      rules: a dict from table names to rules. None freezes a table.
      default: the rule, or None, for the tables that are not named. Without it, every table must be named.
    """
    if not isinstance(rules, Mapping):
        raise TypeError(f"`rules` must be a dict from table names to rules, but got {rules!r:.80}.")
    for name, rule in rules.items():
        if rule is not None:
            check_is_rule(f"rules[{name!r}]", rule)
    if default is not None and default is not ...:
        check_is_rule("default", default)
    return PerTable(dict(rules), default)


def as_per_table(argument: str, tx: Any) -> PerTable:
    """Converts an argument that is either one rule or the result of `per_table` to a `PerTable`."""
    if isinstance(tx, PerTable):
        return tx
    check_is_rule(argument, tx)
    return PerTable({}, tx)


def with_standard_promotion(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Lets `tx` run under strict dtype promotion, which Optax's Adam and schedules break by mixing types."""
    tx = optax.with_extra_args_support(tx)

    def standard(function: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with jax.numpy_dtype_promotion("standard"):
                return function(*args, **kwargs)

        return run

    return optax.GradientTransformationExtraArgs(standard(tx.init), standard(tx.update))


class AlreadyFused(optax.GradientTransformationExtraArgs):
    """The result of `fused` or `optimizer`. It has its own type so that using it as a rule can be refused."""


def check_is_rule(argument: str, tx: Any) -> None:
    if isinstance(tx, AlreadyFused):
        raise TypeError(f"`{argument}` is already fused; pass a plain rule, such as jaxembed.optim.sgd(0.1).")
    if isinstance(tx, PerTable):
        raise TypeError(
            f"`{argument}` is a per_table(...), which must be outermost; wrap each rule inside it."
        )
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        advice = " For a rule per table, use jaxembed.optim.per_table." if isinstance(tx, Mapping) else ""
        raise TypeError(
            f"`{argument}` must be an Optax transform, such as jaxembed.optim.sgd(0.1), but got "
            f"{tx!r:.80}.{advice}"
        )
