"""Samples at the edges of what a model takes: silence, padding, quiet and loud values, indices."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from npufit.model.fills import FP16_LARGEST
from npufit.model.flags import other_settings
from npufit.model.graph import attribute, constant, is_constant, name_of
from npufit.model.masks import final_uses
from npufit.model.seeded import index_ranges
from npufit.tensors.spec import Array, Sample

# Shares of the samples' size.
_QUIET, _FAINT = (3e-2, 1e-3), 3e-5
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
    # Whether a user's data may well hold it, so that a cure is worth any time.
    ordinary: bool = True

    @property
    def peak(self) -> float:
        return peak_of(self.sample[self.input])


def peak_of(array: Array) -> float:
    """A mask's fill is no part of it."""
    sizes = np.abs(array.astype(np.float32, copy=False))
    return float(sizes[sizes <= FP16_LARGEST].max(initial=0))


def _changed(sample: Sample, arrays: Sample) -> Sample:
    """With floats that fp16 holds, so that their own rounding is no part of the test."""
    with np.errstate(over="ignore"):
        held = {n: a.astype(np.float16) if a.dtype.kind == "f" else a for n, a in arrays.items()}
    return sample | {name: array.astype(sample[name].dtype) for name, array in held.items()}


def _scaled(sample: Sample, names: Collection[str], gain: float) -> Sample:
    return _changed(sample, {name: np.asarray(sample[name] * gain) for name in names})


def _padded(array: Array) -> Array:
    """Zeros in the second half of each axis, so that whole rows are zero along any of them."""
    result = np.zeros_like(array)
    corner = tuple(slice((size + 1) // 2) for size in array.shape)
    result[corner] = array[corner]
    return result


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
    for gain in (*_QUIET, _FAINT):
        words = f"values {1 / gain:,.0f} times as small as the samples'"
        yield Edge(words, _scaled(sample, names, gain), names[0], "quiet", gain in _QUIET)
    for name in names[:_MOST_TRIED_ALONE]:
        flags = {name: _padded(np.ones_like(sample[name]))}
        yield Edge(f"ones and zeros in {name!r}", _changed(sample, flags), name)


def negated(sample: Sample, name: str) -> Edge:
    return Edge(
        f"negative values in {name!r}", _scaled(sample, [name], -1), name, "negative", False
    )


def louder(sample: Sample, name: str, peak: float) -> Edge:
    made = _scaled(sample, [name], peak / peak_of(sample[name]))
    return Edge(f"values up to {peak:,.4g} in {name!r}", made, name, "loud", ordinary=False)


def loud_peaks(peak: float) -> list[float]:
    """Each twice the one before, up to the end of fp16."""
    steps = math.floor(math.log2(FP16_LARGEST / peak)) if peak else 0
    return [float(f"{peak * 2**step:.3g}") for step in range(1, steps)]


def integer_edges(graph: ir.Graph, sample: Sample, names: Collection[str]) -> Iterator[Edge]:
    """Each end of an index's range, a table's largest and smallest rows, masks and flags."""
    # An integer that is divided by zero ends the process.
    divides = any(
        node.op_type in ("Div", "Mod") and not is_constant(divisor) and _is_integer(divisor)
        for node in graph.all_nodes()
        for divisor in node.inputs[1:]
    )
    for setting in other_settings(graph, sample):
        if all(name in names for name in setting):
            words = ", ".join(f"{array.flat[0]} in {name!r}" for name, array in setting.items())
            yield Edge(words, _changed(sample, setting), next(iter(setting)), ordinary=False)
    for value in [] if divides else [each for each in graph.inputs if each.name in names]:
        name, own = name_of(value), sample[name_of(value)]

        def edge(words: str, values: Sequence[int] | Array, name: str = name) -> Edge:
            array = np.resize(np.asarray(values), sample[name].shape)
            return Edge(f"{words} in {name!r}", _changed(sample, {name: array}), name)

        if ranges := list(index_ranges(value)):
            low, high = max(low for low, _ in ranges), min(high for _, high in ranges)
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


def _is_integer(value: ir.Value | None) -> bool:
    return bool(value and value.dtype and value.dtype.is_integer())


def _extreme_rows(indices: ir.Value) -> Iterator[int]:
    """Of each table that it indexes: the row with the largest value, and the emptiest one."""
    for node, place in indices.uses():
        table = constant(node.inputs[0]) if node.op_type == "Gather" and place else None
        if table is not None and table.size and table.dtype.kind == "f":
            axis = attribute(node, "axis", 0) % table.ndim
            others = tuple(each for each in range(table.ndim) if each != axis)
            peaks = np.maximum(table.max(others), -table.min(others))
            yield from (int(peaks.argmax()), int(peaks.argmin()))
        elif not place and node.op_type in ("Cast", "Reshape", "Squeeze", "Unsqueeze"):
            yield from _extreme_rows(node.outputs[0])
