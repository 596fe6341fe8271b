"""Every placement, id map and row format with every form of lookup, against a NumPy loop on float rows."""

import contextlib
import functools
import re

import jax
import numpy as np
import optax
import pytest
from helpers import ROOT, apply, assert_close
from sharding_cases import ARRAYS, FEATURES, PLACEMENTS, SPECS, cpu_mesh

import jaxembed as je
from jaxembed.tables.support import UNSUPPORTED

DEVICES, CAPACITY = 2, 96
AXES = {"auto": (jax.sharding.AxisType.Auto,), "explicit": (jax.sharding.AxisType.Explicit,)}
# "e" is split by column in the mixed placement, which rows of 16-bit floats can be.
QUANTIZED = {"a": "int8", "b": "int4", "c": "int2", "d": "fp8", "e": "float16"}
KEEP = {name: np.arange(len(ARRAYS[name])) % 3 != 1 for name in "ace"}
SIZES = np.array([[3, 1], [0, 2], [2, 2], [4, 0], [1, 1], [2, 3]])  # by feature and rank
KEYS = [feature.name for feature in FEATURES]


MANAGED = [x if x.name == "b" else je.TableSpec(x.name, 2 * x.rows, x.dim, ids=je.Managed()) for x in SPECS]


def managed_tables(arrays, plan):
    """Tables whose keys are the numbers of the rows of `arrays` that are not zero."""
    tables = je.Tables.create(
        MANAGED, jax.random.key(0), FEATURES, init=jax.nn.initializers.zeros, sharding=plan
    )
    for name, array in arrays.items():
        tables = tables.assign(name, keys := np.flatnonzero(array.any(1)), array[keys])
    return tables


def refusal(placement, id_map, format):
    if id_map == "cache" and placement != "one device":
        return "sharded cache"
    return "quantized by column" if (placement, format) == ("column", "quantized") else None


@functools.cache
def storage(placement, id_map, format, axes="auto"):
    """The tables, their plan and their cache."""
    formats, specs, cache = QUANTIZED if format == "quantized" else "float32", SPECS, None
    if id_map == "managed":
        specs = MANAGED
    if id_map == "cache":
        cache = je.TableCache(SPECS, jax.random.key(0), FEATURES, rule=None, fraction=0.6)
        tables = cache.create_tables()
        specs = tables.specs
    plan = None
    if placement != "one device":
        mesh = cpu_mesh(DEVICES, axis_types=AXES[axes])
        plan = je.plan_sharding(specs, mesh, FEATURES, placement=PLACEMENTS[placement])
    if cache is None:
        tables = (
            managed_tables(ARRAYS, plan)
            if id_map == "managed"
            else je.Tables.from_arrays(ARRAYS, FEATURES, sharding=plan)
        )
        if id_map == "pruned" or format == "quantized":
            tables = tables.quantize(formats, keep=KEEP if id_map == "pruned" else None)
        return [tables], plan, None
    for name, array in ARRAYS.items():
        cache.assign(tables, name, np.arange(len(array)), array)
    if format == "quantized":
        cache = cache.quantize(tables, formats, fraction=0.6)
        tables = cache.create_tables()
    return [tables], None, cache


@functools.cache
def float_rows(id_map, format):
    arrays = ARRAYS
    if format == "quantized":
        arrays = jax.device_get(je.Tables.from_arrays(ARRAYS).quantize(QUANTIZED).to_arrays())
    keep = KEEP if id_map == "pruned" else {}
    return {name: x * keep[name][:, None] if name in keep else x for name, x in arrays.items()}


