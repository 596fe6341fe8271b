"""Times training steps on tables in host memory, through a warm cache, on batches that never repeat.

Each contender's first step is checked against NumPy. "zipf" needs 20 GB of host memory. "oversize" has
90 GB of tables, more than an H100 holds, and is run by jaxembed alone. "unpinned" is jaxembed with
pin_memory=False.
"""

import argparse
import dataclasses
import functools
import pkgutil
from typing import Any

from benchmarks import report
from benchmarks.command import Contender, compare, parse
from benchmarks.offload.problem import Stream
from jaxembed.tools.bench.catalog import HEADLINE
from jaxembed.tools.bench.timing import Run

CONTENDERS = {
    "jaxembed": Contender("benchmarks.offload.with_jax:run"),
    "unpinned": Contender("benchmarks.offload.with_jax:run_unpinned"),
    "fbgemm": Contender("benchmarks.offload.with_fbgemm:run"),
}
_ZIPF = HEADLINE["zipf"]
STREAMS = {
    "zipf": Stream(_ZIPF, 0.2, warm_up=20),
    "oversize": Stream(dataclasses.replace(_ZIPF, rows=(11_000_000,) * 16), 0.03, warm_up=12),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offload", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=STREAMS, default=["zipf"])
    args = parse(parser, CONTENDERS, "offload.json")
    streams = {name: STREAMS[name] for name in args.workloads}
    if args.tiny:
        streams = {f"tiny {name}": _shrink(stream) for name, stream in streams.items()}
    compare(args, CONTENDERS, _prepare, streams, render)


def _shrink(stream: Stream) -> Stream:
    work = stream.workload
    small = dataclasses.replace(work, rows=tuple(rows // 256 for rows in work.rows), batch=work.batch // 256)
    return dataclasses.replace(stream, workload=small)


def _prepare(contender: str, name: str, stream: Stream) -> Run | None:
    if name.endswith("oversize") and contender != "jaxembed":
        return None
    stream.draw()
    return functools.partial(pkgutil.resolve_name(CONTENDERS[contender].prepare), stream)


def render(results: dict[str, Any]) -> str:
    rows = []
    for workload in results["least_bytes"]:
        found = report.timings_of(results, workload, "step")
        row = {"Workload": workload} | {name: f"{x['wall_ms']:.2f}" for name, x in found.items()}
        if ours := found.get("jaxembed"):
            if "fbgemm" in found:
                row["Over FBGEMM"] = f"{found['fbgemm']['wall_ms'] / ours['wall_ms']:.2f}x"
            row["Hit rate"] = f"{ours['hit_rate']:.0%}"
            row["MB in, out"] = f"{ours['bytes_in'] / 1e6:.1f}, {ours['bytes_out'] / 1e6:.1f}"
            row["GB on host, device"] = f"{ours['host_bytes'] / 1e9:.1f}, {ours['device_bytes'] / 1e9:.1f}"
            row["Made in"] = f"{ours['made_in_s']:.1f} s"
            if link := ours["link_gb_per_s"]:
                row["Of the link, each way"] = (
                    f"{ours['bytes_in'] / ours['wall_ms'] / 1e6 / link:.0%} of {link:.0f} GB/s"
                )
        rows.append(row)
    return "\n".join([*report.header(results), "", "Step, wall ms:", "", *report.grid(rows)])
