"""Draws the README's chart of the headline training steps, from the JSON of `python -m benchmarks`.

It has no background, and colours that can be read on a light page and on a dark one.
"""

import argparse
import json
import pathlib
import statistics
from typing import Any

from jaxembed.tools.bench import chart
from jaxembed.tools.bench.catalog import HEADLINE
from jaxembed.tools.bench.runner import FORMAT

_TIMES = "\N{MULTIPLICATION SIGN}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=pathlib.Path, help="from a run of jaxembed and fbgemm on a GPU")
    parser.add_argument("chart", type=chart.file, help="an .svg, .png or .pdf file")
    args = parser.parse_args()
    try:
        draw(json.loads(args.results.read_bytes()), args.chart)
    except (OSError, ValueError) as error:
        parser.error(f"{args.results}: {error}")


def draw(results: Any, path: pathlib.Path) -> None:
    ours, theirs = (_step_times(results, contender) for contender in ("jaxembed", "fbgemm"))
    speedups = {name: theirs[name] / ours[name] for name in HEADLINE}
    version = results["versions"].get("fbgemm-gpu", "")
    chart.draw_bars(
        path,
        f"A training step: {statistics.geometric_mean(speedups.values()):.2f}{_TIMES} as fast as FBGEMM",
        f"Milliseconds on an {results['device']}; shorter is better",
        {"jaxembed": ours, f"FBGEMM_GPU {version}": theirs},
        {name: f"  ({x:.2f}{_TIMES})" for name, x in speedups.items()},
        transparent=True,
    )


def _step_times(results: Any, contender: str) -> dict[str, float]:
    if not isinstance(results, dict) or (results.get("format"), results.get("benchmark")) != (FORMAT, "tbe"):
        raise ValueError(
            f"this is not the JSON of `python -m benchmarks`, in format {FORMAT}; run that again"
        )
    steps = [
        row for row in results["results"] if (row.get("contender"), row["measure"]) == (contender, "step")
    ]
    times = {row["problem"]: row["device_ms"] for row in steps if results["inputs"].get("scale") != "tiny"}
    for name in HEADLINE:
        if not times.get(name):
            raise ValueError(
                f"there is no device time for {contender}'s step on {name}. Run `python -m benchmarks` on a "
                "GPU with fbgemm-gpu installed, and without --tiny"
            )
    return {name: times[name] for name in HEADLINE}


if __name__ == "__main__":
    main()
