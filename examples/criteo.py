"""Streams click logs from Parquet or from Criteo's TSV, and writes a made-up set in the same shape."""

import pathlib
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow import csv

DENSE = [f"I{number}" for number in range(1, 14)]
IDS = [f"C{number}" for number in range(1, 27)]


def open_logs(path: pathlib.Path) -> ds.Dataset:
    """Opens a .parquet or .pq file, or a folder of them. Anything else is read as Criteo's TSV."""
    if files := sorted(
        x for x in (path, *path.rglob("*")) if x.suffix in (".parquet", ".pq") and x.is_file()
    ):
        # A column's type may differ between files, as where one has only nulls in it.
        schema = pa.unify_schemas(list(map(pq.read_schema, files)), promote_options="permissive")
        return ds.dataset(files, schema, format="parquet")
    types = dict.fromkeys(["label", *DENSE], pa.float32()) | dict.fromkeys(IDS, pa.string())
    tsv = ds.CsvFileFormat(
        csv.ParseOptions(delimiter="\t", quote_char=False),
        read_options=csv.ReadOptions(column_names=list(types), block_size=2**24),
        convert_options=csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True),
    )
    return ds.dataset(path, format=tsv)


def skipping(pieces: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Yields all but the first `rows` rows."""
    for piece in pieces:
        if rows < len(piece):
            yield piece.slice(rows)
        rows = max(rows - len(piece), 0)


def in_batches(pieces: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.Table]:
    """Yields tables of `size` rows, without a copy. The last may be shorter."""
    held: list[pa.RecordBatch] = []
    count = 0
    for piece in pieces:
        while count + len(piece) >= size:
            yield pa.Table.from_batches([*held, piece.slice(0, size - count)])
            piece, held, count = piece.slice(size - count), [], 0
        if len(piece):
            held, count = [*held, piece], count + len(piece)
    if count:
        yield pa.Table.from_batches(held)


def write_made_up(path: pathlib.Path, samples: int) -> None:
    """Clicks depend on I1, on C1 and C2 and whether they match, and on the list C3. The rest is noise."""
    rng = np.random.default_rng(0)

    def popular(count: int) -> np.ndarray:
        return (500 * rng.random(count) ** 2).astype(np.int64)

    def sometimes_null(values: np.ndarray) -> pa.Array:
        return pa.array(values, mask=rng.random(samples) < 0.03)

    counts = {name: rng.geometric(0.1, samples) for name in DENSE}
    ids = {name: popular(samples) for name in IDS}
    offsets = np.pad(rng.integers(6, size=samples).cumsum(), (1, 0))
    history, effects = popular(offsets[-1]), rng.standard_normal((3, 500))
    logits = effects[0][ids["C1"]] + effects[1][ids["C2"]] + 1.5 * (ids["C1"] % 2 == ids["C2"] % 2)
    logits += 0.5 * np.diff(np.pad(effects[2][history].cumsum(), (1, 0))[offsets]) - 0.8 * np.log(
        counts["I1"]
    )
    columns = {name: sometimes_null(values) for name, values in (counts | ids).items()}
    columns["C1"] = columns["C1"].cast(pa.string())
    columns["C3"] = pa.ListArray.from_arrays(offsets, history)
    pq.write_table(pa.table({"label": rng.logistic(size=samples) < logits} | columns), path, 2**14)
