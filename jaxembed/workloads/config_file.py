"""FBGEMM's `TBEDataConfig` JSON, with a key of our own for what the others cannot hold."""

import collections
import dataclasses
import difflib
import functools
import json
import math
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np

from jaxembed.data.specs import FeatureSpec, Pooling, TableSpec
from jaxembed.data.validation import one_of
from jaxembed.workloads import checks, estimates, files, popularity, sizes
from jaxembed.workloads.config import Config, tables_read
from jaxembed.workloads.popularity import Zipf

FORMAT = 1
_OURS = "jaxembed"
_MAX_BYTES = 2**27
_FLAT = 1e-9  # FBGEMM's exponent must be positive, so this stands for 0
_DTYPES = ("torch.int32", "torch.int64", "None", None)  # FBGEMM writes an unset one as "None"

# The keys of each object: those it must have, and those it may.
_TOP = (
    "T E D mixed_dim weighted batch_params indices_params pooling_params",
    f"use_cpu Es Ds max_indices embedding_specs feature_table_map indices_params_list Bs Ls {_OURS}",
)
_BATCH = "B", "sigma_B vbe_distribution vbe_num_ranks Bs"
_POOLING = "L", "sigma_L length_distribution Ls"
_INDICES = "heavy_hitters zipf_q zipf_s", "index_dtype offset_dtype"
_EXACT = "batch_size batch_spread batch_distribution bag_spread bag_distribution reuse"  # fields of Config
_EXTRAS = "format", f"tables features pooling ids {_EXACT}"
_LAW = "", "exponent shift hitters support offset"  # fields of Zipf

_rows = popularity.check_rows
_dim = functools.partial(checks.count, least=1, most=checks.MAX_DIM)


def load(path: pathlib.Path) -> Config:
    with path.open("rb") as file:
        text = file.read(_MAX_BYTES + 1)
    with files.blaming(path):
        if len(text) > _MAX_BYTES:
            raise ValueError(f"The file is past the limit of {_MAX_BYTES:,} bytes; pass a config's JSON.")
        try:
            data = json.loads(text, object_pairs_hook=_without_repeats)
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ValueError(f"The file is not JSON ({error}); correct it, or save it as UTF-8.") from None
        return _decode(data)


def save(config: Config, path: pathlib.Path) -> None:
    data = _encode(config)
    data[_OURS] = _extras(config, _decode(data))
    with files.writing(path) as file:
        file.write(json.dumps(data, indent=2).encode() + b"\n")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, times in collections.Counter(key for key, _ in pairs).most_common(1):
        if times > 1:
            raise ValueError(f"The key {key!r:.80} is given {times} times in one object; keep one.")
    return dict(pairs)


class _Object:
    """A JSON object with known keys, whose errors give a key's whole path. A null counts as missing."""

    def __init__(self, name: str, data: Any, keys: tuple[str, str]) -> None:
        if not isinstance(data, dict):
            raise TypeError(f"{f'`{name}`' if name else 'The file'} must be an object, but is {data!r:.80}.")
        self.data, self.prefix = data, f"{name}." * bool(name)
        known = {key.lower(): key for key in " ".join(keys).split()}
        for key in data:
            if key not in known.values():
                close = difflib.get_close_matches(key[:80].strip().lower(), known, 1, 0.75)
                hint = f"did you mean `{known[close[0]]}`?" if close else f"the keys are {' '.join(keys)}."
                raise ValueError(f"`{self.prefix}{key:.80}` is not a key of a TBEDataConfig; {hint}")
        for key in keys[0].split():
            if data.get(key) is None:
                raise ValueError(f"`{self.prefix}{key}` is missing or null; give it a value.")

    def get(self, key: str, check: Callable[..., Any], *args: Any, default: Any = None) -> Any:
        value = self.data.get(key)
        return default if value is None else check(self.prefix + key, value, *args)


