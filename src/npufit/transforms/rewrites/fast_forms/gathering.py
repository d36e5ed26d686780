"""Stems and patch embeddings: Convs with few channels or a long stride."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product, zip_longest
from math import prod

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.queries import given
from npufit.graph.sliding_window import geometry
from npufit.profiles.cost import CostModel
from npufit.tensors.spec import Array
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.fast_forms.convolution import Convolution, Sizes, divisors
from npufit.transforms.rewrites.fast_forms.family import Site, Variant, family

# The weights that gather them grow with the square of this.
_MOST_CHANNELS, _WIDEST_WINDOW = 512, 7
_MOST_STEPS = 2


def _find(node: ir.Node, cost: CostModel) -> Site:
    """A variant is the window of each step. Square ones take turns with the others, as some chips
    gain only by those."""
    conv = _plain(node)
    found = sorted(_steps(conv, cost, _MOST_STEPS), key=lambda pair: pair[1])
    rank = len(conv.kernel)
    square = [pair for pair in found if len({*pair[0][:rank]}) == 1]
    others = [pair for pair in found if len({*pair[0][:rank]}) > 1]
    return Site([node], conv.seconds(cost), dict(filter(None, chain(*zip_longest(square, others)))))


def _plain(node: ir.Node) -> Convolution:
    conv = Convolution.of(node)
    _, dilations, pads = geometry(node, conv.kernel)
    need(conv.groups == 1 and max(dilations) == 1, "it has groups, or is dilated")
    within = all(pad < size for pad, size in zip(pads, conv.kernel * 2, strict=True))
    need(within, "it pads by more than its kernel")
    return conv


def _steps(conv: Convolution, cost: CostModel, most: int) -> Iterator[tuple[Variant, float]]:
    options = [
        sorted(size for size in {*divisors(stride), taps} if size <= min(taps, _WIDEST_WINDOW))
        for taps, stride in zip(conv.kernel, conv.strides, strict=True)
    ]
    for window in product(*options):
        if conv.channels < conv.channels * prod(window) <= _MOST_CHANNELS:
            gather, rest = _parted(conv, window)
            seconds = gather.seconds(cost)
            # With a longer stride the compiler makes two layers, and in int8 it rounds twice.
            if max(rest.strides) <= _WIDEST_WINDOW:
                yield window, seconds + rest.seconds(cost)
            elif most > 1:
                for more, later in _steps(rest, cost, most - 1):
                    yield (*window, *more), seconds + later


def _parted(conv: Convolution, window: Sizes) -> tuple[Convolution, Convolution]:
    """On each axis, the window is the whole kernel or else divides the stride."""
    axes = [*zip(window, conv.kernel, conv.strides, strict=True)]
    steps = tuple(stride if size == taps else size for size, taps, stride in axes)
    kernel = tuple(-(-taps // size) for size, taps, _ in axes)
    strides = tuple(stride // step for stride, step in zip(conv.strides, steps, strict=True))
    extent = tuple(
        (places - 1) * stride + taps
        for places, stride, taps in zip(conv.extent, strides, kernel, strict=True)
    )
    channels = conv.channels * prod(window)
    gather = Convolution(conv.batch, conv.channels, channels, window, steps, extent)
    return gather, replace(conv, channels=channels, kernel=kernel, strides=strides)


@family("NF720", "Conv", "gathers neighbouring pixels into channels first, for speed", _find)
def gathered_input(new: Attempt, variant: Variant) -> ir.Value:
    """An NPU multiplies many channels at once, so a Conv that reads only 3 wastes most of it. A
    long stride wastes more. A small Conv whose filters each hold a single one copies a window of
    pixels into channels. The Conv itself then has a smaller kernel and stride. Nothing is rounded
    twice. It is made only where the compiler's figures favour it."""
    conv, x, weights = _plain(new.node), new.x, need_constant(new.node.inputs[1])
    rank, pads = len(conv.kernel), geometry(new.node, conv.kernel)[2]
    for start in range(0, len(variant), rank):
        gather, conv = _parted(conv, variant[start : start + rank])
        own, pads = _shared_pads(gather, conv, need_shape(x)[2:], pads[:rank])
        ones = np.eye(gather.filters, dtype=weights.dtype)
        x = _conv(new, gather, own, x, ones.reshape(-1, gather.channels, *gather.kernel))
        weights = _folded(weights, gather.kernel, conv.kernel)
    return _conv(new, conv, pads, x, weights, *given(new.node.inputs[2:]))


def _conv(new: Attempt, conv: Convolution, pads: list[int], *inputs: ir.Value | Array) -> ir.Value:
    return new.op("Conv", *inputs, kernel_shape=conv.kernel, strides=conv.strides, pads=pads)


def _shared_pads(
    gather: Convolution, rest: Convolution, sizes: Sizes, pads: list[int]
) -> tuple[list[int], list[int]]:
    """For each of the two. Windows that lie wholly in the padding are left to the second."""
    axes = []
    for axis, (size, pad) in enumerate(zip(sizes, pads, strict=True)):
        window, step, wanted = gather.kernel[axis], gather.strides[axis], gather.extent[axis]
        empty, before = divmod(pad, step) if rest.kernel[axis] > 1 else (0, pad)
        made = min(wanted - empty, -(-(before + size) // step))
        after = max((made - 1) * step + window - before - size, 0)
        axes.append((before, after, empty, wanted - empty - made))
    befores, afters, leading, trailing = zip(*axes, strict=True)
    return [*befores, *afters], [*leading, *trailing]


def _folded(weights: Array, window: Sizes, kernel: Sizes) -> Array:
    """With the place within a window among the channels."""
    sides = zip(window, kernel, weights.shape[2:], strict=True)
    weights = np.pad(weights, [(0, 0), (0, 0), *((0, a * b - taps) for a, b, taps in sides)])
    split = weights.reshape(*weights.shape[:2], *chain(*zip(kernel, window, strict=True)))
    order = 0, 1, *range(3, split.ndim, 2), *range(2, split.ndim, 2)
    return np.ascontiguousarray(split.transpose(order).reshape(len(weights), -1, *kernel))
