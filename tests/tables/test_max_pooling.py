"""Max pooling and inverse indices, against NumPy loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import apply, assert_close, pack, random_arrays, random_bags, random_weights
from sharding_cases import cpu_mesh

import jaxembed as je

ARRAYS = random_arrays(np.random.default_rng(0), {"a": (7, 4), "b": (5, 6)})
SPECS = [je.TableSpec(name, *x.shape) for name, x in ARRAYS.items()]
FEATURES = [
    je.FeatureSpec("a1", "a", "max"),
    je.FeatureSpec("b1", "b", "mean"),
    je.FeatureSpec("b2", "b", "max"),
]
WIDTH = 16


def draw(seed=0, batch=4):
    rng = np.random.default_rng(seed)
    bags = random_bags(rng, ARRAYS, FEATURES, batch)
    bags["a1"][:2] = [-1, -1], [3, 3, -1]
    return bags, random_weights(rng, bags), rng.standard_normal((batch, WIDTH), "f")


def trained(tables, loss, *batch):
    """Returns the loss's aux, and the tables after one step of SGD at the rate 1."""
    tx = je.fused(je.optim.sgd(1.0))

    @jax.jit
    def step(tables, *batch):
        (_, aux), grads = je.value_and_grad(loss, has_aux=True)(tables, *batch)
        return aux, apply(tx, tables, tx.init(tables), grads)[0]

    return step(tables, *batch)


def weighted_sum(lookup, cotangent):
    return lambda *arguments: (((output := lookup(*arguments)) * cotangent).sum(), output)


@pytest.mark.parametrize("features", [FEATURES, FEATURES[::2]], ids=["mixed", "only max"])
@pytest.mark.parametrize("weighted", [False, True])
def test_max_pooling_and_its_gradients(implementation, features, weighted):
    bags, weights, cotangent = draw()
    tables, weights = je.Tables.from_arrays(ARRAYS, features), weights if weighted else None
    cotangent, ids = cotangent[:, : tables.output_dim], pack(bags, 1)

    def loss(both):
        output = je.lookup(both[0], ids, both[1], implementation=implementation)
        return (output * cotangent).sum(), output

    given = pack(weights, np.nan).values if weighted else None
    (_, output), grads = jax.jit(je.value_and_grad(loss, has_aux=True))((tables, given))
    assert_close(output, oracle.pooled(ARRAYS, features, bags, weights))
    wanted = oracle.dense_gradient(ARRAYS, features, bags, cotangent, weights)
    assert_close(grads[0].to_dense(implementation="xla").to_arrays(), wanted)
    if weighted:
        wanted = oracle.weight_gradient(ARRAYS, features, bags, cotangent, weights)
        assert_close(grads[1], np.pad(wanted, (0, ids.capacity - len(wanted))))


@pytest.mark.parametrize("kind", ["managed", "cache", "row", "table, split", "column, split, explicit"])
def test_max_pooling_trains_every_kind_of_table(kind):
    (bags, _, cotangent), plan, cache = draw(), None, None
    ids, before = pack(bags, 1), ARRAYS
    if kind == "managed":  # the odd keys are new, and read zeros
        specs = [je.TableSpec(x.name, 128, x.dim, ids=je.Managed()) for x in SPECS]
        tables = je.Tables.create(specs, jax.random.key(0), FEATURES, init=jax.nn.initializers.zeros)
        before = {name: x * (np.arange(len(x)) % 2 == 0)[:, None] for name, x in ARRAYS.items()}
        for name, x in ARRAYS.items():
            tables = tables.assign(name, np.arange(0, len(x), 2), x[::2])
    elif kind == "cache":
        cache = je.TableCache(SPECS, jax.random.key(0), FEATURES, rule=je.optim.sgd(1.0), fraction=1.0)
        tables, ids = cache.load(cache.create_tables(), ids)
        before = cache.to_arrays(tables)
    else:
        axis = jax.sharding.AxisType.Explicit if "explicit" in kind else jax.sharding.AxisType.Auto
        mesh = cpu_mesh(2, axis_types=(axis,))
        plan = je.plan_sharding(SPECS, mesh, FEATURES, placement=kind.partition(",")[0])
        tables = je.Tables.from_arrays(ARRAYS, FEATURES, sharding=plan)
        ids = plan.split(ids) if "split" in kind else ids
    output, after = trained(tables, weighted_sum(je.lookup, cotangent), ids)
    assert_close(output, oracle.pooled(before, FEATURES, bags))
    gradient = oracle.dense_gradient(before, FEATURES, bags, cotangent)
    rows = cache.to_arrays(after) if cache else {x.name: after.read(x.name, np.arange(x.rows)) for x in SPECS}
    assert_close(rows, {name: x - gradient[name] for name, x in before.items()})
    if kind == "managed":
        counts = after.key_counts()["b"]
        assert counts.hits + counts.misses == sum(x >= 0 for bag in bags["b1"] + bags["b2"] for x in bag)


