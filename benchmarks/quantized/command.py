"""Times quantization, and lookups in quantized tables, of jaxembed and FBGEMM_GPU on the same inputs.

Every result is checked against NumPy first.
"""

import argparse
from typing import Any

from benchmarks.comparison import compare, fbgemm_contender, parse, shrink
from jaxembed.tools.bench.catalog import HEADLINE
from jaxembed.tools.bench.quantize import with_jax
from jaxembed.tools.bench.quantize.problem import BITS, FORMATS, RoundTripProblem, ServingProblem
from jaxembed.tools.bench.runner import Benchmark, jaxembed_contender

CONTENDERS = {
    "jaxembed": jaxembed_contender(with_jax.prepare, processes=2),
    "fbgemm": fbgemm_contender("benchmarks.quantized.with_fbgemm"),
    "pallas": jaxembed_contender(with_jax.prepare, "pallas", accepts=lambda _, x: x.format == "mx4"),
    "xla": jaxembed_contender(with_jax.prepare, "xla"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--workloads", nargs="*", choices=HEADLINE, default=["uniform", "dlrm"])
    args = parse(parser, CONTENDERS, "quantized.json")
    problems: dict[str, Any] = {x: RoundTripProblem(x, 64 if args.tiny else 2**21, 128) for x in args.formats}
    for name in args.workloads:
        work = shrink(HEADLINE[name]) if args.tiny else HEADLINE[name]
        problems |= {f"{name}, {x}": ServingProblem(work, x) for x in args.formats if x in BITS}
    compare(Benchmark("quantize", CONTENDERS, problems), args)
