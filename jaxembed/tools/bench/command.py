"""`jaxembed bench`: times jaxembed's implementations on the problems of one of the `SUITES`."""

import argparse

from jaxembed.backends import registry
from jaxembed.tools.bench import device, runner
from jaxembed.tools.bench.suites import SUITES


def add_parsers(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="benchmark", required=True)
    for name, suite in SUITES.items():
        command = commands.add_parser(name, help=suite.help, description=suite.help)
        command.add_argument(
            "--implementation",
            nargs="+",
            choices=("auto", *registry.NAMES),
            default=["auto"],
            help="one, or several to compare; default: auto",
        )
        runner.add_arguments(command)
        suite.add_arguments(command)


def run(args: argparse.Namespace) -> None:
    suite, names = SUITES[args.benchmark], args.implementation
    platform = registry.default_platform()
    try:
        for name in names:
            if name != "auto" and (reason := registry.obstacle(name, platform)):
                raise ValueError(f"--implementation {name} cannot run: {reason}.")
        problems, summarize = suite.set_up(args)
        for problem in problems.values():
            device.require(problem.footprint)
        inputs = summarize()
    except (MemoryError, OSError, TypeError, ValueError) as error:  # the user's input, so no traceback
        hint = f" {suite.memory_hint}" if isinstance(error, MemoryError) else ""
        raise SystemExit(f"jaxembed bench {args.benchmark}: {error}{hint}") from None
    contenders = {
        "jaxembed" if x == "auto" else x: runner.jaxembed_contender(suite.prepare, x) for x in names
    }
    benchmark = runner.Benchmark(args.benchmark, contenders, problems, inputs, memory_hint=suite.memory_hint)
    runner.run(benchmark, runner.in_this_process, args)
