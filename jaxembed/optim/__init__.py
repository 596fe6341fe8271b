"""Update rules, most with FBGEMM's formulas, and gradient tools that understand `SparseGrad`.

Each rule is an ordinary Optax transform, which `jaxembed.fused` runs on the touched rows only. In the
formulas `w` is a row and `g` the sum of its gradients in the batch. State starts at zero unless a rule has an
`initial_accumulator_value`, and `eps` is added outside the square root. Every `lr` may be an Optax schedule.
"""

from jaxembed.optim.adagrads import adagrad, rowwise_adagrad, sgd
from jaxembed.optim.assignment import per_table
from jaxembed.optim.counters import counter_adagrad, cowclip_adagrad
from jaxembed.optim.ftrl import ftrl
from jaxembed.optim.gradients import apply_if_finite, clip_by_global_norm, first_occurrence, global_norm
from jaxembed.optim.importing import set_state_by_table
from jaxembed.optim.lazy_decay import apply_pending_decay, pending_decay, with_lazy_decay
from jaxembed.optim.microbatches import accumulate, mean_gradient
from jaxembed.optim.moments import adam, lamb, lars, partial_rowwise_adam, partial_rowwise_lamb
from jaxembed.optim.multi_steps import MultiSteps
from jaxembed.optim.reset import reset_rows
from jaxembed.optim.state import state_by_table
from jaxembed.optim.wrappers import with_max_norm, with_state_dtype

__all__ = [
    "MultiSteps",
    "accumulate",
    "adagrad",
    "adam",
    "apply_if_finite",
    "apply_pending_decay",
    "clip_by_global_norm",
    "counter_adagrad",
    "cowclip_adagrad",
    "first_occurrence",
    "ftrl",
    "global_norm",
    "lamb",
    "lars",
    "mean_gradient",
    "partial_rowwise_adam",
    "partial_rowwise_lamb",
    "pending_decay",
    "per_table",
    "reset_rows",
    "rowwise_adagrad",
    "set_state_by_table",
    "sgd",
    "state_by_table",
    "with_lazy_decay",
    "with_max_norm",
    "with_state_dtype",
]
