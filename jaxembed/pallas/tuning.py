"""Tile shapes for the kernels, as pure functions of shapes. Measured on an H100."""

import dataclasses
from typing import NamedTuple

from jaxembed.pallas.tile import Tile

MAX_UPDATE_DIM = 2048  # one warp holds a whole row of every array in registers
SIDE = 64  # the side of a tensor-core tile; a product's dims are padded to multiples of it
FOR_LOCATING = Tile(1, 1, 1, repeats=4)


class Walk(NamedTuple):
    """Configures a kernel in which each row of the tile loops over its own list, such as a bag or a chunk."""

    tile: Tile
    unroll: int  # loads of each row in flight


class Product(NamedTuple):
    num_rows: int
    width: int
    depth: int  # of each step


def for_rows(dim: int) -> Tile:
    """Returns the tile for the kernels that handle each id alone."""
    tile = Tile.covering(dim)
    width = min(tile.width, 256)
    return dataclasses.replace(tile, width=width, repeats=min(16 * tile.team // width, 4) or 1)


def for_pooling(dim: int, ids_per_bag: float) -> Walk:
    tile = for_rows(dim)
    if ids_per_bag < 2:
        return Walk(tile, 1)
    if ids_per_bag < 12 and tile.width <= 128:
        return Walk(dataclasses.replace(tile, repeats=2), 2)
    return Walk(dataclasses.replace(tile, repeats=1), 8 if tile.width <= 128 else 4)


def for_pieces(walk: Walk) -> Walk:
    """Returns the walk over a long bag's piece, in no more registers than the same kernel's `walk` takes."""
    unroll = min(walk.tile.repeats * walk.unroll, 8 if walk.tile.width <= 32 else 6)
    return Walk(dataclasses.replace(walk.tile, repeats=1), unroll)


def for_joining(width: int) -> Walk:
    return (
        Walk(Tile.covering(width, vector=1), 32) if width <= 32 else Walk(Tile.covering(min(width, 128)), 16)
    )


def for_updating(dim: int) -> Walk:
    return Walk(Tile.covering(dim), 4 if dim <= 32 else 2 if dim <= 256 else 1)


def for_summing(dim: int) -> Walk:
    return Walk(Tile.covering(dim), max(min(1024 // dim, 8), 1))


def for_mx4(group_size: int) -> Tile:
    """Returns a tile in which a row is an MX4 group, and a column is one byte of its codes."""
    return Tile.covering(group_size // 2, vector=2, repeats=4)


def for_times_dense(k: int, m: int) -> Product:
    return Product(SIDE, _side(m), _side(k))


def for_outer_sums(m: int, mean: float, longest: int) -> Product:
    if longest > 1024 and mean > 32:  # the longest row sets the time, so it gets few steps and many programs
        return Product(SIDE, SIDE, 2 * SIDE)
    return Product(SIDE, _side(m), SIDE)


def _side(dim: int) -> int:
    return SIDE if dim % (2 * SIDE) else 2 * SIDE
