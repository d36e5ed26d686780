"""Exact ONNX forms of a strided view."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from npufit.analysis.patches.strided import Factor, Strided, offsets
from npufit.graph.declined import need, need_shape
from npufit.graph.edit import Draft
from npufit.graph.queries import is_float, static_shape
from npufit.tensors.spec import Array

# Every NPU here takes a kernel of this size and a stride of this length.
_WINDOW_A_CONV = 7


def as_gathers(new: Draft, view: Strided) -> ir.Value:
    """A Gather an axis. The last axis goes first, so that the later ones move whole rows."""
    x, factors = _padded(new, view), view.factors
    by_axis = [[f for f in factors if f.axis == axis] for axis in range(len(view.pads))]
    for axis in reversed(range(len(by_axis))):
        places = view.starts[axis] + offsets(by_axis[axis])
        if not np.array_equal(places, np.arange(view.padded_shape[axis])):
            x = new.op("Gather", x, places, axis=axis)
    return _arranged(new, x, [factor for axis in by_axis for factor in axis], view)


def as_convolutions(new: Draft, view: Strided) -> ir.Value:
    """A large window is taken along each axis in turn, in tiles of a size that any chip has."""
    need(len(view.pads) == 4 and is_float(view.source), "no image")
    by_axis = [[factor for factor in view.factors if factor.axis == axis] for axis in range(4)]
    whole = [
        [factor.size for factor in own if factor.step == 1] in ([size], [] if size == 1 else None)
        and len(own) <= 1
        for own, size in zip(by_axis, view.padded_shape, strict=True)
    ]
    need(whole[0] and (whole[1] or whole[3]) and max(map(len, by_axis)) <= 2, "it is no window")
    order = (0, 1, 2, 3) if whole[1] else (0, 3, 1, 2)
    x = view.source if whole[1] else new.op("Transpose", view.source, perm=order)
    pads = [view.pads[axis][side] for side in (0, 1) for axis in order]
    need(not any(pads[:2] + pads[4:6]), "it pads the channels")
    x = _padded_image(new, x, pads)
    window, places = zip(
        *(_window_and_places(by_axis[axis], axis) for axis in order[2:]), strict=True
    )
    starts = [view.starts[axis] for axis in order[2:]]
    if max(factor.size for factor in window) <= _WINDOW_A_CONV:
        x = _convolved(new, x, starts, window, places, np.eye(window[0].size * window[1].size))
    else:
        x = _in_tiles(new, x, 0, starts[0], window[0], places[0])
        x = _in_tiles(new, x, 1, starts[1], window[1], places[1])
    made = [*by_axis[0], *by_axis[order[1]], *window, *places]
    return _arranged(new, x, [factor for factor in made if factor.size > 1], view)


def _padded_image(new: Draft, x: ir.Value, pads: list[int]) -> ir.Value:
    """With Concat, as compilers merge a Pad into the Conv after it, and not always rightly."""
    assert x.dtype is not None
    for axis in (2, 3):
        shape = need_shape(x)
        before, after = (
            [np.zeros((*shape[:axis], count, *shape[axis + 1 :]), x.dtype.numpy())] if count else []
            for count in pads[axis::4]
        )
        x = new.op("Concat", *before, x, *after, axis=axis) if before or after else x
    return x


def _window_and_places(factors: Sequence[Factor], axis: int) -> tuple[Factor, Factor]:
    """Either can be read as the window. The one with the shorter step makes the plainer Conv."""
    one = Factor(1, axis, 1)
    if len(factors) < 2:
        return one, factors[0] if factors else one
    window, places = sorted(factors, key=lambda factor: (factor.step, factor.size))
    return window, places


def _in_tiles(
    new: Draft, x: ir.Value, side: int, start: int, window: Factor, places: Factor
) -> ir.Value:
    """Along one side. Each tile fills its own channels and leaves zeros in the others."""
    every = [Factor(size, 0, 1) for size in need_shape(x)[2:]]
    every[side], tiles = places, []
    for first in range(0, window.size, _WINDOW_A_CONV):
        starts, windows = [0, 0], [Factor(1, 0, 1)] * 2
        starts[side] = start + first * window.step
        windows[side] = Factor(min(_WINDOW_A_CONV, window.size - first), 0, window.step)
        picks = np.eye(window.size)[:, first : first + _WINDOW_A_CONV]
        tiles.append(_convolved(new, x, starts, windows, every, picks))
    return new.chain("Add", tiles)


def _convolved(
    new: Draft,
    x: ir.Value,
    starts: Sequence[int],
    window: Sequence[Factor],
    places: Sequence[Factor],
    picks: Array,
) -> ir.Value:
    _, channels, *extent = need_shape(x)
    ends = [
        start + (own.size - 1) * own.step + (place.size - 1) * place.step + 1
        for start, own, place in zip(starts, window, places, strict=True)
    ]
    spare = any(
        size - end >= place.step for size, end, place in zip(extent, ends, places, strict=True)
    )
    if any(starts) or spare:
        x = new.op("Slice", x, list(starts), ends, [2, 3])
    kernel = [factor.size for factor in window]
    assert x.dtype is not None
    picks = picks.astype(x.dtype.numpy()).reshape(-1, 1, *kernel)
    return new.op(
        "Conv",
        x,
        np.tile(picks, (channels, 1, 1, 1)),
        group=channels,
        kernel_shape=kernel,
        strides=[place.step for place in places],
        dilations=[factor.step for factor in window],
    )


def _padded(new: Draft, view: Strided) -> ir.Value:
    pads = [pad[side] for side in (0, 1) for pad in view.pads]
    if not any(pads):
        return view.source
    return new.op("Pad", view.source, pads)


def _reshaped(new: Draft, x: ir.Value, shape: Sequence[int]) -> ir.Value:
    return x if static_shape(x) == tuple(shape) else new.op("Reshape", x, list(shape))


def _arranged(new: Draft, x: ir.Value, made: Sequence[Factor], view: Strided) -> ir.Value:
    """`x` holds the view's factors in the order `made`. Those that stay together move as one."""
    places = list(enumerate(made))
    order = [places.pop([f for _, f in places].index(wanted))[0] for wanted in view.factors]
    runs: list[list[int]] = []
    for index in order:
        if runs and runs[-1][-1] + 1 == index:
            runs[-1].append(index)
        else:
            runs.append([index])
    if len(runs) > 1:
        before = sorted(runs)
        sizes = [math.prod(made[index].size for index in run) for run in before]
        lead = max(4 - len(sizes), 0)  # chips transpose images
        perm = [*range(lead), *(lead + before.index(run) for run in runs)]
        x = new.op("Transpose", _reshaped(new, x, [1] * lead + sizes), perm=perm)
    return _reshaped(new, x, view.shape)
