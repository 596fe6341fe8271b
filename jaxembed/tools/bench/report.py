"""Puts results into words."""

import itertools
from typing import Any

_NOISY = 1.25  # the slowest round over the fastest


def reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.400}"


def name_of(row: dict[str, Any]) -> str:
    return f"{row['problem']}, {row['measure']}"


def figure(value: float) -> str:
    """To three digits or more, without an exponent."""
    return f"{value:,.{3 if value < 1 else 2 if value < 10 else 1 if value < 100 else 0}f}"


def render(result: dict[str, Any]) -> str:
    """What `jaxembed bench` prints."""
    rows, inputs = result["results"], result["inputs"]
    versions = ", ".join(f"{package} {version}" for package, version in result["versions"].items())
    lines = [
        f"Device: {result['device']}, where a copy reaches {figure(result['copy_gb_per_s'])} GB/s",
        f"Software: {versions}; the default implementation is {result['default_implementation']}",
        "Inputs: " + ", ".join(f"{name.replace('_', ' ')} {_word(value)}" for name, value in inputs.items()),
        "",
        *_aligned([_cells(row, result["copy_gb_per_s"]) for row in rows]),
    ]
    notes = []
    if inputs.get("bad_ids"):
        share = inputs["bad_ids"] / inputs["ids"]
        notes.append(f"{share:.1%} of the ids lie outside their tables, and cost almost nothing.")
    if noisy := sum(max(row["rounds_ms"]) > _NOISY * min(row["rounds_ms"]) for row in rows):
        notes.append(f"In {noisy} of these, rounds differ by over {_NOISY - 1:.0%}. Is the machine busy?")
    for kind, word in (("skipped", "Skipped"), ("failed", "FAILED")):
        notes += [f"{word}: {x['problem']} ({x['implementation']}): {x['reason']}" for x in result[kind]]
    return "\n".join(lines + [""] * bool(rows and notes) + notes)


def _word(value: Any) -> str:
    if isinstance(value, list):
        return str(value) if len(value) <= 4 else f"{min(value)} to {max(value)}"
    return f"{value:,}" if isinstance(value, int) else value


def _cells(row: dict[str, Any], copy_gb_per_s: float) -> dict[str, str]:
    rate = row["gb_per_s"]
    return {
        "": name_of(row),
        "Implementation": "" if row["implementation"] == "auto" else row["implementation"],
        "Device ms": figure(row["device_ms"]) if row["device_ms"] else "",
        "Wall ms": figure(row["wall_ms"]),
        "GB/s": figure(rate) if rate else "",
        "Of a copy": f"{rate / copy_gb_per_s:.0%}" if rate else "",
        "Scratch MiB": f"{row['scratch_mib']:,.0f}" if "scratch_mib" in row else "",
        "First call s": f"{row['first_call_s']:.1f}" if "first_call_s" in row else "",
    }


def _aligned(rows: list[dict[str, str]]) -> list[str]:
    """Leaves out empty columns."""
    columns = []
    for heading in itertools.chain(*rows[:1]):
        if any(cells := [row[heading] for row in rows]):
            width = max(map(len, [heading, *cells]))
            columns.append([x.rjust(width) if heading else x.ljust(width) for x in [heading, *cells]])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]
