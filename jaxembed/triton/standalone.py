"""Compiles a kernel to machine code, for a launch through the CUDA driver instead of JAX.

`triton.compile` would write to the home folder, and would use Triton's own assembler, whose output may need
a newer driver than JAX does.
"""

import pathlib
import re
import subprocess
import tempfile
from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from jaxembed.backends import ptx
from jaxembed.triton import compat


class Binary(NamedTuple):
    code: bytes
    name: str
    shared_bytes: int
    unused: int  # how many arguments Triton has added after the kernel's own; each may be zero


def compile_for(capability: int, source: ASTSource, warps: int) -> Binary:
    """Compiles `source`, whose arguments must all be 64 bits wide, for a GPU of that compute capability."""
    target = GPUTarget("cuda", capability, 32)
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options(
        compat.backend_options(capability) | {"num_warps": warps, "num_stages": 1}
    )
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options), backend.get_module_map()
    module = source.make_ir(target, options, *functions, context)
    result: Any = compat.compile_ttir_inplace(module, backend, options, target)
    unused = unused_arguments(result.binary, sum(x != "constexpr" for x in source.signature.values()))
    return Binary(assemble(result.binary), result.name, result.shared_mem_bytes, unused)


def unused_arguments(text: str, own: int) -> int:
    """Returns how many arguments a kernel's PTX declares after its `own`, and checks that it reads none.

    Triton adds pointers to scratch memory, and their number depends on its version.
    """
    declared, body = text.split(".entry ", 1)[1].split("{", 1)
    arguments = re.findall(r"\.param\s+\.(\w+)[^,)]*\s([^\s,)]+)\s*[,)]", declared)
    is_wide = all(kind in ("u64", "s64", "b64") and name.isidentifier() for kind, name in arguments)
    if not is_wide or len(arguments) < own or any(re.search(rf"\b{x}\b", body) for _, x in arguments[own:]):
        raise RuntimeError(
            f"the kernel should read only its first {own} arguments, each of 64 bits, but Triton "
            f"{compat.VERSIONS[0]} has compiled it as {' '.join(declared.split())}"
        )
    return len(arguments) - own


def assemble(text: str, *flags: str) -> bytes:
    """Turns PTX into machine code, with the assembler that JAX uses."""
    if (assembler := ptx.assembler()) is None:
        raise RuntimeError("CUDA's assembler, `ptxas`, is neither on PATH nor installed beside JAX")
    (target,) = re.findall(r"^\.target (\w+)", text, re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        source, output = pathlib.Path(folder, "kernel.ptx"), pathlib.Path(folder, "kernel.cubin")
        source.write_text(text)
        command = [assembler.path, f"-arch={target}", *flags, str(source), "-o", str(output)]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"{assembler.path} failed: {result.stderr.strip()}")
        return output.read_bytes()
