"""Samples for a model that came without any: seeded, and valid for token ids and masks."""

from collections.abc import Container, Iterator

import numpy as np
import onnx_ir as ir

from npufit.model.bounds import require_bounded
from npufit.model.graph import attribute, constant, name_of, names_a_mask, spec_of, static_shape
from npufit.tensors.spec import Array, Sample

# For symbolic sizes past the first. Most networks can halve it five times.
SYMBOLIC_SIZE = 64
_KEEP_VALUES = frozenset(
    {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split"}
    | {"Squeeze", "Tile", "Transpose", "Unsqueeze", "Gather"}
)
_RECURRENT = ("LSTM", "GRU", "RNN")
_LENGTHS_INPUT = 4


def seeded_samples(
    graph: ir.Graph,
    count: int,
    *,
    positive: bool = False,
    varied: bool = False,
    long: Container[str] = (),
) -> list[Sample]:
    """`positive` keeps floats in (0, 1), for models that take a root or logarithm of them.

    `varied` gives masks any order and other integers any small values, which may mean nothing.
    The symbolic first axis of the `long` inputs is no batch.
    """
    return [
        {
            name_of(value): _values(value, index, place, positive, varied, name_of(value) in long)
            for place, value in enumerate(graph.inputs)
        }
        for index in range(count)
    ]


def _values(
    value: ir.Value, index: int, place: int, positive: bool, varied: bool, long: bool
) -> Array:
    random = np.random.default_rng([index, place])
    require_bounded(value, SYMBOLIC_SIZE)
    spec = spec_of(value)
    shape = tuple(
        size if isinstance(size, int) else SYMBOLIC_SIZE if axis or long else 1
        for axis, size in enumerate(spec.shape or ())
    )
    dtype = np.dtype(spec.dtype)
    values: Array
    if bounds := list(index_ranges(value)):
        low = max(low for low, _ in bounds)
        high = min(high for _, high in bounds)
        values = random.integers(low, max(high, low + 1), shape)
    elif dtype.kind != "f" and varied:
        signed = dtype.kind == "i" and not names_a_mask(spec.name)
        values = random.integers(-3, 4, shape) if signed else random.integers(0, 2, shape)
    elif dtype.kind == "f" and (varied or not names_a_mask(spec.name)):
        values = random.uniform(0.05, 1, shape) if positive else random.standard_normal(shape)
    elif dtype.kind != "b" and dtype.itemsize == 1 and not names_a_mask(spec.name):  # pixels
        values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    else:
        values = _padding_mask(shape, index, dtype)
    return np.asarray(values).astype(dtype)


def _padding_mask(shape: tuple[int, ...], index: int, dtype: np.dtype[np.generic]) -> Array:
    """Ones, then zeros: valid as a mask, and as almost any other integer input.

    The second sample has no padding.
    """
    mask = np.ones(shape, dtype)
    if shape and index != 1:
        mask[..., max(1, shape[-1] * 3 // (4 + index)) :] = 0
    return mask


def index_ranges(start: ir.Value) -> Iterator[tuple[int, int]]:
    """For each use of the input as an index, the half-open range of values that is valid there."""
    pending, seen = [(start, 0)], {start}
    while pending:
        value, offset = pending.pop()
        for node, place in value.uses():
            if valid := _valid_range(node, place):
                yield valid[0] - min(offset, 0), valid[1] - offset
                continue
            shift = _shift(node, place)
            for output in node.outputs if shift is not None else ():
                if output not in seen:
                    seen.add(output)
                    pending.append((output, offset + (shift or 0)))


def _valid_range(node: ir.Node, place: int) -> tuple[int, int] | None:
    data = static_shape(node.inputs[0])
    if node.op_type == "OneHot" and place == 0 and (depth := constant(node.inputs[1])) is not None:
        return 0, int(depth.item())
    if node.op_type in _RECURRENT and place == _LENGTHS_INPUT and data:
        return 1, data[0] + 1
    table = node.inputs[0]
    if place != 1 or table is None or table.shape is None:
        return None
    if node.op_type in ("Gather", "GatherElements", "ScatterElements"):
        sizes = [table.shape[attribute(node, "axis", 0)]]
    elif node.op_type in ("GatherND", "ScatterND") and (indices := static_shape(node.inputs[1])):
        sizes = list(table.shape[attribute(node, "batch_dims", 0) :][: indices[-1]])
    else:
        return None
    return 0, min((size if isinstance(size, int) else 1 for size in sizes), default=1)


def _shift(node: ir.Node, place: int) -> int | None:
    """The most that a node adds to the values passing through it. None: they do not pass."""
    if node.op_type == "Concat" or (node.op_type == "Where" and place > 0):
        return 0
    if node.op_type in _KEEP_VALUES and place == 0:
        return 0
    other = constant(node.inputs[1 - place]) if node.op_type == "Add" else None
    return (
        int(other.max()) if other is not None and other.size and other.dtype.kind == "i" else None
    )