def _decode(data: Any) -> Config:
    top = _Object("", data, _TOP)
    count = top.get("T", checks.count, 1, checks.MAX_FEATURES)
    top.get("use_cpu", checks.flag)
    shapes, table_of = _read_tables(top, count)
    overall = top.get("indices_params", _read_ids)
    specs = [TableSpec(f"table_{at}", *shape) for at, shape in enumerate(shapes)]
    fields = {
        "specs": specs,
        "features": [FeatureSpec(f"feature_{at}", specs[table].name) for at, table in enumerate(table_of)],
        "ids": top.get("indices_params_list", checks.each, _read_ids, count, default=[overall] * count),
        "weighted": top.get("weighted", checks.flag),
        **_read_batch_sizes(top, count),
    }
    fields |= _read_bag_sizes(top, fields["batch_size"])
    config = Config(**fields | top.get(_OURS, _read_extras, fields, table_of, default={}))
    if config.batch_size != tuple(fields["batch_size"]) and _whole(config.batch_size) != list(
        fields["batch_size"]
    ):
        raise ValueError(
            f"`{_OURS}.batch_size` no longer rounds to `batch_params.Bs`. Edit both, or remove the first."
        )
    return config


def _whole(batch_sizes: Sequence[float]) -> list[int]:
    """The nearest that FBGEMM takes."""
    return [max(round(size), 1) for size in batch_sizes]


def _read_tables(top: _Object, count: int) -> tuple[Sequence[tuple[int, int]], Sequence[int]]:
    """The shape of each table, and the table of each feature."""
    shapes = top.get("embedding_specs", checks.each, _read_shape)
    if shapes == ():
        raise ValueError("`embedding_specs` is empty; give each table's rows and dim, or null.")
    last = count - 1 if shapes is None else len(shapes) - 1
    place = functools.partial(checks.count, most=last)
    table_of = top.get("feature_table_map", checks.each, place, count)
    if table_of is None and last + 1 != count:
        raise ValueError(
            f"`embedding_specs` has {last + 1} tables but `T` is {count}; add `feature_table_map`."
        )
    table_of = table_of or range(count)
    tables = len(shapes) if shapes else max(table_of) + 1
    if not shapes and (unread := set(range(tables)) - set(table_of)):
        raise ValueError(
            f"`feature_table_map` leaves out table {min(unread)}; give its size in `embedding_specs`."
        )

    columns = []
    for axis, (key, check, most) in enumerate(
        [("E", _rows, checks.MAX_TABLE_ROWS), ("D", _dim, checks.MAX_DIM)]
    ):
        known = {at: shape[axis] for at, shape in enumerate(shapes or ())}
        for name in (f"{key}s", key) if checks.is_list(top.data[key]) else (f"{key}s",):
            for at, size in enumerate(top.get(name, checks.each, check, count, default=())):
                if known.setdefault(table_of[at], size) != size:
                    raise ValueError(
                        f"`{name}[{at}]` is {size}, but that feature's table, number {table_of[at]}, is also "
                        f"given {known[table_of[at]]}. Make `{name}`, `embedding_specs` and "
                        "`feature_table_map` agree."
                    )
        if known and not checks.is_list(top.data[key]):
            top.get(key, checks.number, 1, most)  # only a mean
        columns.append([known[at] for at in range(tables)] if known else [top.get(key, check)] * tables)
    rows, dims = columns
    if top.get("mixed_dim", checks.flag) and not known:  # evenly over the range that FBGEMM draws from
        dims = [4 * math.ceil(dim * (0.5 + (at + 0.5) / tables) / 4) for at, dim in enumerate(dims)]

    given, highest = top.get("max_indices", checks.count, 0, 2**63), sum(rows[at] for at in table_of) - 1
    if top.data.get("Es") and given not in (None, highest):
        raise ValueError(f"`max_indices` is {given}, but must be the sum of `Es` less 1: {highest}, or null.")
    return list(zip(rows, dims, strict=True)), table_of


def _read_shape(name: str, pair: Any) -> tuple[int, int]:
    if not checks.is_list(pair) or len(pair) != 2:
        raise ValueError(f"`{name}` must be a pair of rows and dim, but got {pair!r:.80}.")
    return _rows(f"{name}[0]", pair[0]), _dim(f"{name}[1]", pair[1])


def _read_ids(name: str, data: Any) -> Zipf:
    params = _Object(name, data, _INDICES)
    for key in _INDICES[1].split():
        params.get(key, one_of, _DTYPES)
    exponent = params.get("zipf_s", popularity.check_exponent)
    return Zipf(
        0 if exponent == _FLAT else exponent,
        params.get("zipf_q", popularity.check_shift),
        params.get("heavy_hitters", popularity.check_hitters),
    )


