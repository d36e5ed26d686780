"""A quantized model in the form that an NPU's compiler takes: QDQ, or floats."""

import numpy as np
import onnx_ir as ir

from npufit.graph.edit import Editor
from npufit.graph.queries import (
    attribute,
    constant,
    given,
    input_at,
    is_one_number,
    made_by,
    read_by,
    source_of,
)
from npufit.graph.simplifying.simplify import simplify
from npufit.tensors.spec import Array

# They give some of their first input's values, and so keep its scale.
_PICKS = (
    *("DepthToSpace", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice"),
    *("SpaceToDepth", "Split", "Squeeze", "Transpose", "Unsqueeze"),
)
# They also give values of their own, or between two of the input's.
_BLENDS = ("Pad", "Resize")
_SCALE_OF_RESULT = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6}
_PRODUCTS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}
# A quantizer drops a Relu or a Clip after these, as its range has the same effect.
_BEFORE_ACTIVATIONS = (
    "Add",
    "BatchNormalization",
    "Conv",
    "ConvTranspose",
    "Gemm",
    "MatMul",
    "Mul",
    "Sub",
)


def moves_in_floats(model: ir.Model) -> None:
    """The QOperator form pools and reshapes integers. Compilers expect Q and DQ around each."""
    editor = Editor(model)
    for node in list(model.graph):
        source = made_by(input_at(node, 0), "QuantizeLinear")
        if node.op_type not in (*_PICKS, *_BLENDS) or not source:
            continue
        scales, outputs = given(source.inputs[1:]), given(node.outputs)
        if not all(map(is_one_number, scales)):
            continue
        new, rest = editor.draft(node), [*node.inputs[1:]]
        if node.op_type == "Pad":
            fill = constant(input_at(node, 2)) if input_at(node, 2) else np.zeros(())
            if fill is None or not rest:
                continue
            rest[1:2] = [new.constant(reals_of(fill, source).reshape(()))]
        real = new.op("DequantizeLinear", node.inputs[0], *scales)
        made = new.op_outputs(node.op_type, len(outputs), real, *rest, **node.attributes)
        rounded = [  # a MaxPool's indices stay
            new.op("QuantizeLinear", value, *scales) if value.dtype == real.dtype else value
            for value in made
        ]
        new.commit(rounded)


def reals_of(integers: Array, node: ir.Node) -> Array:
    """By the scales of a QuantizeLinear or a DequantizeLinear."""
    scale = np.asarray(constant(node.inputs[1]))
    zero = np.asarray(constant(input_at(node, 2)) if input_at(node, 2) else 0, np.float64)
    steps = integers.astype(np.float64) - spread_scales(zero, node, integers.shape)
    return np.asarray(steps * spread_scales(scale, node, integers.shape), scale.dtype)


def spread_scales(array: Array, node: ir.Node, shape: tuple[int, ...]) -> Array:
    """The node's scales or zero points, so that they broadcast to a tensor of this shape."""
    if array.size == 1:
        return array.reshape(())
    axis = attribute(node, "axis", 1) % len(shape)
    if block := attribute(node, "block_size"):
        return np.asarray(array.take(np.arange(shape[axis]) // block, axis))
    return array.reshape(-1, *[1] * (len(shape) - axis - 1))


def output_scales(value: ir.Value) -> tuple[float, int] | None:
    """The scale and the zero point of integers that a quantized model ends in."""
    value = source_of(value, *_PICKS)
    node = value.producer()
    place = _SCALE_OF_RESULT.get(node.op_type) if node else None
    if node is None or place is None or not is_one_number(input_at(node, place)):
        return None
    scale, zero = (constant(input_at(node, index)) for index in (place, place + 1))
    whole = value.dtype is not None and value.dtype.is_integer()
    return (np.asarray(scale).item(), 0 if zero is None else int(zero.item())) if whole else None


def quantizes_at_run_time(graph: ir.Graph) -> bool:
    return any(node.op_type == "DynamicQuantizeLinear" for node in graph)


def without_scales(model: ir.Model) -> None:
    """The weights keep their rounded values, and nothing else is rounded any more."""
    editor = Editor(model)
    for node in [n for n in model.graph if n.op_type in _PRODUCTS]:
        _float_product(editor, node)
    for node in [n for n in model.graph if n.op_type == "DequantizeLinear"]:
        if node.graph and all(constant(value) is not None for value in given(node.inputs[1:])):
            _float_tensor(editor, node)
    simplify(model)


def _float_tensor(editor: Editor, node: ir.Node) -> None:
    new, integers = editor.draft(node), node.inputs[0]
    if (weights := constant(integers)) is not None:
        new.commit([new.constant(reals_of(weights, node))])
    elif (rows := made_by(integers, "Gather")) and (table := constant(rows.inputs[0])) is not None:
        if is_one_number(node.inputs[1]):  # an embedding
            new.commit([new.op("Gather", reals_of(table, node), rows.inputs[1], **rows.attributes)])
    elif (source := made_by(integers, "QuantizeLinear")) and _same_scales(source, node):
        assert integers is not None and integers.dtype is not None
        x, ends = given(source.inputs)[0], np.array([integers.dtype.min, integers.dtype.max])
        if is_one_number(node.inputs[1]) and made_by(x, *_BEFORE_ACTIVATIONS):
            low, high = reals_of(ends, node)
            if not low and new.opset > 10:
                x = new.op("Clip", x, np.asarray(low), np.asarray(high))
            elif not low:
                x = new.op("Clip", x, min=0.0, max=float(high))
        new.commit([x])
    elif is_one_number(node.inputs[1]):  # integers from outside, such as an input
        zero, scale = reals_of(np.zeros(()), node), np.asarray(constant(node.inputs[1])).reshape(())
        steps = new.op("Cast", integers, to=ir.tensor(scale).dtype)
        new.commit([new.op("Add", new.op("Mul", steps, scale), zero)])


def _same_scales(one: ir.Node, other: ir.Node) -> bool:
    mine, its = ([constant(value) for value in given(node.inputs[1:])] for node in (one, other))
    return len(mine) == len(its) and all(map(np.array_equal, mine, its))  # type: ignore[arg-type]


def _float_product(editor: Editor, node: ir.Node) -> None:
    """A product of integers, a Cast, and a Mul by the two scales, of which one is measured."""
    source, weights = made_by(node.inputs[0], "DynamicQuantizeLinear"), constant(node.inputs[1])
    cast = read_by(node.outputs[0], "Cast")
    scaled = cast and read_by(cast.outputs[0], "Mul")
    if not source or weights is None or not scaled:
        return
    both = next(filter(None, (made_by(value, "Mul") for value in scaled.inputs)), None)
    scales = [array for array in map(constant, both.inputs) if array is not None] if both else []
    zero = constant(input_at(node, 3)) if input_at(node, 3) else np.zeros(())
    if not both or source.outputs[1] not in both.inputs or not scales or zero is None:
        return
    operator = _PRODUCTS[node.op_type]
    shape = (-1, *[1] * (weights.ndim - 1)) if operator == "Conv" else (-1,)
    reals = (weights.astype(np.float32) - zero.reshape(shape)) * scales[0].reshape(shape)
    new = editor.draft(node)
    product = new.op(operator, source.inputs[0], reals.astype(np.float32), **node.attributes)
    new.replace({scaled.outputs[0]: product})
