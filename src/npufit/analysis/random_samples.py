"""Samples for a model that came without any: seeded, and valid for token ids and masks."""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from npufit.analysis.indices import INDEX_OPERATORS, index_at
from npufit.analysis.masks import is_mask
from npufit.graph.queries import constant, name_of, spec_of
from npufit.graph.size_limits import require_bounded
from npufit.tensors.spec import Array, Sample

# For symbolic sizes past the first. Most networks can halve it five times.
SYMBOLIC_SIZE = 64
_KEEP_VALUES = frozenset(
    {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split"}
    | {"Squeeze", "Tile", "Transpose", "Unsqueeze", "Gather"}
)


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
    if bounds := index_range(value):
        low, high = bounds
        values = random.integers(low, max(high, low + 1), shape)
    elif dtype.kind != "f" and varied:
        values = random.integers(-3 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 4, shape)
    elif dtype.kind == "f" and (varied or not is_mask(value)):
        values = random.uniform(0.05, 1, shape) if positive else random.standard_normal(shape)
    elif dtype.itemsize == 1 and not is_mask(value):  # pixels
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


def index_range(start: ir.Value) -> tuple[int, int] | None:
    """The half-open range of values that is valid in each use of the input as an index."""
    pending, seen, lows, highs = [(start, 0)], {start}, [], []
    while pending:
        value, offset = pending.pop()
        for node, place in value.uses():
            if valid := _valid_range(node, place):
                lows.append(valid[0] - min(offset, 0))
                highs.append(valid[1] - offset)
            elif (shift := _shift(node, place)) is not None:
                pending += [(new, offset + shift) for new in node.outputs if new not in seen]
                seen.update(node.outputs)
    return (max(lows), min(highs)) if lows else None


def _valid_range(node: ir.Node, place: int) -> tuple[int, int] | None:
    if index := index_at(node, place):
        low, high = index.narrowest
        return (0 if low < 0 else min(max(low, 1), high)), high + 1  # a length starts at 1
    # Each table of an open size has a first row.
    has_table = node.op_type in INDEX_OPERATORS and node.op_type != "OneHot"
    return (0, 1) if has_table and place == 1 else None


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
