"""Times a training step of the next-item example's HSTU, and of its padded twin."""

from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxembed as je
from benchmarks.sequences.attention import event_times
from benchmarks.sequences.padded import Padded
from examples.next_item import Batch, Model, Size, sampled_loss, training_step
from jaxembed.tools.bench.timing import CALLS, INPUT_SETS, measure_jax

ITEMS = 100_000


def draw(rows: int, longest: int) -> list[Batch]:
    """Returns batches of one capacity, whose lengths are log-normal with a median of `longest / 12`."""
    rng = np.random.default_rng(0)
    drawn = rng.lognormal(np.log(longest / 12), 1, (INPUT_SETS, rows)).clip(1, longest).astype(int)

    def batch(lengths: np.ndarray) -> Batch:
        items, times = rng.integers(ITEMS, size=lengths.sum() + 1), event_times(rng, (lengths.sum() + 1,))
        columns = items[:-1], times[:-1], items[1:], times[1:]
        return Batch(*(je.Jagged.from_lengths(x, lengths, int(drawn.sum(1).max())) for x in columns))

    return jax.device_put([batch(x) for x in drawn])


def measure(tiny: bool) -> list[dict[str, str]]:
    on_cpu = jax.default_backend() == "cpu"
    size = Size(8, 2, 1, 24) if tiny else Size(256, 4, 4, 512, "float32" if on_cpu else "bfloat16")
    batches, key = draw(16 if on_cpu else 128, size.longest), jax.random.key(0)
    rows, losses, times = [], [], []
    for name, model_class in {"Jagged": Model, "Padded": Padded}.items():
        model = model_class(ITEMS, "hstu", nnx.Rngs(0), size)
        losses.append(float(nnx.jit(sampled_loss)(nnx.view(model, deterministic=True), batches[0], key)))
        np.testing.assert_allclose(losses[-1], losses[0], 1e-3)
        step: Any = training_step(model)
        timing = measure_jax(lambda at, step=step: step(batches[at % INPUT_SETS], key), CALLS)
        times.append(timing["wall_ms"])
        rows.append(
            {"Model": name, "First loss": f"{losses[-1]:.4f}", "Step, ms": f"{times[-1]:.2f}"}
            | {"Times as long": f"{times[-1] / times[0]:.2f}"}
        )
    return rows
