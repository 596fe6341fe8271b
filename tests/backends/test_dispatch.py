"""A new backend needs only a registry entry, and a kernel that fails gives way to the next backend."""

import itertools
import re
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxembed as je
from jaxembed.backends import dispatch, registry

X = np.arange(4, dtype=np.float32)
PACKAGES = itertools.count()

# An identity whose lowering is counted, and fails on request as Mosaic's and jax-triton's can.
kernel_p = Primitive("fake_kernel")
kernel_p.def_abstract_eval(lambda x, **_: x)


def lower_kernel(ctx, x, *, error, log):
    log()
    if error:
        raise error("the compiler has changed")
    return [x]


mlir.register_lowering(kernel_p, lower_kernel)


@jax.jit
def helper(x):
    """Becomes a function of the module, which the failed kernel and its replacement both call."""
    return jnp.cumsum(x)


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    for_gpus = {name: registry.BACKENDS[name] for name in registry.for_platform("cuda")}
    monkeypatch.setattr(registry, "BACKENDS", for_gpus)  # so that a CPU has only what a test registers
    with jax.default_device(jax.devices("cpu")[0]), warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


@pytest.fixture
def register(monkeypatch, tmp_path):
    """Registers a CPU backend with a folder of its own, in which `kernel` implements `running_sum`."""

    def add(name, kernel, obstacle=None, source="from . import kernel as running_sum", module="sums"):
        package = tmp_path / f"fake_backend_{next(PACKAGES)}"
        package.mkdir()
        for file, text in {"__init__": "", "launch": "", module: source}.items():
            (package / f"{file}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)  # which also makes Python look at the folder again
        __import__(package.name).kernel = kernel
        entry = registry.Backend(package.name, ("cpu",), "a CPU", "install it", lambda: obstacle)
        monkeypatch.setitem(registry.BACKENDS, name, entry)

    return add


def declare(**options):
    """Returns a new op, so that no test finds what another has compiled."""

    def running_sum(x):
        return helper(x)

    op = dispatch.op("sums", **options)(running_sum)
    return lambda x, implementation=None: op(x, implementation=implementation)


def plus(mark):
    """Returns a kernel whose result shows that it ran."""
    return lambda x: helper(x) + mark


def text_of(lowered):
    """Returns a module's text, without the numbers that make the names of its functions unique."""
    return re.sub(r"(@\w+)_\d+", r"\1", lowered.as_text())


def assert_ran(result, mark):
    np.testing.assert_array_equal(result, np.cumsum(X) + mark)


def test_a_new_backend_is_chosen_on_its_platform_only(register):
    register("fake", plus(100))
    op = declare()
    assert (registry.choose("cpu"), registry.choose("tpu")) == ("fake", "xla")
    assert_ran(op(X), 100)
    assert_ran(op(X, "fake"), 100)
    assert_ran(op(X, "xla"), 0)
    assert_ran(jax.vmap(op)(X[None])[0], 100)
    assert "1.000000e+02" not in jax.jit(op).trace(X).lower(lowering_platforms=("cuda",)).as_text()
    with pytest.raises(RuntimeError, match="need a CPU, and this computation is for cuda"):
        jax.jit(lambda x: op(x, "fake")).trace(X).lower(lowering_platforms=("cuda",))


def test_an_export_takes_a_kernel_only_if_it_is_named(register):
    register("fake", plus(100))
    assert_ran(jax.export.export(jax.jit(lambda x: declare()(x, "fake")), platforms=["cpu"])(X).call(X), 100)
    exported = jax.export.export(jax.jit(declare()), platforms=("tpu", "cpu"))(X)
    assert_ran(exported.call(X), 0)


def test_backends_are_tried_in_order(register):
    register("first", plus(100))
    register("second", plus(200))
    assert_ran(declare()(X), 100)


@pytest.mark.parametrize("lack", [{"module": "other"}, {"source": ""}], ids=["module", "function"])
def test_a_backend_may_have_kernels_for_any_of_the_ops(register, lack):
    register("partial", plus(100), **lack)
    assert_ran(declare()(X), 0)
    register("full", plus(200))
    assert_ran(declare()(X), 200)
    with pytest.raises(NotImplementedError, match="'partial' has no kernel for jaxembed's running_sum"):
        declare()(X, "partial")


def test_a_new_backend_serves_an_existing_op_with_no_change_to_the_op(register):
    def pool(stacks, *_, plan, dtype):
        return jnp.full((1, plan.width), 42, dtype)

    register("fake", pool, source="from . import kernel as pool", module="pool")
    tables, ids = je.Tables.from_arrays({"t": np.ones((11, 3), "f")}), je.Jagged.from_lists([[0, 1]])
    try:
        assert je.lookup(tables, ids).tolist() == [[42] * 3]
        assert je.ops.jagged_sum(je.Jagged(X, [0, 4])).tolist() == [6]
    finally:
        jax.clear_caches()  # so that no other test finds the fake kernel compiled


def decline(x):
    raise registry.UnsupportedCase("the fake kernel takes no vectors.")


def test_missing_and_declining_backends_are_reported_only_if_xla_runs(register):
    register("absent", plus(100), obstacle="it is not installed")
    register("picky", decline)
    with pytest.warns(RuntimeWarning, match="using XLA.*Absent cannot run: it is not installed.*no vectors"):
        assert_ran(declare()(X), 0)
    register("last", plus(300))
    assert_ran(declare()(X), 300)


def fail_in_tracing(x):
    raise NotImplementedError("the compiler has changed")


def fail_in_lowering(x, error=NotImplementedError):
    return kernel_p.bind(helper(x), error=error, log=int)


def fail_in_nested_lowering(x):
    """Fails in a loop in a function, after it has added a callback and a finished function to the module."""
    x = helper(jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x))
    return jax.jit(lambda x: lax.fori_loop(0, 2, lambda _, x: fail_in_lowering(x, TypeError), x))(x)


