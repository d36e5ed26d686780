"""The ways in which an engine's array can stand for a tensor of the original."""

import math
from collections.abc import Iterator

import numpy as np

from npufit.tensors.spec import Array

_BLOCKS = (4, 8, 16, 32, 64)
_TILE_HEIGHT, _TILE_WIDTHS = 16, (8, 16, 32)
_MOST_VALUES_TO_FIT = 1 << 18


def arrangements(array: Array, shape: tuple[int, ...]) -> Iterator[tuple[str | None, Array]]:
    """`array` in `shape`, by each layout that its own shape allows. None is the tensor's own."""
    if array.size == math.prod(shape):
        yield from _reordered(array, shape)
    if len(shape) >= 2 and array.size >= math.prod(shape) > 0:
        yield from _unblocked(array, shape)
        yield from _untiled(array, shape)


def _reordered(array: Array, shape: tuple[int, ...]) -> Iterator[tuple[str | None, Array]]:
    yield None, array.reshape(shape)
    # Axes of size 1 come and go, so [1, T, C] is also found as [1, C, 1, T].
    own, sizes = _squeezed(array.shape), _squeezed(shape)
    for start in range(min(2, len(sizes) - 1)):
        last = (*sizes[:start], *sizes[start + 1 :], sizes[start])
        first = (*sizes[:start], sizes[-1], *sizes[start:-1])
        if own == last or array.ndim == 1:
            yield "NHWC", np.moveaxis(array.reshape(last), -1, start).reshape(shape)
        if own == first and len(sizes) - start > 2:
            yield "NCHW", np.moveaxis(array.reshape(first), start, -1).reshape(shape)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _unblocked(array: Array, shape: tuple[int, ...]) -> Iterator[tuple[str, Array]]:
    """[N, ceil(C / C0), H, W, C0], whose last block is padded. NHWC with padding has one block."""
    batch, channels, *extent = shape
    area = math.prod(extent)
    blocks = _BLOCKS if array.ndim == 1 else array.shape[-1:] if array.ndim >= 4 else ()
    for block in blocks:
        count = -(-channels // block)
        if block in (1, channels) or (count > 1 and array.ndim == 4):
            continue
        full = (batch, count, area, block)
        if array.size == math.prod(full) and (array.ndim == 1 or len(array) == batch):
            planes = array.reshape(full).transpose(0, 1, 3, 2).reshape(batch, -1, area)
            yield "NC1HWC0" if count > 1 else "NHWC", planes[:, :channels].reshape(shape)


def _untiled(array: Array, shape: tuple[int, ...]) -> Iterator[tuple[str, Array]]:
    """FRACTAL_NZ holds [..., H, W] as [..., W1, H1, H0, W0]: padded tiles, column by column."""
    *batch, height, width = shape
    for tile in _TILE_WIDTHS:
        tiles = (-(-width // tile), -(-height // _TILE_HEIGHT), _TILE_HEIGHT, tile)
        declared = array.ndim == 1 or array.shape[-4:] == tiles
        if declared and array.size == math.prod((*batch, *tiles)):
            columns = array.reshape(-1, tiles[0], tiles[1] * _TILE_HEIGHT, tile)
            rows = columns.swapaxes(1, 2).reshape(len(columns), -1, tiles[0] * tile)
            yield "FRACTAL_NZ", rows[:, :height, :width].reshape(shape)


def as_reals(integers: Array, wanted: Array) -> Array:
    """A dump names no scales, so they are the ones that give it the mean and spread of `wanted`.

    There is one for each channel of an accumulator, and else one for the tensor.
    """
    if (
        integers.dtype.kind == "i"
        and integers.dtype.itemsize >= 4
        and integers.ndim > 2
        and integers[:, 0].size >= 16
    ):
        channels = [_fitted(integers[:, c], wanted[:, c]) for c in range(integers.shape[1])]
        return np.stack(channels, axis=1)
    return _fitted(integers, wanted)


def _fitted(integers: Array, wanted: Array) -> Array:
    step = integers.size // _MOST_VALUES_TO_FIT + 1
    raw, real = (array.ravel()[::step].astype(np.float64) for array in (integers, wanted))
    usable = np.abs(real) < 1e30
    # The ends may be saturated, and would tilt the line.
    inner = usable & (raw > raw.min()) & (raw < raw.max())
    chosen = inner if len(np.unique(raw[inner])) > 2 else usable
    if not chosen.any():
        return integers.astype(np.float32)
    raw, real = raw[chosen], real[chosen]
    # By their spreads, which still holds where the two have little else in common.
    scale = float(real.std()) / (float(raw.std()) or 1.0)
    return np.asarray((integers - raw.mean()) * scale + real.mean(), np.float32)
