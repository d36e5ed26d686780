"""Samples at the edges of what a model takes: silence, padding, quiet and loud values, indices."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from npufit.analysis.fills import FP16_LARGEST
from npufit.analysis.flags import other_settings
from npufit.analysis.integer_bounds import is_integer
from npufit.analysis.masks import final_uses, is_mask
from npufit.analysis.random_samples import index_range
from npufit.graph.queries import MEASURING, attribute, constant, given, is_constant, name_of
from npufit.tensors.spec import Array, Sample

# Shares of the samples' size. Squares vanish between 1e-3 and 1e-4.
_QUIET = 3e-2, 1e-3, 2e-4, 3e-5
# Ordinary data can be this many times as loud as the samples, and hold integers up to this.
_ORDINARY_GAIN, _ORDINARY_INTEGER, _LARGEST_INTEGER = 4.1, 4096, 1 << 24
# The operators that take sizes, and the first of their inputs that holds one.
_SIZES = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(
    ("Expand", "OneHot", "Pad", "Reshape", "Resize", "Slice", "Tile", "TopK"), 1
)
_MOST_TRIED_ALONE, _FULL_BYTE = 4, 255


@dataclass(frozen=True, eq=False)
class Edge:
    # For the user, such as "silence in 'audio'".
    words: str
    sample: Sample
    # The input that was changed, or the first of them.
    input: str
    # A domain can keep out quiet, loud and negative values, and no others.
    kind: Literal["quiet", "loud", "negative", "other"] = "other"
    # Whether a user's data may well hold it, so that a fix is worth any time.
    ordinary: bool = True

    @property
    def peak(self) -> float:
        return peak_of(self.sample[self.input])


def peak_of(array: Array) -> float:
    """A mask's fill is no part of it."""
    sizes = np.abs(array.astype(np.float32, copy=False))
    return float(
        (sizes[sizes <= FP16_LARGEST] if array.dtype.kind == "f" else sizes).max(initial=0)
    )


def _changed(sample: Sample, arrays: Sample) -> Sample:
    with np.errstate(over="ignore"):
        return sample | {name: array.astype(sample[name].dtype) for name, array in arrays.items()}


def _scaled(sample: Sample, names: Collection[str], gain: float) -> Sample:
    with np.errstate(invalid="ignore"):  # a sample may hold an infinity
        return _changed(sample, {name: np.asarray(sample[name] * gain) for name in names})


