"""The description of a workload."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from jaxembed.data.specs import FeatureSpec, TableSpec
from jaxembed.data.validation import one_of
from jaxembed.workloads import checks, config_file, files
from jaxembed.workloads.popularity import UNIFORM, Zipf

type Distribution = Literal["normal", "uniform"]
type PerFeature[T] = T | Sequence[T] | Mapping[str, T]


@dataclasses.dataclass(frozen=True, init=False)
class Config:
    """Tables, and the statistics of the batches that read them.

    Sizes, spreads, `ids` and `reuse` each take one value for all features, a list, or a dict by feature name.
    They are kept as tuples, with an entry for each feature. `dataclasses.replace` gives a changed copy.

    Args:
      specs: the tables, as for `Tables.create`. Each may have up to 2**31 rows.
      features: as for `Tables.create`. By default, one for each table. Each draws its own ids, under its
        own name, so a `key` is not kept.
      batch_size: a feature's number of bags in a batch, over all ranks. With a spread, their mean.
      bag_size: the mean number of ids in a bag. It may be a fraction.
      bag_spread: how far bag sizes vary: their standard deviation if `bag_distribution` is "normal", and
        their greatest distance from the mean if it is "uniform".
      bag_distribution: "normal" sizes are cut off at 0, and adjusted to keep their mean and deviation.
      ids: the distribution of the ids. By default, it is uniform.
      reuse: the fraction of a batch's ids that are copied from the batch before.
      weighted: whether each id has a weight, drawn from a standard normal distribution.
      ranks: makes batches for `lookup_variable_batch`, from this many ranks. By default it is None, or 1 if
        batch sizes vary or differ between features.
      batch_spread: how far the number of bags from one rank varies, as for `bag_spread`.
      batch_distribution: as for `bag_distribution`.

    >>> specs = [TableSpec("user", 1000, 16), TableSpec("item", 5000, 16)]
    >>> config = Config(specs, batch_size=64, bag_size={"user": 1, "item": 7.5}, ids=Zipf(1.05))
    >>> config.batch_size, config.bag_size
    ((64, 64), (1, 7.5))
    """

    specs: tuple[TableSpec, ...]
    features: tuple[FeatureSpec, ...]
    batch_size: tuple[float, ...]
    bag_size: tuple[float, ...]
    bag_spread: tuple[float, ...]
    bag_distribution: Distribution
    ids: tuple[Zipf, ...]
    reuse: tuple[float, ...]
    weighted: bool
    ranks: int | None
    batch_spread: tuple[float, ...]
    batch_distribution: Distribution

    def __init__(
        self,
        specs: Iterable[TableSpec],
        features: Iterable[FeatureSpec] | None = None,
        *,
        batch_size: PerFeature[float],
        bag_size: PerFeature[float] = 1,
        bag_spread: PerFeature[float] = 0,
        bag_distribution: Distribution = "normal",
        ids: PerFeature[Zipf] = UNIFORM,
        reuse: PerFeature[float] = 0,
        weighted: bool = False,
        ranks: int | None = None,
        batch_spread: PerFeature[float] = 0,
        batch_distribution: Distribution = "normal",
    ) -> None:
        specs, features = checks.tables_and_features(specs, features)
        features = tuple(FeatureSpec(x.name, x.table, x.pooling) for x in features)  # each draws its own ids
        names = [feature.name for feature in features]
        vars(self).update(
            specs=specs,
            features=features,
            batch_size=checks.per_feature("batch_size", batch_size, checks.number, names),
            bag_size=checks.per_feature("bag_size", bag_size, checks.number, names),
            bag_spread=checks.per_feature("bag_spread", bag_spread, checks.number, names),
            bag_distribution=one_of("bag_distribution", bag_distribution, checks.DISTRIBUTIONS),
            ids=checks.per_feature("ids", ids, _check_zipf, names),
            reuse=checks.per_feature("reuse", reuse, checks.fraction, names),
            weighted=checks.flag("weighted", weighted),
            ranks=None if ranks is None else checks.ranks("ranks", ranks),
            batch_spread=checks.per_feature("batch_spread", batch_spread, checks.number, names),
            batch_distribution=one_of("batch_distribution", batch_distribution, checks.DISTRIBUTIONS),
        )
        if ranks is None and (any(self.batch_spread) or len(set(self.batch_size)) > 1):
            vars(self).update(ranks=1)
        _check_sizes(self)

    @staticmethod
    def load(path: files.Path) -> "Config":
        """Reads FBGEMM's `TBEDataConfig` JSON, as FBGEMM or `save` writes it.

        FBGEMM has no names, so its tables become "table_0" and so on, and its features "feature_0".

        >>> import tempfile
        >>> config = Config([TableSpec("item", 5000, 16)], batch_size=64, reuse=0.25)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     config.save(f"{folder}/config.json")
        ...     Config.load(f"{folder}/config.json") == config
        True
        """
        with files.blaming(path := files.local_path("path", path)):
            return Config(**config_file.read(path))

    def save(self, path: files.Path) -> None:
        """Writes FBGEMM's `TBEDataConfig` JSON, replacing any file there only once the new one is whole.

        What FBGEMM's keys cannot hold, such as names and reuse, is the first of two values of "use_cpu".
        FBGEMM sees only the second, and so does a program that rewrites the file with `json`. To change a
        config in a program, use `load`, `dataclasses.replace` and `save`.

        >>> import json, pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "config.json")
        ...     Config([TableSpec("item", 5000, 16)], batch_size=64).save(path)
        ...     json.loads(path.read_text())["E"]
        5000
        """
        config_file.write(vars(self), files.local_path("path", path))


def tables_read(specs: Sequence[TableSpec], features: Sequence[FeatureSpec]) -> list[TableSpec]:
    """Returns the table that each feature reads."""
    by_name = {spec.name: spec for spec in specs}
    return [by_name[feature.table] for feature in features]


def _check_zipf(name: str, value: Any) -> Zipf:
    if not isinstance(value, Zipf):
        raise TypeError(f"`{name}` must be a Zipf, such as Zipf(1.05), but got {value!r:.80}.")
    return value


def _check_sizes(config: Config) -> None:
    ranks = config.ranks or 1
    for at, feature in enumerate(config.features):
        if not config.batch_spread[at]:
            checks.count(f"batch_size of {feature.name!r}", config.batch_size[at])
        elif config.batch_distribution == "uniform":
            _check_range("batch", feature, config.batch_size[at] / ranks, config.batch_spread[at])
        if config.bag_distribution == "uniform":
            _check_range("bag", feature, config.bag_size[at], config.bag_spread[at])
    bags = max(sum(config.batch_size), ranks * len(config.features))
    ids = sum(size * length for size, length in zip(config.batch_size, config.bag_size, strict=True))
    check_batch(round(bags), round(ids))


def check_batch(bags: int, ids: int) -> None:
    if max(bags, ids) > checks.MAX_BATCH:
        found = f"{bags:,} bags" if bags > checks.MAX_BATCH else f"{ids:,} ids"
        raise ValueError(
            f"A batch would have {found}, past the limit of {checks.MAX_BATCH:,}. Use fewer features (`T`), "
            "or a smaller `batch_size` (`B`) or `bag_size` (`L`), or less spread."
        )


def _check_range(kind: str, feature: FeatureSpec, mean: float, spread: float) -> None:
    low, high = mean - spread, mean + spread
    if low < 0 or low % 1 or high % 1:
        raise ValueError(
            f"Uniform {kind} sizes of {feature.name!r} would run from {low:g} to {high:g}. Choose "
            f"`{kind}_size` and `{kind}_spread` so that both ends are whole numbers, from 0 up."
        )
