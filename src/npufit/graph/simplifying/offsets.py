"""A Slice or Range that starts where the data says, but whose length is fixed."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from npufit.graph.edit import Draft
from npufit.graph.queries import attribute, constant, given, input_at, is_constant, static_shape

# An integer as a sum of unknown numbers, each by its tensor and place, with factors. None is 1.
_Sum = Mapping[tuple[ir.Value, int] | None, int]
_KEEP_VALUES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_WHOLE = (ir.DataType.INT32, ir.DataType.INT64)
_MOST_NUMBERS, _MOST_DEPTH, _LONGEST = 8, 12, 1 << 20


def fixed_range(draft: Draft) -> ir.Value | None:
    start, limit, delta = given(draft.node.inputs)
    step = constant(delta)
    if step is None or is_constant(start) or start.dtype not in _WHOLE:
        return None
    steps = _steps(_sums(start), _sums(limit), 0, int(step.item()))
    return draft.op("Add", start, np.array(steps, step.dtype)) if steps else None


def fixed_slice(draft: Draft) -> ir.Value | None:
    """It is equal while the slice lies within the tensor. Past the end, a Slice gets shorter."""
    node, operands = draft.node, given(draft.node.inputs)
    if len(operands) < 3 or is_constant(operands[1]) or (shape := operands[0].shape) is None:
        return None
    if not all(map(is_constant, operands[3:])):
        return None
    starts, ends = _sums(operands[1]), _sums(operands[2])
    if not starts or len(starts) != len(ends) or operands[1].dtype is None:
        return None
    axes, strides = (
        default if (array := constant(input_at(node, index))) is None else array.tolist()
        for index, default in ((3, range(len(starts))), (4, [1] * len(starts)))
    )
    moving = {
        place: _steps(starts, ends, place, strides[place])
        for place in range(len(starts))
        if _number(starts[place]) is None or _number(ends[place]) is None
    }
    for place, steps in moving.items():
        size = shape[axes[place]]
        if not steps or (isinstance(size, int) and abs(steps[-1]) >= size):
            return None
    result = operands[0]
    for place, (axis, stride) in enumerate(zip(axes, strides, strict=True)):
        if steps := moving.get(place):
            start = draft.op("Gather", operands[1], [place]) if starts[1:] else operands[1]
            indices = draft.op("Add", start, np.array(steps, operands[1].dtype.numpy()))
            result = draft.op("Gather", result, indices, axis=axis)
        else:
            bounds = ([_number(side[place]) or 0] for side in (starts, ends))
            result = draft.op("Slice", result, *bounds, [axis], [stride])
    return result


def _steps(starts: list[_Sum], ends: list[_Sum], place: int, step: int) -> range | None:
    """The distances from the start."""
    if not starts[place:] or not ends[place:] or not step:
        return None
    length = _number(_plus(ends[place], starts[place], -1))
    return range(0, length, step) if length and abs(length) <= _LONGEST else None


def _number(total: _Sum) -> int | None:
    known = not any(factor for term, factor in total.items() if term)
    return total.get(None, 0) if known else None


def _plus(first: _Sum, second: _Sum, times: int) -> _Sum:
    total = defaultdict(int, first)
    for term, factor in second.items():
        total[term] += times * factor
    return total


def _sums(value: ir.Value, depth: int = 0) -> list[_Sum]:
    """One for each number of a short vector of integers. Empty: it is something else."""
    shape = static_shape(value)
    count = 0 if shape is None else int(np.prod(shape))
    if value.dtype not in _WHOLE or count > _MOST_NUMBERS or count != max(shape or (1,)):
        return []
    if (array := constant(value)) is not None:
        return [{None: number} for number in array.ravel().tolist()]
    node = value.producer()
    made = _computed(node, depth + 1) if node and not node.domain and depth < _MOST_DEPTH else []
    return made if len(made) == count else [{(value, place): 1} for place in range(count)]


def _computed(node: ir.Node, depth: int) -> list[_Sum]:
    operator, inputs = node.op_type, given(node.inputs)
    if operator in _KEEP_VALUES:
        return _sums(inputs[0], depth)
    if operator == "Concat":
        return [term for value in inputs for term in _sums(value, depth)]
    if operator == "Gather" and (indices := constant(inputs[1])) is not None:
        items = _sums(inputs[0], depth)
        along = (static_shape(inputs[0]) or (0,))[attribute(node, "axis", 0)] if items else 0
        inside = items and along == len(items) and ((-along <= indices) & (indices < along)).all()
        return [items[index] for index in indices.ravel().tolist()] if inside else []
    if operator not in ("Add", "Sub", "Mul"):
        return []
    left, right = (_sums(value, depth) for value in inputs)
    count = max(len(left), len(right)) if left and right else 0
    pairs = [(left[index % len(left)], right[index % len(right)]) for index in range(count)]
    if operator != "Mul":
        return [_plus(*pair, 1 if operator == "Add" else -1) for pair in pairs]
    ordered = [pair if _number(pair[0]) is None else pair[::-1] for pair in pairs]
    return [_plus({}, a, times) for a, b in ordered if (times := _number(b)) is not None]