def draw(form):
    """The ids, their weights, and for each bag its feature, rank, ids and weights. Many ids repeat."""
    rng, sizes = np.random.default_rng(1), SIZES if form == "variable" else np.full_like(SIZES, 2)
    bags = []
    for (at, rank), size in np.ndenumerate(sizes):
        choices = [-1, *np.linspace(0, len(ARRAYS[FEATURES[at].table]) - 1, 6, dtype=int)]
        for length in rng.integers(5, size=size):
            bags.append((FEATURES[at], rank, rng.choice(choices, length), rng.uniform(0.5, 2, length)))
    options = {"padded": True, "batch_sizes": sizes if form == "variable" else None}
    offsets = np.cumsum([0, *(len(bag[2]) for bag in bags)] + [0] * (form == "variable"))

    def packed(values, padding, dtype):
        flat = np.pad(np.concatenate(values), (0, CAPACITY - offsets[-1]), constant_values=padding)
        return je.KeyedJagged(KEYS, flat.astype(dtype), offsets, **options)

    return packed([x[2] for x in bags], 1, "i"), packed([x[3] for x in bags], np.nan, "f"), bags


def expected(form, bags):
    """The vectors of the output by rank, each as the table, ids and factors that it sums."""
    ranks = [[] for _ in range(DEVICES)]
    for feature, rank, ids, weights in bags:
        if form == "sequence":
            ranks[rank] += [(feature, ids[at : at + 1], weights[at : at + 1]) for at in range(len(ids))]
            continue
        real = weights[ids >= 0]
        divisors = {"mean": len(real), "weighted_mean": real.sum(), "sqrtn": np.linalg.norm(real)}
        ranks[rank].append((feature, ids, weights / (divisors.get(feature.pooling) or 1)))
    if form == "pooled":  # by sample, and then by feature
        ranks = [[*own[0::2], *own[1::2]] for own in ranks]
    return [(f.table, ids[ids >= 0], factors[ids >= 0]) for own in ranks for f, ids, factors in own]


def positions(form, bags, is_split, shape):
    """Where the vectors of `expected` lie in the flattened output."""
    dims = [ARRAYS[feature.table].shape[1] for feature, *_ in bags]
    if form == "pooled":
        return np.arange(np.prod(shape))
    found, used = [[] for _ in range(DEVICES)], [0] * DEVICES
    for (_, rank, ids, _), dim in zip(bags, dims, strict=True):
        buffer = rank if is_split or form == "variable" else 0
        for _ in ids if form == "sequence" else [0]:
            found[rank] += range(used[buffer], used[buffer] + dim)
            used[buffer] += shape[-1] if form == "sequence" else dim
    second = np.prod(shape[1:]) if is_split else used[0] * (form == "variable")
    return np.array([*found[0], *(second + np.array(found[1]))])


def look_up(form, tables, ids, weights):
    if form == "variable":
        return je.lookup_variable_batch(tables, ids, weights=weights).values
    return (
        je.lookup(tables, ids, weights)
        if form == "pooled"
        else je.lookup_sequence(tables, ids, weights).values
    )


@pytest.mark.parametrize("form", ["pooled", "sequence", "variable"])
@pytest.mark.parametrize("format", ["float", "quantized"])
@pytest.mark.parametrize("id_map", ["direct", "pruned", "cache", "managed"])
@pytest.mark.parametrize("placement", ["one device", *PLACEMENTS])
def test_every_combination_gives_the_float_result_or_its_refusal(placement, id_map, format, form):
    if case := refusal(placement, id_map, format):
        with pytest.raises(UNSUPPORTED[case][0], match=UNSUPPORTED[case][1]):
            storage(placement, id_map, format)
    else:
        check_lookup(storage(placement, id_map, format), id_map, format, form)


@pytest.mark.parametrize("form", ["pooled", "sequence", "variable"])
@pytest.mark.parametrize("is_set", [False, True], ids=["bare", "set_mesh"])
@pytest.mark.slow
def test_quantized_and_pruned_tables_on_an_explicit_mesh(form, is_set):
    with jax.set_mesh(cpu_mesh(DEVICES, axis_types=AXES["explicit"])) if is_set else contextlib.nullcontext():
        stored = storage.__wrapped__("mixed", "pruned", "quantized", "explicit")
        check_lookup(stored, "pruned", "quantized", form)


