"""The kernels that slide a window over an image."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from tvm.tirx.script import builder as T

from npufit.backends.tvm.kernels.kernel import Kernel, local, loop, unrolled, when
from npufit.backends.tvm.kernels.vectors import FORMULAS, at_least


class _Tile(NamedTuple):
    # The numbers of its first pixel in the input and in the output.
    source: Any
    target: Any
    pixels: int
    # The rows of the window, and the columns from its first pixel on, that are no padding.
    rows: tuple[Any, Any]
    columns: range


def depthwise(kernel: Kernel) -> None:
    """A window over each channel alone: a depthwise Conv, or a pool."""
    stage, lanes = kernel.stage, kernel.lanes
    window, (whole, rest) = stage.window, divmod(stage.input.channels, lanes)
    with loop(kernel.end - kernel.begin) as y:
        top = window.start(kernel.begin + y, 0)
        first = T.Bind(T.max(0, T.ceildiv(-top, window.dilations[0])))
        end = T.min(window.size[0], T.ceildiv(stage.input.height - top, window.dilations[0]))
        rows = first, T.Bind(T.max(first, end))
        corner = T.Bind((top - kernel.first_row) * stage.input.width)
        for start, tiles, pixels, columns in _runs(kernel):
            with loop(tiles) as number:
                x = start + number * pixels
                source, target = corner + window.start(x, 1), y * stage.output.width + x
                tile = _Tile(T.Bind(source), T.Bind(target), pixels, rows, columns)
                with loop(whole) as vector:
                    _slide(kernel, tile, vector * lanes, lanes)
                if rest:
                    _slide(kernel, tile, whole * lanes, rest)


def _runs(kernel: Kernel) -> Iterator[tuple[int, int, int, range]]:
    """Of like tiles in a row: the first pixel, their number, and each one's pixels and columns."""
    stage, window, width = kernel.stage, kernel.stage.window, kernel.stage.output.width
    tiles = -(-width // (8 if kernel.machine.registers <= 16 else 14))
    pixels = -(-width // tiles)

    def shape(start: int) -> tuple[int, range]:
        count, left = min(pixels, width - start), window.start(start, 1)
        return count, range(max(-left, 0), min(stage.input.width - left, window.span(count, 1)))

    for (count, columns), (start, *more) in groupby(range(0, width, pixels), shape):
        yield start, 1 + len(more), count, columns


def _slide(kernel: Kernel, tile: _Tile, channel: Any, count: int) -> None:
    """For `count` channels."""
    image, window, lanes = kernel.stage.input, kernel.stage.window, kernel.lanes
    height, width = window.size
    sums = local(tile.pixels, f"float32x{lanes}")
    with unrolled(tile.pixels) as x:
        T.buffer_store(sums, kernel.table(0, channel), [x])
    with T.serial(*tile.rows) as y:
        row = T.Bind((tile.source + y * window.dilations[0] * image.width) * image.pitch)
        first_weight = T.Bind(channel * height * width + y * width * lanes)
        with unrolled(tile.pixels) as x, unrolled(width) as tap:
            column = x * window.strides[1] + tap * window.dilations[1]
            with when(T.And(column >= tile.columns.start, column < tile.columns.stop)):
                value = kernel.load(kernel.source, row + channel + column * image.pitch, count)
                if image.dtype == "uint8":
                    zero, scale = kernel.table(1, channel), kernel.table(2, channel)
                    value = FORMULAS["DequantizeLinear"](value, zero, scale)
                if kernel.stage.kind == "maximum":
                    total = at_least(value, sums[x])
                else:
                    total = value * kernel.weights(first_weight + tap * lanes) + sums[x]
                T.buffer_store(sums, total, [x])
    with unrolled(tile.pixels) as x:
        kernel.write(sums[x], tile.target + x, channel, count)


def patches(kernel: Kernel) -> None:
    """Each window's values side by side, which makes any Conv a product."""
    stage, window, image = kernel.stage, kernel.stage.window, kernel.stage.input
    height, width = window.size
    zero = T.Bind(T.Cast("int32", kernel.constants[0]))

    def are_inside(column: Any, pixels: int) -> Any:
        return T.And(column >= 0, column + pixels <= image.width)

    def copy(target: Any, row: Any, column: Any, pixels: int) -> None:
        start = ((row - kernel.first_row) * image.width + column) * image.pitch
        source, target = T.address_of(kernel.source[start]), T.address_of(kernel.target[target])
        size = T.int64(pixels * image.channels * image.itemsize)
        with T.If(T.And(T.And(row >= 0, row < image.height), are_inside(column, pixels))):
            with T.Then():
                T.evaluate(T.call_extern("handle", "memcpy", target, source, size))
            with T.Else():
                T.evaluate(T.call_extern("handle", "memset", target, zero, size))

    with loop(kernel.end - kernel.begin) as y, loop(stage.output.width) as x, loop(height) as down:
        row = T.Bind(window.start(kernel.begin + y, 0) + down * window.dilations[0])
        left = T.Bind(window.start(x, 1))
        target = (y * stage.output.width + x) * stage.output.pitch + down * width * image.channels
        with T.If(T.And(are_inside(left, width), window.dilations[1] == 1)):
            with T.Then():
                copy(target, row, left, width)
            with T.Else(), loop(width) as tap:
                copy(target + tap * image.channels, row, left + tap * window.dilations[1], 1)
