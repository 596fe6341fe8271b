"""Predicts whether a user will give a film four stars or more, from the films they rated before.

Trains on MovieLens (GroupLens, https://grouplens.org/datasets/movielens/), which you download yourself.
The last fifth of each user's ratings is held out. The tables are then quantized, and scored again.
It needs the `data` extra.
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
import pyarrow as pa
from flax import nnx
from metrics import auc
from ratings import RatingsError, numbered, read_ratings
from tqdm import tqdm

import jaxembed as je

DIM, BATCH, LONGEST_HISTORY = 32, 512, 50
SPARE = 64  # rows of a table for each id that is hashed into it, so that under 2% of the ids share a row
FORMATS = ("float32", "int8", "int4")
FEATURES = [
    je.FeatureSpec("user", "users"),
    je.FeatureSpec("item", "items"),
    je.FeatureSpec("history", "items", "mean"),
]
NAMES = {False: "jaxembed", True: "nnx.Embed twin"}


class Batch(NamedTuple):
    ids: je.KeyedJagged
    labels: np.ndarray


class Examples:
    """One example per rating, ordered by user and then by time."""

    def __init__(self, ratings: pa.Table) -> None:
        users = numbered(ratings["user"])
        order = np.lexsort((ratings["timestamp"].to_numpy(), users))
        self.ratings, users = ratings.take(order), users[order]
        self.liked = self.ratings["rating"].to_numpy() >= 4
        earlier = np.arange(len(users)) - np.searchsorted(users, users)  # ratings by the same user
        is_test = earlier >= 0.8 * np.bincount(users + 1)[users + 1]
        self.train, self.test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
        self.history_lengths = np.where(users < 0, 0, np.minimum(earlier, LONGEST_HISTORY))
        self.specs = [
            je.TableSpec(name, SPARE * max(numbers.max() + 1, 1), DIM)
            for name, numbers in [("users", users), ("items", numbered(ratings["item"]))]
        ]
        self.pack = je.Packer(self.specs, FEATURES, hashed=["user", "item", "history"])

    def batches(self, chosen: np.ndarray) -> Iterator[Batch]:
        return je.prefetch(np.split(chosen, range(BATCH, len(chosen), BATCH)), self._prepare)

    def _prepare(self, at: np.ndarray) -> Batch:
        lengths, back = self.history_lengths[at], np.arange(LONGEST_HISTORY)
        before = self.ratings["item"].take((at[:, None] - 1 - back)[back < lengths[:, None]])
        history = pa.ListArray.from_arrays(np.pad(lengths.cumsum(), (1, 0)), before.combine_chunks())
        columns = self.ratings.take(at).append_column("history", history)
        return Batch(self.pack(columns), self.liked[at].astype(np.float32))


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
        def mean(embed: nnx.Embed, bags: je.Jagged) -> jax.Array:
            sample = jnp.searchsorted(bags.offsets[1:], jnp.arange(bags.capacity), side="right")
            sums = jax.ops.segment_sum(embed(bags.values), sample, ids.batch_size)
            return sums / jnp.maximum(bags.lengths, 1)[:, None].astype(sums.dtype)

        means = mean(self.users, ids["user"]), mean(self.items, ids["item"]), mean(self.items, ids["history"])
        return jnp.concatenate(means, axis=1)


def build(examples: Examples, twin: bool) -> tuple[Model, nnx.Optimizer]:
    tables = je.Tables.create(examples.specs, jax.random.key(0), FEATURES, init=nnx.initializers.normal(0.05))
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

    def train(model: Model, optimizer: nnx.Optimizer, batch: Batch) -> None:
        _, grads = value_and_grad(loss_of)(model, batch)
        with jax.numpy_dtype_promotion("standard"):  # the twin's plain `optax.adam` fails in strict mode
            optimizer.update(model, grads)

    step = nnx.jit_partial(train, model, optimizer, donate_argnums=0, graph=False)
    rng = np.random.default_rng(0)
    order = np.concatenate([rng.permutation(examples.train) for _ in range(epochs)])
    for batch in tqdm(examples.batches(order), NAMES[twin], -(-len(order) // BATCH)):
        step(batch)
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
        "path",
        type=pathlib.Path,
        help="u.data, ratings.dat, ratings.csv, a .inter or .parquet file, or its folder",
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
    print(f"Read {len(examples.ratings):,} ratings, of which {len(examples.test):,} are held out.")

    result: dict[str, Any] = {"ratings": len(examples.ratings)}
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
