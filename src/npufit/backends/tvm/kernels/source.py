"""A chain of layers as C++ structs for the templates here, and its constants as they read them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np
import onnx_ir as ir

from npufit.backends.tvm.kernels.layers import Layer, Window
from npufit.backends.tvm.machine import Machine
from npufit.tensors.spec import Array

_LINE = 64
# Weights of a Product that serve all of a band's pixels before the next are read.
_BYTES_A_BLOCK = 64 << 10
# A band's tensors stay in the second cache, but with few pixels the weights are read too often.
_BYTES_A_BAND, _FEWEST_PIXELS = 400 << 10, 64
_MOST_ROWS = 8
_NUMBERS = (
    *("height", "width", "channels", "out_height", "out_width", "out_channels"),
    *("window_height", "window_width", "step_down", "step_across", "gap_down", "gap_across"),
    *("top", "left", "in_pitch", "out_pitch"),
)
_STRUCT = """{{
    using In = {types[0]};
    using Out = {types[1]};
    using Sums = {sums};
    static constexpr int {numbers};
    static INLINE Floats row(const float* table, int number) {{
        return load(table + number * {padded});
    }}
    static INLINE Floats start(Floats value, const float* table) {{ return {start}; }}
    template <int N>
    static INLINE Floats finish(Sums sums, const float* table, const void* const* others,
                                long place) {{
        {lines}
    }}
}};
"""
_CHAIN = """{{
    using Last = {last};
    static constexpr long images = {images}, image_bytes = {image_bytes}, others = {others};
    static constexpr bool parallel = {parallel};
    static void find(const void* const* tensors, long image, const void** others, Operands* with) {{
        auto constants = (const char*)tensors[1];
        {lines}
    }}
}};
"""
_FUNCTION = """extern "C" int {name}(int band, {arguments}) {{
    const void* tensors[] = {{{tensors}}};
    return Chain<{chain}>{{tensors, band}}.run();
}}
"""


@dataclass(frozen=True)
class _Stage:
    kind: str
    # The height, width and channels of its input and of its output, and the bytes of a value.
    sizes: tuple[Sequence[int], Sequence[int]]
    widths: tuple[int, int]
    window: Window
    layer: Layer


@dataclass(frozen=True)
class Function:
    """It takes the rows of a band; then the input, these constants, the others and the output."""

    name: str
    constants: Array
    band: int


@dataclass
class Source:
    machine: Machine
    # By name, which follows from the text, so that like layers are compiled once.
    pieces: dict[str, str] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return "\n".join(['#include "chain.h"', *self.pieces.values()])

    def add(self, layers: Sequence[Layer]) -> Function:
        flat = _is_flat(layers)
        stages = [stage for layer in layers for stage in _stages(layer, flat=flat)]
        last, lines, arrays, others = "Source", [], list[Array](), 0
        pitches = [stages[0].sizes[0][2], *map(_pitch, stages[:-1], stages[1:])]
        pitches.append(stages[-1].sizes[1][2])
        images = 1 if flat else layers[0].sizes(layers[0].input)[0]
        for number, stage in enumerate(stages):
            struct, weights, table = self._stage(stage, pitches[number : number + 2])
            last = f"Stage<{stage.kind}, {self._struct(struct)}, {last}>"
            start = sum(map(len, arrays))
            arrays += [_whole_lines(weights), _whole_lines(table)]
            table_at = f"(const float*)(constants + {start + len(arrays[-2])})"
            lines.append(
                f"with[{number}] = {{constants + {start}, {table_at}, others + {others}}};"
            )
            for value in stage.layer.epilogue.others if stage.kind != "Patches" else ():
                step = prod(stage.sizes[1]) * _width(value)
                lines.append(f"others[{others}] = (char*)tensors[{2 + others}] + image * {step};")
                others += 1
        chain = _CHAIN.format(
            last=last,
            images=images,
            image_bytes=prod(stages[0].sizes[0]) * stages[0].widths[0],
            others=others,
            parallel=int(self.machine.parallel),
            lines="\n        ".join(lines),
        )
        name, tensors = self._struct(chain), [f"t{each}" for each in range(others + 3)]
        self.pieces[f"run_{name}"] = _FUNCTION.format(
            name=f"run_{name}",
            chain=name,
            arguments=", ".join(f"void* {each}" for each in tensors),
            tensors=", ".join(tensors),
        )
        return Function(f"run_{name}", np.concatenate(arrays), _band(stages))

    def _struct(self, text: str) -> str:
        name = f"S{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        self.pieces[name] = f"namespace {{ struct {name} {text}}}"
        return name

    def _stage(self, stage: _Stage, pitches: Sequence[int]) -> tuple[str, Array, Array]:
        """Its struct, its weights and its table."""
        layer, window, lanes = stage.layer, stage.window, self.machine.lanes
        values = (*stage.sizes[0], *stage.sizes[1], *window.size, *window.steps, *window.gaps)
        numbers = dict(zip(_NUMBERS, (*values, *window.padding, *pitches), strict=True))
        padded = -(-numbers["out_channels"] // lanes) * lanes
        weights: Array = np.zeros(0)
        table, lines = np.array([layer.zero], np.float32), ["return sums;"]
        if stage.kind != "Patches":
            rows = [each.view(np.int32) for each in map(np.array, layer.epilogue.table)]
            table = _widened(np.stack(rows), padded)
            lines = [*layer.epilogue.lines, f"return {layer.epilogue.names[layer.output]};"]
            numbers |= self._tile(stage, padded // lanes)
            if layer.weights is not None:
                weights = _panels(_widened(layer.weights, padded), numbers["vectors"] * lanes)
        struct = _STRUCT.format(
            types=["uint8_t" if each == 1 else "float" for each in stage.widths],
            sums="Ints" if stage.kind == "Product" and stage.widths[0] == 1 else "Floats",
            numbers=", ".join(f"{name} = {each}" for name, each in numbers.items()),
            padded=padded,
            start=layer.start,
            lines="\n        ".join(lines),
        )
        return struct, weights, table

    def _tile(self, stage: _Stage, count: int) -> dict[str, int]:
        """The pixels and the vectors of channels whose sums stay in registers."""
        height, width, _ = stage.sizes[1]
        few = self.machine.registers <= 16
        if stage.kind == "Depthwise":
            tiles = -(-width // (8 if few else 14))
            largest = int(stage.layer.weights is None)
            return {"rows": -(-width // tiles), "vectors": 1, "takes_largest": largest}
        widest = 2 if few else 4
        vectors = 3 if count % widest and not count % 3 else min(widest, count)
        rows = min(self.machine.registers * 3 // 4 // vectors, _MOST_ROWS, height * width)
        panel = vectors * self.machine.lanes
        panels = max(_BYTES_A_BLOCK // (panel * stage.sizes[0][2] * stage.widths[0]), 1)
        return {"rows": rows, "vectors": vectors, "block": panels * panel}


def _width(value: ir.Value) -> int:
    return 1 if value.dtype == ir.DataType.UINT8 else 4


def _is_pointwise(layer: Layer) -> bool:
    before, after = layer.sizes(layer.input), layer.sizes(layer.output)
    whole = layer.weights is not None and len(layer.weights) == before[3]
    return whole and not layer.is_depthwise and layer.window == Window() and before[:3] == after[:3]


def _is_flat(layers: Sequence[Layer]) -> bool:
    """Then it needs no rows, and the threads can share its pixels evenly."""
    return len(layers) == 1 and _is_pointwise(layers[0])


def _stages(layer: Layer, *, flat: bool) -> list[_Stage]:
    before, after = layer.sizes(layer.input), layer.sizes(layer.output)
    widths = _width(layer.input), _width(layer.output)
    stage = _Stage("Product", (before[1:], after[1:]), widths, Window(), layer)
    if layer.is_depthwise:
        return [replace(stage, kind="Depthwise", window=layer.window)]
    if flat:
        pixels = prod(before[:3])
        return [replace(stage, sizes=((pixels, 1, before[3]), (pixels, 1, after[3])))]
    if _is_pointwise(layer):
        return [stage]
    assert layer.weights is not None
    patches = (*after[1:3], len(layer.weights))
    return [
        _Stage("Patches", (before[1:], patches), (widths[0], widths[0]), layer.window, layer),
        replace(stage, sizes=(patches, after[1:])),
    ]


def _band(stages: Sequence[_Stage]) -> int:
    height, width, _ = stages[-1].sizes[1]
    held = sum(prod(each.sizes[1]) * each.widths[1] for each in stages[:-1])
    return min(max(_BYTES_A_BAND * height // max(held, 1), -(-_FEWEST_PIXELS // width)), height)


def _pitch(stage: _Stage, reader: _Stage) -> int:
    """A gap after each pixel keeps a window's many values out of one set of the cache."""
    channels, width = stage.sizes[1][2], stage.widths[1]
    crowded = reader.kind != "Patches" and channels * width % (4 * _LINE) == 0
    return channels + crowded * _LINE // width


def _widened(matrix: Array, columns: int) -> Array:
    return np.pad(matrix, [(0, 0), (0, columns - matrix.shape[1])])


def _panels(weights: Array, panel: int) -> Array:
    """Each panel of columns in one piece, and in int8 each four rows' bytes side by side."""
    steps = weights.reshape(-1, 4 // weights.itemsize, weights.shape[1]).swapaxes(1, 2)
    starts = range(0, weights.shape[1], panel)
    return np.concatenate([steps[:, each : each + panel].ravel() for each in starts])


def _whole_lines(array: Array) -> Array:
    return np.pad(array.ravel().view(np.uint8), (0, -array.nbytes % _LINE))
