"""Converts between FBGEMM's `TBEDataConfig` JSON and the fields of a `Config`."""

import collections
import dataclasses
import json
import math
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxembed.data.specs import FeatureSpec, TableSpec
from jaxembed.workloads import checks, estimates, files, sizes
from jaxembed.workloads.config_schema import CONFIG_FIELDS, EXTRAS, FORMATS, validate
from jaxembed.workloads.popularity import Zipf

type _Json = dict[str, Any]
type _Fields = dict[str, Any]  # the keyword arguments of `Config`

_MAX_BYTES = 2**27
_FLAT = 1e-9  # FBGEMM's exponent must be positive, so this stands for 0
# FBGEMM's `from_dict` rejects an unknown key at any depth. So format 2 gives this key of FBGEMM's twice, with
# jaxembed's entries as its first value, and Python's JSON and YAML parsers keep only the last. A second file
# could not be written atomically with this one, and would be left behind when a config is copied.
# The last value is 0, which FBGEMM takes for false. It shows that a JSON tool has dropped the first.
_CARRIER = "use_cpu"


def read(path: pathlib.Path) -> _Fields:
    with path.open("rb") as file:
        text = file.read(_MAX_BYTES + 1)
    if len(text) > _MAX_BYTES:
        raise ValueError(f"The file is past the limit of {_MAX_BYTES:,} bytes; pass a config's JSON.")
    try:
        data = json.loads(text, object_pairs_hook=_read_object)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"The file is not JSON ({error}); correct it, or save it as UTF-8.") from None
    return _decode(validate(data))


def write(fields: _Fields, path: pathlib.Path) -> None:
    data = _encode(fields)
    ours = {_CARRIER: {EXTRAS: _encode_extras(fields, _decode(validate(data)))}}
    data[_CARRIER] = int(data.pop(_CARRIER))
    *theirs, last, end = json.dumps(data, indent=2).splitlines()
    extras = json.dumps(ours, indent=2).removeprefix("{\n").removesuffix("\n}")
    with files.writing(path) as file:
        file.write("\n".join([*theirs, f"{extras},", last, end, ""]).encode())


def _read_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Moves jaxembed's entries out of their carrier, to where format 1 has them. No other key may repeat."""
    pairs = [
        (EXTRAS, x[EXTRAS]) if key == _CARRIER and isinstance(x, dict) and x.keys() == {EXTRAS} else (key, x)
        for key, x in pairs
    ]
    for key, times in collections.Counter(key for key, _ in pairs).most_common(1):
        if times > 1:
            raise ValueError(f"The key {key!r:.80} is given {times} times in one object; keep one.")
    if type(last := dict(pairs).get(_CARRIER)) is int and last == 0:
        if EXTRAS not in dict(pairs):
            raise ValueError(
                f"The file has lost its `{EXTRAS}` entries, such as names, pooling and reuse, probably to a "
                "tool that rewrote its JSON. Edit the original in a text editor, or with Config.load and "
                f"save. To load this one without them, change `{_CARRIER}` to false."
            )
        pairs = [(key, False if key == _CARRIER else x) for key, x in pairs]
    return dict(pairs)


def _decode(data: _Json) -> _Fields:
    """Converts validated JSON, and checks that its keys agree with one another."""
    count = data["T"]
    table_of = _read_feature_table_map(data)
    specs = [TableSpec(f"table_{at}", *shape) for at, shape in enumerate(_read_shapes(data, table_of))]
    fields = {
        "specs": specs,
        "features": [FeatureSpec(f"feature_{at}", specs[table].name) for at, table in enumerate(table_of)],
        "ids": list(map(_read_ids, data.get("indices_params_list", [data["indices_params"]] * count))),
        "reuse": (0,) * count,
        "weighted": data["weighted"],
        **_read_batch_sizes(data),
    }
    fields |= _read_bag_sizes(data, fields["batch_size"])
    return fields | _read_extras(data.get(EXTRAS, {}), fields, table_of)


def _whole(batch_sizes: Sequence[float]) -> tuple[int, ...]:
    """Rounds batch sizes to the positive integers that FBGEMM requires."""
    return tuple(max(round(size), 1) for size in batch_sizes)


