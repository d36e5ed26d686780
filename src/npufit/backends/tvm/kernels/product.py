"""Every pixel times one matrix, in tiles of results that stay in registers."""

from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from npufit.backends.tvm.kernels.kernel import Kernel, local, loop, unrolled, when
from npufit.backends.tvm.kernels.vectors import add_products, bits_as

# Weights that serve all of a band's pixels before the next are read.
_BYTES_A_BLOCK = 64 << 10
_MOST_PIXELS_A_TILE = 8
# llvm.prefetch: for reading, into the second cache, and of data.
_PREFETCH = 0, 2, 1


def product(kernel: Kernel) -> None:
    stage, steps = kernel.stage, _steps(kernel)
    channels, panel = stage.output.channels, stage.panel
    block = max(_BYTES_A_BLOCK // (4 * steps * panel), 1) * panel
    fitting = kernel.machine.registers * 3 // 4 // (panel // kernel.lanes)
    high = min(fitting, _MOST_PIXELS_A_TILE, stage.output.height * stage.output.width)
    count = T.Bind((kernel.end - kernel.begin) * stage.output.width)
    # While one block of weights serves all pixels, the next is fetched, at these bytes a step.
    pace, fetched = T.Bind(4 * panel * high // T.max(count, high) + 1), local(1, "int64")

    def prefetch() -> None:
        if block < channels:
            address = T.handle_add_byte_offset(kernel.constants.data, fetched[0])
            T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", address, *_PREFETCH))
            T.buffer_store(fetched, fetched[0] + pace, [0])

    with loop(-(-channels // block)) as number:
        first, end = number * block, T.min((number + 1) * block, channels)
        T.buffer_store(fetched, 4 * (kernel.weights_start + end * steps), [0])
        for start, tiles, height in _runs(count, high, stage.output.width):
            with loop(tiles) as tile:
                pixel = T.Bind(start + tile * height)
                if channels >= panel:
                    with loop((end - first) // panel) as place:
                        _tile(kernel, pixel, height, first + place * panel, panel, prefetch)
                if rest := channels % panel:
                    with when(end == channels):
                        _tile(kernel, pixel, height, channels - rest, rest, prefetch)


def _steps(kernel: Kernel) -> int:
    """A step of the sum takes four bytes of each pixel, and as many of weights for each channel."""
    return kernel.stage.input.channels * kernel.stage.input.itemsize // 4


def _runs(count: Any, high: int, width: int) -> list[tuple[Any, Any, int]]:
    """The first pixel, the number and the height of like tiles.

    Two heights cover all but the smallest counts of pixels with none left over.
    """
    if width % high == 0:
        return [(0, count // high, high)]
    low = high - 1
    in_low = -count % high * low
    rest = T.Bind(T.Select(in_low <= count, in_low, count % high))
    runs = [(0, (count - rest) // high, high), (count - rest, rest // low, low)]
    return runs if low == 1 else [*runs, (count - rest % low, rest % low, 1)]


def _tile(
    kernel: Kernel, pixel: Any, height: int, channel: Any, width: int, prefetch: Callable[[], None]
) -> None:
    lanes, vectors, image = kernel.lanes, -(-width // kernel.lanes), kernel.stage.input
    dtype = "int32" if image.dtype == "uint8" else "float32"
    sums = local(vectors * height, f"{dtype}x{lanes}")
    with unrolled(height) as row, unrolled(vectors) as vector:
        start = bits_as(dtype, kernel.table(0, channel + vector * lanes))
        T.buffer_store(sums, start, [vector * height + row])
    with loop(_steps(kernel)) as step:
        prefetch()
        first = T.Bind(channel * _steps(kernel) + step * (vectors * lanes))
        weights = [T.Bind(kernel.weights(first + vector * lanes)) for vector in range(vectors)]
        with unrolled(height) as row:
            start = (pixel + row) * image.pitch + step * (4 // image.itemsize)
            word = kernel.source[T.Ramp(start, T.int64(1), 4) if dtype == "int32" else start]
            factor = T.Bind(T.Broadcast(T.reinterpret(dtype, word), lanes))
            for vector, weight in enumerate(weights):
                total = add_products(sums[vector * height + row], factor, weight, kernel.machine)
                T.buffer_store(sums, total, [vector * height + row])
    for vector in range(vectors):
        first, count = channel + vector * lanes, min(width - vector * lanes, lanes)
        with unrolled(height) as row:
            kernel.write(sums[vector * height + row], pixel + row, first, count)