def test_max_pooling_shares_a_key_and_reads_pruned_rows_as_zeros():
    features = [je.FeatureSpec(x, "t", x, key="k") for x in ("sum", "max")]
    tables = je.Tables.from_arrays({"t": np.float32([[-1], [-2], [-4]])}, features)
    served = tables.quantize("float16", keep={"t": [True, True, False]})
    ids = je.KeyedJagged.from_dict({"k": [[1, 0], [1, 2], []]}, 8)
    assert jax.jit(je.lookup)(served, ids).tolist() == [[-3, -1], [-2, 0], [0, 0]]


def test_a_bad_id_in_a_max_pooled_bag():
    tables = je.Tables.from_arrays({"t": np.float32([[-1], [np.nan]])}, [je.FeatureSpec("t", "t", "max")])
    ids = je.Jagged.from_lists([[0, 9], [0], [0, 1]])
    np.testing.assert_equal(np.ravel(jax.jit(je.lookup)(tables, ids)), [np.nan, -1, np.nan])
    skipping = jax.jit(functools.partial(je.lookup, bad_ids="skip"))
    np.testing.assert_equal(np.ravel(skipping(tables, ids)), [-1, -1, np.nan])
    with pytest.raises(TypeError, match=r"max pooling.*value_and_grad"):
        jax.eval_shape(je.SparseGrad.from_cotangent, tables, ids, jnp.ones((3, 1)))


def distinct_bags(bags, sizes, values=None):
    """Packs the first `sizes` bags of each key, with one bag of padding."""
    rows = [x for key, size in zip(bags, sizes, strict=True) for x in (values or bags)[key][:size]]
    packed = je.Jagged.from_lists([*rows, []], 40)
    return je.KeyedJagged(bags, packed.values, packed.offsets, batch_sizes=sizes)


@pytest.mark.parametrize("form", ["array", "dict"])
@pytest.mark.parametrize("pooling", ["max", "sqrtn"])
def test_inverse_indices_give_the_result_of_the_repeated_bags(implementation, form, pooling):
    features = [je.FeatureSpec("b2", "b", pooling), FEATURES[1], je.FeatureSpec("a1", "a", pooling)]
    (bags, weights, cotangent), sizes = draw(1), [3, 4, 1]
    indices = {"a1": [2, -1, 1, 2], "b1": [0, 1, 2, 3], "b2": [0, 0, 0, 0]}
    repeated = [
        {key: [x[key][at] if at >= 0 else [] for at in indices[key]] for key in x} for x in (bags, weights)
    ]
    given = (
        np.array([*indices.values()]) if form == "array" else {x: np.array(indices[x]) for x in ("b2", "a1")}
    )

    def lookup(tables, ids, weights, indices):
        return je.lookup(tables, ids, weights, inverse_indices=indices, implementation=implementation)

    batch = distinct_bags(bags, sizes), distinct_bags(bags, sizes, weights), given
    output, after = trained(je.Tables.from_arrays(ARRAYS, features), weighted_sum(lookup, cotangent), *batch)
    assert_close(output, oracle.pooled(ARRAYS, features, *repeated))
    gradient = oracle.dense_gradient(ARRAYS, features, repeated[0], cotangent, repeated[1])
    assert_close(after.to_arrays(), {name: x - gradient[name] for name, x in ARRAYS.items()})


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ({"a1": [0, 3, 0, 0], "b2": [0] * 4}, r"outside \[0, 3\) for the key 'a1'"),
        ({"a1": [0] * 4}, "leaves out the key 'b2', which has 1 bags"),
        ({"a1": [0] * 4, "b2": [0] * 3}, "one index for each sample"),
        ({"c": [0]}, "must name some of the keys"),
        ([0, 0], r"Pass \[3, batch\] indices"),
        ({"a1": [2**32] * 4}, "does not fit in 32 bits"),
    ],
)
def test_bad_inverse_indices_are_explained(indices, message):
    with pytest.raises(ValueError, match=message):
        je.lookup(
            je.Tables.from_arrays(ARRAYS, FEATURES),
            distinct_bags(draw()[0], [3, 4, 1]),
            inverse_indices=indices,
        )


def test_with_inverse_indices_a_bad_id_spoils_only_the_samples_of_its_bag():
    tables, ids = je.Tables.from_arrays(ARRAYS, FEATURES[1:2]), je.KeyedJagged.from_dict({"b1": [9, 2]})
    output = jax.jit(je.lookup)(tables, ids, inverse_indices=np.array([[0, 1, 0]]))
    assert np.isnan(output).any(1).tolist() == [True, False, True]


def test_under_jit_a_bad_inverse_index_gives_nan_and_skips_the_step():
    tables = je.Tables.from_arrays(ARRAYS, FEATURES[1:2])
    loss = weighted_sum(lambda tables, ids, x: je.lookup(tables, ids, inverse_indices=x), 1.0)
    output, after = trained(tables, loss, je.KeyedJagged.from_dict({"b1": [1, 2]}), np.array([[0, 1, 2]]))
    assert np.isnan(output).all()
    assert_close(after.to_arrays(), ARRAYS, 0)
