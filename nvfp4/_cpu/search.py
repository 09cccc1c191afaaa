"""Chooses each block's scale from a few around the usual one, as ptx/utilities/convert.cu does."""

import numpy as np

from .._core.formats import LARGEST_CODE, NDArray
from .rows import E4M3_VALUES

# These offsets from the usual scale's e4m3 byte are tried in order. If two are equally good, the first is kept.
_STEPS = 0, -1, -2, 1, 2, 3, 4, 5, 6, 7
_LARGEST_SCALE_BYTE = 0x7E
_EXPONENT, _ONE, _TIMES_2_22 = np.int32(0x7F800000), np.int32(0x3F800000), np.int32(22 << 23)


def best_scales(blocks: NDArray, global_scales: NDArray, usual: NDArray, moments: NDArray | None) -> NDArray:
    """Returns the e4m3 byte that gives each block the least error, as [rows, blocks].

    `blocks` is the values as [rows, blocks, 16], and `usual` is the bytes that they would get without a search.
    `moments`, which is [blocks, 16, 16], weights the errors if it is given.
    """
    # Rows go last, so that numpy's inner loops are long.
    values = np.ascontiguousarray(blocks.transpose(1, 2, 0))
    sizes = np.abs(values)
    signs = np.sign(values)
    usual = np.ascontiguousarray(usual.T, np.int16)
    errors, codes, rounder = (np.empty_like(values) for _ in range(3))
    best, least = usual.copy(), np.full(usual.shape, np.inf, np.float32)
    for step in _STEPS:
        candidates = (usual + step).clip(1, _LARGEST_SCALE_BYTE)
        scales = E4M3_VALUES.take(candidates)
        # This is the same division that later gives the codes, so ties round the same way.
        np.divide(sizes, (scales * global_scales.T)[:, None], out=errors)
        np.minimum(errors, LARGEST_CODE, out=codes)
        # Round to the nearest e2m1 value. Adding and then subtracting 2^22 times a number's own power of two leaves it
        # one bit of mantissa, or below 1 rounds it to a multiple of 0.5.
        bits = np.bitwise_and(codes.view(np.int32), _EXPONENT, out=rounder.view(np.int32))
        np.maximum(bits, _ONE, out=bits)
        bits += _TIMES_2_22
        codes += rounder
        codes -= rounder
        errors -= codes
        if moments is not None:
            errors *= signs
        weighted = errors if moments is None else np.matmul(moments, errors, out=codes)
        costs = np.einsum("bir,bir->br", errors, weighted) * scales * scales
        is_better = costs < least
        np.copyto(best, candidates, where=is_better)
        np.copyto(least, costs, where=is_better)
    return best.T.astype(np.uint8)
