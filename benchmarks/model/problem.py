"""The model's initial weights and its data, and the NumPy reference that each loop is checked against."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxembed as je
from jaxembed.tools.bench.tbe.problem import TbeProblem
from jaxembed.tools.bench.tbe.with_jax import table_specs
from jaxembed.tools.bench.timing import CALLS, Call, Measurement, measure

DENSE_FEATURES, DENSE_LR, ACCUMULATOR = 13, 0.005, 0.1
STEPS = 200  # in a timed round
CHECKED_STEPS = 12
_CHECKED_SAMPLES = 64

type Read = Callable[[int], tuple[Any, ...]]  # gives a batch's columns of ids, dense features and labels
type Layer = tuple[np.ndarray, np.ndarray | None]  # an [inputs, outputs] kernel, and a bias


@dataclasses.dataclass(frozen=True)
class ModelProblem(TbeProblem):
    """DLRM-DCNv2 on a workload. Ragged batches are read from Parquet, and the others from NumPy arrays."""

    shrink: int = 1  # divides the widths of the hidden layers and the number of steps

    @property
    def keys(self) -> list[str]:
        return [spec.name for spec in self.specs]

    @property
    def specs(self) -> list[je.TableSpec]:
        return table_specs(self.workload)

    def threads(self, for_arrays: int) -> int:
        """Returns the number of input threads. Parquet gets 2/3 of the cores; more only wait for the GIL."""
        return max((os.cpu_count() or 1) * 2 // 3, 2) if self.workload.ragged else for_arrays

    def values(self, rows: Any, columns: Any) -> Any:
        return super().values(rows, columns) / 8

    def least_bytes(self) -> dict[str, int]:
        return {}

    @functools.cached_property
    def layers(self) -> dict[str, list[Layer]]:
        rng, dim = np.random.default_rng(0), self.workload.dims[0]
        width, (rank, small, wide) = dim * (len(self.keys) + 1), (x // self.shrink for x in (512, 256, 1024))

        def layer(shape: tuple[int, int], bias: bool = True) -> Layer:
            kernel = rng.standard_normal(shape, np.float32) * np.float32((2 / sum(shape)) ** 0.5)
            return kernel, np.zeros(shape[1], np.float32) if bias else None

        return {
            "bottom": list(map(layer, itertools.pairwise([DENSE_FEATURES, rank, small, dim]))),
            "down": [layer((width, rank), bias=False) for _ in range(3)],
            "up": [layer((rank, width)) for _ in range(3)],
            "top": list(map(layer, itertools.pairwise([width, wide, wide, rank, small, 1]))),
        }

    @functools.cached_property
    def columns(self) -> list[dict[str, Any]]:
        """For each batch, int64 ids by key, the dense features and the labels."""
        rng, size, found = np.random.default_rng(1), self.workload.batch_size, []
        for batch in self.batches:
            columns: dict[str, Any] = {}
            for at, key in enumerate(self.keys):
                offsets = batch.offsets[at * size : (at + 1) * size + 1]
                ids = batch.ids[offsets[0] : offsets[-1]].astype(np.int64)
                is_ragged = self.workload.ragged
                columns[key] = (
                    pa.ListArray.from_arrays(offsets - offsets[0], ids)
                    if is_ragged
                    else ids.reshape(size, -1)
                )
            dense = rng.random((size, DENSE_FEATURES), np.float32)
            found.append(
                columns | {"dense": dense, "label": (rng.random(size) < dense[:, 0] / 2).astype("f")}
            )
        return found

    @contextlib.contextmanager
    def reader(self) -> Iterator[Read]:
        """Yields a function that reads the batches in rotation. In Parquet, each is one row group."""
        if not self.workload.ragged:
            batches = [(x, x["dense"], x["label"]) for x in self.columns]
            yield lambda number: batches[number % len(batches)]
            return
        tables = [
            pa.table(x | {"dense": pa.FixedSizeListArray.from_arrays(x["dense"].ravel(), DENSE_FEATURES)})
            for x in self.columns
        ]
        with tempfile.TemporaryDirectory() as folder:
            pq.write_table(
                pa.concat_tables(tables), path := f"{folder}/data.parquet", self.workload.batch_size
            )
            local = threading.local()

            def read(number: int) -> tuple[Any, ...]:
                if not hasattr(local, "file"):
                    local.file = pq.ParquetFile(path)
                table = local.file.read_row_group(number % len(tables), use_threads=False)
                dense = table["dense"].chunk(0).flatten().to_numpy().reshape(-1, DENSE_FEATURES)
                return table, dense, table["label"].to_numpy()

            yield read

    @functools.cached_property
    def _first_logits(self) -> np.ndarray:
        """The logits of the first samples of the first batch, computed with NumPy in float32."""
        batch, size, layers = self.batches[0], self.workload.batch_size, self.layers
        x, columns = self.columns[0]["dense"][: min(_CHECKED_SAMPLES, size)], np.arange(self.workload.dims[0])
        for kernel, _ in layers["bottom"]:
            x = np.maximum(x @ kernel, 0)
        pooled = [
            [
                self.values(batch.ids[start:stop, None] + self.first_row(table), columns).sum(0)
                for start, stop in itertools.pairwise(batch.offsets[table * size :][: len(x) + 1])
            ]
            for table in range(len(self.keys))
        ]
        x = first = np.concatenate([x, *pooled], 1, dtype=np.float32)
        for (down, _), (up, _) in zip(layers["down"], layers["up"], strict=True):
            x = first * (x @ down @ up) + x
        for kernel, _ in layers["top"][:-1]:
            x = np.maximum(x @ kernel, 0)
        return (x @ layers["top"][-1][0])[:, 0]

    def time_loops(
        self, loops: Mapping[str, Callable[[Read], tuple[Any, Call]]], profile: Any
    ) -> list[Measurement]:
        """Times each loop, which returns its wall times and a step on batches that are already on the device.

        Those steps are profiled last, because the profiler slows all later launches.
        """
        gc.collect()  # frees the previous problem's tables
        with self.reader() as read:
            timed = {name: loop(read) for name, loop in loops.items()}
        for timing, resident_step in timed.values():
            on_device = profile(resident_step, CALLS)
            timing |= {name: on_device[name] for name in ("device_ms", "kernels")}
        return [Measurement("step", timing, name) for name, (timing, _) in timed.items()]

    def check_and_time(self, step: Call, wait: Callable[[Any], Any], to_numpy: Callable[[Any], Any]) -> Any:
        """Checks and times a loop. `step` trains a new model on its next batch, and returns the logits."""
        expected, losses = self._first_logits, []
        for number in range(CHECKED_STEPS):
            logits = to_numpy(step(number))
            error = np.linalg.norm(logits[: len(expected)] - expected) / np.linalg.norm(expected)
            if number == 0 and not error < 0.03:  # bfloat16 gives about 0.01
                raise AssertionError(f"wrong logits: they are {error:.1%} from NumPy's")
            labels = self.columns[number % len(self.columns)]["label"]
            losses.append(float(np.mean(np.logaddexp(0, logits) - labels * logits)))
        if not losses[-len(self.columns)] < losses[0]:
            raise AssertionError(f"the loss does not fall: {losses}")
        return measure(step, wait, lambda _: [], STEPS // self.shrink) | {"loss": losses[-1]}
