"""A model of managed tables made of Python dictionaries, and small loops for their tests."""

import collections
import functools

import jax
import numpy as np
from helpers import apply

import jaxembed as je

START = 0.5  # the value of every new row, under `constant`
constant = jax.nn.initializers.constant(START)
ADAGRAD_RATE, ADAGRAD_EPS = 0.1, 1e-8


class DictTable:
    """A table with room for every key, trained by row-wise Adagrad."""

    def __init__(self, spec, rows=None):
        self.spec, self.step, self.seen, self.waiting = spec, 0, {}, collections.Counter()
        self.rows = {} if rows is None else dict(enumerate(np.array(rows, float)))
        self.sums = dict.fromkeys(self.rows, 0.0)

    def read(self, key):
        return self.rows.get(key, np.zeros(self.spec.dim))

    def update(self, gradients):
        """Takes one step, given the gradient of every occurrence of each key."""
        self.step, policy = self.step + 1, self.spec.ids
        for key, each in gradients.items():
            if key not in self.rows:
                self.waiting[key] += len(each)
                if self.waiting[key] < policy.admit_after:
                    continue
                del self.waiting[key]
                self.rows[key], self.sums[key] = np.full(self.spec.dim, START), 0.0
            total, self.seen[key] = sum(each), self.step
            self.sums[key] += np.mean(total**2)
            self.rows[key] = self.rows[key] - ADAGRAD_RATE * total / (np.sqrt(self.sums[key]) + ADAGRAD_EPS)
        if policy and policy.ttl:
            self.rows = {key: x for key, x in self.rows.items() if self.step - self.seen[key] < policy.ttl}


def dict_step(models, features, bags, target):
    """Trains the models on the loss `((pooled - target) ** 2).sum() / 2`, and returns the pooled output."""
    blocks, gradients = [], {name: collections.defaultdict(list) for name in models}
    for feature in features:
        model, first = models[feature.table], sum(x.shape[1] for x in blocks)
        blocks.append(np.zeros((len(target), model.spec.dim)))
        for sample, bag in enumerate(bags[feature.input_key]):
            keys = [key for key in bag if key != -1]
            divisor = max(len(keys), 1) ** {"sum": 0, "sqrtn": 0.5}.get(feature.pooling, 1)
            blocks[-1][sample] = sum(map(model.read, keys)) / divisor
            for key in keys:
                error = blocks[-1][sample] - target[sample, first : first + model.spec.dim]
                gradients[feature.table][key].append(error / divisor)
    for name, model in models.items():
        model.update(gradients[name])
    return np.concatenate(blocks, 1)


def contents(tables, name="t"):
    """A table as a dict from keys, or row numbers, to rows."""
    table = tables.to_arrays()[name]
    pairs = (
        zip(table.keys.tolist(), table.rows, strict=True) if isinstance(table, tuple) else enumerate(table)
    )
    return {key: np.asarray(row, float) for key, row in pairs}


def one_table(rows, dim=1, init=constant, sharding=None, **policy):
    """A Tables with the managed table "t". `sharding` takes the specs and returns a plan."""
    specs = [je.TableSpec("t", rows, dim, ids=je.Managed(**policy))]
    return je.Tables.create(specs, jax.random.key(0), init=init, sharding=sharding and sharding(specs))


def bag_of(keys, capacity=16):
    """One bag of raw keys, in a buffer whose padding holds a key too."""
    values = np.full(max(capacity, len(keys)), 77, np.int64)
    values[: len(keys)] = keys
    return je.Jagged(je.split_keys(values), [0, len(keys)], padded=True)


@functools.cache
def sgd(implementation=None, rate=1.0):
    return je.fused(je.optim.sgd(rate), implementation=implementation)


@functools.partial(jax.jit, static_argnums=(0, 4))
def step_by_one(tx, tables, state, ids, implementation=None):
    """A step in which each id has the gradient -1, so that `sgd` adds 1 to its row."""
    _, grads = je.value_and_grad(lambda x: -je.lookup(x, ids, implementation=implementation).sum())(tables)
    return apply(tx, tables, state, grads)


def train_on(tables, *batches, implementation=None, tx=None, state=None):
    """Takes a `step_by_one` on each list of keys, and returns the tables and the state."""
    tx = tx or sgd(implementation)
    state = tx.init(tables) if state is None else state
    for keys in batches:
        tables, state = step_by_one(tx, tables, state, bag_of(keys), implementation)
    return tables, state


def random_keys(seed, count):
    return np.random.default_rng(seed).integers(-(2**63), 2**63 - 1, count)
