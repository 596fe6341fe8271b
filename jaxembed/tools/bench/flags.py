"""Types for `argparse`."""

import argparse
import contextlib
import math
import pathlib
from collections.abc import Callable


def whole(least: int = 1, most: float = math.inf) -> Callable[[str], int]:
    """Returns a parser of integers in a range, which also accepts 1e6 and 1_000_000."""

    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if float(text).is_integer() and least <= float(text) <= most:
                return int(float(text))
        end = "up" if most == math.inf else f"to {most:,}"
        raise argparse.ArgumentTypeError(f"must be a whole number from {least} {end}, but got {text!r}")

    return parse


def output_file(text: str) -> pathlib.Path:
    """Parses the path of a file to write, so that a bad one is refused before anything is timed."""
    if not (path := pathlib.Path(text).expanduser()).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{path.parent} does not exist; create it first")
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder; add a file's name")
    return path
