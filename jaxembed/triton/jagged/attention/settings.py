"""What the attention kernels know while they are compiled."""

import dataclasses
import math
from typing import Any

import triton.language as tl

from jaxembed.backends.registry import triton_is_interpreted

BUCKETS = tl.constexpr(74)  # as many time buckets as 2**32 seconds fill
MARGIN = tl.constexpr(256)  # the padding of the times and of the bias by position: two sides of any tile


@dataclasses.dataclass(frozen=True)
class Settings:
    """The fields up to `dropout` are those of `Attention`."""

    query_limit: int
    key_limit: int
    scale: float
    gain: float
    mask: str
    silu: bool
    window: int
    context: int
    dropout: float
    arithmetic: str | None
    heads: int
    dim: int
    v_dim: int
    is_biased: bool  # by any of the three biases
    has_targets: bool
    position_heads: int  # the first axis of that bias, or 0 without one
    position_size: int  # with its padding
    time_heads: int
    owns_keys: bool  # whether a program owns a tile of keys, and so has them along the rows of its scores
    rows: int = 0  # of a tile of scores
    width: int = 0
    depth: int = 0  # `dim`, rounded up to a side of a tile
    v_depth: int = 0
    loop_stages: int | None = None  # if given, Triton prefetches all loads, and not only those of products
    together: int = 1  # the heads of a program, which share their biases

    @property
    def tile_queries(self) -> int:
        return self.width if self.owns_keys else self.rows

    @property
    def tile_keys(self) -> int:
        return self.rows if self.owns_keys else self.width

    @property
    def is_ranked(self) -> bool:
        """Whether the mask has more to it than the order of a query and a key."""
        return bool(self.window or self.context or self.has_targets)

    @property
    def is_exact(self) -> bool:
        """Whether the products keep all bits of a float32, so that the activation must too."""
        return self.arithmetic in ("ieee", "tf32x3")

    @property
    def to_score(self) -> float:
        """The factor by which the kernels keep `q @ k.T + biases`.

        SiLU wants half the score for its tanh, and softmax wants it in base 2. With a bias that must wait,
        because it would make a huge negative masking bias overflow.
        """
        return self.scale * (0.5 if self.silu else 1.0 if self.is_biased else math.log2(math.e))

    @property
    def to_base_2(self) -> float:
        return math.log2(math.e) if self.is_biased else 1.0

    @property
    def to_gradient(self) -> float:
        """The factor that turns the gradient of the kept scores into that of `q @ k.T`."""
        return self.scale * self.gain * (0.5 if self.silu else 1.0)

    @property
    def hidden(self) -> float:
        """A score whose weight and gradient are exactly zero."""
        return -1e4 if self.silu else -math.inf

    @property
    def lowest_kept(self) -> int:
        """Dropout keeps a weight whose 32 random bits are at least this."""
        return int(self.dropout * 2**32)


@dataclasses.dataclass(frozen=True)
class Constants:
    """Gives each of the settings as a `tl.constexpr`, which the compiler needs in a shape or a call."""

    settings: Settings

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.settings, name)
        return value if triton_is_interpreted() else tl.constexpr(value)
