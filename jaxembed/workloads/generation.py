"""Random batches with the statistics of a config."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxembed.data import validation
from jaxembed.workloads import popularity, sizes
from jaxembed.workloads.batches import Batch, HostBatch
from jaxembed.workloads.config import Config, check_batch, tables_read

_MAX_SURVEYED = 2**31  # the most bags whose sizes may be drawn ahead to find the batches' shape
_OVERHEAD = 1000  # the fixed cost of drawing one feature's sizes, counted in bags


def generate(config: Config, count: int, *, seed: int = 0) -> Iterator[Batch]:
    """Draws `count` batches, one at a time, each with new sizes and ids.

    All are padded to the shape of the largest, so that a step compiles once. The same seed gives the same
    batches, and a larger `count` adds to them.

    >>> import jaxembed as je
    >>> config = Config([je.TableSpec("item", 2**31, 16)], batch_size=64, bag_size=5)
    >>> [batch.ids.values.shape for batch in generate(config, 2)]
    [(320,), (320,)]
    """
    if not isinstance(config, Config):
        raise TypeError(
            f"`config` must be a Config, but got {config!r:.80}; Config.load reads one from a file."
        )
    count, seed = validation.whole_number("count", count, 0), validation.whole_number("seed", seed, 0)
    bags, capacity = _largest(config, count, seed)
    return (batch.padded(bags, capacity) for batch in _draw(config, count, seed))


def _largest(config: Config, count: int, seed: int) -> tuple[int, int]:
    """Returns the largest number of bags, and of ids, in any of the batches."""
    if not any(config.batch_spread + config.bag_spread) and not any(size % 1 for size in config.bag_size):
        count = 1
    most = max(int(_MAX_SURVEYED // (sum(config.batch_size) + _OVERHEAD * len(config.features))), 1)
    if count > most:
        raise ValueError(
            f"`count` is {count:,}, but sizes that vary are drawn ahead to find the batches' shape, which "
            f"allows {most:,} of these. Ask for fewer, and repeat them with itertools.cycle."
        )
    bags = ids = 0
    for _, lengths in itertools.islice(_draw_sizes(config, seed), count):
        bags, ids = max(bags, sum(map(len, lengths))), max(ids, sum(int(x.sum()) for x in lengths))
        check_batch(bags, ids)
    return bags, ids


def _draw_sizes(config: Config, seed: int) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """Yields each batch's `[features, ranks]` sizes, and the lengths of each feature's bags."""
    rng, ranks = np.random.default_rng([0, seed]), config.ranks or 1

    def by_rank(size: float, spread: float) -> np.ndarray:
        if spread:
            return sizes.draw(rng, size / ranks, spread, config.batch_distribution, ranks)
        return (int(size) + np.arange(ranks)) // ranks

    while True:
        batch_sizes = np.array(list(map(by_rank, config.batch_size, config.batch_spread)))
        check_batch(int(batch_sizes.sum()), 0)
        features = zip(config.bag_size, config.bag_spread, batch_sizes.sum(1), strict=True)
        yield (
            batch_sizes,
            [sizes.draw(rng, x, spread, config.bag_distribution, n) for x, spread, n in features],
        )


def _draw(config: Config, count: int, seed: int) -> Iterator[HostBatch]:
    rng = np.random.default_rng([1, seed])
    keys, tables = tuple(x.name for x in config.features), tables_read(config.specs, config.features)
    before = [np.zeros(0, np.int32)] * len(keys)
    for _, (batch_sizes, lengths) in zip(range(count), _draw_sizes(config, seed), strict=False):
        parts = [np.empty(x.sum(), np.int32) for x in lengths]
        for part, old, table, zipf, reuse in zip(
            parts, before, tables, config.ids, config.reuse, strict=True
        ):
            # Each old id is copied at most once, so that within a batch the ids stay independent.
            copied = min(int(reuse * len(part) + rng.random()), len(old), len(part))
            popularity.draw(rng, zipf, table.rows, part[copied:])
            if copied:
                part[:copied] = rng.choice(old, copied, replace=False, shuffle=False)
                rng.shuffle(part)
        ids, before = np.concatenate(parts), parts
        weights = rng.standard_normal(len(ids), np.float32) if config.weighted else None
        yield HostBatch(keys, ids, np.concatenate(lengths), weights, batch_sizes if config.ranks else None)
