"""Predicts each user's next item from their history, with causal attention and no padding.

Without a path it trains on made-up histories, in which 60% of a user's items come from one genre of ten
items. With one, it trains on MovieLens (GroupLens, https://grouplens.org/datasets/movielens/). Each user's
last item is held out, and the score is how often it is among the ten best of all items. Reading
MovieLens needs the `data` extra.
"""

import argparse
import json
import pathlib
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import trange

import jaxembed as je

DIM, HEADS, BATCH, LONGEST, NEGATIVES = 64, 2, 64, 128, 256


def made_up_histories(rng: np.random.Generator) -> list[np.ndarray]:
    def history(length: int) -> np.ndarray:
        liked = 10 * rng.integers(50) + rng.integers(10, size=length)
        return np.where(rng.random(length) < 0.6, liked, rng.integers(500, size=length))

    return [history(length) for length in 6 + rng.geometric(1 / 16, 2000)]


def movielens_histories(path: pathlib.Path) -> list[np.ndarray]:
    from ratings import numbered, read_ratings  # only this needs Arrow

    ratings = read_ratings(path).drop_null()  # a history is made of known items of a known user
    users, items = numbered(ratings["user"]), numbered(ratings["item"])
    order = np.lexsort((ratings["timestamp"].to_numpy(), users))
    histories = np.split(items[order], np.cumsum(np.bincount(users))[:-1])
    return [history for history in histories if len(history) >= 3]


class Model(nnx.Module):
    def __init__(self, items: int, activation: Literal["softmax", "silu"], rngs: nnx.Rngs) -> None:
        self.activation = activation
        specs = [je.TableSpec("item", items, DIM), je.TableSpec("position", LONGEST, DIM)]
        self.embed = je.nnx.EmbeddingBags(specs, rngs=rngs)
        self.project = nnx.Linear(DIM, 3 * DIM, rngs=rngs)
        self.before, self.after = nnx.LayerNorm(DIM, rngs=rngs), nnx.LayerNorm(DIM, rngs=rngs)
        self.mix = nnx.Linear(2 * DIM, DIM, rngs=rngs)

    def rows(self, table: str, ids: je.Jagged) -> jax.Array:
        return self.embed.sequence(ids, features=[table]).values

    def __call__(self, history: je.Jagged) -> jax.Array:
        """A vector for each item of each history, which has seen that item and those before it."""
        positions = je.ops.repeat_arange(history.lengths, history.capacity)
        x = self.before(self.rows("item", history) + self.rows("position", positions))
        # Dense layers work on the values alone, as they would on any batch.
        q, k, v = (
            je.Jagged(part.reshape(-1, HEADS, DIM // HEADS), history.offsets)
            for part in jnp.split(self.project(x), 3, axis=1)
        )
        seen = je.ops.jagged_attention(q, k, v, LONGEST, causal=True, activation=self.activation)
        return self.mix(jnp.concatenate([x, self.after(seen.values.reshape(-1, DIM))], axis=1))


def sampled_loss(model: Model, history: je.Jagged, following: je.Jagged, negatives: je.Jagged) -> jax.Array:
    """Softmax over the true next item and a few random ones, so that a step touches few rows of the table."""
    state = model(history)
    right = (state * model.rows("item", following)).sum(1, keepdims=True)
    scores = jnp.concatenate([right, state @ model.rows("item", negatives).T], axis=1)
    losses = je.Jagged(-jax.nn.log_softmax(scores)[:, 0], history.offsets)
    return je.ops.jagged_sum(losses).sum() / history.lengths.sum()


def train(model: Model, optimizer: nnx.Optimizer, *batch: je.Jagged) -> jax.Array:
    loss, grads = je.nnx.value_and_grad(sampled_loss)(model, *batch)
    optimizer.update(model, grads)
    return loss


@nnx.jit
def top_ten(model: Model, history: je.Jagged, every_item: je.Jagged) -> jax.Array:
    last = model(history)[history.offsets[1:] - 1]
    return jax.lax.top_k(last @ model.rows("item", every_item).T, 10)[1]


def fit(histories: list[np.ndarray], steps: int, activation: Literal["softmax", "silu"]) -> dict[str, float]:
    rng, items = np.random.default_rng(0), max(10, *(history.max() + 1 for history in histories))
    known, held_out = [x[:-1][-LONGEST - 1 :] for x in histories], np.array([x[-1] for x in histories])
    model = Model(items, activation, nnx.Rngs(0))
    tx = je.optimizer(sparse=je.optim.rowwise_adagrad(0.05), dense=optax.adam(3e-3))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = nnx.jit_partial(train, model, optimizer, donate_argnums=0, graph=False)

    # One capacity for all batches, so that the step compiles once.
    batches = rng.integers(len(known), size=(steps, BATCH))
    capacity = int(np.array([len(x) - 1 for x in known])[batches].sum(1).max())
    for users in (batches[at] for at in trange(steps)):
        history = je.Jagged.from_lists([known[user][:-1] for user in users], capacity)
        following = je.Jagged.from_lists([known[user][1:] for user in users], capacity)
        loss = step(history, following, je.Jagged.from_lists([rng.integers(items, size=NEGATIVES)]))

    every_item, best = je.Jagged.from_lists([np.arange(items)]), []
    for start in range(0, len(known), 2048):
        history = je.Jagged.from_lists([x[-LONGEST:] for x in known[start : start + 2048]], "bucket")
        best.append(top_ten(model, history, every_item))
    popular = np.argsort(np.bincount(np.concatenate(known), minlength=items))[-10:]
    return {
        "loss": float(loss),
        "hit_rate": float((np.concatenate(best) == held_out[:, None]).any(1).mean()),
        "popular_hit_rate": float(np.isin(held_out, popular).mean()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=pathlib.Path, nargs="?", help="MovieLens ratings, as for movielens.py")
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--activation", choices=["softmax", "silu"], default="softmax", help="silu is HSTU's")
    parser.add_argument("--json", action="store_true", help="end the output with one line of JSON")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, but got {args.steps}")
    try:
        histories = (
            movielens_histories(args.path) if args.path else made_up_histories(np.random.default_rng(0))
        )
    except ValueError as error:
        parser.exit(2, f"{error}\n")
    if not histories:
        parser.exit(2, f"{args.path} has no user with three ratings, the fewest to train and test on.\n")
    result = fit(histories, args.steps, args.activation)
    print(
        "Hit rate at 10: {hit_rate:.3f}; for the most popular items, {popular_hit_rate:.3f}".format(**result)
    )
    if args.json:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
