"""Predicts each user's next item from their history, with HSTU or SASRec and no padding.

Without a path it trains on made-up histories, in which 60% of a user's items come from one genre of ten
items. With one, it trains on MovieLens of any size (GroupLens, https://grouplens.org/datasets/movielens/),
which needs the `data` extra. The loss is that of the HSTU paper: a softmax over the next item and 128 random
ones, on cosines, though at a higher temperature. Each user's last item is held out for the test, and the one
before it for choosing the best step. Both are ranked among all items.
"""

import argparse
import json
import pathlib
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from tqdm import trange

import jaxembed as je

LONGEST, DROPOUT = 50, 0.2
BATCH, RATE, NEGATIVES, TEMPERATURE, CHECK_EVERY = 32, 2e-3, 128, 0.15, 100


class Size(NamedTuple):
    dim: int = 64
    heads: int = 2
    layers: int = 2
    longest: int = LONGEST
    dtype: str = "float32"  # in which the blocks compute


class Events(NamedTuple):
    """All users' events, by user and then by time. Each user has at least four."""

    items: np.ndarray
    seconds: np.ndarray
    offsets: np.ndarray


class Batch(NamedTuple):
    """Some stretches of histories, with the event that follows each of their own."""

    items: je.Jagged
    seconds: je.Jagged
    next_items: je.Jagged
    next_seconds: je.Jagged


def made_up_events() -> Events:
    rng = np.random.default_rng(0)
    lengths = 6 + rng.geometric(1 / 16, 2000)
    count, genres = lengths.sum(), np.repeat(rng.integers(50, size=len(lengths)), lengths)
    liked, others = 10 * genres + rng.integers(10, size=count), rng.integers(500, size=count)
    items, seconds = np.where(rng.random(count) < 0.6, liked, others), rng.integers(1, 999, count).cumsum()
    return Events(items, seconds, np.cumsum([0, *lengths]))


def movielens_events(path: pathlib.Path) -> Events:
    from ratings import numbered, read_ratings  # only this needs Arrow

    ratings = read_ratings(path).drop_null()  # a history is made of known items of a known user
    users, times = numbered(ratings["user"]), ratings["timestamp"].to_numpy()
    seconds = times.astype("datetime64[s]").view(np.int64) if times.dtype.kind == "M" else times
    order, counts = np.lexsort((times, users)), np.bincount(users)
    order = order[counts[users[order]] >= 4]
    if not len(order):
        raise ValueError(f"{path} has no user with four ratings, the fewest to train, validate and test on.")
    if not (span := np.ptp(seconds.astype(float))) < 2**31:
        raise ValueError(
            f"The timestamps of {path} span {span:,.0f}, which is over 68 years; give them in seconds."
        )
    offsets = np.cumsum([0, *counts[counts >= 4]])
    return Events(
        numbered(ratings["item"])[order], (seconds[order] - seconds.min()).astype(np.int32), offsets
    )


def lengths_before(events: Events, ends: np.ndarray) -> np.ndarray:
    """Returns how many events of its user come before each of the events `ends`, up to `LONGEST`."""
    return np.minimum(ends - events.offsets[events.offsets.searchsorted(ends, "right") - 1], LONGEST)


def batch_before(events: Events, ends: np.ndarray, capacity: Any) -> Batch:
    lengths = lengths_before(events, ends)
    places = np.repeat(ends - lengths.cumsum(), lengths) + np.arange(lengths.sum())
    columns = (column[places + later] for later in (0, 1) for column in (events.items, events.seconds))
    return Batch(*(je.Jagged.from_lengths(column, lengths, capacity) for column in columns))


class Model(nnx.Module):
    def __init__(self, items: int, kind: str, rngs: nnx.Rngs, size: Size) -> None:
        (dim, heads, layers, longest, dtype), small = size, nnx.initializers.truncated_normal(0.02)
        specs = [je.TableSpec("item", items, dim, init=small), je.TableSpec("position", longest, dim)]
        options: dict[str, Any] = {"dropout": DROPOUT, "dtype": dtype, "rngs": rngs}
        self.embed, self.dropout = je.nnx.EmbeddingBags(specs, rngs=rngs), nnx.Dropout(DROPOUT, rngs=rngs)
        self.blocks = nnx.List(
            je.nnx.HstuBlock(dim, heads, longest, time_buckets=129, **options)
            if kind == "hstu"
            else je.nnx.SasRecBlock(dim, heads, **options)
            for _ in range(layers)
        )

    def __call__(self, batch: Batch) -> je.Jagged:
        """A vector for each item of each history, which has seen that item and those before it."""
        positions = je.ops.repeat_arange(batch.items.lengths, batch.items.capacity)
        items = self.embed.sequence(batch.items, features=["item"]).values
        values = items.shape[1] ** 0.5 * items + self.embed.sequence(positions, features=["position"]).values
        return self.encode(je.Jagged(self.dropout(values), batch.items.offsets), batch)

    def encode(self, x: je.Jagged, batch: Batch) -> je.Jagged:
        times = {"timestamps": batch.seconds, "query_timestamps": batch.next_seconds}
        for block in self.blocks:
            x = block(x, **times) if isinstance(block, je.nnx.HstuBlock) else block(x)
        return x


