"""Turns the JSON of any benchmark into text or a chart."""

import collections
import pathlib
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from jaxembed.data.display import text
from jaxembed.tools.bench import chart
from jaxembed.tools.bench.catalog import HEADLINE
from jaxembed.tools.bench.chart import figure
from jaxembed.tools.bench.timing import ms

type _Row = dict[str, Any]
type Columns = Mapping[str, tuple[str, Callable[[Any], str]]]  # by heading: a key of a row, and its formatter

_NOISY = 1.25  # a result is called noisy if its slowest round takes this many times as long as its fastest


def reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.400}"


def render(results: dict[str, Any], extra_columns: Columns) -> str:
    """Returns where the benchmark ran, a table with a line for each result, and notes."""
    rows, copy_rate = results["results"], results["copy_gb_per_s"]
    columns: Columns = {
        "Device ms": ("device_ms", figure),
        "Wall ms": ("wall_ms", figure),
        "GB/s": ("gb_per_s", figure),
        "Of a copy": ("gb_per_s", lambda rate: f"{rate / copy_rate:.0%}" if copy_rate else ""),
        "Scratch MiB": ("scratch_mib", "{:,.0f}".format),
        "First call s": ("first_call_s", "{:.1f}".format),
        **extra_columns,
    }
    only_default = all(_contender(row) == "jaxembed" for row in rows)
    table = [
        {"": _name(row), "Contender": "" if only_default else _contender(row)}
        | {
            heading: "" if row.get(key) is None else show(row[key])
            for heading, (key, show) in columns.items()
        }
        | {f"Over {baseline}": f"{ratio:.2f}x" for baseline, ratio in speedups(results, row).items()}
        for row in rows
    ]
    sections = ["\n".join(_header(results)), text.table(table), "\n".join(_means(results) + _notes(results))]
    return "\n\n".join(filter(None, sections))


def speedups(results: dict[str, Any], row: _Row) -> dict[str, float]:
    """Returns how many times as fast one of jaxembed's results is as each baseline's fastest variant."""
    ratios: dict[str, float] = {}
    for other in results["results"] if row["implementation"] else []:
        if not other["implementation"] and _name(other) == _name(row):
            ratio = ms(other, results["clock"]) / ms(row, results["clock"])
            ratios[other["contender"]] = min(ratio, ratios.get(other["contender"], ratio))
    return ratios


def draw(results: dict[str, Any], path: pathlib.Path) -> None:
    series: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for row in results["results"]:
        series[_contender(row)][_name(row)] = ms(row, results["clock"])
    workload = f" ({results['inputs']['workload']})" if "workload" in results["inputs"] else ""
    on_device = results["clock"] == "device_ms" and results["results"][0]["device_ms"]
    title = f"jaxembed bench {results['benchmark']}{workload} on {results['device']}"
    chart.draw_bars(path, title, f"{'Device' if on_device else 'Wall'} time of a call, ms", series)


def _name(row: _Row) -> str:
    return f"{row['problem']}, {row['measure']}"


def _contender(row: _Row) -> str:
    return ", ".join(filter(None, [row["contender"], row["variant"]]))


def _header(results: dict[str, Any]) -> list[str]:
    device, rate, default = results["device"], results["copy_gb_per_s"], results["default_implementation"]
    software = ", ".join(f"{package} {version}" for package, version in results["versions"].items())
    lines = {
        "Device": f"{device}, where a copy reaches {figure(rate)} GB/s" if rate else device,
        "Software": f"{software}; the default implementation is {default}" if default else software,
        "Inputs": ", ".join(f"{name.replace('_', ' ')} {_input(x)}" for name, x in results["inputs"].items()),
    }
    return [f"{label}: {line}" for label, line in lines.items() if line]


def _input(value: Any) -> str:
    if isinstance(value, list):
        return str(value) if len(value) <= 4 else f"{min(value)} to {max(value)}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _means(results: dict[str, Any]) -> list[str]:
    """Summarizes the speed-ups on the headline workloads, if several were timed."""
    ratios = collections.defaultdict(list)
    for row in results["results"]:
        for baseline, ratio in speedups(results, row).items() if row["problem"] in HEADLINE else []:
            ratios[f"{row['measure']}: {row['contender']} over {baseline}"].append(ratio)
    return [
        f"Geometric mean of {len(x)} headline workloads, {label}: {statistics.geometric_mean(x):.2f}x"
        for label, x in ratios.items()
        if len(x) > 1
    ]


def _notes(results: dict[str, Any]) -> list[str]:
    inputs, notes = results["inputs"], []
    if inputs.get("bad_ids"):
        fraction = inputs["bad_ids"] / inputs["ids"]
        notes.append(f"{fraction:.1%} of the ids lie outside their tables, and cost almost nothing.")
    rounds = [row["rounds_ms"] for row in results["results"] if row["rounds_ms"]]
    if noisy := sum(max(x) > _NOISY * min(x) for x in rounds):
        notes.append(f"In {noisy} of these, rounds differ by over {_NOISY - 1:.0%}. Is the machine busy?")
    for kind, label in (("skipped", "Skipped"), ("failed", "FAILED")):
        for x in results[kind]:
            subject = ", ".join(filter(None, [x["problem"], x["contender"]]))
            notes.append(f"{label}: {subject}: {x['reason']}")
    return notes
