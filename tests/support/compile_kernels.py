"""Compiles the Triton kernels of some programs for some GPUs, with no GPU, and prints each as JSON.

`test_gpus.py` runs this in a process of its own, because Triton either interprets or compiles.
"""

import argparse
import json
import re
import threading
import warnings

import jax
from absent_gpus import tell_triton
from kernel_programs import PROGRAMS
from triton._C.libtriton import nvidia

from jaxembed.triton import compat, standalone  # `compat` must import jax-triton first

# isort: split
from jax_triton import triton_lib

_current = threading.local()


class _Allocated(Exception):
    pass


def stop_once_memory_is_allocated():
    """Leaves out LLVM's half of the work. Triton has laid out the shared memory before it."""
    compile_ttir = triton_lib.compile_ttir_inplace

    def stop(passes, *_):
        passes.run(_current.module, "allocate")
        raise _Allocated

    def compile_half(module, *arguments):
        _current.module = module
        try:
            compile_ttir(module, *arguments)
        except _Allocated:
            assert (module.get_int_attr("ttg.tensor_memory_size") or 0) <= 512
            name, shared = module.get_entry_func_name(), module.get_int_attr("ttg.shared")
            return triton_lib.CompilationResult("", name, shared, "", "")

    nvidia.passes.ttgpuir.add_to_llvmir, triton_lib.compile_ttir_inplace = stop, compile_half


def record(kernels, until):
    compile_ttir = triton_lib.compile_ttir_inplace

    def recorded(module, backend, options, target):
        source = str(module)
        static = sum(map(int, re.findall(r"\.shared [^;]*\[(\d+)\];", source)))  # in inline PTX
        result = compile_ttir(module, backend, options, target)
        # Nothing but the assembler checks inline PTX.
        if until == "binary" or (until == "ptx" and "inline_asm" in source):
            standalone.assemble(result.binary, "-O0")
        found = {"static": static, "dynamic": result.shared_mem_bytes}
        found["atomics"] = re.findall(r"\b(?:atom|red)\.\S*\.([a-z]\w+)\s", result.binary)
        kernels.append({"gpu": target.arch, "name": result.name, **found})
        return result

    triton_lib.compile_ttir_inplace = recorded


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS)
    parser.add_argument("--gpus", nargs="+", type=int)
    parser.add_argument("--until", choices=["memory", "ptx", "binary"], default="binary")
    args, kernels = parser.parse_args(), []
    if args.until == "memory":
        stop_once_memory_is_allocated()
    record(kernels, args.until)
    for gpu in args.gpus:
        tell_triton(gpu)
        assert compat.compute_capability() == gpu
        jax.clear_caches()
        for program in args.programs:
            PROGRAMS[program]()
    print(json.dumps(kernels))


if __name__ == "__main__":
    warnings.filterwarnings("error", module="jaxembed")  # a kernel that fails must not give way to another
    main()
