"""Serving through `jax.export`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_close, run_python
from jax import export
from sharding_cases import cpu_mesh

import jaxembed as je

PLAIN = [je.TableSpec("user", 200, 4), je.TableSpec("item", 30, 8), je.TableSpec("word", 9, 8)]
MANAGED = [je.TableSpec("user", 200, 4, ids=je.Managed(ttl=9)), *PLAIN[1:]]
FEATURES = [
    je.FeatureSpec("user", "user"),
    je.FeatureSpec("items", "item", "weighted_mean"),
    je.FeatureSpec("best", "item", "max", key="items"),
    je.FeatureSpec("words", "word", "mean"),
]
FORMATS = {"user": "int8", "item": "int4", "word": "fp8"}


@functools.cache
def tables_of(kind):
    tables = je.Tables.create(MANAGED if "managed" in kind else PLAIN, jax.random.key(0), FEATURES)
    tables = tables.assign("user", np.arange(0, 200, 3), np.random.default_rng(0).standard_normal((67, 4)))
    if kind == "pruned":
        return tables.quantize(FORMATS, keep={"item": np.arange(30) % 4 != 0})
    return tables.quantize(FORMATS) if "quantized" in kind else tables


def columns(batch):
    rng = np.random.default_rng(batch)
    items = [rng.integers(30, size=rng.integers(5)) for _ in range(batch)]
    return {
        "user": rng.integers(200, size=batch),
        "items": items,
        "weight": [rng.uniform(1, 2, len(x)) for x in items],
        "words": rng.integers(-1, 9, (batch, 2)),
    }


def packer(tables):
    return je.Packer(tables.specs, tables.features, weights={"items": "weight"})


def round_trip(function, *arguments, **options):
    return export.deserialize(export.export(jax.jit(function), **options)(*arguments).serialize())


def retrieve(tables, ids, _):
    queries = je.lookup(tables, ids, features=["words"])
    return (
        je.top_k(tables, "item", queries, 3, exclude=ids["items"], normalize=True),
        je.top_k(tables, "user", queries[:, :4], 2),
    )


def rebuilt(tables, ids, _):
    """Builds a batch from plain arrays inside the exported function."""
    padded = jnp.stack([ids.lengths[1], -jnp.ones_like(ids.lengths[1])], 1)
    words = je.Jagged.from_padded(padded, padding_value=-1)
    items = je.Jagged.from_lengths(ids.lengths[2], jnp.ones_like(ids.lengths[2]))
    batch = je.KeyedJagged.from_dict({"user": ids.lengths[0], "items": items, "words": words})
    sizes = jnp.zeros(1, jnp.int32) + ids.batch_size
    varied = je.KeyedJagged(["items"], items.values, items.offsets, batch_sizes=sizes)
    first = je.Jagged.from_padded(padded, jnp.ones_like(ids.lengths[1]))
    return (
        je.lookup(tables, ids["words"]),
        je.lookup_variable_batch(tables, varied, features=["items"]),
        je.lookup(tables, first, features=["words"]),
        je.lookup(tables, batch),
        je.lookup_sequence(tables, padded, features=["words"]),
    )


FORMS = {
    "pooled": lambda tables, ids, weights: tables.by_feature(je.lookup(tables, ids, weights)),
    "sequence": lambda tables, ids, _: je.lookup_sequence(tables, ids, features=["user", "items"]).to_dict(),
    "variable": lambda tables, ids, _: je.lookup_variable_batch(tables, ids, features=["user", "best"]),
    "inverse": lambda tables, ids, weights: je.lookup(
        tables, ids, weights, inverse_indices={"user": ids.lengths[1] * 0}
    ),
    "top_k": retrieve,
    "rebuilt": rebuilt,
}


@pytest.mark.parametrize("kind", ["float", "managed", "pruned", "quantized and managed"])
@pytest.mark.parametrize("form", FORMS)
def test_the_batch_size_and_the_capacity_may_be_symbolic(form, kind):
    tables, function = tables_of(kind), FORMS[form]
    if form == "sequence":  # JAX cannot serialize an OrderedDict
        function = lambda *arguments: dict(FORMS[form](*arguments))  # noqa: E731
    pack, platforms = packer(tables), ["cpu", "cuda"] if form == "pooled" else None
    served = round_trip(function, tables, *pack.abstract(*export.symbolic_shape("b, n")), platforms=platforms)
    batch = pack(columns(5))
    assert_close(served.call(tables, *batch), jax.jit(function)(tables, *batch), 1e-6)


SERVER = """
import sys, jax, numpy as np, jaxembed as je
from test_export import FEATURES, MANAGED, columns
served = jax.export.deserialize(bytearray(open(sys.argv[1] + "/model.bin", "rb").read()))
(target, _, _), _ = served.in_tree.unflatten(served.in_avals)
params = je.checkpoint.restore(sys.argv[1] + "/weights", target)
pack = je.Packer(MANAGED, FEATURES, weights={"items": "weight"})
np.savez(sys.argv[1] + "/scores.npz", *(served.call(params, *pack(columns(size))) for size in (1, 7, 600)))
"""


def test_a_quantized_model_with_managed_ids_serves_three_batch_sizes_in_a_fresh_process(tmp_path):
    def predict(params, ids, weights):
        return je.lookup(params["tables"], ids, weights) @ params["head"]

    params = {"tables": tables_of("quantized and managed"), "head": jnp.linspace(-1, 1, 28)}
    pack = packer(params["tables"])
    exported = export.export(jax.jit(predict))(params, *pack.abstract(*export.symbolic_shape("b, n")))
    (tmp_path / "model.bin").write_bytes(exported.serialize())
    je.checkpoint.save(tmp_path / "weights", 0, params)
    run_python(
        "-c",
        f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n{SERVER}",
        tmp_path,
        JAX_DEFAULT_MATMUL_PRECISION="highest",
    )
    wanted = [jax.jit(predict)(params, *pack(columns(size))) for size in (1, 7, 600)]
    assert_close(list(np.load(tmp_path / "scores.npz").values()), wanted, 1e-6)


def test_an_export_for_a_gpu_holds_no_kernel_unless_one_is_named():
    tables = tables_of("float")
    ids, _ = packer(tables).abstract(4, 256)
    assert "custom_call" not in round_trip(je.lookup, tables, ids, platforms=["cuda"]).mlir_module()
    ids, _ = packer(tables).abstract(*export.symbolic_shape("b, n"))
    with pytest.raises(NotImplementedError, match="'triton' needs fixed shapes"):
        round_trip(functools.partial(je.lookup, implementation="triton"), tables, ids, platforms=["cuda"])


def test_sharded_tables_are_refused():
    plan = je.plan_sharding(PLAIN, cpu_mesh(2), FEATURES)
    tables = jax.eval_shape(lambda: je.Tables.create(PLAIN, jax.random.key(0), FEATURES, sharding=plan))
    with pytest.raises(TypeError, match=r"sharded or offloaded.*Restore a checkpoint"):
        round_trip(lambda x: 0.0, tables)


@pytest.mark.parametrize("kind", ["float", "managed", "pruned", "quantized and managed"])
def test_the_pytrees_of_a_stored_export_of_format_1_equal_todays(kind):
    served = export.deserialize(
        bytearray((ROOT / f"tests/fixtures/exports/{kind.split()[0]}.bin").read_bytes())
    )
    arguments = stored_arguments(kind)
    assert served.in_tree == jax.tree.structure((arguments, {}))
    assert [(x.shape, x.dtype) for x in served.in_avals] == [
        (x.shape, x.dtype) for x in jax.tree.leaves(arguments)
    ]


def stored_arguments(kind):
    """The arguments of the functions in `fixtures/exports`, which return 0.0."""
    tables = tables_of(kind)
    return (
        tables,
        packer(tables).abstract(2, 8),
        je.Jagged([1], [0, 1], key="user"),
        je.KeyedArray(["a"], [[1]], [1]),
    )


@pytest.mark.gpu
def test_an_export_with_the_triton_kernels_serves_in_a_fresh_process(tmp_path):
    tables = tables_of("quantized and managed")
    ids, _ = je.Packer(MANAGED, FEATURES, weights={"items": "weight"}, capacity=64)(columns(7))
    lookup = jax.jit(functools.partial(je.lookup, implementation="triton"))
    allowed = [export.DisabledSafetyCheck.custom_call("triton_kernel_call_ffi")]
    exported = export.export(lookup, disabled_checks=allowed)(tables, ids)
    assert "triton_kernel_call" in exported.mlir_module()
    (tmp_path / "model.bin").write_bytes(exported.serialize())
    je.checkpoint.save(tmp_path / "inputs", 0, (tables, ids))
    server = """if True:
        import sys, jax, numpy as np, jaxembed as je
        served = jax.export.deserialize(bytearray(open(sys.argv[1] + "/model.bin", "rb").read()))
        inputs = je.checkpoint.restore(sys.argv[1] + "/inputs", served.in_tree.unflatten(served.in_avals)[0])
        np.save(sys.argv[1] + "/pooled.npy", served.call(*inputs))
    """
    run_python("-c", server, tmp_path)
    assert_close(np.load(tmp_path / "pooled.npy"), lookup(tables, ids), 0)
