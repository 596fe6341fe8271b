"""Lowers small launches for an H100, and prints the module with what had to be compiled for it.

`test_compiling.py` runs this in processes of its own, because Triton either interprets or compiles.
"""

import functools
import json
import threading
import warnings

import jax
import triton
import triton.language as tl

import jaxembed as je
from jaxembed.triton import compat, launch

ROW = jax.ShapeDtypeStruct((32,), "float32")
FOR_H100 = functools.partial(compat.triton_call, compute_capability=90)


@triton.jit
def mix(source, scale, absent, totals, shift, output, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    x = tl.load(source + at) * scale + tl.load(shift + at)
    tl.store(totals[0] + at, x)
    tl.store(totals[1] + at, -x)
    tl.store(output + at, x * x)


def ours(source, totals, shift):
    results = []
    for scale, width in ((2, 32), (3, 32), (2, 16)):
        reads = {"shift": shift, "absent": None, "scale": scale, "source": source}
        output, totals = launch.launch(
            mix, 1, reads=reads, writes={"output": ROW, "totals": totals}, warps=1, WIDTH=width
        )
        results.append(output)
    return results, totals


def theirs(source, totals, shift):
    """The same launches, by jax-triton alone."""
    results, options = [], {"num_warps": 1, "num_stages": 1, "backend_options": compat.backend_options(90)}
    for scale, width in ((2, 32), (3, 32), (2, 16)):
        refs = tuple(map(jax.new_ref, totals))
        named = {"source": source, "scale": scale, "absent": None, "totals": refs, "shift": shift}
        results.append(
            FOR_H100(kernel=mix, out_type=ROW, grid=1, name="mix", WIDTH=width, **named, **options)
        )
        totals = tuple(map(jax.freeze, refs))
    return results, totals


def lowered(function, *arguments):
    traced = jax.jit(lambda *x: function(*x), keep_unused=True).trace(*arguments)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def main():
    compiled, both_widths = [], threading.Barrier(2, timeout=60)

    def watched(**options):
        if options["WIDTH"] not in compiled:
            both_widths.wait()  # fails unless the two kernels are compiled at once
        compiled.append(options["WIDTH"])
        return FOR_H100(**options)

    launch.triton_call = watched
    arguments = ROW, (ROW, ROW), ROW
    report = {"module": lowered(ours, *arguments), "compiled": sorted(compiled)}
    report["expected"] = lowered(theirs, *arguments)

    launch.triton_call = lambda **_: 1 / 0
    with warnings.catch_warnings(record=True) as caught:
        report["after_failure"] = lowered(je.ops.quantize_rowwise, jax.ShapeDtypeStruct((8, 8), "float32"))
    return report | {"warnings": [str(x.message) for x in caught]}


if __name__ == "__main__":
    print(json.dumps(main()))