def _read_batch_sizes(top: _Object, count: int) -> dict[str, Any]:
    params = top.get("batch_params", _Object, _BATCH)
    totals = _read_moved_list(top, params, "Bs", checks.count, count)
    ranks = params.get("vbe_num_ranks", checks.count, 1, checks.MAX_RANKS, default=1)
    if params.data.get("sigma_B") is None and len(set(totals or ())) <= 1:
        ranks = None
    # `B` is one rank's size, but `Bs` are totals.
    means = totals and [total / (ranks or 1) for total in totals]
    means, spreads, kind = _read_spread(params, "B", "vbe_distribution", means, [1] * count)
    size = totals or [mean * (ranks or 1) for mean in means]
    if not totals and not any(spreads):
        params.get("B", checks.count)
    return {"batch_size": size, "batch_spread": spreads, "batch_distribution": kind, "ranks": ranks}


def _read_bag_sizes(top: _Object, bags: Sequence[float]) -> dict[str, Any]:
    params = top.get("pooling_params", _Object, _POOLING)
    means = _read_moved_list(top, params, "Ls", checks.number, len(bags))
    means, spreads, kind = _read_spread(params, "L", "length_distribution", means, bags)
    return {"bag_size": means, "bag_spread": spreads, "bag_distribution": kind}


def _read_moved_list(top: _Object, params: _Object, key: str, check: Any, count: int) -> Any:
    """A list that older reports have at the top level."""
    old, new = (level.get(key, checks.each, check, count) for level in (top, params))
    if old and new and old != new:
        raise ValueError(f"`{key}` and `{params.prefix}{key}` differ; keep one of them.")
    return new or old


def _read_spread(
    params: _Object, key: str, kind_key: str, means: Sequence[float] | None, counts: Sequence[float]
) -> tuple[Sequence[float], Sequence[float], str]:
    """Each feature's mean size and spread, and their distribution. `counts` is how many sizes each has."""
    mean, sigma = params.get(key, checks.number), params.get(f"sigma_{key}", checks.number, default=0)
    kind, each = params.get(kind_key, one_of, checks.DISTRIBUTIONS), len(counts)
    if means:
        return means, _within_features(sigma, means, counts) if kind != "uniform" else [0] * each, "normal"
    if kind != "uniform" or not sigma:
        return [mean] * each, [sigma] * each, "normal"
    low = params.get(key, checks.count)
    high = params.get(f"sigma_{key}", checks.count)
    if high < low:
        raise ValueError(
            f'With "uniform" sizes, `{params.prefix}{key}` is the least and `sigma_{key}` the greatest, but '
            f'they are {low} and {high}. Correct them, or use "normal".'
        )
    return [(low + high) / 2] * each, [(high - low) / 2] * each, kind


def _within_features(sigma: float, means: Sequence[float], counts: Sequence[float]) -> list[float]:
    """FBGEMM reports one deviation for all sizes, rounded up. What the differences between the features'
    means leave of it is shared out in proportion to those means."""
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


def _read_extras(name: str, data: Any, fields: dict[str, Any], table_of: Sequence[int]) -> dict[str, Any]:
    """The fields of a config that our own key changes."""
    if isinstance(data, dict) and data.get("format", FORMAT) != FORMAT:
        raise ValueError(
            f"`{name}.format` is {data['format']!r:.80}, but this version reads {FORMAT}; upgrade jaxembed."
        )
    extras, count = _Object(name, data, _EXTRAS), len(table_of)
    specs, features = fields["specs"], fields["features"]
    tables = extras.get("tables", checks.each, _read_name, default=[spec.name for spec in specs])
    if len(tables) != len(specs):
        raise ValueError(
            f"`{name}.tables` has {len(tables)} names for {len(specs)} tables; give one for each."
        )
    names = extras.get("features", checks.each, _read_name, count, default=[x.name for x in features])
    mode = functools.partial(one_of, choices=get_args(Pooling.__value__))
    pooling = extras.get("pooling", checks.each, mode, count, default=["sum"] * count)
    laws = extras.get("ids", checks.each, functools.partial(_Object, keys=_LAW), count)
    return {
        "specs": [TableSpec(table, spec.rows, spec.dim) for table, spec in zip(tables, specs, strict=True)],
        "features": list(map(FeatureSpec, names, [tables[at] for at in table_of], pooling)),
        "ids": list(map(_changed, fields["ids"], laws)) if laws else fields["ids"],
        **{key: data[key] for key in _EXACT.split() if data.get(key) is not None},
    }


