"""Every pixel times one matrix, in tiles of results that stay in registers."""

from typing import Any

from tvm.tirx.script import builder as T

from npufit.backends.tvm.kernels.kernel import Kernel, local, loop, unrolled, when
from npufit.backends.tvm.kernels.vectors import add_products, bits_as

# Weights that serve all of a band's pixels before the next are read.
_BYTES_A_BLOCK = 64 << 10
_MOST_PIXELS_A_TILE = 8
# llvm.prefetch: for reading, into the second cache, and of data.
_PREFETCH = 0, 2, 1


class Product:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, stage = kernel, kernel.stage
        self._in_bytes = stage.input.dtype == "uint8"
        # A step of the sum takes four bytes of each pixel, and as many of weights for each channel.
        self._steps = stage.input.channels * stage.input.itemsize // 4
        self._block = max(_BYTES_A_BLOCK // (4 * self._steps * stage.panel), 1) * stage.panel
        pixels = stage.output.height * stage.output.width
        fitting = kernel.machine.registers * 3 // 4 // (stage.panel // kernel.lanes)
        self._height = min(fitting, _MOST_PIXELS_A_TILE, pixels)
        self._count = T.Bind((kernel.end - kernel.begin) * stage.output.width)
        # While one block of weights serves all pixels, the next is fetched, at these bytes a step.
        self._pace = T.Bind(4 * stage.panel * self._height // T.max(self._count, self._height) + 1)
        self._fetched = local(1, "int64")

    def emit(self) -> None:
        stage, block = self._kernel.stage, self._block
        channels, panel, runs = stage.output.channels, stage.panel, self._runs()
        with loop(-(-channels // block)) as number:
            first, end = number * block, T.min((number + 1) * block, channels)
            T.buffer_store(self._fetched, 4 * (self._kernel.weights_start + end * self._steps), [0])
            for start, tiles, height in runs:
                with loop(tiles) as tile:
                    pixel = T.Bind(start + tile * height)
                    if channels >= panel:
                        with loop((end - first) // panel) as place:
                            self._tile(pixel, height, T.Bind(first + place * panel), panel)
                    if rest := channels % panel:
                        with when(end == channels):
                            self._tile(pixel, height, channels - rest, rest)

    def _runs(self) -> list[tuple[Any, Any, int]]:
        """The first pixel, the number and the height of like tiles.

        Two heights cover all but the smallest counts of pixels with none left over.
        """
        count, high, output = self._count, self._height, self._kernel.stage.output
        if output.width % high == 0:
            return [(0, count // high, high)]
        low = high - 1
        in_low = -count % high * low
        rest = T.Bind(T.Select(in_low <= count, in_low, count % high))
        runs = [(0, (count - rest) // high, high), (count - rest, rest // low, low)]
        return runs if low == 1 else [*runs, (count - rest % low, rest % low, 1)]

    def _tile(self, pixel: Any, height: int, channel: Any, columns: int) -> None:
        kernel, lanes = self._kernel, self._kernel.lanes
        vectors, dtype = -(-columns // lanes), "int32" if self._in_bytes else "float32"
        sums = local(vectors * height, f"{dtype}x{lanes}")
        with unrolled(height) as row, unrolled(vectors) as vector:
            start = bits_as(dtype, kernel.table(0, channel + vector * lanes))
            T.buffer_store(sums, start, [vector * height + row])
        with loop(self._steps) as step:
            if self._block < kernel.stage.output.channels:
                self._prefetch()
            first_weight = T.Bind(channel * self._steps + step * (vectors * lanes))
            weights = [T.Bind(kernel.weights(first_weight + lanes * n)) for n in range(vectors)]
            with unrolled(height) as row:
                factor = T.Bind(self._factor(pixel + row, step))
                for vector, weight in enumerate(weights):
                    place = vector * height + row
                    if self._in_bytes:
                        total = add_products(sums[place], factor, weight, kernel.machine)
                    else:
                        total = factor * weight + sums[place]
                    T.buffer_store(sums, total, [place])
        whole, rest = divmod(columns, lanes)
        with unrolled(whole) as vector, unrolled(height) as row:
            kernel.write(sums[vector * height + row], pixel + row, channel + vector * lanes, lanes)
        if rest:
            with unrolled(height) as row:
                kernel.write(sums[whole * height + row], pixel + row, channel + whole * lanes, rest)

    def _factor(self, pixel: Any, step: Any) -> Any:
        """One float or four bytes of a pixel, in every lane."""
        source, start = self._kernel.source, pixel * self._kernel.stage.input.pitch
        if self._in_bytes:
            word = T.reinterpret("int32", source[T.Ramp(start + 4 * step, T.int64(1), 4)])
        else:
            word = source[start + step]
        return T.Broadcast(word, self._kernel.lanes)

    def _prefetch(self) -> None:
        address = T.handle_add_byte_offset(self._kernel.constants.data, self._fetched[0])
        T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", address, *_PREFETCH))
        T.buffer_store(self._fetched, self._fetched[0] + self._pace, [0])


def product(kernel: Kernel) -> None:
    Product(kernel).emit()