def check_lookup(stored, id_map, format, form):
    (held, plan, cache), (*batch, bags) = stored, draw(form)
    arrays = float_rows(id_map, format)
    wanted = np.concatenate([factors @ arrays[name][ids] for name, ids, factors in expected(form, bags)])
    if cache is not None:
        held[0], batch = cache.load(held[0], batch)
    for is_split in (False, True) if plan else (False,):
        output = np.array(
            jax.jit(look_up, static_argnums=0)(form, held[0], *(plan.split(batch) if is_split else batch))
        )
        places = positions(form, bags, is_split, output.shape)
        assert_close(output.ravel()[places], wanted)
        assert not np.delete(output.ravel(), places).any()


@pytest.mark.parametrize("first_only", [False, True], ids=["summed", "first_occurrence"])
@pytest.mark.parametrize("form", ["pooled", "sequence", "variable"])
@pytest.mark.parametrize(
    "where",
    [
        "cache",
        "mixed",
        "mixed and split",
        "explicit",
        "explicit and split",
        "managed",
        "managed, explicit and split",
    ],
)
@pytest.mark.slow
def test_training_gives_the_rows_of_a_numpy_loop(where, form, first_only):
    (*batch, bags), rule, cache = draw(form), je.optim.sgd(1.0), None
    tx = optax.chain(je.optim.first_occurrence() if first_only else optax.identity(), je.fused(rule))
    if where == "cache":
        cache = je.TableCache(SPECS, jax.random.key(0), FEATURES, rule=rule, fraction=0.6)
        tables, batch = cache.load(cache.create_tables(), batch)
        before = cache.to_arrays(tables)
    else:
        mesh = cpu_mesh(DEVICES, axis_types=AXES["explicit" if "explicit" in where else "auto"])
        plan = je.plan_sharding(
            MANAGED if "managed" in where else SPECS, mesh, FEATURES, placement=PLACEMENTS["mixed"]
        )
        if "managed" in where:  # half of the keys are new
            before = {name: x * (np.arange(len(x)) % 2)[:, None] for name, x in ARRAYS.items()}
            tables = managed_tables(before, plan)
        else:
            tables, before = je.Tables.from_arrays(ARRAYS, FEATURES, sharding=plan), ARRAYS
        batch = plan.split(batch) if "split" in where else batch
    shape = jax.eval_shape(functools.partial(look_up, form), tables, *batch).shape
    cotangent = np.random.default_rng(2).standard_normal(shape, "f")

    @jax.jit
    def step(tables, ids, weights):
        _, grads = je.value_and_grad(lambda x: (look_up(form, x, ids, weights) * cotangent).sum())(tables)
        given = je.Jagged.tree_unflatten(None, (cotangent, ids.offsets)) if form == "sequence" else cotangent
        by_hand = je.SparseGrad.from_cotangent(tables, ids, given, weights)
        return apply(tx, tables, tx.init(tables), (grads + by_hand) / (1 if first_only else 2))[0]

    numbers = iter(cotangent.ravel()[positions(form, bags, "split" in where, shape)])
    terms = [
        (name, ids, factors, np.fromiter(numbers, "f", ARRAYS[name].shape[1]))
        for name, ids, factors in expected(form, bags)
    ]
    # `expected` goes by rank, and occurrences count in the order of the batch.
    turns = expected(form, [(f, rank, np.full(len(ids), at), w) for at, (f, rank, ids, w) in enumerate(bags)])
    after, seen = {name: np.array(x) for name, x in before.items()}, set()
    for _, (name, ids, factors, gradient) in sorted(
        zip(turns, terms, strict=True), key=lambda x: x[0][1][:1].sum()
    ):
        for row, factor in zip(ids, factors, strict=True):
            after[name][row] -= 0 if first_only and (name, row) in seen else factor * gradient
            seen.add((name, row))
    trained = step(tables, *batch)
    read = {} if cache else {name: trained.read(name, np.arange(len(x))) for name, x in ARRAYS.items()}
    assert_close(read or cache.to_arrays(trained), after)


def test_the_manual_lists_each_unsupported_combination():
    manual = re.sub("`", "", (ROOT / "docs/lookups.md").read_text())
    assert [reason for _, reason in UNSUPPORTED.values() if f"| {reason}" not in manual] == []
