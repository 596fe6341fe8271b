"""The keys of FBGEMM's `TBEDataConfig` JSON, and the values that each key may have."""

from functools import partial
from typing import Any, get_args

from jaxembed.data.specs import Pooling
from jaxembed.data.validation import one_of
from jaxembed.workloads import checks, popularity
from jaxembed.workloads.checks import Check, count, flag, list_of, number, record, string

FORMATS = 1, 2  # all can be read, and the last is written. They differ in where `EXTRAS` stands.
EXTRAS = "jaxembed"  # the key under which jaxembed stores what FBGEMM's keys cannot express
# Under that key, these are arguments of `Config`, which checks them.
CONFIG_FIELDS = (
    "batch_size",
    "batch_spread",
    "batch_distribution",
    "bag_spread",
    "bag_distribution",
    "reuse",
)

_DISTRIBUTION = partial(one_of, choices=checks.DISTRIBUTIONS)
_DTYPE = partial(one_of, choices=("torch.int32", "torch.int64", "None"))  # "None" is FBGEMM's unset dtype
_FEATURES = partial(count, least=1, most=checks.MAX_FEATURES)
_INDICES = record(
    {
        "heavy_hitters": popularity.check_hitters,
        "zipf_q": popularity.check_shift,
        "zipf_s": popularity.check_exponent,
    },
    optional={"index_dtype": _DTYPE, "offset_dtype": _DTYPE},
)


def validate(data: Any) -> dict[str, Any]:
    """Checks a file's JSON key by key, and returns it with lists as tuples and without nulls."""
    features = None
    if isinstance(data, dict):
        extras = data.get(EXTRAS)
        if isinstance(extras, dict) and (version := extras.get("format", 1)) not in FORMATS:
            raise ValueError(
                f"`{EXTRAS}.format` is {version!r:.80}, but this version reads {FORMATS}; upgrade jaxembed."
            )
        features = None if data.get("T") is None else _FEATURES("T", data["T"])
    return _schema(features)("", data)


def _schema(features: int | None) -> Check:
    def per_feature(check: Check) -> Check:
        return list_of(check, features)

    def mean_or_per_feature(check: Check, most: int) -> Check:
        return lambda name, x: per_feature(check)(name, x) if checks.is_list(x) else number(name, x, 1, most)

    batch_sizes, bag_sizes = per_feature(count), per_feature(number)
    return record(
        {
            "T": _FEATURES,
            "E": mean_or_per_feature(checks.rows, checks.MAX_TABLE_ROWS),
            "D": mean_or_per_feature(checks.dim, checks.MAX_DIM),
            "mixed_dim": flag,
            "weighted": flag,
            "batch_params": record(
                {"B": number},
                optional={
                    "sigma_B": number,
                    "vbe_distribution": _DISTRIBUTION,
                    "vbe_num_ranks": checks.ranks,
                    "Bs": batch_sizes,
                },
            ),
            "indices_params": _INDICES,
            "pooling_params": record(
                {"L": number},
                optional={"sigma_L": number, "length_distribution": _DISTRIBUTION, "Ls": bag_sizes},
            ),
        },
        optional={
            "use_cpu": flag,
            "Es": per_feature(checks.rows),
            "Ds": per_feature(checks.dim),
            "max_indices": partial(count, most=2**63),
            "embedding_specs": list_of(_shape),
            "feature_table_map": per_feature(count),
            "indices_params_list": per_feature(_INDICES),
            "Bs": batch_sizes,
            "Ls": bag_sizes,
            EXTRAS: record(
                {"format": count},
                optional={
                    "tables": list_of(string),
                    "features": per_feature(string),
                    "pooling": per_feature(partial(one_of, choices=get_args(Pooling.__value__))),
                    "ids": per_feature(record({}, optional=popularity.FIELDS)),
                    **dict.fromkeys(CONFIG_FIELDS, lambda _, value: value),
                },
            ),
        },
    )


def _shape(name: str, pair: Any) -> tuple[int, int]:
    if not checks.is_list(pair) or len(pair) != 2:
        raise ValueError(f"`{name}` must be a pair of rows and dim, but got {pair!r:.80}.")
    return checks.rows(f"{name}[0]", pair[0]), checks.dim(f"{name}[1]", pair[1])
