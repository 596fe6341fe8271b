"""`jaxembed demo`: a small DLRM-style model in Flax NNX, trained on generated clicks."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

import jaxembed as je
from jaxembed.workloads import clicks

_DIM, _HIDDEN = 16, 64
_BATCH, _HELD_OUT = 1024, 16384
_TABLES = [je.TableSpec("users", clicks.USERS, _DIM), je.TableSpec("items", clicks.ITEMS, _DIM)]
_FEATURES = [
    je.FeatureSpec("user", "users"),
    je.FeatureSpec("item", "items"),
    je.FeatureSpec("history", "items", pooling="mean"),
]
_RULE = je.optim.rowwise_adagrad(0.5)


class Dlrm(nnx.Module):
    """Embeds every feature, takes their pairwise dot products, and feeds all that to an MLP."""

    def __init__(self, sharding: je.ShardingPlan | None, rngs: nnx.Rngs) -> None:
        init = nnx.initializers.normal(0.05)
        self.bags = je.nnx.EmbeddingBags(_TABLES, _FEATURES, init=init, sharding=sharding, rngs=rngs)
        self.bottom = nnx.Linear(clicks.DENSE_FEATURES, _DIM, rngs=rngs)
        vectors = len(_FEATURES) + 1
        self.hidden = nnx.Linear(vectors * _DIM + vectors * (vectors - 1) // 2, _HIDDEN, rngs=rngs)
        self.top = nnx.Linear(_HIDDEN, 1, rngs=rngs)

    def __call__(self, batch: clicks.Clicks) -> jax.Array:
        joined = jnp.concatenate(
            [self.bags(batch.ids), nnx.relu(self.bottom(jnp.asarray(batch.dense)))], axis=1
        )
        vectors = joined.reshape(len(joined), -1, _DIM)
        dots = jnp.einsum("bid,bjd->bij", vectors, vectors)[:, *np.triu_indices(vectors.shape[1], 1)]
        return self.top(nnx.relu(self.hidden(jnp.concatenate([joined, dots], axis=1))))[:, 0]


def _loss(model: Dlrm, batch: clicks.Clicks) -> tuple[jax.Array, jax.Array]:
    logits = model(batch)
    return optax.sigmoid_binary_cross_entropy(logits, batch.labels).mean(), logits


@nnx.jit(donate_argnums=(0, 1))
def _step(model: Dlrm, optimizer: nnx.Optimizer, batch: clicks.Clicks) -> jax.Array:
    (loss, _), grads = je.nnx.value_and_grad(_loss, has_aux=True)(model, batch)
    optimizer.update(model, grads)
    return loss


def plan(placement: str) -> je.ShardingPlan:
    """For all visible devices."""
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    lengths = {"history": clicks.LONGEST_HISTORY / 2}
    return je.plan_sharding(
        _TABLES, mesh, _FEATURES, placement=placement, batch_size=_BATCH, bag_lengths=lengths, rule=_RULE
    )


def train(steps: int, sharding: je.ShardingPlan | None = None) -> dict[str, Any]:
    """Trains with a progress bar, and returns the loss and AUC on held-out clicks."""
    start = time.perf_counter()
    source = clicks.ClickSource(seed=0)
    held_out = source.draw(_HELD_OUT)
    model = nnx.jit(lambda: Dlrm(sharding, nnx.Rngs(0)))()
    tx = je.optimizer(sparse=_RULE, dense=optax.adam(1e-2))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    with tqdm(range(steps), unit="step") as progress:
        for step in progress:
            loss = _step(model, optimizer, source.draw(_BATCH))
            if step % 10 == 0:
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    loss, logits = nnx.jit(_loss)(model, held_out)
    auc = clicks.auc(np.asarray(held_out.labels), np.asarray(logits))
    return {"steps": steps, "loss": float(loss), "auc": auc, "seconds": time.perf_counter() - start}
