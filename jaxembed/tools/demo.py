"""`jaxembed demo`: a small DLRM-style model in Flax NNX, trained on generated clicks."""

import pathlib
import time
from collections.abc import Iterable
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
_BATCH, _HELD_OUT = 1024, 16  # the samples in a batch, and the batches that are held out
_TABLES = [je.TableSpec("users", clicks.USERS, _DIM), je.TableSpec("items", clicks.ITEMS, _DIM)]
# A quarter of each managed table is spare, so that hardly any key is evicted.
_MANAGED = [je.TableSpec(x.name, x.rows * 4 // 3, x.dim, ids=je.Managed()) for x in _TABLES]
_FEATURES = [
    je.FeatureSpec("user", "users"),
    je.FeatureSpec("item", "items"),
    je.FeatureSpec("history", "items", pooling="mean"),
]
_OPTIMIZER = je.optim.rowwise_adagrad(0.5)
_INIT = nnx.initializers.normal(0.05)
_SEED = 0  # initializes the tables


class Dlrm(nnx.Module):
    """Embeds every feature, takes their pairwise dot products, and feeds all that to an MLP."""

    def __init__(self, tables: je.Tables, rngs: nnx.Rngs) -> None:
        self.bags = je.nnx.EmbeddingBags.from_tables(tables)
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


def _step(model: Dlrm, optimizer: nnx.Optimizer, batch: clicks.Clicks) -> jax.Array:
    (loss, _), grads = je.nnx.value_and_grad(_loss, has_aux=True)(model, batch)
    optimizer.update(model, grads)
    return loss


def plan(placement: str, managed: bool) -> je.ShardingPlan:
    """Plans the sharding of the tables over all visible devices."""
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    lengths = {"history": clicks.LONGEST_HISTORY / 2}
    return je.plan_sharding(
        _MANAGED if managed else _TABLES,
        mesh,
        _FEATURES,
        placement=placement,
        batch_size=_BATCH,
        bag_size=lengths,
        rule=_OPTIMIZER,
    )


def offload(fraction: float, store: pathlib.Path | None) -> je.TableCache:
    """Offloads the users' table. The items stay on the device, because one batch reads most of them."""
    return je.TableCache(
        _TABLES,
        jax.random.key(_SEED),
        _FEATURES,
        rule=_OPTIMIZER,
        fraction=fraction,
        resident=["items"],
        directory=store and store / "jaxembed-demo",
        existing="replace",
        init=_INIT,
    )


def train(
    steps: int,
    sharding: je.ShardingPlan | None = None,
    cache: je.TableCache | None = None,
    managed: bool = False,
) -> dict[str, Any]:
    """Trains with a progress bar, and returns the loss and AUC on held-out clicks."""
    start = time.perf_counter()
    source, specs = clicks.ClickSource(seed=0, raw_ids=managed), _MANAGED if managed else _TABLES
    held_out = [source.draw(_BATCH) for _ in range(_HELD_OUT)]

    @nnx.jit
    def create() -> Dlrm:
        if cache:
            return Dlrm(cache.create_tables(), nnx.Rngs(1))
        key = jax.random.key(_SEED)
        return Dlrm(je.Tables.create(specs, key, _FEATURES, init=_INIT, sharding=sharding), nnx.Rngs(1))

    model = create()
    optimizer = nnx.Optimizer(model, je.optimizer(sparse=_OPTIMIZER, dense=optax.adam(1e-2)), wrt=nnx.Param)
    step = nnx.jit_partial(_step, model, optimizer, donate_argnums=0, graph=False)
    pack = je.Packer(specs, _FEATURES)

    def ready(raw: Iterable[dict[str, np.ndarray]]) -> Iterable[clicks.Clicks]:
        batches = je.prefetch(raw, lambda x: clicks.Clicks(pack(x), x["dense"], x["label"]))
        return (cache.load((model, optimizer), x)[1] for x in cache.prefetch(batches)) if cache else batches

    with tqdm(ready(source.draw(_BATCH) for _ in range(steps)), total=steps, unit="step") as progress:
        for number, batch in enumerate(progress):
            loss = step(batch)
            if number % 10 == 0:
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    evaluate = nnx.jit(_loss)
    losses, logits = zip(*(evaluate(model, batch) for batch in ready(held_out)), strict=True)
    auc = clicks.auc(np.concatenate([columns["label"] for columns in held_out]), np.concatenate(logits))
    if cache:
        cache.flush((model, optimizer))
    counts = {name: x._asdict() for name, x in model.bags.tables.key_counts().items()}
    return ({"keys": counts} if counts else {}) | {
        "steps": steps,
        "loss": float(np.mean(losses)),
        "auc": auc,
        "seconds": time.perf_counter() - start,
    }