def _changed(law: Zipf, changes: _Object) -> Zipf:
    try:
        return dataclasses.replace(law, **changes.data)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{changes.prefix}{str(error).removeprefix('`')}") from None


def _read_name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` must be a string, but got {value!r:.80}.")
    return value


def _encode(config: Config) -> dict[str, Any]:
    """FBGEMM's keys. A list is written only where features differ, so that a plain file is easy to edit."""
    tables, ranks = tables_read(config.specs, config.features), config.ranks or 1
    rows, dims = [table.rows for table in tables], [table.dim for table in tables]
    places = {spec: at for at, spec in enumerate(config.specs)}
    shared = tuple(tables) != config.specs
    counts = np.multiply(config.batch_size, config.bag_size)
    laws = list(map(estimates.unlimited, config.ids, rows, counts))  # FBGEMM draws from the whole table
    # FBGEMM's generator heeds `Es` only together with `indices_params_list`.
    listed = shared or len({(x.rows, x.dim, ids) for x, ids in zip(tables, laws, strict=True)}) > 1

    by_rank = [size / ranks for size in config.batch_size]
    size, sigma, kind, plain = _summary(
        by_rank, config.batch_spread, config.batch_distribution, [1] * len(rows)
    )
    batch_params = {
        "B": size,
        "sigma_B": sigma if config.ranks else None,
        "vbe_distribution": kind,
        "vbe_num_ranks": config.ranks,
        "Bs": None if plain else _whole(config.batch_size),
    }
    size, sigma, kind, plain = _summary(
        config.bag_size, config.bag_spread, config.bag_distribution, config.batch_size
    )
    pooling_params = {
        "L": size,
        "sigma_L": sigma if any(config.bag_spread) else None,
        "length_distribution": kind,
        "Ls": None if plain else config.bag_size,
    }
    return {
        "T": len(tables),
        "E": math.ceil(sum(rows) / len(rows)),
        "D": math.ceil(sum(dims) / len(dims)),
        "mixed_dim": len(set(dims)) > 1,
        "weighted": config.weighted,
        "batch_params": batch_params,
        "indices_params": _encode_ids(laws[counts.argmax()]),
        "pooling_params": pooling_params,
        "use_cpu": False,
        "Es": rows if listed else None,
        "Ds": dims if listed else None,
        "max_indices": None,
        "embedding_specs": [[spec.rows, spec.dim] for spec in config.specs] if shared else None,
        "feature_table_map": [places[table] for table in tables] if shared else None,
        "indices_params_list": [_encode_ids(ids) for ids in laws] if listed else None,
    }


def _summary(
    means: Sequence[float], spreads: Sequence[float], kind: str, counts: Sequence[float]
) -> tuple[int, int, str, bool]:
    """FBGEMM's size, sigma and distribution, and whether that size gives every feature's mean."""
    mean, spread = means[0], spreads[0]
    if kind == "uniform" and len(set(zip(means, spreads, strict=True))) == 1 and 0 < spread < mean:
        return round(mean - spread), round(mean + spread), kind, True  # its least size cannot be 0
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


def _extras(config: Config, without: Config) -> dict[str, Any]:
    """What a config has beyond `without`, which was read from FBGEMM's keys alone."""

    def details(x: Config) -> dict[str, Any]:
        return {
            "tables": [spec.name for spec in x.specs],
            "features": [feature.name for feature in x.features],
            "pooling": [feature.pooling for feature in x.features],
            **{key: getattr(x, key) for key in _EXACT.split()},
        }

    def beyond(all_of: dict[str, Any], known: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in all_of.items() if value != known[key]}

    laws = [beyond(vars(x), vars(y)) for x, y in zip(config.ids, without.ids, strict=True)]
    return (
        {"format": FORMAT} | beyond(details(config), details(without)) | ({"ids": laws} if any(laws) else {})
    )
