"""Times quantization, and lookups in quantized tables, of jaxembed and FBGEMM_GPU on the same inputs.

Every result is checked against NumPy first.
"""

import argparse
import importlib
import sys
from typing import Any

from benchmarks import report
from benchmarks.command import add_contenders, add_output_options, run_contenders, shrink
from jaxembed.bench.catalog import HEADLINE
from jaxembed.bench.quantize.problem import BITS, Served, Stream

CONTENDERS = {
    "jaxembed": ("jaxembed.bench.quantize.with_jax", "run_jaxembed"),
    "pallas": ("jaxembed.bench.quantize.with_jax", "run_pallas"),
    "fbgemm": ("benchmarks.quantized.with_fbgemm", "run_fbgemm"),
    "xla": ("jaxembed.bench.quantize.with_jax", "run_xla"),
}
_TITLES = {"quantize": "Quantize", "dequantize": "Dequantize", "lookup": "Lookup into float16"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=["mx4", *BITS], default=["mx4", *BITS])
    parser.add_argument("--workloads", nargs="*", choices=HEADLINE, default=["uniform", "dlrm"])
    add_contenders(parser, CONTENDERS)
    add_output_options(parser, "quantized.json")
    args = parser.parse_args()
    problems: dict[str, Stream | Served] = {
        x: Stream(x, 64) if args.tiny else Stream(x) for x in args.formats
    }
    for name in args.workloads:
        work = shrink(HEADLINE[name]) if args.tiny else HEADLINE[name]
        problems |= {f"{name}, {x}": Served(work, x) for x in args.formats if x in BITS}

    results = run_contenders(args, _run, problems, {name: x.least_bytes for name, x in problems.items()})
    print(render(results))
    if any(about["failed"] for about in results["contenders"].values()):
        sys.exit("The problems listed above failed.")


def _run(contender: str, problems: dict[str, Stream | Served]) -> dict[str, Any]:
    module_name, function = CONTENDERS[contender]
    module, timings, failed = importlib.import_module(module_name), {}, {}
    for name, problem in problems.items():
        print(f"{contender}: {name}", file=sys.stderr, flush=True)
        try:
            timings[name] = getattr(module, function)(problem)
        except Exception as error:
            failed[name] = report.reason(error)
    return module.describe() | {"problems": timings, "failed": failed}


def render(results: dict[str, Any]) -> str:
    contenders, lines = results["contenders"], report.header(results)
    for measure, title in _TITLES.items():
        rows = []
        for problem, least_bytes in results["least_bytes"].items():
            timings = {
                name: about["problems"][problem][measure]
                for name, about in contenders.items()
                if measure in about["problems"].get(problem, {})
            }
            row = report.compare(timings, least_bytes, report.bandwidth(results))
            rows += [{"Problem": problem} | row] if row else []
        lines += report.table(title, rows)
    failures = [
        f"- Not timed: {name}, {problem}: {reason}"
        for name, about in contenders.items()
        for problem, reason in about["failed"].items()
    ]
    return "\n".join([*lines, "", *failures])
