"""What the kernels of all stages share: their arguments, their loads, and the epilogue."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm.tirx.script import builder as T

from npufit.backends.tvm.kernels.stages import Stage
from npufit.backends.tvm.kernels.vectors import FORMULAS, bits_as, converted
from npufit.backends.tvm.machine import Machine

# A kernel sees only a part of each tensor, and TVM checks no index against a buffer's size.
_ANY_SIZE = 1 << 60


def loop(count: Any) -> Any:
    return T.serial(T.int64(0), T.Cast("int64", count))


def unrolled(count: int) -> Any:
    return T.unroll(T.int64(0), T.int64(count))


@contextmanager
def when(condition: Any) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def local(count: int, dtype: str) -> Any:
    """LLVM keeps it in registers, if all its indices are constants after unrolling."""
    return T.alloc_buffer((T.int64(count),), dtype, scope="local")


class Kernel:
    """A plain function that makes the rows from `begin` to `end` of a stage's output.

    `source` starts at `first_row` of the input. `target` and `others` start at `begin`.
    """

    def __init__(self, stage: Stage, machine: Machine) -> None:
        self.stage, self.machine, self.lanes = stage, machine, machine.lanes
        self.begin, self.end = (T.arg(name, T.Var(name, "int64")) for name in ("begin", "end"))
        types = stage.input.dtype, stage.output.dtype, "float32", *stage.others
        pointers = [T.arg("pointer", T.handle(dtype)) for dtype in types]
        self.source, self.target, self.constants, *self.others = (
            T.decl_buffer((T.int64(_ANY_SIZE),), dtype, data=pointer)
            for dtype, pointer in zip(types, pointers, strict=True)
        )
        self.first_row = T.Bind(T.max(stage.window.start(self.begin, 0), 0))
        self._table_width = -(-stage.output.channels // self.lanes) * self.lanes
        self.weights_start = stage.table_rows * self._table_width

    def load(self, buffer: Any, start: Any, count: int) -> Any:
        """As floats. `count` is the number of lanes that lie within the tensor."""
        places, dtype = self._places(start), buffer.ty.dtype
        if count == self.lanes:
            values = buffer[places]
        else:
            values = T.masked_load(f"{dtype}x{self.lanes}", buffer, places, self._mask(count))
        return values if dtype == "float32" else converted("float32", converted("int32", values))

    def table(self, row: int, channel: Any) -> Any:
        return self.constants[self._places(row * self._table_width + channel)]

    def weights(self, start: Any) -> Any:
        return self.constants[self._places(self.weights_start + start)]

    def write(self, sums: Any, pixel: Any, channel: Any, count: int) -> None:
        """Runs the epilogue on `count` channels of one pixel, and stores them."""
        output, values = self.stage.output, list[Any]()
        start = pixel * output.channels + channel
        for name, operands in self.stage.steps:
            if name == "sums":
                value = sums
            elif name == "table":
                value = self.table(operands[0], channel)
            elif name == "other":
                value = self.load(self.others[operands[0]], start, count)
            else:
                value = FORMULAS[name](*(values[operand] for operand in operands))
            values.append(T.Bind(value))
        result, start = values[-1], pixel * output.pitch + channel
        if output.dtype == "uint8":  # each byte is the low bits of a float
            result = converted("uint8", bits_as("int32", result))
        if count == self.lanes:
            T.buffer_store(self.target, result, [self._places(start)])
        elif count == 1:  # with a mask for one byte, LLVM 22 writes four in AVX-512
            T.buffer_store(self.target, T.Shuffle([result], [0]), [start])
        else:
            T.evaluate(T.masked_store(self.target, result, self._places(start), self._mask(count)))

    def _places(self, start: Any) -> Any:
        return T.Ramp(T.int64(0) + start, T.int64(1), self.lanes)

    def _mask(self, count: int) -> Any:
        return T.Ramp(0, 1, self.lanes) < count
