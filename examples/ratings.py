"""Reads MovieLens ratings: `u.data`, `ratings.dat`, `ratings.csv`, RecBole's `.inter`, or Parquet."""

import pathlib
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

_FILES = ("u.data", "ratings.dat", "ratings.csv", "*.inter", "*.parquet")
_NAMES = {  # as GroupLens and RecBole spell them
    "user": ("user", "userId", "user_id", "user_id:token"),
    "item": ("item", "movieId", "item_id", "item_id:token"),
    "rating": ("rating", "rating:float"),
    "timestamp": ("timestamp", "timestamp:float"),
}
# By the file's suffix: the delimiter, the columns if there is no header, and the format in words.
_TEXT = {
    ".data": ("\t", list(_NAMES), "four fields separated by tabs, with no header"),
    ".dat": (":", ["user", "", "item", "", "rating", "", "timestamp"], 'four fields separated by "::"'),
    ".csv": (",", None, "fields separated by commas, under a header in the first line"),
    ".inter": ("\t", None, "fields separated by tabs, under a header in the first line"),
}


class RatingsError(ValueError):
    """The file cannot be read as ratings. The message says why."""


def read_ratings(path: pathlib.Path) -> pa.Table:
    """The columns "user", "item", "rating" and "timestamp" of a file, or of the one in a folder.

    Ids may be numbers, strings or null. Rows without a rating or a timestamp are left out, with a message.
    """
    if path.is_dir():
        path = next((file for name in _FILES for file in sorted(path.glob(name))), path)
    if (suffix := path.suffix.lower()) not in (*_TEXT, ".parquet"):
        raise RatingsError(f"Cannot read {path}. Pass one of {', '.join(_FILES)}, or the folder that has it.")
    try:
        table = _named(pq.read_table(path) if suffix == ".parquet" else _read_text(path, *_TEXT[suffix][:2]))
    except (OSError, ValueError, pa.ArrowException) as error:
        expected = f" A {suffix} file must be UTF-8, and have {_TEXT[suffix][2]}." if suffix in _TEXT else ""
        raise RatingsError(f"Cannot read {path}: {error}.{expected}") from None
    whole = table.filter(pc.field("rating").is_valid() & pc.field("timestamp").is_valid())
    if not len(whole):
        raise RatingsError(f"{path} holds no ratings.")
    if len(whole) < len(table):
        print(f"Left out {len(table) - len(whole):,} rows with no rating or no timestamp.", file=sys.stderr)
    return whole.combine_chunks()


def numbered(ids: pa.ChunkedArray) -> np.ndarray:
    """Numbers the distinct ids from 0, in order of first appearance. A null gets -1."""
    return pc.index_in(ids, pc.unique(ids).drop_null(), skip_nulls=True).fill_null(-1).to_numpy()


def _read_text(path: pathlib.Path, delimiter: str, columns: list[str] | None) -> pa.Table:
    types = dict.fromkeys(_NAMES["user"] + _NAMES["item"], pa.string())
    return csv.read_csv(
        path,
        csv.ReadOptions(column_names=columns),
        csv.ParseOptions(delimiter=delimiter),
        csv.ConvertOptions(
            column_types=types | dict.fromkeys(_NAMES["rating"], pa.float64()), strings_can_be_null=True
        ),
    )


def _named(table: pa.Table) -> pa.Table:
    """The four columns, checked and under their plain names."""
    columns = {}
    for name, spellings in _NAMES.items():
        found = [x for x in table.column_names if x.strip().lower() in map(str.lower, spellings)]
        if len(found) != 1:
            raise ValueError(f"it needs one column among {spellings}, but has {table.column_names!r:.200}")
        columns[name] = table[found[0]]
    stars = columns["rating"] = columns["rating"].cast(pa.float64())
    if (at := pc.index(pc.and_(pc.greater_equal(stars, 0), pc.less_equal(stars, 5)), False).as_py()) >= 0:
        raise ValueError(f"the rating in row {at + 1} of the data is {stars[at]}, not a number from 0 to 5")
    if not pa.types.is_temporal(columns["timestamp"].type):
        columns["timestamp"] = columns["timestamp"].cast(pa.float64(), safe=False)
    return pa.table(columns)
