"""Trains on a made-up click stream whose items come and go, and keeps an int8 copy up to date for serving.

Items have 64-bit ids, and new ones arrive at every step. A managed table gives each recent item its own row.
Its rival hashes the ids into as many rows as fit in the same training memory. Both ship their changes as
files to a served copy, which is scored on the traffic that arrives until the next shipment.
The plot needs the `plot` extra.
"""

import argparse
import functools
import json
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from matplotlib.figure import Figure
from metrics import auc
from tqdm import tqdm

import jaxembed as je

DIM, BATCH = 16, 1024
STEPS_PER_SHIPMENT = 10
NEW_ITEMS_PER_STEP = 4
MEAN_AGE = 1000  # of the item in an impression, counted in items that have arrived since
MAP_BYTES = 21  # that a managed table's keys take for each row, in training
# Plain SGD has no state, so a hashed row learns a new item as fast as it learned its first.
LEARNING_RATE = 0.3  # the best of 0.1, 0.2, 0.3, 0.4 and 0.6 for both tables


class Impressions(NamedTuple):
    items: np.ndarray  # int64
    tastes: np.ndarray  # `[impressions, DIM]`: what is known of the user. The first column is 1.
    clicks: np.ndarray
    true_logits: np.ndarray


def stream(shipments: int) -> Iterator[list[Impressions]]:
    """Yields the batches between one shipment and the next. Every call gives the same stream."""
    rng, first = np.random.default_rng(0), 10 * MEAN_AGE
    count = first + NEW_ITEMS_PER_STEP * STEPS_PER_SHIPMENT * shipments
    ids, appeals = rng.integers(2**63, size=count), rng.standard_normal((count, DIM), np.float32)

    def batch(step: int) -> Impressions:
        ages = rng.exponential(MEAN_AGE, BATCH).astype(int) % first
        shown = first + NEW_ITEMS_PER_STEP * step - ages
        tastes = 0.3 * rng.standard_normal((BATCH, DIM), np.float32)
        tastes[:, 0] = 1
        logits = (appeals[shown] * tastes).sum(1)
        return Impressions(ids[shown], tastes, (rng.logistic(size=BATCH) < logits).astype(np.float32), logits)

    for shipment in range(shipments):
        yield [batch(shipment * STEPS_PER_SHIPMENT + at) for at in range(STEPS_PER_SHIPMENT)]


@jax.jit
def predict(tables: Any, ids: je.KeyedJagged, tastes: jax.Array) -> jax.Array:
    return (je.lookup(tables, ids) * tastes).sum(1)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def train(tx: Any, tables: je.Tables, state: Any, ids: je.KeyedJagged, tastes: Any, clicks: Any) -> Any:
    def loss_of(tables: je.Tables) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(predict(tables, ids, tastes), clicks).sum()

    _, grads = je.value_and_grad(loss_of)(tables)
    updates, state = tx.update(grads, state, tables)
    return optax.apply_updates(tables, updates), state


def run(name: str, spec: je.TableSpec, shipments: int, folder: pathlib.Path) -> dict[str, Any]:
    """Trains one table, and returns the AUC of its served copy after each shipment, with some sizes."""
    tables = je.Tables.create([spec], jax.random.key(0), init=jax.nn.initializers.zeros)
    tx = je.fused(je.optim.sgd(LEARNING_RATE))
    state, pack = tx.init(tables), je.Packer([spec], hashed=[] if spec.ids else ["item"], capacity=BATCH)
    mark, replica = je.changes.Mark.of(tables, 0), je.changes.Replica.of(tables, 0, "int8")
    path, aucs, sizes = folder / f"{name}.safetensors", [], []
    for batches in tqdm(stream(shipments), name, shipments):
        scores = []
        for batch in batches:
            ids = pack({"item": batch.items})
            scores.append(predict(replica.tables, ids, batch.tastes))
            tables, state = train(tx, tables, state, ids, batch.tastes, batch.clicks)
        aucs.append(auc(np.concatenate([x.clicks for x in batches]), np.concatenate(scores)))

        changes, mark = je.changes.export(tables, mark.step + len(batches), since=mark)
        changes.save(path)
        replica = replica.apply(je.changes.Changes.load(path))  # a server would do this, on another machine
        sizes.append(path.stat().st_size)
    return {
        "rows": spec.rows,
        "training_bytes": je.memory_report(tables, state).total,
        "served_bytes": je.memory_report(replica.tables).total,
        "shipment_bytes": int(np.mean(sizes)),
        "aucs": aucs,
    }


def best_aucs(shipments: int) -> list[float]:
    """The AUCs of the logits that the clicks were drawn from."""
    periods = (Impressions(*map(np.concatenate, zip(*x, strict=True))) for x in stream(shipments))
    return [auc(x.clicks, x.true_logits) for x in periods]


def plot(results: dict[str, dict[str, Any]], path: pathlib.Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, result in results.items():
        label = f"{name}, {result['rows']:,} rows" if "rows" in result else name
        axes.plot(STEPS_PER_SHIPMENT * np.arange(len(result["aucs"])), result["aucs"], label=label)
    axes.set(xlabel="Training step", ylabel="Served AUC", title="Tables with the same training memory")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4096, help="of the managed table; default: %(default)s")
    parser.add_argument(
        "--plot", type=pathlib.Path, default="drifting_stream.png", help="default: %(default)s"
    )
    parser.add_argument("--quick", action="store_true", help="train for 60 steps instead of 4,000")
    parser.add_argument("--json", action="store_true", help="end the output with one line of JSON")
    args = parser.parse_args()
    if args.rows < 1:
        parser.error(f"--rows must be at least 1, but got {args.rows}")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot must be in a folder that exists, but got {args.plot}")

    shipments = (60 if args.quick else 4000) // STEPS_PER_SHIPMENT
    specs = {
        "managed": je.TableSpec("item", args.rows, DIM, ids=je.Managed(evict="lru")),
        "hashed": je.TableSpec("item", args.rows * (4 * DIM + MAP_BYTES) // (4 * DIM), DIM),
    }
    with tempfile.TemporaryDirectory() as folder:
        results = {name: run(name, spec, shipments, pathlib.Path(folder)) for name, spec in specs.items()}
    results["true logits"] = {"aucs": best_aucs(shipments)}
    for name, result in results.items():
        result["auc"] = float(np.mean(result["aucs"][shipments // 2 :]))
        print(f"{name}: AUC {result['auc']:.4f} over the second half of the stream")
        if name in specs:
            print(
                "  {rows:,} rows: {training_bytes:,} bytes in training, {served_bytes:,} served, "
                "{shipment_bytes:,} in a shipment".format(**result)
            )
    plot(results, args.plot)
    print(f"Wrote {args.plot}")
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
