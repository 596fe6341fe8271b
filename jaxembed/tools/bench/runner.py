"""Checks and times contenders on problems, and collects the results that every benchmark reports."""

import argparse
import dataclasses
import functools
import gc
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tqdm import tqdm

from jaxembed.tools.bench import chart, device, report
from jaxembed.tools.bench.flags import output_file
from jaxembed.tools.bench.timing import Measurement, Run, Skipped, ms

FORMAT = 1  # of the JSON
_MEASURES = ("quantize", "dequantize", "lookup", "step", "step_with_loss", "forward", "forward_backward")
_OPTIONAL = dict.fromkeys(["rounds_ms", "device_ms", "kernels"])  # null where a timing lacks them
_PROGRESS = "{percentage:3.0f}%|{bar:20}| {elapsed} {desc}"


class Contender(NamedTuple):
    """A library, or one of jaxembed's implementations, as it enters a benchmark.

    Attributes:
      prepare: takes a problem, draws its inputs and compiles. It may raise `NotImplementedError` to skip it.
      implementation: the implementation of jaxembed that runs, such as "auto"; None for a baseline.
      describe: returns the device's name and the versions of packages.
      accepts: takes a problem's name and the problem, and says whether the contender is meant to run it.
      processes: how many processes may divide its problems, in order to compile them at the same time.
      unavailable: the reason that it cannot run on this machine, if there is one.
    """

    prepare: Callable[[Any], Run]
    implementation: str | None = None
    describe: Callable[[], dict[str, Any]] = device.describe
    accepts: Callable[[str, Any], bool] = lambda *_: True
    processes: int = 1
    unavailable: str | None = None


def jaxembed_contender(
    prepare: Callable[..., Run], implementation: str = "auto", **options: Any
) -> Contender:
    """Returns the contender that calls `prepare` with one of jaxembed's implementations."""
    chosen = None if implementation == "auto" else implementation
    return Contender(functools.partial(prepare, implementation=chosen), implementation, **options)


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Everything that one command times.

    Attributes:
      name: such as "tbe".
      contenders: by name, in the order in which they run.
      problems: by name. Each has a method `least_bytes`, which gives the bytes that each measure must move.
      inputs: facts about the problems, for the report.
      clock: the time by which contenders are compared. Without a GPU it is always "wall_ms".
      columns: the report's extra columns.
      memory_hint: what to do about a problem that runs out of memory.
    """

    name: str
    contenders: Mapping[str, Contender]
    problems: Mapping[str, Any]
    inputs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    clock: str = "device_ms"
    columns: report.Columns = dataclasses.field(default_factory=dict)
    memory_hint: str = ""

    def problems_of(self, contender: str) -> dict[str, Any]:
        """Returns the problems that a contender will run."""
        if self.contenders[contender].unavailable:
            return {}
        return {name: x for name, x in self.problems.items() if self.contenders[contender].accepts(name, x)}


class Failed(NamedTuple):
    reason: str
    out_of_memory: bool = False


class Description(NamedTuple):
    """What a contender's `describe` returned."""

    facts: dict[str, Any]


type Finding = Measurement | Skipped | Failed | Description
type Outcome = tuple[str, str | None, list[Finding]]  # a contender, a problem if any, and their findings
type Schedule = Callable[[Benchmark], Iterator[Outcome]]  # decides where and in which order the work runs


def add_arguments(parser: argparse.ArgumentParser, output: str | None = None) -> None:
    """Adds the flags that `run` reads. `output` is the default of --output."""
    parser.add_argument("--json", action="store_true", help="end the output with one line of JSON")
    text = "write the JSON to a file as results arrive" + "; default: %(default)s" * bool(output)
    parser.add_argument("--output", type=output_file, default=output, metavar="FILE", help=text)
    parser.add_argument(
        "--chart", type=chart.file, metavar="FILE", help="draw the times into a .png, .svg or .pdf file"
    )


