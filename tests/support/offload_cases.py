"""A small model that trains with and without a cache. As a script, it trains and saves until stopped."""

import functools
import itertools
import resource
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import apply, pack, random_weights

import jaxembed as je

# Two offloaded stacks, a resident table between two that share one, and a table with two features.
SPECS = [
    je.TableSpec("a", 200, 4),
    je.TableSpec("small", 5, 4),
    je.TableSpec("b", 160, 6),
    je.TableSpec("c", 120, 4),
]
FEATURES = [
    je.FeatureSpec("a1", "a"),
    je.FeatureSpec("b", "b", "mean"),
    je.FeatureSpec("small", "small"),
    je.FeatureSpec("a2", "a", "sqrtn"),
    je.FeatureSpec("c", "c", "weighted_mean"),
]
ROWS = {spec.name: spec.rows for spec in SPECS}
ADAM = je.optim.adam(0.05)


def make_cache(rule=ADAM, seed=0, **options):
    options = {"fraction": 0.1, "resident": ["small"]} | options
    return je.TableCache(SPECS, jax.random.key(seed), FEATURES, rule=rule, **options)


def draw(seed):
    """Skewed ids, so that evicted rows soon return, with ids of -1, empty bags and garbage in the padding."""
    rng = np.random.default_rng(seed)

    def bag(rows):
        return (rng.random(rng.integers(3)) ** 3 * rows - 1).round().astype(int).tolist()

    bags = {f.name: [bag(ROWS[f.table]) for _ in range(4)] for f in reversed(FEATURES)}
    return {"ids": pack(bags, 7), "weights": pack(random_weights(rng, bags), np.nan)}


@functools.cache
def trainer(rule, implementation=None):
    tx = je.optimizer(rule, optax.adam(0.01), implementation=implementation)

    def loss(params, batch):
        pooled = je.lookup(params["tables"], batch["ids"], batch["weights"], implementation=implementation)
        return jnp.square(pooled @ params["head"] - 1).mean()

    @jax.jit(donate_argnums=0)
    def step(run, batch):
        value, grads = je.value_and_grad(loss)(run["params"], batch)
        params, state = apply(tx, run["params"], run["state"], grads)
        return {"params": params, "state": state}, value

    return tx, step


def start(cache=None, rule=ADAM, implementation=None):
    tables = cache.create_tables() if cache else je.Tables.create(SPECS, jax.random.key(0), FEATURES)
    params = {"tables": tables, "head": jnp.linspace(-1, 1, tables.output_dim)}
    return {"params": params, "state": trainer(rule, implementation)[0].init(params)}


def train(run, steps, cache=None, rule=ADAM, implementation=None, overlap=True):
    batches, losses = map(draw, steps), []
    for batch in cache.prefetch(batches) if cache and overlap else batches:
        if cache:
            run, batch = cache.load(run, batch)
        run, loss = trainer(rule, implementation)[1](run, batch)
        losses.append(loss)
    return run, np.array(losses)


def as_resident(cache, run, folder, rule=ADAM):
    je.checkpoint.save(folder, 0, run, cache=cache)
    return je.checkpoint.restore(folder, jax.eval_shape(lambda: start(rule=rule)))


# One small table, and a step that is quick to compile.

TINY = [je.TableSpec("t", 40, 2)]


def tiny(rule=ADAM, **options):
    """A cache of 4 slots, and its first tables and state."""
    cache = je.TableCache(TINY, jax.random.key(0), rule=rule, **{"fraction": 0.1} | options)
    tables = cache.create_tables()
    return cache, (tables, () if rule is None else tiny_optimizer(rule).init(tables))


def ids_of(*rows):
    return je.KeyedJagged.from_dict({"t": np.array(rows, np.int32)})


tiny_optimizer = functools.cache(je.fused)


@functools.cache
def tiny_step(rule=ADAM, donate=True):
    def step(run, ids):
        grads = je.value_and_grad(lambda tables: jnp.square(je.lookup(tables, ids) - 1).sum())(run[0])[1]
        return apply(tiny_optimizer(rule), *run, grads)

    return jax.jit(step, donate_argnums=(0,) * donate)


def tiny_train(cache, run, steps, rule=ADAM, donate=True):
    """Each batch has two rows of the one before, and the first rows return in step 4."""
    for at in steps:
        ids = ids_of(*(np.arange(2 * at, 2 * at + 4) % 9))
        run = tiny_step(rule, donate)(*(cache.load(run, ids) if cache else (run, ids)))
    return run


@functools.cache
def tiny_weights(steps, rule=ADAM):
    """Of the resident table."""
    tables = je.Tables.create(TINY, jax.random.key(0))
    run = tiny_train(None, (tables, tiny_optimizer(rule).init(tables)), range(steps), rule)
    return np.asarray(run[0].to_arrays()["t"])


if __name__ == "__main__":
    store, checkpoints, size_limit = sys.argv[1:]
    cache = make_cache(directory=store)
    run = start(cache)
    for done in itertools.count(2, 2):
        run, _ = train(run, range(done - 2, done), cache)
        je.checkpoint.save(checkpoints, done, run, keep=2, cache=cache)
        print(done, flush=True)
        if int(size_limit):
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(size_limit),) * 2)
