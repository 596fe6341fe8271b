"""Bar charts of times. Only drawing one imports matplotlib."""

import argparse
import importlib.util
import pathlib
from collections.abc import Mapping
from typing import Any

from jaxembed.tools.bench.flags import output_file

_SUFFIXES = (".png", ".svg", ".pdf")
# On both white and nearly black pages, text has a contrast of at least 4 to 1, and bars of 3 to 1.
INK = "#767b82"
COLORS = ("#2f81f7", "#c9772b", "#2e9e6b", "#a371f7", "#db61a2", "#1b9aaa")


def figure(value: float) -> str:
    """Formats a number to three significant digits or more, without an exponent."""
    return f"{value:,.{3 if value < 1 else 2 if value < 10 else 1 if value < 100 else 0}f}"


def file(text: str) -> pathlib.Path:
    """Parses the path of a chart, and checks before anything is timed that the chart can be drawn."""
    if (path := output_file(text)).suffix.lower() not in _SUFFIXES:
        raise argparse.ArgumentTypeError(f"must end in {', '.join(_SUFFIXES)}, but got {text!r}")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError(
            'needs matplotlib; install the `plot` extra, as in `pip install ".[plot]"` in a clone of jaxembed'
        )
    return path


def draw_bars(
    path: pathlib.Path,
    title: str,
    unit: str,
    series: Mapping[str, Mapping[str, float]],
    notes: Mapping[str, str] | None = None,
    transparent: bool = False,
) -> None:
    """Draws a group of bars for each key of the inner dicts. `notes` follow the first series' values."""
    import matplotlib
    from matplotlib.figure import Figure

    groups = list(dict.fromkeys(group for values in series.values() for group in values))
    ink, thickness = INK if transparent else "#24292f", 0.8 / len(series)
    style: Any = {
        **dict.fromkeys(
            ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], ink
        ),
        **{f"axes.spines.{side}": False for side in ("top", "right")},
        "font.size": 11,
        "text.parse_math": False,  # a file's name may hold dollar signs
        "text.usetex": False,
        "svg.hashsalt": "jaxembed",  # the same results then give the same file
    }
    with matplotlib.rc_context(style):
        canvas = Figure((9, 1.3 + len(groups) * (0.12 + 0.22 * len(series))), layout="constrained")
        axes = canvas.subplots()
        for at, (name, values) in enumerate(series.items()):
            positions = [groups.index(group) - 0.4 + (at + 0.5) * thickness for group in values]
            bars = axes.barh(
                positions, list(values.values()), 0.92 * thickness, color=COLORS[at % len(COLORS)], label=name
            )
            after = notes if notes and at == 0 else {}
            axes.bar_label(bars, [figure(x) + after.get(group, "") for group, x in values.items()], padding=4)
        axes.set_yticks(range(len(groups)), groups)
        axes.tick_params("y", length=0)
        axes.set(xlabel=unit, ylim=(len(groups) - 0.5, -0.5), xlim=(0, 1.12 * axes.get_xlim()[1]))
        canvas.suptitle(title, x=0.01, ha="left", weight="bold")
        if len(series) > 1:
            canvas.legend(loc="outside lower center", ncols=len(series), frameon=False)
        metadata = {"Title": title} | ({"Date": None} if path.suffix.lower() == ".svg" else {})
        canvas.savefig(path, transparent=transparent, dpi=120, metadata=metadata)
