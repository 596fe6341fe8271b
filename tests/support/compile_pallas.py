"""Compiles the Pallas kernels to machine code for some GPU, with no GPU and with Triton unimportable.

`test_gpus.py` runs this with the folder of XLA's CUDA compiler and a compute capability. It prints the
kernels that the automatic choice took, and each training step's scratch memory.
"""

import json
import pathlib
import sys
import tempfile
import warnings

import pytest


def main(gpu):
    import jax
    import jax.numpy as jnp
    from absent_gpus import compiled
    from kernel_programs import sequence, train_step, variable

    import jaxembed as je

    def products(x, dense):
        return jax.value_and_grad(
            lambda v, d: je.ops.jagged_dense_bmm(je.Jagged(v, x.offsets), d).values.sum(), (0, 1)
        )(x.values, dense)

    def mx4(x, key):
        return je.ops.fake_quantize_mx4(x, 32, "stochastic", key=key)

    x = je.Jagged(jnp.zeros((4099, 128), jnp.bfloat16), [0, 7, 4099])
    if gpu == 90:  # on a real GPU of another generation, these kernels decline
        compiled(products, x, jnp.zeros((2, 128, 64), jnp.bfloat16))
    compiled(mx4, x.values, jax.random.key(0), gpu=gpu)
    steps = [
        train_step(128, jnp.float32, je.optim.rowwise_adagrad(0.1), "mean", 2, lookup=variable, bags=2**12),
        train_step(30, jnp.float16, je.optim.adam(0.1), "sum", 1, weighted=True, lookup=sequence, bags=2**12),
    ]
    return [compiled(*x, gpu=gpu, donate_argnums=(0, 1)).memory_analysis().temp_size_in_bytes for x in steps]


if __name__ == "__main__":
    warnings.filterwarnings("error", module="jaxembed")  # a kernel that fails must not give way to another
    with tempfile.TemporaryDirectory() as dump, pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(sys.argv[1])
        patch.setitem(sys.modules, "triton", None)
        patch.setenv("MOSAIC_GPU_DUMP_TO", dump)
        scratch = main(int(sys.argv[2]))
        kernels = [(x.stem.rpartition("_")[0], x.read_text()) for x in pathlib.Path(dump).glob("*.ptx")]
    for name, source in kernels:
        assert "atom." not in source, name
        assert f".target sm_{sys.argv[2]}" in source, name
        assert int(sys.argv[2]) == 90 or ".shared" not in source, name  # so they fit any GPU
        # Warps that end their loops at different times would wait at a later barrier for ever.
        assert "redux.sync" not in source or source.count("bar.sync") == 1, name
    print(json.dumps({"kernels": list(dict(kernels)), "scratch": scratch}))
