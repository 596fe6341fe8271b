"""A small model for the tests of sharding: every pooling, a shared table, and uneven sizes."""

import functools

import jax
import numpy as np
import optax
from helpers import apply, pack, random_arrays, random_bags, random_weights

import jaxembed as je

SHAPES = {"a": (37, 8), "b": (3, 16), "c": (130, 8), "d": (21, 8), "e": (50, 16)}
SPECS = [je.TableSpec(name, *shape) for name, shape in SHAPES.items()]
FEATURES = [
    je.FeatureSpec("a1", "a", "sum"),
    je.FeatureSpec("b", "b", "mean"),
    je.FeatureSpec("a2", "a", "sqrtn"),
    je.FeatureSpec("c", "c", "weighted_mean"),
    je.FeatureSpec("d", "d", "mean"),
    je.FeatureSpec("e", "e", "sum"),
]
ARRAYS, WIDTH, BATCH, CAPACITY = random_arrays(np.random.default_rng(0), SHAPES), 64, 8, 160
PLACEMENTS = {kind: kind for kind in ("table", "row", "column", "replicated")}
PLACEMENTS["mixed"] = {"a": "row", "b": "replicated", "c": "table", "d": "table", "e": "column"}


def cpu_mesh(devices=4, **options):
    return jax.sharding.Mesh(jax.devices("cpu")[:devices], ("data",), **options)


def mesh_for(implementation):
    """Kernels run on GPUs if there are any. Their interpreters are slow, so those get just two devices."""
    return cpu_mesh() if implementation == "xla" else jax.sharding.Mesh(jax.devices()[:2], ("data",))


def plan_for(placement="mixed", mesh=None, **options):
    return je.plan_sharding(SPECS, mesh or cpu_mesh(), FEATURES, placement=PLACEMENTS[placement], **options)


def tables_on(plan):
    return je.Tables.from_arrays(ARRAYS, FEATURES, sharding=plan)


def draw(seed, batch=BATCH):
    """Bags with some ids of -1, their weights, and a gradient of the output."""
    rng = np.random.default_rng(seed)
    bags = random_bags(rng, ARRAYS, FEATURES, batch)
    return bags, random_weights(rng, bags), rng.standard_normal((batch, WIDTH), "f")


def packed(bags, weights, target):
    """A batch whose padding would do harm if it were read."""
    batch = pack(bags, 1, CAPACITY), weights and pack(weights, np.nan, CAPACITY), target
    return jax.device_get(batch)


def batches(count, plan=None):
    whole = [packed(*draw(seed)) for seed in range(count)]
    return whole if plan is None else [plan.split(batch, CAPACITY // 3) for batch in whole]


def loss_of(params, batch, **options):
    ids, weights, target = batch
    return (
        (je.lookup(params["tables"], ids, weights, **options) * params["gain"][None] - target) ** 2
    ).mean()


def start(tx, plan):
    params = {"tables": tables_on(plan), "gain": np.ones(WIDTH, "f")}
    carry = params, tx.init(params)
    if plan is None:
        return carry
    everywhere = jax.NamedSharding(plan.mesh, jax.P())  # or the second step would compile anew
    return jax.tree.map(
        lambda x: x if getattr(x, "committed", False) else jax.device_put(x, everywhere), carry
    )


@functools.partial(jax.jit, static_argnums=(0, 3), donate_argnums=1)
def step(tx, carry, batch, loss=loss_of):
    value, grads = je.value_and_grad(loss)(carry[0], batch)
    return apply(tx, *carry, grads), value


def train(tx, carry, batches, loss=loss_of):
    losses = []
    for batch in batches:
        carry, value = step(tx, carry, batch, loss)
        losses.append(float(value))
    return carry, np.array(losses)


def learned(carry):
    return carry[0]["tables"].to_arrays(), carry[0]["gain"], je.optim.state_by_table(carry[1])


TX = je.optimizer(je.optim.rowwise_adagrad(0.3), optax.adam(0.01))
