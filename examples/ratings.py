"""Reads MovieLens ratings: `u.data`, `ratings.dat`, `ratings.csv`, or RecBole's `.inter`.

Copies that went through a spreadsheet or an editor load too: other encodings and delimiters, a title
above the header, reordered or extra columns, decimal commas, and ISO dates for timestamps.
"""

import array
import codecs
import csv
import datetime
import itertools
import math
import pathlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_FILES = ("u.data", "ratings.dat", "ratings.csv", "*.inter")
_COLUMNS = {
    "user": ("user", "userid"),
    "item": ("item", "itemid", "movie", "movieid"),
    "rating": ("rating",),
    "timestamp": ("timestamp", "time", "date"),
}
_DELIMITERS = ("::", "\t", ";", "|", ",", " ")
_HEAD = 30  # lines searched for the header
_FORMAT = "Each line needs a user, an item, a rating and a timestamp, in that order or under such a header."


class RatingsError(ValueError):
    """The file cannot be read as ratings. The message says where and why."""


class Ratings(NamedTuple):
    users: np.ndarray  # numbered from 0, in order of first appearance
    items: np.ndarray
    stars: np.ndarray
    times: np.ndarray  # seconds since 1970


def read_ratings(path: pathlib.Path) -> Ratings:
    """Reads a ratings file, or the one in a folder."""
    if path.is_dir():
        found = next((file for name in _FILES for file in sorted(path.glob(name))), None)
        if found is None:
            raise RatingsError(f"{path} holds none of {', '.join(_FILES)}; pass the ratings file itself.")
        path = found
    users: dict[str, int] = {}
    items: dict[str, int] = {}
    ids, numbers = array.array("i"), array.array("d")
    for line, (user, item, stars, time) in _records(path):
        try:
            ids.extend((users.setdefault(_id(user), len(users)), items.setdefault(_id(item), len(items))))
            numbers.extend((_stars(stars), _seconds(time)))
        except ValueError as error:
            raise RatingsError(f"{path}, line {line}: {error}. Correct or remove that line.") from None
    if not ids:
        raise RatingsError(f"{path} holds no ratings. {_FORMAT}")
    return Ratings(*np.array(ids, np.int32).reshape(-1, 2).T, *np.array(numbers).reshape(-1, 2).T)


def _records(path: pathlib.Path) -> Iterator[tuple[int, list[str]]]:
    """Each rating's line number and four fields."""
    try:
        with path.open(encoding=_encoding(path), errors="surrogateescape") as file:
            head = list(itertools.islice(file, _HEAD))
            delimiter, skipped, width, columns = _layout(path, head)
            for line, cells in enumerate(
                _split(itertools.chain(head[skipped:], file), delimiter), skipped + 1
            ):
                if not any(cells) or cells[0].startswith("# "):
                    continue
                if not cells[0].isdecimal() and _header(cells) == columns:  # files joined end to end
                    continue
                if any(cells[width:]):
                    raise RatingsError(f"{path}, line {line}: too many fields in {cells}. {_FORMAT}")
                if len(cells) <= max(columns):
                    raise RatingsError(f"{path}, line {line}: too few fields in {cells}. {_FORMAT}")
                yield line, [cells[at] for at in columns]
    except (OSError, UnicodeError, csv.Error) as error:
        raise RatingsError(f"Cannot read {path}: {error}. Pass a MovieLens ratings file, as text.") from None


def _encoding(path: pathlib.Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise RatingsError(f"{path} is an archive or a workbook; unpack it, or save it as CSV.")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if 0 not in start[:2] else "utf-16-le" if start[0] else "utf-16-be"


def _split(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    lines = (line.lstrip("\ufeff").replace("\x1a", "") for line in lines)
    if delimiter == "::":
        lines, delimiter = (line.replace("::", "\t") for line in lines), "\t"
    for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        yield [cell.strip() for cell in cells]


def _layout(path: pathlib.Path, head: list[str]) -> tuple[str, int, int, list[int]]:
    """The delimiter, the number of lines before the data, the number of fields, and where the four are."""
    readings = [
        (at, d, next(_split(iter([line]), d), [])) for at, line in enumerate(head) for d in _DELIMITERS
    ]
    for at, delimiter, cells in readings:
        if columns := _header(cells):
            return delimiter, at + 1, len(cells), columns
        filled = [position for position, cell in enumerate(cells) if cell]
        if len(filled) == 4 and all(re.fullmatch(r"\d[\d.,]*", cells[position]) for position in filled[:3]):
            # A title may come first, but what starts like a rating is one, and must be read or refused.
            first = next((n for n, line in enumerate(head[:at]) if line[:1].isdecimal()), at)
            return delimiter, first, len(cells), filled
    raise RatingsError(f"{path} does not look like ratings: it starts with {''.join(head)[:60]!r}. {_FORMAT}")


def _header(cells: list[str]) -> list[int] | None:
    names = [
        re.sub(r"[^a-z]", "", cell.lower().partition(":")[0]) for cell in cells
    ]  # RecBole: "user_id:token"
    found = [[names.index(name) for name in spellings if name in names] for spellings in _COLUMNS.values()]
    return [positions[0] for positions in found] if all(found) else None


def _id(text: str) -> str:
    if text.isdecimal():
        return text.lstrip("0") or "0"
    if text.lower() in ("", "na", "n/a", "#n/a", "nan", "null", "none", "-"):
        raise ValueError(f"an id is missing (it reads {text!r})")
    return _id(whole[1]) if (whole := re.fullmatch(r"(\d+)[.,]0{1,2}", text)) else text


def _stars(text: str) -> float:
    stars = _number(text)
    if not 0 <= stars <= 5:
        raise ValueError(f"the rating is {text!r}, not a number from 0 to 5")
    return stars


def _seconds(text: str) -> float:
    if re.fullmatch(r"\d{1,3}(\D\d{3}){2,}([.,]0{1,2})?", text):  # with thousands separators
        text = re.sub(r"[.,]0{1,2}$|\D", "", text)
    if math.isfinite(seconds := _number(text)):
        return seconds
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"the timestamp is {text!r}, neither seconds nor a date like 1998-04-22 23:10"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
