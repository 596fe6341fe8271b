"""Times quantization, and lookups in quantized tables, of jaxembed and FBGEMM_GPU on the same inputs.

Every result is checked against NumPy first.
"""

import argparse
import functools
import pkgutil

from benchmarks import report
from benchmarks.command import Contender, compare, parse, shrink
from jaxembed.tools.bench.catalog import HEADLINE
from jaxembed.tools.bench.quantize.problem import BITS, FORMATS, Served, Stream
from jaxembed.tools.bench.timing import Run

CONTENDERS = {
    "jaxembed": Contender("jaxembed.tools.bench.quantize.with_jax:prepare_jaxembed", 2),
    "fbgemm": Contender("benchmarks.quantized.with_fbgemm:prepare_fbgemm"),
    "pallas": Contender("jaxembed.tools.bench.quantize.with_jax:prepare_pallas"),
    "xla": Contender("jaxembed.tools.bench.quantize.with_jax:prepare_xla"),
}
_TITLES = {"quantize": "Quantize", "dequantize": "Dequantize", "lookup": "Lookup into float16"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--workloads", nargs="*", choices=HEADLINE, default=["uniform", "dlrm"])
    args = parse(parser, CONTENDERS, "quantized.json")
    problems: dict[str, Stream | Served] = {
        x: Stream(x, 64) if args.tiny else Stream(x) for x in args.formats
    }
    for name in args.workloads:
        work = shrink(HEADLINE[name]) if args.tiny else HEADLINE[name]
        problems |= {f"{name}, {x}": Served(work, x) for x in args.formats if x in BITS}
    compare(args, CONTENDERS, _prepare, problems, functools.partial(report.render_plainly, _TITLES))


def _prepare(contender: str, _: str, problem: Stream | Served) -> Run | None:
    return pkgutil.resolve_name(CONTENDERS[contender].prepare)(problem)
