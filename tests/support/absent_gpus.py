"""Lets a process compile for GPUs that the machine does not have."""

import jax
from jax.experimental import topologies
from jaxlib import gpu_triton

# The most that one thread block may have, by compute capability, from NVIDIA's CUDA programming guide.
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}

_LIKE_AN_H100 = """
platform_name: "CUDA"
device_description_str: "{name}"
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: ACCELERATED_FEATURES }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared} shared_memory_per_core: {per_core}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  l2_cache_size: 52428800 device_memory_size: 85000000000 memory_bandwidth: 3350000000000
}}
"""
_NAMES = {90: "NVIDIA H100 80GB HBM3", 100: "NVIDIA B200", 120: "NVIDIA RTX PRO 6000"}


def tell_triton(gpu):
    """Makes jax-triton, and so jaxembed's launchers, find a GPU of that compute capability."""
    gpu_triton.get_compute_capability = lambda _: gpu


def mesh_of(count, gpu=90):
    """A mesh for which XLA compiles to machine code. XLA's CUDA compiler must be on `sys.path`."""
    shared = SHARED_BYTES[gpu]
    config = _LIKE_AN_H100.format(
        name=_NAMES[gpu], major=gpu // 10, minor=gpu % 10, shared=shared, per_core=shared + 1024
    )
    topology = topologies.get_topology_desc("gpu", "cuda", target_config=config, topology=f"1x1x{count}")
    return jax.sharding.Mesh(topology.devices, "data")


def compiled(function, *arguments, gpu=90, **options):
    there = jax.NamedSharding(mesh_of(1, gpu), jax.P())
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), arguments)
    return jax.jit(function, **options).lower(*arguments).compile()
