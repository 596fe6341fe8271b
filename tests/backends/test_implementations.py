"""Choosing an implementation."""

import importlib.util
import types
import warnings

import jax
import numpy as np
import pytest
from helpers import column, explicit_step, run_python

import jaxembed as je
from jaxembed.backends import dispatch, registry

IDS = je.Jagged.from_lists([[0, 1]])


def lowered(platform, tables=None, **options):
    return (
        jax.jit(lambda t: je.lookup(t, IDS, **options))
        .trace(column(1, 2) if tables is None else tables)
        .lower(lowering_platforms=(platform,))
    )


def test_importing_loads_no_kernel_compiler_and_touches_no_device():
    heavy = {"triton", "numba", "torch", "flax", "pyarrow", "jax.experimental.pallas"}
    check = f"import sys, jaxembed; print({heavy} & set(sys.modules))"
    assert (
        run_python("-c", check + "; jaxembed.nnx, jaxembed.linen", JAX_PLATFORMS="none").stdout == "set()\n"
    )


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_other_platforms_get_xla(platform):
    assert "custom_call" not in lowered(platform).as_text()


@pytest.mark.parametrize("name", registry.for_platform("cuda"))
def test_a_named_implementation_runs_or_says_why_not(monkeypatch, name):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="need an NVIDIA GPU"):
        lowered("cpu", implementation=name)


@pytest.fixture
def without_triton(monkeypatch):
    find_spec = importlib.util.find_spec
    absent = ("triton", "jax_triton")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name in absent else find_spec(name, *a)
    )
    monkeypatch.setattr(dispatch, "_warned", set())


def pretend_gpu(monkeypatch, kind, capability):
    device = types.SimpleNamespace(device_kind=kind, compute_capability=capability)
    devices = {"cuda": [device], None: jax.devices("cpu")}  # the GPU is not the default device
    fake = types.SimpleNamespace(local_devices=lambda backend=None: devices[backend])
    monkeypatch.setattr(registry, "jax", fake)


@pytest.mark.parametrize("x64", [False, True])
def test_hopper_without_triton_gets_pallas(monkeypatch, without_triton, x64):
    pretend_gpu(monkeypatch, "H100", "9.0")
    assert registry.choose("cuda") == "pallas"
    means = je.Tables.from_arrays({"t": np.ones((2, 1), "f")}, [je.FeatureSpec("f", "t", "mean")])
    with jax.enable_x64(x64):
        assert lowered("cuda", means).as_text().count("@mosaic_gpu") == 2  # one checks the ids, one pools


@pytest.mark.parametrize(
    ("capability", "dtype", "reason"),
    [
        ("9.0", "float32", "take bfloat16 and float16, but got float32"),
        ("10.0", "float16", "generation Hopper,"),
    ],
)
def test_what_pallas_declines_moves_on_to_xla(monkeypatch, without_triton, capability, dtype, reason):
    pretend_gpu(monkeypatch, "GPU", capability)
    x = je.Jagged(np.ones((2, 64), dtype), [0, 2])

    def lower(**options):
        traced = jax.jit(lambda x: je.ops.jagged_jagged_bmm(x, x, **options)).trace(x)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    with pytest.raises(NotImplementedError, match=reason):
        lower(implementation="pallas")
    with pytest.warns(RuntimeWarning, match=f"triton is not installed.*{reason}"):
        assert "custom_call" not in lower()


def lower_update(dim, rule):
    tables, tx = je.Tables.from_arrays({"t": np.ones((2, dim), "f")}), je.fused(rule(0.1))
    traced = explicit_step(tx).trace(tables, tx.init(tables), IDS, np.ones((1, dim), "f"))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def test_an_op_with_no_pallas_kernel_says_so():
    with pytest.raises(
        NotImplementedError, match=r"'pallas' has no kernel for .*leave `implementation` as None"
    ):
        je.ops.jagged_softmax(je.Jagged(np.ones((2, 3)), [0, 2]), implementation="pallas")


def test_an_older_gpu_without_triton_warns_once_with_a_hint(monkeypatch, without_triton):
    pretend_gpu(monkeypatch, "A100", "8.0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (
            "custom_call" not in lowered("cuda").as_text() + lowered("cuda", output_dtype="float16").as_text()
        )
        assert "custom_call" not in lower_update(32, je.optim.sgd)
    (warning,) = caught
    assert "triton is not installed; install the `cuda` extra" in str(warning.message)
    assert "the `cuda12` extra" in str(warning.message)
    with pytest.raises(RuntimeError, match="Hopper or later, and this one is A100"):
        lowered("cuda", implementation="pallas")


def test_more_rows_than_a_kernel_can_count_are_declined():
    pytest.importorskip("jax_triton")
    quantize = jax.jit(lambda x: je.ops.quantize_rowwise(x, implementation="triton"))
    with pytest.raises(NotImplementedError, match="2,147,483,648"):
        quantize.trace(jax.ShapeDtypeStruct((2**31, 1), "float16")).lower(lowering_platforms=("cuda",))


def test_a_kernel_whose_buffers_would_be_mixed_up_is_refused():
    launch = pytest.importorskip("jaxembed.triton.launch").launch
    kernel = types.SimpleNamespace(__name__="kernel", arg_names=["new", "updated"])
    writes = {"new": jax.ShapeDtypeStruct((1,), "float32"), "updated": np.ones(1)}
    with pytest.raises(TypeError, match="after its other arguments"):
        launch(kernel, 1, reads={}, writes=writes, warps=1)


@pytest.mark.gpu
def test_the_default_follows_the_arrays():
    assert "triton_kernel_call" in lowered("cuda").as_text()
    cpu = jax.devices("cpu")[0]
    output = je.lookup(*jax.device_put((column(1, 2), IDS), cpu))
    assert (output.item(), output.device) == (3, cpu)


@pytest.mark.gpu
def test_a_declined_case_moves_on_unless_named():
    gradient = je.SparseGrad.from_cotangent(
        je.Tables.from_arrays({"t": np.ones((2, 20_000))}), IDS, np.ones((1, 20_000))
    )
    with pytest.raises(NotImplementedError, match="dims up to"):
        gradient.to_dense(implementation="triton")
    with pytest.warns(RuntimeWarning, match="dims up to"):
        assert (gradient.to_dense().stacks[0] == 1).all()
