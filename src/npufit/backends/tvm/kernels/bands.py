"""The function that TVM calls for a chain.

Its stages go through an image together, one band of rows at a time, so that the tensors between
them never leave the core's cache.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm.tirx.script import builder as T

from npufit.backends.tvm.kernels.chains import Chain, symbol
from npufit.backends.tvm.kernels.kernel import local, loop, when
from npufit.backends.tvm.kernels.stages import Image, Stage
from npufit.backends.tvm.machine import Machine

# A band's tensors stay in the second cache, but with few pixels the weights are read too often.
_BYTES_A_BAND, _FEWEST_PIXELS = 400 << 10, 64
# Linux's numbers for the list of an Arm processor's features, and for dot products in it.
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


def asks_for_dot_products(stage: Stage, machine: Machine) -> bool:
    return machine.int8 == "neon" and stage.kind == "product" and stage.input.dtype == "uint8"


def chain_function(chain: Chain, machine: Machine) -> None:
    """It takes the input, the other tensors, the constants and the output."""
    pointers = [T.arg("tensor", T.buffer(*tensor)).data for tensor in chain.tensors]
    rows = T.int64(chain.images * chain.stages[-1].output.height)
    if not machine.parallel:
        return share(chain, machine, pointers, T.int64(0), rows)
    threads = T.Bind(T.Cast("int64", T.call_packed("runtime.NumThreads")))
    with T.parallel(threads) as thread:
        return share(chain, machine, pointers, *_part(rows, thread, threads))


def _part(rows: Any, number: Any, parts: Any) -> list[Any]:
    """The begin and the end of one of so many even parts."""
    return [T.Bind(T.truncdiv(rows * edge, parts)) for edge in (number, number + 1)]


def share(chain: Chain, machine: Machine, pointers: Sequence[Any], begin: Any, end: Any) -> None:
    """The rows of the output from `begin` to `end`, counted through all images."""
    output, rows_a_band = chain.stages[-1].output, _rows_a_band(chain.stages)
    with T.serial(begin // output.height, T.ceildiv(end, output.height)) as image:
        bands = _Bands(chain, machine, pointers, image, rows_a_band)
        first = T.Bind(T.max(begin - image * output.height, 0))
        rows = T.Bind(T.min(end - image * output.height, output.height) - first)
        with loop(count := T.ceildiv(rows, rows_a_band)) as band:
            top, bottom = (first + edge for edge in _part(rows, band, count))
            target = _row(pointers[-1], output, image, top)
            bands.compute(len(chain.stages) - 1, target, top, bottom)


def _rows_a_band(stages: Sequence[Stage]) -> int:
    output = stages[-1].output
    held = sum(stage.output.height * stage.output.row_bytes for stage in stages[:-1])
    fitting = _BYTES_A_BAND * output.height // max(held, 1)
    return min(max(fitting, -(-_FEWEST_PIXELS // output.width)), output.height)


def _row(pointer: Any, image: Image, number: Any, row: Any) -> Any:
    return T.handle_add_byte_offset(pointer, (number * image.height + row) * image.row_bytes)


class _Bands:
    """One image on its way through the stages."""

    def __init__(
        self, chain: Chain, machine: Machine, pointers: Sequence[Any], image: Any, rows: int
    ) -> None:
        self._stages, self._machine, self._image = chain.stages, machine, image
        self._input, *self._others, self._constants, _ = pointers
        # For each stage but the first: some rows of its input, the first one's number and the end.
        self._held: dict[int, tuple[Any, Any]] = {}
        for number, stage in reversed([*enumerate(chain.stages)][1:]):
            rows = min(stage.window.span(rows, 0), stage.input.height)
            room = T.alloc_buffer((T.int64(rows * stage.input.row_bytes),), "uint8")
            self._held[number] = room.data, (edges := local(2, "int64"))
            T.buffer_store(edges, T.int64(0), [0])
            T.buffer_store(edges, T.int64(0), [1])

    def compute(self, number: int, target: Any, begin: Any, end: Any) -> None:
        stage, before = self._stages[number], self._stages[:number]
        top, height = stage.window.start(begin, 0), stage.input.height
        edges = top, top + stage.window.span(end - begin, 0)
        source = self._rows(number, *(T.Bind(T.max(0, T.min(row, height))) for row in edges))
        skipped = sum(earlier.constants.nbytes for earlier in before)
        constants = T.handle_add_byte_offset(self._constants, T.int64(skipped))
        pointers = self._others[sum(len(earlier.others) for earlier in before) :]
        others = [
            _row(pointer, replace(stage.output, dtype=dtype, gap=0), self._image, begin)
            for pointer, dtype in zip(pointers, stage.others, strict=False)
        ]

        def call(machine: Machine) -> None:
            name = symbol(stage.kind, stage, machine.int8)
            T.evaluate(T.call_extern("void", name, begin, end, source, target, constants, *others))

        if not asks_for_dot_products(stage, self._machine):
            return call(self._machine)
        features = T.call_extern("int64", "getauxval", T.int64(_AT_HWCAP))
        with T.If((features & _HWCAP_ASIMDDP) != 0):
            with T.Then():
                call(self._machine.with_dot_products())
            with T.Else():
                return call(self._machine)

    def _rows(self, number: int, begin: Any, end: Any) -> Any:
        """Of a stage's input. Calls go down the image, and the rows that two share are kept."""
        image = self._stages[number].input
        if number == 0:
            return _row(self._input, image, self._image, begin)
        room, edges = self._held[number]
        first, done = T.Bind(edges[0]), T.Bind(T.max(edges[1], begin))
        with when(T.And(first < begin, begin < done)):
            kept, size = _row(room, image, 0, begin - first), (done - begin) * image.row_bytes
            T.evaluate(T.call_extern("handle", "memmove", room, kept, size))
        with when(done < end):
            self.compute(number - 1, _row(room, image, 0, done - begin), done, end)
        T.buffer_store(edges, begin, [0])
        T.buffer_store(edges, T.max(done, end), [1])
        return room