def _padded(array: Array) -> Array:
    """Zeros in the second half of each axis, so that whole rows are zero along any of them."""
    result = np.zeros_like(array)
    corner = tuple(slice((size + 1) // 2) for size in array.shape)
    result[corner] = array[corner]
    return result


def _of_all_sizes(array: Array) -> Array:
    """Any signal has a few values that are too near zero for fp16."""
    exponents = np.random.default_rng(0).choice([0, 0, 0, -2, -4, -6, -8], array.shape)
    return np.asarray(array * 10.0**exponents)


def _groups(names: Sequence[str]) -> Iterator[tuple[Sequence[str], str]]:
    """Each input alone, and then all together."""
    if len(names) <= _MOST_TRIED_ALONE:
        yield from (([name], repr(name)) for name in names)
    if names[1:]:
        yield names, "all float inputs"


def float_edges(sample: Sample, names: Sequence[str]) -> Iterator[Edge]:
    """The most ordinary first."""
    if not names:
        return
    padded = {name: _padded(sample[name]) for name in names}
    yield Edge("padding with zeros", _changed(sample, padded), names[0])
    for group, where in _groups(names):
        yield Edge(f"silence in {where}", _scaled(sample, group, 0), group[0], "quiet")
    for gain in _QUIET:
        words = f"values {1 / gain:,.0f} times as small as the samples'"
        yield Edge(words, _scaled(sample, names, gain), names[0], "quiet")
    mixed = {name: _of_all_sizes(sample[name]) for name in names}
    yield Edge("values of all sizes side by side", _changed(sample, mixed), names[0])
    for name in names[:_MOST_TRIED_ALONE]:
        flags = {name: _padded(np.ones_like(sample[name]))}
        yield Edge(f"ones and zeros in {name!r}", _changed(sample, flags), name)


def negated(sample: Sample, name: str) -> Edge:
    return Edge(
        f"negative values in {name!r}", _scaled(sample, [name], -1), name, "negative", False
    )


def louder(sample: Sample, name: str, peak: float, overdrive: float = 1.0) -> Edge:
    """With `overdrive`, more of its values reach the peak."""
    own, words = sample[name], f"values up to {peak:,.6g} in {name!r}"
    if own.dtype.kind != "f":
        values = np.rint(np.linspace(peak, 0.55 * peak, own.size)).reshape(own.shape)
        made = _changed(sample, {name: values.astype(own.dtype)})
        return Edge(words, made, name, "loud", ordinary=peak <= _ORDINARY_INTEGER)
    gain = peak / peak_of(own)
    with np.errstate(over="ignore"):  # the clip takes an infinity back to the peak
        made = _changed(sample, {name: np.asarray(np.clip(own * gain * overdrive, -peak, peak))})
    return Edge(words, made, name, "loud", ordinary=gain <= _ORDINARY_GAIN)


def loud_peaks(peak: float, dtype: np.dtype[np.generic]) -> list[float]:
    """Each twice the one before, up to the end of fp16, or of the integers that float32 holds."""
    if dtype.kind != "f":
        most = min(_LARGEST_INTEGER, int(np.iinfo(dtype.name).max))
        return [2**step - 1 for step in range(3, 25) if 2 * peak <= 2**step - 1 <= most]
    steps = math.floor(math.log2(FP16_LARGEST / peak)) if peak else 0
    return [float(f"{peak * 2**step:.3g}") for step in range(1, steps)]


def is_quantity(graph: ir.Graph, value: ir.Value) -> bool:
    """Whether it is an integer that becomes a float, as a count or a time step does."""
    if not is_integer(value) or is_integer(value, below=16) or is_mask(value):
        return False
    if _divides_integers(graph) or index_range(value):
        return False
    reached, becomes_float = {value}, False
    for node in graph:
        places = [place for place, operand in enumerate(node.inputs) if operand in reached]
        if places and places[-1] >= _SIZES.get(node.op_type, math.inf):
            return False
        results = node.outputs if places and node.op_type not in MEASURING else ()
        reached.update(filter(is_integer, results))
        casts = bool(results) and node.op_type == "Cast"
        becomes_float |= casts and ir.DataType(attribute(node, "to")).is_floating_point()
    return becomes_float


def _divides_integers(graph: ir.Graph) -> bool:
    """An integer that is divided by zero ends the process."""
    return any(
        node.op_type in ("Div", "Mod") and not is_constant(divisor) and is_integer(divisor)
        for node in graph.all_nodes()
        for divisor in given(node.inputs)[1:]
    )


def integer_edges(graph: ir.Graph, sample: Sample, names: Collection[str]) -> Iterator[Edge]:
    """Each end of an index's range, a table's largest and smallest rows, masks and flags."""
    for setting in other_settings(graph, sample):
        if all(name in names for name in setting):
            words = ", ".join(f"{array.flat[0]} in {name!r}" for name, array in setting.items())
            yield Edge(words, _changed(sample, setting), next(iter(setting)), ordinary=False)
    divides = _divides_integers(graph)
    for value in [] if divides else [tensor for tensor in graph.inputs if tensor.name in names]:
        name, own = name_of(value), sample[name_of(value)]

        def edge(words: str, values: Sequence[int] | Array, name: str = name) -> Edge:
            array = np.resize(np.asarray(values), sample[name].shape)
            return Edge(f"{words} in {name!r}", _changed(sample, {name: array}), name)

        if bounds := index_range(value):
            low, high = bounds
            high = min(high, int(np.iinfo(own.dtype).max) + 1) if own.dtype.kind in "iu" else high
            rows = [row for row in _extreme_rows(value) if low <= row < high]
            yield edge("the first and the last index", [high - 1, low, *rows])
            yield from (edge(f"only the index {row:,}", [row]) for row in dict.fromkeys(rows))
            if own.dtype.kind == "i" and not low:
                yield edge("negative indices", [-1, max(-high, int(np.iinfo(own.dtype).min))])
        elif own.size > 1:
            zeros = _changed(sample, {name: np.zeros_like(own)})
            yield Edge(f"only zeros in {name!r}", zeros, name, "quiet", ordinary=False)
            yield edge("padding with zeros", _padded(own))
            if own.dtype.kind != "b":
                full = min(_FULL_BYTE, int(np.iinfo(own.dtype).max))
                yield edge(f"0 and {full}", _padded(np.full_like(own, full)))


def is_token(value: ir.Value) -> bool:
    """Whether it is an index into a table of weights, and has no other use."""
    return bool([*_extreme_rows(value)]) and all(
        n.op_type == "Gather" for n, _ in final_uses(value)
    )


def _extreme_rows(indices: ir.Value) -> Iterator[int]:
    """Of each table that it indexes: the row with the largest value, and the emptiest one."""
    for node, place in indices.uses():
        table = constant(node.inputs[0]) if node.op_type == "Gather" and place else None
        if table is not None and table.size and table.dtype.kind == "f":
            axis = attribute(node, "axis", 0) % table.ndim
            others = tuple(other for other in range(table.ndim) if other != axis)
            peaks = np.maximum(table.max(others), -table.min(others))
            yield from (int(peaks.argmax()), int(peaks.argmin()))
        elif not place and node.op_type in ("Cast", "Reshape", "Squeeze", "Unsqueeze"):
            yield from _extreme_rows(node.outputs[0])
