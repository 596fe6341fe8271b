"""Random bag and batch sizes, whose mean and deviation are the ones asked for."""

import functools
import math

import numpy as np

# The range of a normal's mean, in deviations, that is tabulated. Above it, cutting off at 0 has no effect.
_LEFT, _RIGHT = -7.0, 8.0


def draw(rng: np.random.Generator, mean: float, spread: float, distribution: str, size: int) -> np.ndarray:
    """Draws `size` non-negative integers."""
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
    """Returns the center and scale of the normal that has these moments once cut off at 0 and rounded."""
    if not spread:
        return mean, 0
    # Rounding adds a variance of up to 1/4, so try the deviations that leave room for that.
    tried = np.linspace(math.sqrt(max(spread**2 - 0.25, 0)), spread, 17)
    shifts, means, ratios = _cut_normals()
    shift = np.interp(-tried / max(mean, 1e-30), -ratios, shifts)
    scale = np.where(shift < _RIGHT, mean / np.exp(np.interp(shift, shifts, np.log(means))), tried)
    centre = np.where(shift < _RIGHT, shift * scale, mean)
    z = np.linspace(-6, 6, 601)
    fractions = np.maximum(centre[:, None] + scale[:, None] * z, 0) % 1
    rounding = np.average(fractions * (1 - fractions), 1, np.exp(-z * z / 2))
    best = np.abs(tried**2 + rounding - spread**2).argmin()
    return centre[best], scale[best]


@functools.cache
def _cut_normals() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tabulates `t`, and the mean and relative deviation of `max(Z + t, 0)` for a standard normal `Z`."""
    t = np.linspace(_LEFT, _RIGHT, 1501)
    above = np.array([math.erfc(-x / math.sqrt(2)) / 2 for x in t])
    density = np.exp(-t * t / 2) / math.sqrt(2 * math.pi)
    mean, square = t * above + density, (t * t + 1) * above + t * density
    return t, mean, np.sqrt(square - mean**2) / mean