def run(benchmark: Benchmark, schedule: Schedule, args: argparse.Namespace) -> None:
    """Runs a benchmark and reports on it. One failure loses no other result, but the exit status is 1."""
    results: dict[str, Any] = {
        "format": FORMAT,
        "benchmark": benchmark.name,
        **dict.fromkeys(["device", "default_implementation", "copy_gb_per_s"]),
        "versions": {},
        "inputs": dict(benchmark.inputs),
        "clock": benchmark.clock,
        **{kind: [] for kind in ("results", "skipped", "failed")},
    }

    def save() -> None:
        if args.output:
            args.output.write_text(json.dumps(results, indent=1))

    for name, contender in benchmark.contenders.items():
        if contender.unavailable:
            _record(results, benchmark, name, None, Skipped(contender.unavailable))
    for name, problem, findings in schedule(benchmark):
        for finding in findings:
            _record(results, benchmark, name, problem, finding)
        save()
    if not results["results"]:  # nothing that was asked for could run
        results |= {"skipped": [], "failed": results["skipped"] + results["failed"]}
    problems = list(benchmark.problems)
    results["results"].sort(key=lambda row: (problems.index(row["problem"]), _MEASURES.index(row["measure"])))
    if args.chart and results["results"]:
        try:
            report.draw(results, args.chart)
        except OSError as error:  # the times are still worth reporting
            _record(results, benchmark, None, "--chart", Failed(report.reason(error)))
    save()
    print(report.render(results, benchmark.columns), flush=True)
    if args.json:
        print(json.dumps(results))
    if results["failed"]:
        sys.exit(f"Failures, which are listed above: {len(results['failed'])}.")


def _record(
    results: dict[str, Any],
    benchmark: Benchmark,
    contender: str | None,
    problem: str | None,
    finding: Finding,
) -> None:
    implementation = contender and benchmark.contenders[contender].implementation
    row = {"problem": problem, "contender": contender, "implementation": implementation}
    match finding:
        case Measurement(measure, timing, variant):
            results["results"].append(row | {"measure": measure, "variant": variant} | _OPTIONAL | timing)
        case Skipped(reason):
            results["skipped"].append(row | {"reason": reason})
        case Failed(reason, out_of_memory):
            hint = benchmark.memory_hint * out_of_memory
            results["failed"].append(row | {"reason": f"{reason} {hint}".strip()})
        case Description(facts):
            versions = results["versions"] | facts["versions"]
            results |= {key: results[key] or value for key, value in facts.items()} | {"versions": versions}


def in_this_process(benchmark: Benchmark) -> Iterator[Outcome]:
    """A `Schedule` that prepares and times one problem at a time, with a progress bar."""
    work = [(name, problem) for name in benchmark.contenders for problem in benchmark.problems_of(name)]
    with tqdm(total=len(work) + 1, bar_format=_PROGRESS) as progress:
        for name, problem in sorted(work, key=lambda pair: list(benchmark.problems).index(pair[1])):
            progress.set_description_str(f"compiling {problem}")
            check_and_time = prepare(benchmark.contenders[name].prepare, benchmark.problems[problem])
            progress.set_description_str(f"checking and timing {problem}")
            yield name, problem, check_and_time()
            del check_and_time
            gc.collect()  # frees this problem's arrays before the next one's are made
            progress.update()
        progress.set_description_str("timing a copy")
        running = [x for x in benchmark.contenders if benchmark.problems_of(x)]
        for own, name in {benchmark.contenders[x].describe: x for x in reversed(running)}.items():
            yield name, None, describe(own)
        progress.set_description_str("", refresh=False)
        progress.update()


def prepare(prepare_run: Callable[[Any], Run], problem: Any) -> Callable[[], list[Finding]]:
    """Prepares a problem, and returns a function that checks and times it. Errors become findings."""
    try:
        prepared = prepare_run(problem)
    except Exception as error:
        finding = finding_for(error)
        return lambda: [finding]

    def check_and_time() -> list[Finding]:
        try:
            found, least_bytes = prepared(), problem.least_bytes()
            return [_with_rate(x, least_bytes) if isinstance(x, Measurement) else x for x in found]
        except Exception as error:
            return [finding_for(error)]

    return check_and_time


def describe(describe_contender: Callable[[], dict[str, Any]]) -> list[Finding]:
    try:
        return [Description(describe_contender())]
    except Exception as error:
        return [finding_for(error)]


def finding_for(error: Exception) -> Skipped | Failed:
    """Turns an error into a line of the report. An unexpected one also has its traceback printed."""
    if isinstance(error, NotImplementedError):
        return Skipped(" ".join(str(error).split()))
    message = str(error).lower()
    out_of_memory = (
        isinstance(error, MemoryError) or "resource_exhausted" in message or "out of memory" in message
    )
    if not out_of_memory and not isinstance(error, AssertionError):
        traceback.print_exception(error)
    return Failed(report.reason(error), out_of_memory)


def _with_rate(found: Measurement, least_bytes: Mapping[str, int]) -> Measurement:
    least = least_bytes.get(found.measure)
    rate = least and least / ms(found.timing) / 1e6
    return found._replace(timing=found.timing | {"least_bytes": least, "gb_per_s": rate})
