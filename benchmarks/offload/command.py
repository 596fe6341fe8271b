"""Times training steps on tables in host memory, through a warm cache, on batches that never repeat.

Each contender's first step is checked against NumPy. "zipf" needs 20 GB of host memory. "oversize" has
90 GB of tables, more than an H100 holds, and is run by jaxembed alone. "unpinned" is jaxembed with
pin_memory=False.
"""

import argparse
import dataclasses
import importlib
import sys
from typing import Any

from benchmarks import report
from benchmarks.command import add_contenders, add_output_options, run_contenders
from benchmarks.offload.problem import Stream
from jaxembed.bench.catalog import HEADLINE

CONTENDERS = {
    "jaxembed": ("with_jax", "run"),
    "unpinned": ("with_jax", "run_unpinned"),
    "fbgemm": ("with_fbgemm", "run"),
}
_ZIPF = HEADLINE["zipf"]
STREAMS = {
    "zipf": Stream(_ZIPF, 0.2, warm_up=20),
    "oversize": Stream(dataclasses.replace(_ZIPF, rows=(11_000_000,) * 16), 0.03, warm_up=12),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offload", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=STREAMS, default=["zipf"])
    add_contenders(parser, CONTENDERS)
    add_output_options(parser, "offload.json")
    args = parser.parse_args()
    streams = {name: STREAMS[name] for name in args.workloads}
    if args.tiny:
        streams = {f"tiny {name}": _shrink(stream) for name, stream in streams.items()}
    print(render(run_contenders(args, _run, streams, {})))


def _shrink(stream: Stream) -> Stream:
    work = stream.workload
    small = dataclasses.replace(work, rows=tuple(rows // 256 for rows in work.rows), batch=work.batch // 256)
    return dataclasses.replace(stream, workload=small)


def _run(contender: str, streams: dict[str, Stream]) -> dict[str, Any]:
    module_name, function = CONTENDERS[contender]
    module, timings = importlib.import_module(f"benchmarks.offload.{module_name}"), {}
    for name, stream in streams.items():
        if not name.endswith("oversize") or contender == "jaxembed":
            print(f"{contender}: {name}", file=sys.stderr, flush=True)
            timings[name] = getattr(module, function)(stream)
    return module.describe() | {"workloads": timings}


def render(results: dict[str, Any]) -> str:
    contenders, rows = results["contenders"], []
    link = contenders.get("jaxembed", {}).get("link_gb_per_s")
    for workload in dict.fromkeys(name for about in contenders.values() for name in about["workloads"]):
        found = {
            name: x["workloads"][workload] for name, x in contenders.items() if workload in x["workloads"]
        }
        row = {"Workload": workload} | {name: f"{x['wall_ms']:.2f}" for name, x in found.items()}
        if ours := found.get("jaxembed"):
            if "fbgemm" in found:
                row["Over FBGEMM"] = f"{found['fbgemm']['wall_ms'] / ours['wall_ms']:.2f}x"
            row["Hit rate"] = f"{ours['hit_rate']:.0%}"
            row["MB in, out"] = f"{ours['bytes_in'] / 1e6:.1f}, {ours['bytes_out'] / 1e6:.1f}"
            row["GB on host, device"] = f"{ours['host_bytes'] / 1e9:.1f}, {ours['device_bytes'] / 1e9:.1f}"
            if link:
                row["Of the link"] = f"{ours['bytes_in'] / ours['wall_ms'] / 1e6 / link:.0%}"
        rows.append(row)
    lines = report.header(results) + ([f"- Host link, one way: {link:.0f} GB/s"] if link else [])
    return "\n".join([*lines, "", "Step, wall ms:", "", *report.grid(rows)])
