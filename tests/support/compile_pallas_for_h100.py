"""Compiles the Pallas kernels to machine code for an H100, with no GPU and with Triton unimportable.

`test_implementations.py` runs this with the folder of XLA's CUDA compiler. It prints the kernels that the
automatic choice took, and each training step's scratch memory.
"""

import json
import pathlib
import sys
import tempfile
import warnings

import pytest

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  l2_cache_size: 52428800 device_memory_size: 85000000000 memory_bandwidth: 3350000000000
}
"""


def main():
    import jax
    import jax.numpy as jnp
    from jax.experimental import topologies
    from lower_for_h100 import sequence, train_step, variable

    import jaxembed as je

    (device,) = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices

    def compiled(function, *arguments, **options):
        there = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
        arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), arguments)
        return jax.jit(function, **options).lower(*arguments).compile()

    def others(x, dense, key):
        products = jax.value_and_grad(
            lambda v, d: je.ops.jagged_dense_bmm(je.Jagged(v, x.offsets), d).values.sum(), (0, 1)
        )
        return products(x.values, dense), je.ops.fake_quantize_mx4(x.values, 32, "stochastic", key=key)

    x = je.Jagged(jnp.zeros((4099, 128), jnp.bfloat16), [0, 7, 4099])
    compiled(others, x, jnp.zeros((2, 128, 64), jnp.bfloat16), jax.random.key(0))
    steps = [
        train_step(128, jnp.float32, je.optim.rowwise_adagrad(0.1), "mean", 2, lookup=variable, bags=2**12),
        train_step(30, jnp.float16, je.optim.adam(0.1), "sum", 1, weighted=True, lookup=sequence, bags=2**12),
    ]
    return [compiled(*step, donate_argnums=(0, 1)).memory_analysis().temp_size_in_bytes for step in steps]


if __name__ == "__main__":
    warnings.filterwarnings("error", module="jaxembed")  # a kernel that fails must not give way to another
    with tempfile.TemporaryDirectory() as dump, pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(sys.argv[1])
        patch.setitem(sys.modules, "triton", None)
        patch.setenv("MOSAIC_GPU_DUMP_TO", dump)
        scratch = main()
        kernels = [(x.stem.rpartition("_")[0], x.read_text()) for x in pathlib.Path(dump).glob("*.ptx")]
    for name, source in kernels:
        assert "atom." not in source, name
        # Warps that end their loops at different times would wait at a later barrier for ever.
        assert "redux.sync" not in source or source.count("bar.sync") == 1, name
    print(json.dumps({"kernels": list(dict(kernels)), "scratch": scratch}))
