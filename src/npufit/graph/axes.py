"""The axes that a node works along, whichever attribute or input names them."""

import onnx_ir as ir

from npufit.graph.queries import attribute, constant, input_at, slice_ranges, static_shape

_DEFAULT_AXIS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "Gather", "GatherElements"), 0),
    **dict.fromkeys(("ScatterElements", "Split"), 0),
    **dict.fromkeys(("Hardmax", "LayerNormalization", "LogSoftmax", "LpNormalization"), -1),
    **dict.fromkeys(("Softmax", "TopK"), -1),
    "Flatten": 1,
}


def axes_of(node: ir.Node) -> tuple[int, ...] | None:
    """Counted from 0, in order. None: it has none, or they are not constant."""
    shape = static_shape(input_at(node, 0))
    axes = _listed_axes(node, shape) if shape else None
    return tuple(sorted({axis % len(shape) for axis in axes})) if shape and axes else None


def _listed_axes(node: ir.Node, shape: tuple[int, ...]) -> list[int] | None:
    if node.op_type in _DEFAULT_AXIS:
        return [attribute(node, "axis", _DEFAULT_AXIS[node.op_type])]
    if node.op_type == "Slice":
        ranges = slice_ranges(node) or []
        return [axis for axis, taken in enumerate(ranges) if taken != range(shape[axis])]
    if node.op_type in ("Expand", "Pad", "Resize", "Tile"):
        output = static_shape(node.outputs[0]) or ()
        same_rank = len(output) == len(shape)
        return [axis for axis, size in enumerate(shape) if same_rank and output[axis] != size]
    if node.op_type.startswith("Reduce") or node.op_type == "CumSum":
        listed = constant(input_at(node, 1))
        if listed is not None and listed.size:
            return [int(axis) for axis in listed.ravel()]
        everything = listed is not None or input_at(node, 1) is None
        if everything and not attribute(node, "noop_with_empty_axes"):
            return list(range(len(shape)))
    return None
