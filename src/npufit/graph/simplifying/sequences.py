"""Lists of tensors whose items are known, as PyTorch writes a loop's `append`. No NPU has lists."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from npufit.graph.edit import Draft
from npufit.graph.queries import attribute, constant, given, input_at, made_by, static_shape

_READERS = ("SequenceAt", "SequenceLength", "ConcatFromSequence")
# A tensor, or the one that is cut, with the axis and the indices.
_Item = ir.Value | tuple[ir.Value, int, int | range]


def without_sequence(draft: Draft) -> ir.Value | None:
    """The result of a node that reads a list, made from the list's own tensors."""
    node = draft.node
    if node.op_type not in _READERS or (items := _items(node.inputs[0])) is None:
        return None
    if node.op_type == "SequenceLength":
        return draft.constant(np.array(len(items), np.int64))
    if node.op_type == "SequenceAt":
        place = _position(node, 1)
        known = place is not None and -len(items) <= place < len(items)
        return _tensor(draft, items[place or 0]) if known else None
    if not items:
        return None
    tensors, axis = [_tensor(draft, value) for value in items], attribute(node, "axis")
    if attribute(node, "new_axis"):
        return stack(draft, tensors, axis)
    return draft.op("Concat", *tensors, axis=axis)


def stack(draft: Draft, tensors: Sequence[ir.Value], axis: int) -> ir.Value:
    if draft.opset < 13:
        rows = [draft.op("Unsqueeze", value, axes=[axis]) for value in tensors]
    else:
        rows = [draft.op("Unsqueeze", value, [axis]) for value in tensors]
    return draft.op("Concat", *rows, axis=axis)


def _tensor(draft: Draft, item: _Item) -> ir.Value:
    if isinstance(item, ir.Value):
        return item
    whole, axis, indices = item
    if isinstance(indices, int):
        return draft.op("Gather", whole, np.array(indices), axis=axis)
    return draft.op("Slice", whole, [indices.start], [indices.stop], [axis])


def _position(node: ir.Node, index: int) -> int | None:
    return None if (array := constant(node.inputs[index])) is None else int(array.item())


def _items(sequence: ir.Value | None) -> list[_Item] | None:
    edits = []
    while edit := made_by(sequence, "SequenceInsert", "SequenceErase", "Identity"):
        edits.append(edit)
        sequence = edit.inputs[0]
    if (
        first := made_by(sequence, "SequenceEmpty", "SequenceConstruct", "SplitToSequence")
    ) is None:
        return None
    items: list[_Item] | None = [*given(first.inputs)]
    if first.op_type == "SplitToSequence":
        items = _pieces(first)
    for edit in reversed([node for node in edits if node.op_type != "Identity"]):
        if items is None:
            return None
        inserts = edit.op_type == "SequenceInsert"
        last = len(items) - (not inserts)
        place = _position(edit, 1 + inserts) if input_at(edit, 1 + inserts) else last
        if place is None or not -len(items) <= place <= last:
            return None
        if inserts:
            items.insert(place, given(edit.inputs)[1])
        else:
            del items[place]
    return items


def _pieces(split: ir.Node) -> list[_Item] | None:
    whole, axis, sizes = given(split.inputs)[0], attribute(split, "axis", 0), input_at(split, 1)
    array = np.array(1) if sizes is None else constant(sizes)
    if (shape := static_shape(whole)) is None or array is None or (array < 1).any():
        return None
    if sizes is None and not attribute(split, "keepdims", 1):
        return [(whole, axis, index) for index in range(shape[axis])]
    length = shape[axis]
    starts = [0, *accumulate(array[:-1].tolist())] if array.ndim else [*range(0, length, array)]
    return [(whole, axis, range(*ends)) for ends in zip(starts, [*starts[1:], length], strict=True)]
