"""Update rules with FBGEMM's formulas, and gradient tools that understand `SparseGrad`."""

from jaxembed.optim.gradients import (
    accumulate,
    apply_if_finite,
    clip_by_global_norm,
    global_norm,
    mean_gradient,
)
from jaxembed.optim.rules import adagrad, adam, rowwise_adagrad, sgd

__all__ = [
    "accumulate",
    "adagrad",
    "adam",
    "apply_if_finite",
    "clip_by_global_norm",
    "global_norm",
    "mean_gradient",
    "rowwise_adagrad",
    "sgd",
]
