"""Times `Packer` on one core, against one casting `np.concatenate` of the same int64 ids.

The batch is that of `python -m benchmarks.model`: 8,192 samples with 1.75 million ids in 26 columns. Each
result is checked first. It needs the `data` extra.
"""

import argparse
import dataclasses
import statistics
import timeit
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

import jaxembed as je
from benchmarks.model.command import PROBLEMS
from benchmarks.model.problem import ModelProblem
from jaxembed.data.display import text
from jaxembed.tools.bench.flags import whole


def milliseconds(*calls: Callable[[], Any]) -> list[float]:
    """Returns each call's median time. They take turns, so that a busy machine slows all alike."""
    rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(21)]
    return [1e3 * statistics.median(times) for times in zip(*rounds, strict=True)]


def peak_megabytes(call: Callable[[], Any]) -> float:
    """Returns the most memory that NumPy and Python allocate during a call."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def time_case(
    name: str, problem: ModelProblem, hashed: bool = False, convert: Any = None, pack: Any = None
) -> dict[str, str]:
    """`convert` changes each column's ids, as an Arrow array. `pack` takes the place of a `Packer`."""
    work, columns = problem.workload, {key: problem.columns[0][key] for key in problem.keys}
    flat = [x.values.to_numpy() if work.ragged else x.ravel() for x in columns.values()]
    expected = flat
    if convert:
        columns = {key: pa.ListArray.from_arrays(x.offsets, convert(x.values)) for key, x in columns.items()}
        expected = [np.array(x.values.drop_null().to_pylist(), object) for x in columns.values()]
    if hashed:
        expected = list(map(je.hash_ids, expected, work.rows))
    pack, batch = (
        pack or je.Packer(problem.specs, hashed=problem.keys if hashed else ()),
        pa.table(columns) if work.ragged else columns,
    )
    ids = pack(batch)
    np.testing.assert_array_equal(ids.values[: ids.offsets[-1]], np.concatenate(expected))
    ours, floor = milliseconds(
        lambda: pack(batch), lambda: np.concatenate(flat, dtype=np.int32, casting="unsafe")
    )
    return {
        "Columns": name,
        "Ids": f"{sum(map(len, flat)):,}",
        "ms": f"{ours:.2f}",
        "Times a concatenate": f"{ours / floor:.1f}",
        "Peak MB": f"{peak_megabytes(lambda: pack(batch)):.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.packing", description=__doc__)
    parser.add_argument("--batch-size", type=whole(), default=8192, help="default: %(default)s")
    batch = parser.parse_args().batch_size
    pa.set_cpu_count(1)
    arrays, lists = (ModelProblem(problem.workload.resized(None, batch)) for problem in PROBLEMS.values())
    work = arrays.workload
    more_keys = dataclasses.replace(
        work, rows=work.rows * 10, dims=work.dims * 10, bag_sizes=work.bag_sizes * 10
    )

    def with_nulls(ids: pa.Array) -> pa.Array:
        return pa.array(ids.to_numpy(), mask=np.random.default_rng(0).random(len(ids)) < 0.05)

    rows = [
        time_case("int64 arrays", arrays),
        time_case("The same, by KeyedJagged.from_dict", arrays, pack=je.KeyedJagged.from_dict),
        time_case("Ragged Arrow lists", lists),
        time_case("The same, 5% of them null", lists, convert=with_nulls),
        time_case("Hashed int64 arrays", arrays, hashed=True),
        time_case("Hashed Arrow lists of strings", lists, hashed=True, convert=lambda x: x.cast(pa.string())),
        time_case("int64 arrays, ten times the samples", ModelProblem(work.resized(None, 10 * batch))),
        time_case("int64 arrays, ten times the keys", ModelProblem(more_keys)),
    ]
    print(text.table(rows, "github"))


if __name__ == "__main__":
    main()
