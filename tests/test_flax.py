"""The Flax modules, against twins built from `Embed` with dense gradients."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from checkpoint_cases import FEATURES, two_tables, with_state
from flax import nnx, serialization
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState
from helpers import ROOT, assert_close, assert_same_bits, random_arrays

import jaxembed as je

rng = np.random.default_rng(0)
ARRAYS = random_arrays(rng, {"a": (6, 4), "b": (9, 2), "c": (3, 4)})
SPECS = [je.TableSpec(name, *array.shape) for name, array in ARRAYS.items()]
BATCHES = [{name: rng.integers(0, len(array), (5, 2)) for name, array in ARRAYS.items()} for _ in range(3)]
# Adagrad leaves a row with no gradient alone, so its sparse and dense forms agree.
RULE = je.optim.adagrad(0.1, eps=0.01)


def keyed(batch):
    return je.KeyedJagged.from_dict(batch)


def sparse_optimizer(implementation):
    clip = je.optim.clip_by_global_norm(0.5, implementation=implementation)
    return optax.chain(clip, je.optimizer(RULE, RULE, implementation=implementation))


DENSE_OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), RULE)


class NnxModel(nnx.Module):
    def __init__(self, implementation):
        self.implementation = implementation
        if implementation:
            self.bags = je.nnx.EmbeddingBags.from_tables(je.Tables.from_arrays(ARRAYS))
        else:
            self.embeds = nnx.List(
                nnx.Embed(*a.shape, embedding_init=lambda *_, a=a: jnp.array(a), rngs=nnx.Rngs(0))
                for a in ARRAYS.values()
            )
        self.norm = nnx.BatchNorm(10, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.2)
        self.head = nnx.Linear(10, 1, rngs=nnx.Rngs(0))

    def __call__(self, batch, rngs):
        if self.implementation:
            x = self.bags(keyed(batch), implementation=self.implementation)
        else:
            x = jnp.concatenate(
                [embed(batch[name]).sum(1) for name, embed in zip(ARRAYS, self.embeds, strict=True)], 1
            )
        return ((self.head(self.dropout(self.norm(x), rngs=rngs)) - 1) ** 2).mean()


def train_nnx(model, tx, value_and_grad):
    optimizer, rngs = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.Rngs(1)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, rngs, batch):
        loss, grads = value_and_grad(lambda model, batch, rngs: model(batch, rngs))(model, batch, rngs)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer, rngs, batch) for batch in BATCHES]
    return losses, nnx.state(model.norm), nnx.state(model.head), rngs.default.count[...]


@pytest.mark.parametrize("sparse", [True, False])
def test_nnx_matches_its_twin(implementation, sparse):
    model, twin = NnxModel(implementation), NnxModel(None)
    how = (
        (sparse_optimizer(implementation), je.nnx.value_and_grad)
        if sparse
        else (DENSE_OPTIMIZER, nnx.value_and_grad)
    )
    assert_close(train_nnx(model, *how), train_nnx(twin, DENSE_OPTIMIZER, nnx.value_and_grad))
    assert_close(
        list(model.bags.tables.to_arrays().values()), [embed.embedding[...] for embed in twin.embeds]
    )


@pytest.mark.parametrize(
    ("tx", "value_and_grad", "hint"),
    [
        (je.optimizer(RULE, RULE), nnx.value_and_grad, "jaxembed.nnx.value_and_grad"),
        (optax.adam(0.1), je.nnx.value_and_grad, r"jaxembed.optimizer\(sparse"),
        (je.optimizer(RULE, RULE), je.value_and_grad, "jaxembed.nnx.value_and_grad"),
    ],
)
def test_nnx_mistakes_give_a_hint(tx, value_and_grad, hint):
    with pytest.raises((TypeError, ValueError), match=hint):
        train_nnx(NnxModel("xla"), tx, value_and_grad)


def test_nnx_gradients_accumulate():
    bags = je.nnx.EmbeddingBags.from_tables(je.Tables.from_arrays({"t": np.zeros((2, 1))}))
    gradient = je.nnx.value_and_grad(lambda bags, ids: bags(ids).sum())
    batches = [je.Jagged.from_lists([ids]) for ids in ([0, 1], [1, 1])]
    optimizer = nnx.Optimizer(bags, je.optimizer(optax.sgd(1.0)), wrt=nnx.Param)
    optimizer.update(bags, je.optim.mean_gradient(gradient(bags, ids)[1] for ids in batches))
    assert bags.tables.stacks[0].ravel().tolist() == [-0.5, -1.5]
    with pytest.raises(TypeError, match=r"jaxembed\.nnx\.accumulate"):
        je.optim.accumulate(gradient)(bags, jax.tree.map(lambda *x: jnp.stack(x), *batches))


def nnx_loss(model, batch, rngs):
    return model(batch, rngs)


def everything(model, rngs):
    tables = (
        list(model.bags.tables.to_arrays().values())
        if model.implementation
        else [embed.embedding[...] for embed in model.embeds]
    )
    return tables, nnx.state(model.norm), nnx.state(model.head), rngs.default.count[...]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["microbatches", "successive steps"])
def test_nnx_accumulation_matches_its_twin(how):
    model, twin, tx = NnxModel("xla"), NnxModel(None), sparse_optimizer("xla")
    with jax.numpy_dtype_promotion("standard"):  # as optax.MultiSteps needs
        *_, count = train_nnx(twin, optax.MultiSteps(DENSE_OPTIMIZER, 3), nnx.value_and_grad)
    gradient, rngs = je.nnx.value_and_grad(nnx_loss), nnx.Rngs(1)
    if how == "microbatches":
        gradient, batches = je.nnx.accumulate(gradient), [jax.tree.map(lambda *x: np.stack(x), *BATCHES)]
    else:
        like = nnx.eval_shape(gradient, model, BATCHES[0], rngs)[1]
        tx, batches = je.optim.MultiSteps(tx, 3, like=like), BATCHES
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, rngs, batch):
        optimizer.update(model, gradient(model, batch, rngs)[1])

    for batch in batches:
        step(model, optimizer, rngs, batch)
    trained = jax.tree.map(np.array, everything(model, rngs)[:3])
    assert_close(trained, everything(twin, rngs)[:3])
    assert rngs.default.count[...] == count
    faulty = jax.tree.map(np.copy, batches[0])
    faulty["a"][-1] = 100
    step(model, optimizer, rngs, faulty)
    assert_same_bits(everything(model, rngs)[:3], trained)


@pytest.mark.slow
def test_an_nnx_step_that_overflows_keeps_the_batch_statistics():
    model, rngs = NnxModel("xla"), nnx.Rngs(1)
    optimizer = nnx.Optimizer(model, sparse_optimizer("xla"), wrt=nnx.Param)

    def loss(*args):
        # Without the barrier, XLA would skip the cast on a GPU, and nothing would overflow.
        return jax.lax.optimization_barrier(nnx_loss(*args).astype(jnp.float16))

    @nnx.jit
    def step(model, optimizer, rngs, scale):
        scale, _, _, grads = je.nnx.value_and_grad(loss, dynamic_scale=scale)(model, BATCHES[0], rngs)
        optimizer.update(model, grads)
        return scale

    before = jax.tree.map(np.array, everything(model, rngs)[:3])
    scale = step(model, optimizer, rngs, DynamicScale(fin_steps=jnp.int32(0), scale=jnp.float32(2**16)))
    assert_same_bits(everything(model, rngs)[:3], before)
    assert step(model, optimizer, rngs, scale).scale == scale.scale == 2**15
    twin, twin_rngs = NnxModel(None), nnx.Rngs(1)
    twin_rngs.dropout()  # the skipped step drew a key
    _, grads = nnx.jit(nnx.value_and_grad(loss))(twin, BATCHES[0], twin_rngs)
    nnx.jit(lambda x, y: y.update(x, grads) and None)(
        twin, nnx.Optimizer(twin, DENSE_OPTIMIZER, wrt=nnx.Param)
    )
    assert_close(everything(model, rngs), everything(twin, twin_rngs))


@pytest.mark.slow
def test_a_cast_of_an_nnx_model_spares_its_tables_and_keys():
    bags = je.nnx.EmbeddingBags([je.TableSpec("t", 128, 1, ids=je.Managed())], rngs=nnx.Rngs(0))
    bags.assign("t", [123_456_789], [[1.001]])

    def loss(bags):
        graph, state = nnx.split(bags)
        cast = nnx.merge(graph, optax.tree.cast(state, jnp.bfloat16))
        return cast(je.Jagged.from_lists([[123_456_789]]), implementation="xla").sum()

    value, grads = nnx.jit(je.nnx.value_and_grad(loss))(bags)
    assert value == np.float32(1.001)
    assert jax.jit(lambda x: je.optim.global_norm(x, implementation="xla"))(grads) == 1


def test_nnx_tables_can_be_frozen():
    model, dense_only = NnxModel("xla"), nnx.All(nnx.Param, nnx.Not(je.nnx.TableParam))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=dense_only)
    _, grads = je.nnx.value_and_grad(NnxModel.__call__, wrt=dense_only)(model, BATCHES[0], rngs=nnx.Rngs(0))
    optimizer.update(model, grads)
    assert set(grads) == {"head", "norm"}
    assert_same_bits(model.bags.tables.to_arrays(), ARRAYS)


def test_nnx_sequences_with_aux_and_remat():
    bags = je.nnx.EmbeddingBags(SPECS[:1], init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    rows = nnx.remat(lambda bags: bags.sequence(je.Jagged.from_lists([[1, 1], [4]])).values)
    (loss, aux), grads = je.nnx.value_and_grad(lambda bags: (rows(bags).sum(), 7), has_aux=True)(bags)
    assert (loss, aux) == (12, 7)
    assert grads["stacks"][0].get_value().to_dense()[:, 0].tolist() == [0, 2, 0, 0, 1, 0]


class LinenModel(nn.Module):
    implementation: str | None

    @nn.compact
    def __call__(self, batch):
        if self.implementation:
            x = je.linen.EmbeddingBags(SPECS, name="bags")(keyed(batch), implementation=self.implementation)
        else:
            x = jnp.concatenate(
                [nn.Embed(s.rows, s.dim, name=s.name)(batch[s.name]).sum(1) for s in SPECS], 1
            )
        return ((nn.Dense(1, name="head")(x) - 1) ** 2).mean()


def train_linen(model, params, tx, value_and_grad):
    @jax.jit
    def step(state, batch):
        _, grads = value_and_grad(lambda params: state.apply_fn({"params": params}, batch))(state.params)
        return state.apply_gradients(grads=grads)

    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    for batch in BATCHES:
        state = step(state, batch)
    return state


def test_linen_matches_its_twin(implementation):
    def as_twin(params):
        arrays = params["bags"]["tables"].to_arrays()
        return {"head": params["head"]} | {name: {"embedding": array} for name, array in arrays.items()}

    model = LinenModel(implementation)
    params = model.init(jax.random.key(0), BATCHES[0])["params"]
    trained = train_linen(model, params, sparse_optimizer(implementation), je.value_and_grad).params
    twin = train_linen(LinenModel(None), as_twin(params), DENSE_OPTIMIZER, jax.value_and_grad).params
    assert_close(as_twin(trained), twin)


def test_linen_refuses_other_tables():
    with pytest.raises(ValueError, match="does not match the specs"):
        je.linen.EmbeddingBags(SPECS[:2]).apply(
            {"params": {"tables": je.Tables.from_arrays(ARRAYS)}}, keyed(BATCHES[0])
        )


def test_a_train_state_survives_flax_and_orbax(tmp_path):
    model = LinenModel("xla")
    params = model.init(jax.random.key(0), BATCHES[0])["params"]
    state = train_linen(model, params, je.optimizer(RULE, RULE), je.value_and_grad)
    blank = jax.tree.map(jnp.zeros_like, state)
    assert_same_bits(serialization.from_bytes(blank, serialization.to_bytes(state)), state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        assert_same_bits(checkpointer.restore(tmp_path / "state", blank), state)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_bytes_still_load(version):
    assert je.linen  # whose import registers the tables
    data, tree = (ROOT / f"tests/fixtures/tables_{version}.msgpack").read_bytes(), with_state(two_tables())
    assert_same_bits(serialization.from_bytes(jax.eval_shape(lambda: tree), data), tree)
    assert (serialization.to_bytes(tree) == data) == (version == 2)
    other = je.Tables.from_arrays({"user": np.ones((7, 2)), "item": np.ones((6, 2))})
    with pytest.raises(ValueError, match="goes by position"):
        serialization.from_bytes(with_state(other), data)


@pytest.mark.parametrize(
    "part", [lambda x: x, lambda x: x.quantize("int8"), je.fused(RULE).init, optax.adam(0.1).init]
)
def test_bytes_do_not_go_into_reordered_tables(part):
    assert je.linen
    with pytest.raises(ValueError, match=r"has .*'item'.* where .*'user'.* was saved"):
        serialization.from_bytes(
            part(two_tables(order=("item", "user"))), serialization.to_bytes(part(two_tables()))
        )


def test_bytes_do_not_go_into_reordered_features():
    assert je.linen
    with pytest.raises(ValueError, match="tables and features as they were"):
        serialization.from_bytes(two_tables(features=FEATURES[::-1]), serialization.to_bytes(two_tables()))


@pytest.mark.parametrize("wrap", [nnx.data, nnx.Param])
def test_tables_outside_embedding_bags_are_refused(wrap):
    model = nnx.Module()
    model.embed = wrap(je.Tables.from_arrays(ARRAYS))
    with pytest.raises(TypeError, match=r"'embed'.*EmbeddingBags.from_tables"):
        je.nnx.value_and_grad(lambda _: 0.0)(model)


def test_what_is_not_for_nnx_is_refused():
    with pytest.raises(TypeError, match=r"got dict.*jaxembed.value_and_grad"):
        je.nnx.value_and_grad(lambda _: 0.0)({"tables": je.Tables.from_arrays(ARRAYS)})
    with pytest.raises(TypeError, match="`tables` must be a Tables"):
        je.nnx.EmbeddingBags.from_tables(SPECS)


@pytest.mark.parametrize("shares_a_layer", [False, True])
def test_the_bound_step_of_the_manual_trains_as_nnx_jit_does(tmp_path, shares_a_layer):
    def start():
        rngs, specs = nnx.Rngs(0), [je.TableSpec("item", 10, 4)]
        layers = [nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)]
        model = nnx.Sequential(je.nnx.EmbeddingBags(specs, rngs=rngs), *layers, *layers[:shares_a_layer])
        return model, nnx.Optimizer(model, je.optimizer(je.optim.adam(0.1), optax.sgd(0.1)), wrt=nnx.Param)

    def train(model, optimizer, ids):
        loss, grads = je.nnx.value_and_grad(lambda model: jnp.mean((model(ids) - 1) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    plain, bound, ids = start(), start(), je.KeyedJagged.from_dict({"item": [[1, 2], [3], [1]]})
    options = {"graph": True, "graph_updates": False} if shares_a_layer else {"graph": False}
    step, reference = nnx.jit_partial(train, *bound, donate_argnums=0, **options), nnx.jit(train)
    expected = [reference(*plain, ids) for _ in range(3)]
    (stack,) = bound[0].layers[0].tables.stacks
    first = step(ids)
    assert stack.is_deleted()
    je.checkpoint.save(tmp_path, 1, bound)
    second = step(ids)
    je.nnx.restore(tmp_path, bound)
    assert_close([first, second, step(ids), step(ids)], [*expected[:2], *expected[1:]])
    assert_close(bound[0].layers[0].tables, plain[0].layers[0].tables)


def test_a_write_inside_the_loss_is_refused_even_if_the_tables_are_frozen():
    bags = je.nnx.EmbeddingBags([je.TableSpec("t", 4, 2)], rngs=nnx.Rngs(0))

    def loss(bags):
        bags.assign("t", [0], jnp.ones((1, 2)))
        return jnp.float32(0)

    with pytest.raises(TypeError, match="inside a loss"):
        je.nnx.value_and_grad(loss, wrt=nnx.BatchStat)(bags)
    loss(bags)
    assert bags.tables.to_arrays()["t"][0].tolist() == [1, 1]
