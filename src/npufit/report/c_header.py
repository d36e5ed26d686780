"""Scales, zero points and tails as a C header, for firmware."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np

from npufit.graph.lineage import Names
from npufit.runtime.manifest import Part
from npufit.runtime.program import Entry
from npufit.tensors.raw import Quantization, View
from npufit.tensors.spec import show_shape

HEADER_START = "/* Written by npufit."
_PREAMBLE = f"""\
{HEADER_START} real = (raw - zero_point) * scale.
 * Tensors are dense and in row order here, as the library from `npufit export` gives them. A
 * vendor's library may pad or reorder them: the layouts in a bundle's manifest.json say how. */
#pragma once
#include <math.h>
#include <stddef.h>
#include <stdint.h>
"""


def c_header(
    model: str,
    inputs: Mapping[str, Quantization],
    outputs: Mapping[str, Quantization],
    tail: Mapping[str, View],
    places: Mapping[str, int],
) -> str:
    """`places` counts the outputs of the part that makes each."""
    names, prefix = Names(), _identifier(model)
    prefix = prefix if prefix[:1].isalpha() else f"model{prefix}"
    stems = {
        name: names.fresh(f"{prefix}_{_identifier(name)}") for name in (*inputs, *outputs, *tail)
    }
    blocks = [_PREAMBLE]
    for name, tensor in inputs.items():
        blocks.append(_numbers(stems[name], f"Input {_comment(name)}", tensor))
        if found := _lookups(stems[name], tensor):
            bounds = np.iinfo(tensor.dtype)
            blocks.append(
                f"static inline {tensor.dtype}_t {stems[name]}_raw(float real, size_t i) {{\n"
                f"    (void)i;\n    float raw = rintf(real / {found[0]}) + (float){found[1]};\n"
                f"    return ({tensor.dtype}_t)fminf(fmaxf(raw, {bounds.min}.0f), {bounds.max}.0f);"
                "\n}\n"
            )
    for name, tensor in outputs.items():
        blocks.append(_numbers(stems[name], f"Output {places[name]}, {_comment(name)}", tensor))
        if found := _lookups(stems[name], tensor):
            blocks.append(
                f"static inline float {stems[name]}_real(const {tensor.dtype}_t *raw, size_t i) "
                f"{{\n    return (float)(raw[i] - {found[1]}) * {found[0]};\n}}\n"
            )
    for name, view in tail.items():
        if view.raw in outputs:
            count, stem = math.prod(view.shape), stems[name]
            place = f"{view.offset} + {_index(view.shape, view.strides)}"
            blocks.append(
                f"/* The {count} floats of {_comment(name)}, from output {places[view.raw]}. */\n"
                f"static inline void {stem}_restore(const {outputs[view.raw].dtype}_t *raw, "
                f"float *real) {{\n    for (ptrdiff_t i = 0; i < {count}; i++)\n"
                f"        real[i] = {stems[view.raw]}_real(raw, (size_t)({place}));\n}}\n"
            )
    return "\n".join(blocks)


def entry_header(model: str, entry: Entry, parts: Sequence[Part]) -> str:
    places = {spec.name: place for part in parts for place, spec in enumerate(part.outputs)}
    return c_header(model, {}, entry.raw_outputs, entry.tail, places)


def _identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name)


def _comment(name: str) -> str:
    return re.sub(r"[^\w .:/\[\]-]", "_", name, flags=re.ASCII)


def _numbers(stem: str, title: str, tensor: Quantization) -> str:
    scales = [f"{float(number):.9e}f" for number in np.ravel(np.array(tensor.scale, np.float32))]
    zeros = [str(number) for number in np.ravel(tensor.zero_point)]
    return (
        f"/* {title}: {tensor.dtype} {_comment(show_shape(tensor.shape).replace(',', ' x'))} */\n"
        + _array(f"float {stem}_scale", scales)
        + _array(f"int32_t {stem}_zero_point", zeros)
    )


def _array(declaration: str, numbers: Sequence[str]) -> str:
    body = textwrap.fill(
        ", ".join(numbers),
        96,
        initial_indent="    ",
        subsequent_indent="    ",
        break_on_hyphens=False,
    )
    return f"static const {declaration}[{len(numbers)}] = {{\n{body}\n}};\n"


def _lookups(stem: str, tensor: Quantization) -> tuple[str, str] | None:
    """The scale and zero point of value i. None: that depends on a symbolic size."""
    scale, zero = (
        _place(tensor, np.shape(numbers)) for numbers in (tensor.scale, tensor.zero_point)
    )
    return (f"{stem}_scale[{scale}]", f"{stem}_zero_point[{zero}]") if scale and zero else None


def _place(tensor: Quantization, sizes: Sequence[int]) -> str | None:
    first = next((axis for axis, size in enumerate(sizes) if size > 1), None)
    if first is None:
        return "0"
    sizes, shape = sizes[first:], [n for n in (tensor.shape or ())[first:] if isinstance(n, int)]
    strides = [math.prod(sizes[axis + 1 :]) * (size > 1) for axis, size in enumerate(sizes)]
    return _index(shape, strides) if len(shape) == len(sizes) else None


def _index(shape: Sequence[int], strides: Sequence[int]) -> str:
    terms = [
        f"i / {math.prod(shape[axis + 1 :])} % {size} * {stride}"
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
        if size > 1 and stride
    ]
    return " + ".join(terms).replace(" / 1 ", " ") or "0"