def sampled_loss(model: Model, batch: Batch, key: jax.Array) -> jax.Array:
    options: dict[str, Any] = {"key": key, "temperature": TEMPERATURE, "normalize": True}
    losses = je.sampled_softmax(
        model.embed.tables, "item", model(batch), batch.next_items, NEGATIVES, **options
    )
    return losses.values.sum() / batch.items.lengths.sum().astype(np.float32)


def train(model: Model, optimizer: nnx.Optimizer, batch: Batch, key: jax.Array) -> jax.Array:
    loss, grads = je.nnx.value_and_grad(sampled_loss)(
        model, batch, jax.random.fold_in(key, optimizer.step[...])
    )
    optimizer.update(model, grads)
    return loss


def training_step(model: Model) -> Any:
    """Returns a compiled function of a batch and a key, which trains `model` and returns the loss."""
    tx = je.optimizer(sparse=je.optim.adam(RATE, b2=0.98), dense=optax.adam(RATE, b2=0.98))
    return nnx.jit_partial(
        train, model, nnx.Optimizer(model, tx, wrt=nnx.Param), donate_argnums=0, graph=False
    )


@nnx.jit
def top_ten(model: Model, batch: Batch, seen: je.Jagged | None) -> jax.Array:
    last = model(batch).values[batch.items.offsets[1:] - 1]
    return je.top_k(model.embed.tables, "item", last, 10, exclude=seen, normalize=True)[1]


def evaluate(model: Model, events: Events, from_end: int, exclude_seen: bool) -> dict[str, float]:
    """Ranks the event that is `from_end` places before the end of each history."""
    model, hits = nnx.view(model, deterministic=True), []
    for first in range(0, len(events.offsets) - 1, 4096):
        edges = events.offsets[first : first + 4097]
        ends, seen = edges[1:] - from_end, None
        if exclude_seen:
            seen = je.Jagged.from_lists(
                [events.items[a:b] for a, b in zip(edges, ends, strict=False)], "bucket"
            )
        hits.append(
            np.asarray(top_ten(model, batch_before(events, ends, "bucket"), seen)) == events.items[ends, None]
        )
    by_rank = np.concatenate(hits).mean(0)
    return {"hit_rate": float(by_rank.sum()), "ndcg": float(by_rank @ (1 / np.log2(np.arange(2, 12))))}


def fit(events: Events, args: argparse.Namespace, model_class: type[Model] = Model) -> dict[str, float]:
    items, key = max(int(events.items.max()) + 1, 10), jax.random.key(args.seed)
    model = model_class(items, args.model, nnx.Rngs(args.seed), Size())
    step = training_step(model)

    # A sample ends at any event but a user's first and their last two. The test counts each user once, so the
    # events of heavy users are drawn less often. One capacity serves all batches.
    trained = np.delete(
        np.arange(len(events.items)), [*events.offsets[:-1], *events.offsets[1:] - 1, *events.offsets[1:] - 2]
    )
    odds = np.diff(events.offsets)[events.offsets.searchsorted(trained, "right") - 1] ** -0.5
    batches = np.random.default_rng(args.seed).choice(trained, (args.steps, BATCH), p=odds / odds.sum())
    capacity, best = int(lengths_before(events, batches).sum(1).max()), {"validation_ndcg": -1.0}
    for done in (progress := trange(1, args.steps + 1)):
        loss = step(batch_before(events, batches[done - 1], capacity), key)
        if done % CHECK_EVERY == 0 or done == args.steps:
            ndcg = evaluate(model, events, 2, args.exclude_seen)["ndcg"]
            progress.set_postfix(loss=float(loss), validation_ndcg=ndcg)
            if ndcg > best["validation_ndcg"]:
                best = {
                    "step": done,
                    "validation_ndcg": ndcg,
                    **evaluate(model, events, 1, args.exclude_seen),
                }
    popular = np.argsort(np.bincount(events.items[trained], minlength=items))[-10:]
    return best | {"popular_hit_rate": float(np.isin(events.items[events.offsets[1:] - 1], popular).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=pathlib.Path, nargs="?", help="MovieLens ratings, as for movielens.py")
    parser.add_argument("--model", choices=["hstu", "sasrec"], default="hstu", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument(
        "--exclude-seen", action="store_true", help="rank only the items that a user has not had"
    )
    parser.add_argument("--json", action="store_true", help="end the output with one line of JSON")
    args = parser.parse_args()
    if args.steps < 1 or args.seed < 0:
        parser.error(
            f"--steps must be at least 1 and --seed at least 0, but got {args.steps} and {args.seed}"
        )
    try:
        events = movielens_events(args.path) if args.path else made_up_events()
    except ValueError as error:
        parser.exit(2, f"{error}\n")
    result = fit(events, args)
    report = "At step {step}: HR@10 {hit_rate:.3f} and NDCG@10 {ndcg:.3f}. The most popular items have HR@10 "
    print((report + "{popular_hit_rate:.3f}.").format(**result))
    if args.json:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