FAILURES = {
    "import": (ImportError, {"kernel": None, "source": "raise ImportError('the compiler has changed')"}),
    "tracing": (NotImplementedError, {"kernel": fail_in_tracing}),
    "lowering": (NotImplementedError, {"kernel": fail_in_lowering}),
    "nested lowering": (TypeError, {"kernel": fail_in_nested_lowering}),
}


@pytest.mark.parametrize("has_other", [False, True])
@pytest.mark.parametrize("stage", FAILURES)
def test_a_kernel_that_fails_gives_way_with_one_warning(register, monkeypatch, stage, has_other):
    error, broken = FAILURES[stage]
    register("broken", **broken)
    if has_other:
        register("working", plus(100))
    op = declare()

    def program(op):
        def run(x):
            first = jax.pure_callback(np.asarray, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
            return op(first), lax.map(op, x[None, :3])[0], helper(x)

        return jax.jit(run).lower(X)

    with pytest.warns(RuntimeWarning) as caught:
        lowered = program(op)
    (warning,) = caught
    assert "The broken kernel for jaxembed's running_sum step failed" in str(warning.message)
    assert f"{error.__name__}: the compiler has changed" in str(warning.message)
    whole, start, plain = lowered.compile()(X)
    assert_ran(whole, 100 * has_other)
    np.testing.assert_array_equal(start, whole[:3])
    assert_ran(plain, 0)
    with pytest.raises(error, match="the compiler has changed"):
        op(X, "broken")
    monkeypatch.delitem(registry.BACKENDS, "broken")
    assert text_of(lowered) == text_of(program(declare()))


def test_a_compiler_that_cannot_be_imported_is_an_obstacle(register, monkeypatch):
    register("fake", plus(100))
    monkeypatch.setitem(sys.modules, f"{registry.BACKENDS['fake'].package}.launch", None)
    assert "importing its compiler failed (ModuleNotFoundError" in registry.obstacle("fake", "cpu")
    assert registry.choose("cpu") == "xla"


def test_a_kernel_that_works_is_traced_and_lowered_once(register):
    events = []

    def kernel(x):
        events.append("traced")
        return kernel_p.bind(helper(x), error=None, log=lambda: events.append("lowered"))

    register("fake", kernel)
    assert_ran(declare()(X), 0)
    assert events == ["traced", "lowered"]


def test_a_failure_inside_mosaic_leaves_the_program_that_xla_alone_gives(monkeypatch):
    from jaxembed.pallas import threads

    def changed(*_):
        raise AttributeError("the compiler has changed")

    if reason := registry.obstacle("pallas", "cuda"):
        pytest.skip(reason)
    monkeypatch.delitem(registry.BACKENDS, "triton")
    monkeypatch.setattr(threads, "_accesses", changed)  # which runs only while Mosaic lowers a kernel

    def lower(implementation):
        quantize = jax.jit(lambda x: je.ops.quantize_mx4(x, implementation=implementation))
        return text_of(quantize.trace(np.ones((3, 32), "f")).lower(lowering_platforms=("cuda",)))

    with pytest.warns(RuntimeWarning, match="pallas kernel for jaxembed's encode_mx4.*AttributeError"):
        assert lower(None) == lower("xla")
