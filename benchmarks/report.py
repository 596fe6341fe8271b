"""Turns the benchmark's JSON into Markdown tables."""

import statistics
from collections.abc import Iterable
from typing import Any

from jaxembed.tools.bench.catalog import HEADLINE
from jaxembed.tools.bench.timing import ms

_TITLES = {"forward": "Lookup", "step": "Step from a given output gradient", "loss_step": "Step with a loss"}
_OURS = {  # the contenders that are compared, and the headings of their columns
    "jaxembed": ("Over FBGEMM", "Of bandwidth"),
    "pallas": ("Pallas over FBGEMM", "Pallas of bandwidth"),
}


def render(results: dict[str, Any]) -> str:
    lines = header(results)
    for measure, title in _TITLES.items():
        rows, speedups = [], {}
        for workload, least_bytes in results["least_bytes"].items():
            if not (timings := timings_of(results, workload, measure)):
                continue
            row = {"Workload": workload} | compare(timings, least_bytes.get(measure), bandwidth(results))
            for name, (heading, _) in _OURS.items():
                if workload in HEADLINE and (ratio := speedup(timings, name)):
                    speedups.setdefault(heading, []).append(ratio)
            if "scratch_mib" in (ours := timings.get("jaxembed", {})):
                row["Scratch"] = f"{ours['scratch_mib']:.0f} MiB"
                row["First call"] = f"{ours['first_call_s']:.1f} s"
            rows.append(row)
        if speedups:
            means = {heading: f"{statistics.geometric_mean(x):.2f}x" for heading, x in speedups.items()}
            rows.append({"Workload": "geometric mean of the headline ones"} | means)
        lines += table(title, rows)
    return "\n".join(lines)


def render_plainly(titles: dict[str, str], results: dict[str, Any]) -> str:
    """A table for each measure."""
    lines = header(results)
    for measure, title in titles.items():
        rows = [
            {"Problem": problem} | compare(timings, least_bytes[measure], bandwidth(results))
            for problem, least_bytes in results["least_bytes"].items()
            if (timings := timings_of(results, problem, measure))
        ]
        lines += table(title, rows)
    return "\n".join(lines)


def timings_of(results: dict[str, Any], problem: str, measure: str) -> dict[str, Any]:
    """By contender, jaxembed first."""
    contenders = sorted(results["contenders"].items(), key=lambda item: item[0] != "jaxembed")
    found = {name: about["problems"].get(problem, {}).get(measure) for name, about in contenders}
    return {name: timing for name, timing in found.items() if timing}


def header(results: dict[str, Any]) -> list[str]:
    contenders = results["contenders"]
    lines = []
    for name, about in contenders.items():
        versions = ", ".join(f"{package} {version}" for package, version in about.get("versions", {}).items())
        lines.append(f"- {name}: {about.get('device', 'an unknown device')}; {versions}")
    lines += [f"- {name}: not run, because {reason}" for name, reason in results["skipped"].items()]
    if gb_per_s := bandwidth(results):
        lines.append(f"- Copy bandwidth: {gb_per_s:.0f} GB/s")
    return lines


def bandwidth(results: dict[str, Any]) -> float | None:
    return next(
        (about.get("copy_gb_per_s") for name, about in results["contenders"].items() if name in _OURS), None
    )


def speedup(timings: dict[str, Any], ours: str = "jaxembed") -> float | None:
    """Over FBGEMM, if both were timed."""
    return ms(timings["fbgemm"]) / ms(timings[ours]) if {ours, "fbgemm"} <= set(timings) else None


def compare(
    timings: dict[str, Any], least_bytes: int | None = None, gb_per_s: float | None = None
) -> dict[str, str]:
    """The cells for one problem: each contender's times, and jaxembed's against FBGEMM and against a copy."""
    row = {name: times(timing) for name, timing in timings.items()}
    for name, (over_fbgemm, of_bandwidth) in _OURS.items():
        if ratio := speedup(timings, name):
            row[over_fbgemm] = f"{ratio:.2f}x"
        if least_bytes and gb_per_s and name in timings:
            row[of_bandwidth] = f"{least_bytes / ms(timings[name]) / 1e6 / gb_per_s:.0%}"
    return row


def table(title: str, rows: list[dict[str, str]]) -> list[str]:
    return ["", f"{title}, device ms (wall ms):", "", *grid(rows)] if rows else []


def grid(rows: list[dict[str, str]]) -> list[str]:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [_line(columns), _line("---" for _ in columns)]
    return lines + [_line(row.get(column, "") for column in columns) for row in rows]


def times(timing: dict[str, Any]) -> str:
    device = "-" if timing["device_ms"] is None else f"{timing['device_ms']:.3f}"
    return f"{device} ({timing['wall_ms']:.3f})"


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
