"""The model in Flax NNX, fed by `Packer` and `prefetch`."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxembed as je
from benchmarks.model.problem import ACCUMULATOR, DENSE_LR, Layer, ModelProblem, Read
from jaxembed.tools.bench.tbe.problem import EPS, LR
from jaxembed.tools.bench.timing import Call, Run, measure_jax

type Step = Callable[..., jax.Array]


class Model(nnx.Module):
    def __init__(self, problem: ModelProblem) -> None:
        def linear(layer: Layer) -> nnx.Linear:
            kernel, bias = layer
            options: dict[str, Any] = {
                "use_bias": bias is not None,
                "dtype": jnp.bfloat16,
                "rngs": nnx.Rngs(0),
            }
            return nnx.Linear(*kernel.shape, kernel_init=lambda *_: jax.device_put(kernel), **options)

        def fill(stack: Any) -> jax.Array:
            return problem.values(jnp.arange(stack.shape[0])[:, None], jnp.arange(stack.shape[1])[None])

        shapes = jax.eval_shape(lambda: je.Tables.create(problem.specs, jax.random.key(0)))
        self.bags = je.nnx.EmbeddingBags.from_tables(jax.jit(lambda: jax.tree.map(fill, shapes))())
        self.bottom, self.down, self.up, self.top = (
            nnx.List(map(linear, x)) for x in problem.layers.values()
        )

    def __call__(self, ids: je.KeyedJagged, x: jax.Array) -> jax.Array:
        for layer in self.bottom:
            x = nnx.relu(layer(x))
        x = first = jnp.concatenate([x, self.bags(ids, output_dtype=jnp.bfloat16)], 1)
        for down, up in zip(self.down, self.up, strict=True):
            x = first * up(down(x)) + x
        for layer in self.top[:-1]:
            x = nnx.relu(layer(x))
        return self.top[-1](x)[:, 0].astype(jnp.float32)


def train(model: Model, optimizer: nnx.Optimizer, ids: Any, dense: jax.Array, labels: jax.Array) -> jax.Array:
    def loss_of(model: Model) -> tuple[jax.Array, jax.Array]:
        logits = model(ids, dense)
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean(), logits

    (_, logits), grads = je.nnx.value_and_grad(loss_of, has_aux=True)(model)
    optimizer.update(model, grads)
    return logits


def _nnx_step(model: Model, optimizer: nnx.Optimizer) -> Step:
    """Builds the step as the manual recommends."""
    return nnx.jit_partial(train, model, optimizer, donate_argnums=0, graph=False)


def _jax_step(model: Model, optimizer: nnx.Optimizer) -> Step:
    leaves, structure = jax.tree.flatten((model, optimizer))

    @jax.jit(donate_argnums=0)
    def pure(leaves: list[jax.Array], *batch: Any) -> tuple[list[jax.Array], jax.Array]:
        logits = train(*(state := jax.tree.unflatten(structure, leaves)), *batch)
        return jax.tree.leaves(state), logits

    def step(*batch: Any) -> jax.Array:
        leaves[:], logits = pure(leaves, *batch)
        return logits

    return step


LOOPS = {"jax.jit": _jax_step, "NNX": _nnx_step}


def prepare(problem: ModelProblem) -> Run:
    return lambda: problem.time_loops(
        {name: functools.partial(time_loop, problem, x) for name, x in LOOPS.items()}, measure_jax
    )


def time_loop(
    problem: ModelProblem, make_step: Callable[[Model, nnx.Optimizer], Step], read: Read
) -> tuple[Any, Call]:
    model, pack = Model(problem), je.Packer(problem.specs)
    tx = je.optimizer(je.optim.rowwise_adagrad(LR, EPS), optax.adagrad(DENSE_LR, ACCUMULATOR))
    step = make_step(model, nnx.Optimizer(model, tx, wrt=nnx.Param))

    def load(number: int) -> tuple[Any, ...]:
        columns, dense, labels = read(number)
        return pack(columns), dense, labels

    with contextlib.closing(je.prefetch(itertools.count(), load, threads=problem.threads(8))) as batches:
        timing = problem.check_and_time(lambda _: step(*next(batches)), jax.block_until_ready, np.asarray)
    resident = list(je.prefetch(range(len(problem.columns)), load))
    return timing, lambda number: step(*resident[number % len(resident)])