def _read_feature_table_map(data: _Json) -> Sequence[int]:
    """Returns the index of each feature's table."""
    shapes, table_of = data.get("embedding_specs"), data.get("feature_table_map")
    if shapes == ():
        raise ValueError("`embedding_specs` is empty; give each table's rows and dim, or null.")
    tables = len(shapes) if shapes else data["T"]
    if table_of is None and tables != data["T"]:
        raise ValueError(
            f"`embedding_specs` has {tables} tables but `T` is {data['T']}; add `feature_table_map`."
        )
    table_of = table_of or range(tables)
    for at, table in enumerate(table_of):
        checks.count(f"feature_table_map[{at}]", table, most=tables - 1)
    if not shapes and (unread := set(range(max(table_of))) - set(table_of)):
        raise ValueError(
            f"`feature_table_map` leaves out table {min(unread)}; give its size in `embedding_specs`."
        )
    return table_of


def _read_shapes(data: _Json, table_of: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the rows and dim of each table."""
    tables = len(data.get("embedding_specs", ())) or max(table_of) + 1
    rows = _read_listed_sizes(data, "E", table_of) or [checks.rows("E", data["E"])] * tables
    if not (dims := _read_listed_sizes(data, "D", table_of)):
        dims = [checks.dim("D", data["D"])] * tables
        if data["mixed_dim"]:  # space the dims evenly over the range that FBGEMM draws them from
            dims = [4 * math.ceil(dim * (0.5 + (at + 0.5) / tables) / 4) for at, dim in enumerate(dims)]
    highest = sum(rows[table] for table in table_of) - 1
    if "Es" in data and (given := data.get("max_indices", highest)) != highest:
        raise ValueError(f"`max_indices` is {given}, but must be the sum of `Es` less 1: {highest}, or null.")
    return list(zip(rows, dims, strict=True))


def _read_listed_sizes(data: _Json, key: str, table_of: Sequence[int]) -> list[int]:
    """Returns each table's rows ("E") or dim ("D"), or an empty list if the file gives only one number."""
    known = {at: shape["ED".index(key)] for at, shape in enumerate(data.get("embedding_specs", ()))}
    for name in (f"{key}s", key):
        for at, size in enumerate(data[name] if checks.is_list(data.get(name)) else ()):
            if known.setdefault(table_of[at], size) != size:
                raise ValueError(
                    f"`{name}[{at}]` is {size}, but that feature's table, number {table_of[at]}, is also "
                    f"given {known[table_of[at]]}. Make `{name}`, `embedding_specs` and "
                    "`feature_table_map` agree."
                )
    return [known[at] for at in range(len(known))]


def _read_ids(params: _Json) -> Zipf:
    return Zipf(
        0 if params["zipf_s"] == _FLAT else params["zipf_s"], params["zipf_q"], params["heavy_hitters"]
    )


def _read_batch_sizes(data: _Json) -> _Fields:
    params, totals = data["batch_params"], _read_moved_list(data, "batch_params", "Bs")
    varies = "sigma_B" in params or len(set(totals)) > 1
    ranks = params.get("vbe_num_ranks", 1) if varies else 1
    by_rank = [total / ranks for total in totals]  # `B` is one rank's size, but `Bs` are totals
    means, spreads, kind = _read_spread(data, "batch_params", "B", by_rank, [1] * data["T"])
    if not totals and not any(spreads):
        checks.count("batch_params.B", params["B"])
    return {
        "batch_size": totals or tuple(mean * ranks for mean in means),
        "batch_spread": tuple(spreads),
        "batch_distribution": kind,
        "ranks": ranks if varies else None,
    }


def _read_bag_sizes(data: _Json, bags: Sequence[float]) -> _Fields:
    listed = _read_moved_list(data, "pooling_params", "Ls")
    means, spreads, kind = _read_spread(data, "pooling_params", "L", listed, bags)
    return {"bag_size": means, "bag_spread": tuple(spreads), "bag_distribution": kind}


def _read_moved_list(data: _Json, section: str, key: str) -> tuple[float, ...]:
    """Reads a list that belongs in `section`, but that FBGEMM's older reports have at the top level."""
    old, new = data.get(key, ()), data[section].get(key, ())
    if old and new and old != new:
        raise ValueError(f"`{key}` and `{section}.{key}` differ; keep one of them.")
    return tuple(new or old)


def _read_spread(
    data: _Json, section: str, key: str, means: Sequence[float], counts: Sequence[float]
) -> tuple[Sequence[float], Sequence[float], str]:
    """Returns each feature's mean size and spread, and the distribution of sizes.

    Args:
      data: the whole file.
      section: "batch_params" or "pooling_params".
      key: "B" or "L".
      means: each feature's mean size, if the file lists them.
      counts: how many sizes each feature contributes to FBGEMM's overall deviation.
    """
    params, features = data[section], len(counts)
    size, sigma = params[key], params.get(f"sigma_{key}", 0)
    is_uniform = "uniform" in (params.get("vbe_distribution"), params.get("length_distribution"))
    if means:
        return means, [0] * features if is_uniform else _within_features(sigma, means, counts), "normal"
    if not is_uniform or not sigma:
        return [size] * features, [sigma] * features, "normal"
    low, high = checks.count(f"{section}.{key}", size), checks.count(f"{section}.sigma_{key}", sigma)
    if high < low:
        raise ValueError(
            f'With "uniform" sizes, `{section}.{key}` is the least and `sigma_{key}` the greatest, but '
            f'they are {low} and {high}. Correct them, or use "normal".'
        )
    return [(low + high) / 2] * features, [(high - low) / 2] * features, "uniform"


def _within_features(sigma: float, means: Sequence[float], counts: Sequence[float]) -> list[float]:
    """Splits FBGEMM's one deviation over all features, which it rounds up, into a deviation for each.

    Part of it comes from the differences between the features' means. The rest is divided among the features
    in proportion to those means.
    """
    if len(set(means)) == 1:
        return [sigma] * len(means)
    between, total = _variance(means, counts), sum(counts)
    scale = _mean(np.square(means), counts)
    if not scale or sigma <= math.ceil(math.sqrt(between * total / max(total - 1, 1))):
        return [0] * len(means)
    return [min(mean * math.sqrt(max(sigma**2 - between, 0) / scale), checks.MAX_BATCH) for mean in means]


def _mean(values: Any, counts: Sequence[float]) -> float:
    return float(np.average(values, weights=counts if any(counts) else None))


def _variance(values: Sequence[float], counts: Sequence[float]) -> float:
    return _mean((np.array(values) - _mean(values, counts)) ** 2, counts)


def _read_extras(extras: _Json, fields: _Fields, table_of: Sequence[int]) -> _Fields:
    """Returns the fields that the entries under jaxembed's own key override."""
    specs = fields["specs"]
    tables = extras.get("tables", [spec.name for spec in specs])
    if len(tables) != len(specs):
        raise ValueError(
            f"`{EXTRAS}.tables` has {len(tables)} names for {len(specs)} tables; give one for each."
        )
    names = extras.get("features", [feature.name for feature in fields["features"]])
    pooling, changes = extras.get("pooling", ["sum"] * len(names)), extras.get("ids", [{}] * len(names))
    if "batch_size" in extras:
        exact = checks.per_feature(f"{EXTRAS}.batch_size", extras["batch_size"], checks.number, names)
        if fields["batch_size"] not in (exact, _whole(exact)):
            raise ValueError(
                f"`{EXTRAS}.batch_size` no longer rounds to `batch_params.Bs`. Edit both, or remove the "
                "first."
            )
    return {
        "specs": [TableSpec(table, spec.rows, spec.dim) for table, spec in zip(tables, specs, strict=True)],
        "features": list(map(FeatureSpec, names, [tables[at] for at in table_of], pooling)),
        "ids": [dataclasses.replace(ids, **x) for ids, x in zip(fields["ids"], changes, strict=True)],
        **{key: extras[key] for key in CONFIG_FIELDS if key in extras},
    }


def _encode(fields: _Fields) -> _Json:
    """Returns FBGEMM's keys. Lists appear only where features differ, so a plain file is easy to edit."""
    specs, ranks = fields["specs"], fields["ranks"]
    batch_size, bag_size = fields["batch_size"], fields["bag_size"]
    index_of = {spec.name: at for at, spec in enumerate(specs)}
    table_of = [index_of[feature.table] for feature in fields["features"]]
    rows, dims = [specs[at].rows for at in table_of], [specs[at].dim for at in table_of]
    shared = table_of != list(range(len(specs)))
    counts = np.multiply(batch_size, bag_size)
    zipfs = list(map(estimates.without_support, fields["ids"], rows, counts))  # FBGEMM has no `support`
    # FBGEMM's generator heeds `Es` only together with `indices_params_list`.
    listed = shared or len(set(zip(rows, dims, zipfs, strict=True))) > 1

    by_rank = [size / (ranks or 1) for size in batch_size]
    size, sigma, kind, plain = _encode_sizes(
        by_rank, fields["batch_spread"], fields["batch_distribution"], [1] * len(rows)
    )
    batch_params = {
        "B": size,
        "sigma_B": sigma if ranks else None,
        "vbe_distribution": kind,
        "vbe_num_ranks": ranks,
        "Bs": None if plain else _whole(batch_size),
    }
    size, sigma, kind, plain = _encode_sizes(
        bag_size, fields["bag_spread"], fields["bag_distribution"], batch_size
    )
    pooling_params = {
        "L": size,
        "sigma_L": sigma if any(fields["bag_spread"]) else None,
        "length_distribution": kind,
        "Ls": None if plain else bag_size,
    }
    return {
        "T": len(table_of),
        "E": math.ceil(sum(rows) / len(rows)),
        "D": math.ceil(sum(dims) / len(dims)),
        "mixed_dim": len(set(dims)) > 1,
        "weighted": fields["weighted"],
        "batch_params": batch_params,
        "indices_params": _encode_ids(zipfs[counts.argmax()]),
        "pooling_params": pooling_params,
        "use_cpu": False,
        "Es": rows if listed else None,
        "Ds": dims if listed else None,
        "max_indices": None,
        "embedding_specs": [[spec.rows, spec.dim] for spec in specs] if shared else None,
        "feature_table_map": table_of if shared else None,
        "indices_params_list": [_encode_ids(ids) for ids in zipfs] if listed else None,
    }


def _encode_sizes(
    means: Sequence[float], spreads: Sequence[float], kind: str, counts: Sequence[float]
) -> tuple[int, int, str, bool]:
    """Returns FBGEMM's size, sigma and distribution, and whether that size is every feature's mean."""
    mean, spread = means[0], spreads[0]
    if kind == "uniform" and len(set(zip(means, spreads, strict=True))) == 1 and 0 < spread < mean:
        return round(mean - spread), round(mean + spread), kind, True  # FBGEMM refuses a least size of 0
    within = _mean([sizes.deviation(x, kind) ** 2 for x in spreads], counts)
    sigma = min(math.ceil(math.sqrt(_variance(means, counts) + within) - 1e-9), checks.MAX_BATCH)
    size = max(round(_mean(means, counts)), 1)
    return size, sigma, "normal", set(means) == {size}


def _encode_ids(ids: Zipf) -> dict[str, Any]:
    return {
        "heavy_hitters": ids.hitters,
        "zipf_q": float(ids.shift),
        "zipf_s": float(ids.exponent or _FLAT),
        "index_dtype": "torch.int64",  # with int32, FBGEMM's CPU build crashes on variable batch sizes
        "offset_dtype": "torch.int64",
    }


def _encode_extras(fields: _Fields, decoded: _Fields) -> _Json:
    """Returns what `fields` has beyond `decoded`, the fields that FBGEMM's keys alone would give."""

    def details(x: _Fields) -> _Json:
        return {
            "tables": [spec.name for spec in x["specs"]],
            "features": [feature.name for feature in x["features"]],
            "pooling": [feature.pooling for feature in x["features"]],
            **{key: x[key] for key in CONFIG_FIELDS},
        }

    def difference(wanted: _Json, known: _Json) -> _Json:
        return {key: value for key, value in wanted.items() if value != known[key]}

    extras = {"format": FORMATS[-1]} | difference(details(fields), details(decoded))
    ids = [difference(vars(x), vars(y)) for x, y in zip(fields["ids"], decoded["ids"], strict=True)]
    return extras | ({"ids": ids} if any(ids) else {})
