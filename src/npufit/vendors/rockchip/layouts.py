"""The inputs and outputs of a `.rknn` file, from the notes in it and from the compiler's log."""

import ast
import mmap
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from npufit.runtime.manifest import Part
from npufit.runtime.program import Layout, plain_layout, row_strides
from npufit.tensors.raw import Quantization
from npufit.tensors.spec import Array, TensorSpec
from npufit.vendors.rockchip.log import plain
from npufit.vendors.rockchip.raw import is_on_grid

# The NPU reads a picture of so many channels as it is, if its rows are padded to one of these.
PICTURE_CHANNELS, _ALIGNMENTS, _BLOCK_BYTES = (1, 3, 4), (1, 4, 8, 16, 32, 64), 64
_NORMALISED = ("float16", "float32", "int8", "uint8")
_TABLE_TITLE, _NOTE = "Feature Tensor Information Table", b"{'attrs': {"
_COLUMNS = r"(?P<dtype>[A-Z]+\d*) +\w+ +\([\d,]*\) +\([\d,]*\) +\|.* 0x(?P<size>\w+) *$"
_INT8_STEPS, _INT8_LEAST = 255, -128


def with_layouts(
    part: Part, file: Path, log: str, frames: Sequence[int], simulated: Sequence[Sequence[Array]]
) -> Part:
    """What neither says stays None. `simulated` has the outputs of each sample."""
    table = plain(log).rpartition(_TABLE_TITLE)[2]
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as view:
        ranges = ((name, _scales(entry)) for name, entry in _ranges(view).items())
        # The compiler narrows some ranges later. Then the file does not hold the scale.
        scales = {
            n: pair for n, pair in ranges if pair and view.find(np.float32(pair[0]).tobytes()) >= 0
        }
    inputs, outputs = dict[str, Layout | None](), dict[str, Layout | None]()
    for place, spec in enumerate(part.inputs):
        layout, size = _listed(spec, place, table, scales)
        if layout and len(layout.shape) == 4 and layout.dtype in _NORMALISED:
            batch, channels, *extent = layout.shape
            shape = layout.shape if place in frames else (batch, *extent, channels)
            layout = _padded(replace(layout, shape=shape, strides=row_strides(shape)), size)
        inputs[spec.name] = layout
    for place, spec in enumerate(part.outputs):
        layout, _ = _listed(spec, place, table, scales)
        if layout and layout.scale:
            own = Quantization(layout.scale, layout.zero_point, layout.dtype, None)
            layout = layout if all(is_on_grid(arrays[place], own) for arrays in simulated) else None
        outputs[spec.name] = layout
    return replace(part, input_layouts=inputs, output_layouts=outputs)


def _ranges(content: mmap.mmap) -> dict[str, Any]:
    """From a note in the file: a text, with its length before it."""
    start = content.find(_NOTE)
    length = int.from_bytes(content[start - 4 : start], "little") if start >= 0 else 0
    try:
        return dict(ast.literal_eval(content[start : start + length].decode())["quant_tab"])
    except (ValueError, SyntaxError, KeyError):  # such as a NaN for a range
        return {}


def _listed(
    spec: TensorSpec, index: int, table: str, scales: Mapping[str, tuple[float, int]]
) -> tuple[Layout | None, int]:
    """As a plain array of the file's type, and the bytes that the compiler gave it."""
    row = re.search(rf" {re.escape(spec.name)} +{_COLUMNS}", table, re.MULTILINE)
    dtype = row and row["dtype"].lower()
    dtype = "float32" if dtype == "float" else dtype
    if not row or not dtype or dtype not in np.sctypeDict:
        return None, 0
    layout = plain_layout(replace(spec, dtype=dtype), index, None)
    if layout and dtype in ("int8", "uint8", "int16"):
        own = scales.get(spec.name) if dtype == "int8" else None
        layout = replace(layout, scale=own[0], zero_point=own[1]) if own else None
    return layout, int(row["size"], 16)


def _scales(known: Mapping[str, Any]) -> tuple[float, int] | None:
    """Where the toolkit calibrated a tensor, the file has its range in place of its scale."""
    if len(known.get("scale", ())) == len(known.get("zero_point", ())) == 1:
        return float(np.float32(known["scale"][0])), int(known["zero_point"][0])
    if known.get("qtype") != "asym" or len(known.get("min", ())) != 1:
        return None
    low, high = min(known["min"][0], 0), max(known["max"][0], 0)
    if low == high:
        return None
    scale = (high - low) / _INT8_STEPS
    return float(np.float32(scale)), round(-low / scale) + _INT8_LEAST


def _padded(layout: Layout, size: int) -> Layout | None:
    """The length of an NHWC input's rows follows from its bytes, unless it is very small."""
    batch, height, width, channels = layout.shape
    if channels not in PICTURE_CHANNELS:
        return replace(layout, order="NHWC")
    widths = {width + -width % alignment for alignment in _ALIGNMENTS}
    sizes = {padded: layout.size_bytes // width * padded for padded in widths}
    fitting = [wide for wide, own in sizes.items() if size in (own, own + -own % _BLOCK_BYTES)]
    if len(fitting) != 1:
        return None
    strides = row_strides((batch, height, fitting[0], channels))
    return replace(layout, order="NHWC", strides=strides, size_bytes=sizes[fitting[0]])
