"""Predicts whether a user will give a film four stars or more, from the films they rated before.

Trains on MovieLens (GroupLens, https://grouplens.org/datasets/movielens/), which you download yourself.
The last fifth of each user's ratings is held out. The tables are then quantized, and scored again.
"""

import argparse
import json
import pathlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from ratings import Ratings, RatingsError, read_ratings
from tqdm import tqdm

import jaxembed as je
from jaxembed.workloads.clicks import auc

DIM, BATCH, LONGEST_HISTORY = 32, 512, 50
FORMATS = ("float32", "int8", "int4")
NAMES = {False: "jaxembed", True: "nnx.Embed twin"}


class Batch(NamedTuple):
    ids: je.KeyedJagged
    labels: np.ndarray


class Examples:
    """One example per rating, ordered by user and then by time."""

    def __init__(self, ratings: Ratings) -> None:
        order = np.lexsort((ratings.times, ratings.users))
        self.users, self.items, self.liked = (
            ratings.users[order],
            ratings.items[order],
            ratings.stars[order] >= 4,
        )
        self.earlier = np.arange(len(order)) - np.searchsorted(
            self.users, self.users
        )  # ratings by the same user
        is_test = self.earlier >= 0.8 * np.bincount(self.users)[self.users]
        self.train, self.test = np.flatnonzero(~is_test), np.flatnonzero(is_test)

    def batches(self, chosen: np.ndarray) -> Iterator[Batch]:
        for start in range(0, len(chosen), BATCH):
            at = chosen[start : start + BATCH]
            before = self.items[np.maximum(at[:, None] - 1 - np.arange(LONGEST_HISTORY), 0)]
            history = je.Jagged.from_padded(
                before, np.minimum(self.earlier[at], LONGEST_HISTORY), capacity=before.size
            )
            features = {"user": self.users[at], "item": self.items[at], "history": history}
            ids = je.KeyedJagged.from_dict(features, capacity=len(at) * (LONGEST_HISTORY + 2))
            yield Batch(ids, self.liked[at].astype(np.float32))


class Model(nnx.Module):
    def __init__(self, embed: nnx.Module, rngs: nnx.Rngs) -> None:
        self.embed = embed
        self.hidden = nnx.Linear(5 * DIM, 64, rngs=rngs)
        self.output = nnx.Linear(64, 1, rngs=rngs)

    def __call__(self, ids: je.KeyedJagged) -> jax.Array:
        user, item, history = jnp.split(self.embed(ids), 3, axis=1)
        features = jnp.concatenate([user, item, history, user * item, history * item], axis=1)
        return self.output(nnx.relu(self.hidden(features)))[:, 0]


class DenseTwin(nnx.Module):
    """The same lookup from `nnx.Embed`, with table-sized gradients."""

    def __init__(self, tables: je.Tables) -> None:
        def embed(array: jax.Array) -> nnx.Embed:
            return nnx.Embed(*array.shape, embedding_init=lambda *_: array, rngs=nnx.Rngs(0))

        self.users, self.items = map(embed, tables.to_arrays().values())

    def __call__(self, ids: je.KeyedJagged) -> jax.Array:
        user, item = (ids[key].values[: ids.batch_size] for key in ("user", "item"))
        history = ids["history"]
        sample = jnp.searchsorted(history.offsets[1:], jnp.arange(history.capacity), side="right")
        sums = jax.ops.segment_sum(self.items(history.values), sample, ids.batch_size)
        means = sums / jnp.maximum(history.lengths, 1)[:, None]
        return jnp.concatenate([self.users(user), self.items(item), means], axis=1)


def build(examples: Examples, twin: bool) -> tuple[Model, nnx.Optimizer]:
    tables = je.Tables.create(
        [
            je.TableSpec("users", examples.users.max() + 1, DIM),
            je.TableSpec("items", examples.items.max() + 1, DIM),
        ],
        jax.random.key(0),
        [
            je.FeatureSpec("user", "users"),
            je.FeatureSpec("item", "items"),
            je.FeatureSpec("history", "items", "mean"),
        ],
        init=nnx.initializers.normal(0.05),
    )
    sparse, dense = je.optim.rowwise_adagrad(0.02), optax.adam(2e-3)
    if twin:
        model = Model(DenseTwin(tables), nnx.Rngs(1))
        labels = {"embed": "sparse", "hidden": "dense", "output": "dense"}
        tx = optax.partition({"sparse": sparse, "dense": dense}, nnx.State(labels))
    else:
        model = Model(je.nnx.EmbeddingBags.from_tables(tables), nnx.Rngs(1))
        tx = je.optimizer(sparse=sparse, dense=dense)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def fit(examples: Examples, epochs: int, twin: bool) -> Model:
    model, optimizer = build(examples, twin)
    value_and_grad = nnx.value_and_grad if twin else je.nnx.value_and_grad

    def loss_of(model: Model, batch: Batch) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(model(batch.ids), batch.labels).mean()

    @nnx.jit(donate_argnums=(0, 1))
    def step(model: Model, optimizer: nnx.Optimizer, batch: Batch) -> None:
        _, grads = value_and_grad(loss_of)(model, batch)
        optimizer.update(model, grads)

    rng = np.random.default_rng(0)
    order = np.concatenate([rng.permutation(examples.train) for _ in range(epochs)])
    for batch in tqdm(examples.batches(order), NAMES[twin], -(-len(order) // BATCH)):
        step(model, optimizer, batch)
    return model


def score(model: Model, examples: Examples) -> float:
    """The AUC on the ratings that are held out."""
    predict = nnx.jit(Model.__call__)
    scores = [predict(model, batch.ids) for batch in examples.batches(examples.test)]
    return auc(examples.liked[examples.test], np.concatenate(scores))


def serve(model: Model, examples: Examples, format: str) -> dict[str, float]:
    """The size and the score of the model's tables in a format for serving."""
    tables, served = model.embed.tables.quantize(format), nnx.clone(model)
    served.embed = je.nnx.EmbeddingBags.from_tables(tables)
    return {"bytes": je.memory_report(tables).weights, "auc": score(served, examples)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path", type=pathlib.Path, help="u.data, ratings.dat, ratings.csv, a .inter file, or its folder"
    )
    parser.add_argument("--epochs", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--twin", action="store_true", help="also train the same model built from nnx.Embed")
    parser.add_argument("--json", action="store_true", help="end the output with one line of JSON")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, but got {args.epochs}")
    try:
        examples = Examples(read_ratings(args.path))
    except RatingsError as error:
        parser.exit(2, f"{error}\n")
    if len(set(examples.liked[examples.test])) < 2:
        parser.exit(2, f"{args.path} has too few ratings: those held out must include likes and dislikes.\n")
    print(f"Read {len(examples.users):,} ratings, of which {len(examples.test):,} are held out.")

    result: dict[str, Any] = {"ratings": len(examples.users)}
    for twin in [False, True][: 1 + args.twin]:
        start = time.perf_counter()
        model = fit(examples, args.epochs, twin)
        reached = result["twin_auc" if twin else "auc"] = score(model, examples)
        print(f"{NAMES[twin]}: test AUC {reached:.4f} after {time.perf_counter() - start:.1f} s")
        if not twin:
            result["served"] = {format: serve(model, examples, format) for format in FORMATS}
            for format, served in result["served"].items():
                print(f"  {format:>7} tables: {served['bytes']:>11,} bytes, test AUC {served['auc']:.4f}")
    if args.json:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
