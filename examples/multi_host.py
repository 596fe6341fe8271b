"""Trains sharded tables with one process on each host, and resumes from the last checkpoint.

On each of two hosts, with RANK set to 0 and to 1, and a folder that both can reach:

    python examples/multi_host.py CHECKPOINTS --coordinator HOST0:1234 --processes 2 --rank $RANK

Without those options it uses the devices of this host, and can resume what several hosts saved.
"""

import argparse
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxembed as je

BATCH = 512  # of all hosts together
USERS, ITEMS, TOPICS, LONGEST_HISTORY, DENSE_FEATURES, DIM = 10_000, 2_000, 8, 12, 4, 16
TABLES = [je.TableSpec("users", USERS, DIM), je.TableSpec("items", ITEMS, DIM)]
FEATURES = [
    je.FeatureSpec("user", "users"),
    je.FeatureSpec("item", "items"),
    je.FeatureSpec("history", "items", pooling="mean"),
]
pack = je.Packer(TABLES, FEATURES)
tx = je.optimizer(sparse=je.optim.rowwise_adagrad(0.5), dense=optax.adam(1e-2))


class Batch(NamedTuple):
    ids: je.KeyedJagged
    dense: np.ndarray
    labels: np.ndarray


def made_up_clicks(number: int) -> dict[str, np.ndarray]:
    """Returns the columns of a batch. Users mostly click on items of the topic that their history shows."""
    rng = np.random.default_rng(number)
    users, items = rng.integers(USERS, size=BATCH), rng.integers(ITEMS, size=BATCH)
    history = TOPICS * rng.integers(ITEMS // TOPICS, size=(BATCH, LONGEST_HISTORY)) + users[:, None] % TOPICS
    history[rng.random(history.shape) < 0.5] = -1  # padding
    dense = rng.standard_normal((BATCH, DENSE_FEATURES), np.float32)
    labels = rng.logistic(size=BATCH) < 4 * (items % TOPICS == users % TOPICS) + dense[:, 0] - 2
    return {"user": users, "item": items, "history": history, "dense": dense, "label": labels.astype("f")}


def loss_fn(params: Any, batch: Batch) -> jax.Array:
    user, item, history = jnp.split(je.lookup(params["tables"], batch.ids), 3, axis=1)
    logits = (item * (user + history)).sum(1) + batch.dense @ params["dense"] + params["bias"]
    return optax.sigmoid_binary_cross_entropy(logits, batch.labels).mean()


@jax.jit(donate_argnums=0)
def step(carry: dict[str, Any], batch: Batch) -> tuple[dict[str, Any], jax.Array]:
    loss, grads = je.value_and_grad(loss_fn)(carry["params"], batch)
    updates, state = tx.update(grads, carry["state"], carry["params"])
    return {"params": optax.apply_updates(carry["params"], updates), "state": state}, loss


def own_samples(columns: dict[str, Any]) -> Batch:
    """Packs this host's part of the batch. A real pipeline would read only that part."""
    size = BATCH // jax.process_count()
    mine = {name: column[jax.process_index() * size :][:size] for name, column in columns.items()}
    return Batch(pack(mine), mine["dense"], mine["label"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoints", help="a folder")
    parser.add_argument("--steps", type=int, default=200, help="in all, those already saved included")
    parser.add_argument("--placement", choices=["table", "row", "column", "auto"], default="row")
    parser.add_argument("--coordinator", help="the address and port of the process of rank 0")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--rank", type=int)
    args = parser.parse_args()
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator, args.processes, args.rank, coordinator_bind_address=args.coordinator
        )

    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    if BATCH % mesh.size:
        parser.error(f"{mesh.size} devices cannot share a batch of {BATCH}; use a power of two")
    plan = je.plan_sharding(TABLES, mesh, FEATURES, placement=args.placement, batch_size=BATCH)

    @jax.jit
    def create() -> dict[str, Any]:
        tables = je.Tables.create(TABLES, jax.random.key(0), FEATURES, sharding=plan)
        params = {"tables": tables, "dense": jnp.zeros(DENSE_FEATURES), "bias": jnp.zeros(())}
        return {"params": params, "state": tx.init(params)}

    done = je.checkpoint.latest_step(args.checkpoints) or 0
    carry = je.checkpoint.restore(args.checkpoints, jax.eval_shape(create)) if done else create()
    capacity = BATCH // mesh.size * (LONGEST_HISTORY + 2)  # the most ids that one device can get
    batches, losses = map(made_up_clicks, range(done, args.steps)), []
    for batch in je.prefetch(batches, lambda columns: plan.split(own_samples(columns), capacity)):
        carry, loss = step(carry, batch)
        losses.append(float(loss))
    if losses:
        je.checkpoint.save(args.checkpoints, args.steps, carry, keep=2)
    if jax.process_index() == 0:
        print(plan)
        print(json.dumps({"from": done, "to": max(args.steps, done), "last_losses": losses[-3:]}))


if __name__ == "__main__":
    main()
