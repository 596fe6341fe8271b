"""`jaxembed bench`: checks and times one of the `SUITES`, and reports on it."""

import argparse
import contextlib
import gc
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import jax
from tqdm import tqdm

from jaxembed.backends import registry
from jaxembed.tools.bench import chart, device, report
from jaxembed.tools.bench.suites import SUITES, Suite
from jaxembed.tools.bench.timing import ms

FORMAT = 1  # of the JSON
_BAR = "{percentage:3.0f}%|{bar:20}| {elapsed} {desc}"


def add_parsers(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    commands, parsers = parser.add_subparsers(dest="benchmark", required=True), []
    for name, suite in SUITES.items():
        parsers.append(command := commands.add_parser(name, help=suite.help, description=suite.help))
        command.add_argument(
            "--implementation",
            nargs="+",
            choices=("auto", *registry.NAMES),
            default=["auto"],
            help="one, or several to compare; default: auto",
        )
        command.add_argument(
            "--chart", type=chart.file, metavar="FILE", help="draw the times into a .png, .svg or .pdf file"
        )
        suite.add_arguments(command)
    return parsers


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Prints the report and returns it. What "failed" is for the caller to turn into an exit status."""
    suite, names = SUITES[args.benchmark], list(dict.fromkeys(args.implementation))
    platform = registry.default_platform()
    with _explaining(args):
        for name in names:
            if name != "auto" and (reason := registry.obstacle(name, platform)):
                raise ValueError(f"--implementation {name} cannot run: {reason}.")
        problems, summarize = suite.set_up(args)
        for problem in problems.values():
            device.require(problem.footprint)
    result: dict[str, Any] = {"format": FORMAT, "benchmark": args.benchmark}
    found: dict[str, list[Any]] = {"results": [], "skipped": [], "failed": []}
    with tqdm(desc="drawing inputs", total=len(problems) * len(names) + 1, bar_format=_BAR) as progress:
        with _explaining(args):
            inputs = summarize()
        for name, implementation in itertools.product(problems, names):
            kind, rows = _time(suite, name, problems[name], implementation, progress)
            found[kind] += [{"problem": name, "implementation": implementation} | row for row in rows]
            gc.collect()  # its arrays, before the next problem's are made
            progress.update()
        progress.set_description_str("timing a copy")
        result |= device.describe() | {"default_implementation": registry.choose(platform)}
        progress.set_description_str("", refresh=False)
        progress.update()
    if not found["results"]:  # nothing that was asked for could run
        found |= {"skipped": [], "failed": found["skipped"] + found["failed"]}
    result |= {"inputs": inputs} | found
    print(report.render(result), flush=True)
    if args.chart and result["results"]:
        _draw(result, args)
    return result


@contextlib.contextmanager
def _explaining(args: argparse.Namespace) -> Iterator[None]:
    """Turns a complaint about the arguments or the files into a message without a traceback."""
    try:
        yield
    except (MemoryError, OSError, TypeError, ValueError) as error:
        hint = f" {SUITES[args.benchmark].smaller}" if isinstance(error, MemoryError) else ""
        raise SystemExit(f"jaxembed bench {args.benchmark}: {error}{hint}") from None


def _time(
    suite: Suite, name: str, problem: Any, implementation: str, progress: tqdm
) -> tuple[str, list[dict[str, Any]]]:
    """Which list of the report the outcome belongs in, and its entries there."""
    try:
        progress.set_description_str(f"compiling {name}")
        timed = suite.prepare(problem, implementation=None if implementation == "auto" else implementation)
        progress.set_description_str(f"checking and timing {name}")
        timings = timed()
    except NotImplementedError as error:
        return "skipped", [{"reason": " ".join(str(error).split())}]
    except (AssertionError, MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        too_large = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
        return "failed", [{"reason": report.reason(error) + f" {suite.smaller}" * too_large}]
    rows, least_bytes = [], problem.least_bytes()
    for measure, shown in suite.measures.items():
        if timing := timings.get(measure):
            least = least_bytes.get(measure)
            traffic = {"least_bytes": least, "gb_per_s": least and least / ms(timing) / 1e6}
            rows.append({"measure": shown} | timing | traffic)
    return "results", rows


def _draw(result: dict[str, Any], args: argparse.Namespace) -> None:
    series: dict[str, dict[str, float]] = {}
    for row in result["results"]:
        series.setdefault(row["implementation"], {})[report.name_of(row)] = ms(row)
    workload = f" ({result['inputs']['workload']})" if "workload" in result["inputs"] else ""
    clock = "Device" if result["results"][0]["device_ms"] else "Wall"
    title = f"jaxembed bench {args.benchmark}{workload} on {result['device']}"
    try:
        chart.draw_bars(args.chart, title, f"{clock} time of a call, ms", series)
    except OSError as error:  # the figures are still worth having
        result["failed"].append(
            {"problem": "--chart", "implementation": None, "reason": report.reason(error)}
        )
        print(f"Could not write {args.chart}: {error}", file=sys.stderr)
