"""A kernel that is launched without JAX must take the arguments that its launcher passes."""

import pytest

from jaxembed.backends import ptx

standalone = pytest.importorskip("jaxembed.triton.standalone")
POINTER = ".u64 .ptr .global .align 1 {}"


def kernel(declared, read):
    arguments = ",\n".join(f"\t.param {x.format(f'k_param_{at}')}" for at, x in enumerate(declared))
    loads = "".join(f"\tld.param.b64 %rd{at}, [k_param_{at}];\n" for at in read)
    return f".target sm_90a\n.visible .entry k(\n{arguments}\n)\n.reqntid 256\n{{\n{loads}}}\n"


@pytest.mark.parametrize("added", [0, 1, 3])
def test_the_arguments_that_triton_adds_are_counted(added):
    assert standalone.unused_arguments(kernel([POINTER, ".u64 {}", *[POINTER] * added], [0, 1]), 2) == added


@pytest.mark.parametrize(
    ("declared", "read"),
    [
        ([POINTER] * 3, [0, 1, 2]),  # it uses scratch memory
        ([POINTER], [0]),
        ([POINTER, ".u32 {}"], [0, 1]),
        ([POINTER, POINTER, ".align 64 .b8 {}[128]"], [0, 1]),
    ],
)
def test_any_other_signature_is_refused(declared, read):
    with pytest.raises(RuntimeError, match="should read only its first 2 arguments, each of 64 bits"):
        standalone.unused_arguments(kernel(declared, read), 2)


def test_a_missing_assembler_is_an_error(monkeypatch):
    monkeypatch.setattr(ptx, "assembler", lambda: None)
    with pytest.raises(RuntimeError, match="`ptxas`, is neither on PATH"):
        standalone.assemble(kernel([POINTER], [0]))
