"""The blocked layout of scales. Kernels address it through `Matrix` in ptx/core/params.cuh.

Scales lie in tiles of 128 rows by 4 blocks. Within a tile, the scale of row r and block c is byte
16 (r mod 32) + 4 (r div 32) + c.
"""

from .formats import BLOCK_COLUMNS, NDArray, Shape
from .sizes import ceil_div
from .view import View

SCALE_TILE_ROWS, SCALE_TILE_BLOCKS = 128, 4
SCALE_TILE_COLUMNS = SCALE_TILE_BLOCKS * BLOCK_COLUMNS
SCALE_TILE_BYTES = SCALE_TILE_ROWS * SCALE_TILE_BLOCKS
_GROUPS, _GROUP_ROWS = 4, 32
SCALE_ROW_STEP = _GROUPS * SCALE_TILE_BLOCKS  # bytes from one row to the next, within a group of 32 rows


def tiles_shape(rows: int, columns: int) -> Shape:
    """Returns the shape of a matrix's blocked scales: [tiles down, tiles across, bytes in a tile]."""
    return ceil_div(rows, SCALE_TILE_ROWS), ceil_div(columns, SCALE_TILE_COLUMNS), SCALE_TILE_BYTES


def in_row_order(tiles: View) -> View:
    """Returns a view of blocked scales whose axes are in row-major order.

    [..., down, across, 512] becomes [..., down, 4, 32, across, 4]: three axes of rows, and then two of blocks.
    """
    *matrices, down, across, _ = tiles.shape
    *matrix_strides, down_stride, across_stride, _ = tiles.strides
    return tiles.restride(
        (*matrices, down, _GROUPS, _GROUP_ROWS, across, SCALE_TILE_BLOCKS),
        (*matrix_strides, down_stride, SCALE_TILE_BLOCKS, SCALE_ROW_STEP, across_stride, 1),
    )


def padded_shape(tiles: Shape) -> Shape:
    """Returns the [..., rows, blocks] that blocked scales of shape `tiles` hold, including their padding."""
    *matrices, down, across, _ = tiles
    return *matrices, down * SCALE_TILE_ROWS, across * SCALE_TILE_BLOCKS


def unblock(tiles: NDArray) -> NDArray:
    """Returns a row-major copy of blocked scales, including their padding."""
    return in_row_order(View.of_numpy(tiles)).as_numpy().reshape(padded_shape(tiles.shape))
