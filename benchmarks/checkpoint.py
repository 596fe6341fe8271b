"""Measures the time and the extra host memory of saving and restoring one large table, on Linux.

Extra memory is the peak of the process's resident memory over that before the call. On a CPU a restored table
lies in the same memory, and is not counted. Each restored table is checked against the saved one.
"""

import argparse
import gc
import pathlib
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxembed as je
from jaxembed.data.display import text

DIM = 128


def resident_mib(field: str) -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) / 1024


def measure(name: str, call: Callable[[], Any]) -> tuple[dict[str, str], Any]:
    """Samples the resident memory from this thread, while `call` runs on another."""
    before = peak = resident_mib("VmRSS")
    start = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: jax.block_until_ready(call()))
        while not wait([running], timeout=0.002).done:
            peak = max(peak, resident_mib("VmRSS"))
    seconds, result = time.perf_counter() - start, running.result()
    on_host = sum(x.nbytes for x in jax.tree.leaves(result)) / 2**20 if jax.default_backend() == "cpu" else 0
    extra = max(peak, resident_mib("VmRSS")) - before - on_host
    return {"Call": name, "Seconds": f"{seconds:.1f}", "Extra host memory, MiB": f"{extra:.0f}"}, result


@jax.jit
def fingerprint(tables: je.Tables) -> jax.Array:
    bits = jax.lax.bitcast_convert_type(jax.tree.leaves(tables)[0], jnp.uint32)
    return (bits.sum(1) * jnp.arange(1, len(bits) + 1, dtype=jnp.uint32)).sum()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoint", description=__doc__)
    parser.add_argument("--gib", type=float, default=7, help="the size of the table; default: 7")
    parser.add_argument("--directory", help="where to write; by default, the temporary folder")
    options = parser.parse_args()
    specs = [je.TableSpec("item", int(options.gib * 2**30) // (4 * DIM), DIM)]
    tables, files = je.Tables.create(specs, jax.random.key(0)), je.checkpoint
    expected, target = int(fingerprint(tables)), jax.eval_shape(lambda x: x, tables)
    with tempfile.TemporaryDirectory(dir=options.directory) as folder:
        path = pathlib.Path(folder, "tables.safetensors")
        rows = [
            measure("`save`", partial(files.save, folder, 0, tables))[0],
            measure("`save_safetensors`", partial(files.save_safetensors, path, tables))[0],
        ]
        for name, load in (
            ("`restore`", lambda: files.restore(folder, target)),
            ("`load_safetensors`", lambda: files.load_safetensors(path)),
        ):
            del tables
            gc.collect()
            row, tables = measure(name, load)
            if int(fingerprint(tables)) != expected:
                raise SystemExit(f"{name} gave another table than was saved.")
            rows.append(row)
    print(text.table(rows, "github"))


if __name__ == "__main__":
    main()
