"""Random bag and batch sizes, whose mean and deviation are the ones asked for."""

import functools
import math

import numpy as np

_LEFT, _RIGHT = -7.0, 8.0  # past the last, a normal's mean is too many deviations above 0 for a cut to matter


def draw(rng: np.random.Generator, mean: float, spread: float, distribution: str, size: int) -> np.ndarray:
    """Whole numbers from 0 up."""
    if distribution == "uniform":
        return rng.integers(round(mean - spread), round(mean + spread) + 1, size)
    if not mean or (not spread and mean == int(mean)):
        return np.full(size, int(mean))
    centre, scale = _normal_for(mean, spread)
    values = np.maximum(rng.normal(centre, scale, size), 0)
    return (values + rng.random(size)).astype(np.int64)  # rounding at random keeps the mean


def deviation(spread: float, distribution: str) -> float:
    return math.sqrt(spread * (spread + 1) / 3) if distribution == "uniform" else spread


@functools.lru_cache(maxsize=4096)
def _normal_for(mean: float, spread: float) -> tuple[float, float]:
    """The normal distribution that has this mean and deviation once it is cut off at 0 and rounded."""
    if not spread:
        return mean, 0
    # Rounding adds a variance of up to 1/4, so try the deviations that leave room for that.
    tried = np.linspace(math.sqrt(max(spread**2 - 0.25, 0)), spread, 17)
    places, means, ratios = _cut_normals()
    place = np.interp(-tried / max(mean, 1e-30), -ratios, places)
    scale = np.where(place < _RIGHT, mean / np.exp(np.interp(place, places, np.log(means))), tried)
    centre = np.where(place < _RIGHT, place * scale, mean)
    z = np.linspace(-6, 6, 601)
    fractions = np.maximum(centre[:, None] + scale[:, None] * z, 0) % 1
    rounding = np.average(fractions * (1 - fractions), 1, np.exp(-z * z / 2))
    best = np.abs(tried**2 + rounding - spread**2).argmin()
    return centre[best], scale[best]


@functools.cache
def _cut_normals() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For many `t`: `t`, the mean of `max(Z + t, 0)`, and its deviation over its mean, which falls."""
    t = np.linspace(_LEFT, _RIGHT, 1501)
    above = np.array([math.erfc(-x / math.sqrt(2)) / 2 for x in t])
    density = np.exp(-t * t / 2) / math.sqrt(2 * math.pi)
    mean, square = t * above + density, (t * t + 1) * above + t * density
    return t, mean, np.sqrt(square - mean**2) / mean
