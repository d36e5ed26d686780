"""Input shapes as the user pins them, and shape inference one node at a time."""

import math
import re
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from npufit.arguments import Shapes
from npufit.errors import NpufitError, require_known, summary
from npufit.graph.queries import (
    given,
    is_negative,
    name_of,
    reads,
    schema_at,
    spec_of,
    static_shape,
)
from npufit.tensors.spec import show_shape

# Larger constants are weights; no shape depends on their values.
_MOST_VALUES_IN_A_SHAPE = 4096
# ONNX infers these only through their function bodies.
_SHAPED_LIKE_THEIR_INPUT = ("GroupNormalization", "MeanVarianceNormalization")
_OBJECTION = "npufit.objection"


class OpenSizes(NpufitError):
    """Nothing tells the one size of an input that the target needs."""


def pin_shapes(graph: ir.Graph, shapes: Shapes) -> None:
    """A size that is pinned for one input holds for every input that shares its symbol."""
    if not isinstance(shapes, Mapping) or any(isinstance(shape, str) for shape in shapes.values()):
        raise NpufitError(f"shapes is {shapes!r}. Give sizes by name, as {{'x': [1, 3, 224, 224]}}")
    inputs = {name_of(value): value for value in graph.inputs}
    symbols: dict[str | None, int] = {}
    for name, sizes in shapes.items():
        require_known(name, inputs, "--shape: the model has no input")
        spec = spec_of(inputs[name])
        if min(sizes, default=1) < 1 or not spec.takes(sizes):
            fix = (
                "That looks like NHWC for an NCHW input: give the number of channels as the "
                "second size"
                if spec.is_nhwc_for(sizes) and min(sizes) > 0
                else "Only symbolic sizes can be pinned, to 1 or more; for other sizes, export the "
                "model again"
            )
            raise NpufitError(
                f"--shape: input {name!r} is {show_shape(spec.shape)} and cannot be "
                f"{show_shape(sizes)}. {fix}."
            )
        for declared, size in zip(spec.shape or (), sizes, strict=False):
            if isinstance(declared, str):
                symbols[declared] = size
        inputs[name].shape = ir.Shape([int(size) for size in sizes])
    bind_symbols(graph, symbols)


def pin_batch(graph: ir.Graph, but: Sequence[str] = ()) -> list[str]:
    """Sets each symbolic first size to 1, and returns the inputs that had one."""
    pinned = {
        name_of(value): [1, *value.shape[1:]]
        for value in graph.inputs
        if value.shape is not None and len(value.shape) and value.shape.is_dynamic(0)
        if name_of(value) not in but
    }
    for value in graph.inputs:
        if name_of(value) in pinned:
            value.shape = ir.Shape(pinned[name_of(value)])
    return list(pinned)


def require_static(
    graph: ir.Graph,
    target: str,
    not_batches: Sequence[str] = (),
    better: str | None = None,
    state_options: str = "",
) -> None:
    """`better` is a fix that suits this model more than --shape does."""
    loose = [spec_of(value) for value in graph.inputs if static_shape(value) is None]
    if not loose:
        return
    options = [
        f"--shape {spec.name}="
        + ",".join(str(size) if isinstance(size, int) else "N" for size in spec.shape or [None] * 4)
        for spec in loose
    ]
    if better:
        raise NpufitError(
            f"{target} takes fixed shapes only. Input {better}. For one call of one size, pin "
            f"each size N of each input, as in {options[0]}"
        )
    seen = ", ".join(f"{spec.name!r} is {show_shape(spec.shape)}" for spec in loose)
    if not_batches:
        seen += f". The first axis of {not_batches[0]!r} is time or a count, not a batch"
    if state_options:
        seen += f". If the model runs step by step, build it with {state_options}"
    raise OpenSizes(
        f"{target} takes fixed shapes only, and input {seen}. "
        f"Pin each size N with {' '.join(options)}"
    )


def bind_symbols(graph: ir.Graph, symbols: Mapping[str | None, int]) -> None:
    for value in graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape(
                size if isinstance(size, int) else symbols.get(size.value, size)
                for size in value.shape
            )


def infer(node: ir.Node, opsets: Mapping[str, int]) -> None:
    """Sets the types and shapes of a node's outputs from those of its inputs.

    They replace what the file declares, which is often stale. Where ONNX cannot infer, as for
    custom operators, the declared ones stay.
    """
    schema = schema_at(node.op_type, opsets.get(node.domain, 1), node.domain)
    inputs = reads(node)
    if schema is None or any(value.type is None for value in inputs):
        return
    if node.op_type in _SHAPED_LIKE_THEIR_INPUT:
        node.outputs[0].type, node.outputs[0].shape = inputs[0].type, inputs[0].shape
        return
    types = {name_of(value): type_proto(value) for value in inputs}
    data = {
        name_of(value): ir.serde.serialize_tensor(tensor)
        for value in inputs
        if (tensor := value.const_value) is not None and tensor.size <= _MOST_VALUES_IN_A_SHAPE
    }
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    written = ir.serde.serialize_node(node)
    if node.op_type == "STFT" and "onesided" not in node.attributes:
        # Before 1.24, ONNX's inference takes another default than its specification.
        written.attribute.append(onnx.helper.make_attribute("onesided", 1))
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, written, types, data, opset_imports=imports
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        node.meta[_OBJECTION] = re.sub(r"\[\w+Error\] ", "", summary(error)).rstrip(".")
        return
    node.meta.pop(_OBJECTION, None)
    for output in given(node.outputs):
        proto = inferred.get(name_of(output))
        if proto is None or proto.WhichOneof("value") is None:
            continue
        output.type = ir.serde.deserialize_type_proto_for_type(proto)
        shape = ir.serde.deserialize_type_proto_for_shape(proto)
        if shape is not None and any(map(is_negative, shape)):
            node.meta[_OBJECTION], shape = f"its result would have the shape {shape}", None
        is_static = shape is not None and shape.is_static()
        if not output.is_graph_output() or output.shape is None or is_static:
            output.shape = shape


def objection(node: ir.Node) -> str | None:
    """Why ONNX found the node wrong when it was last inferred."""
    return node.meta.get(_OBJECTION)


def type_proto(value: ir.Value) -> onnx.TypeProto:
    return ir.serde.serialize_value(value).type


def size_in_bytes(value: ir.Value) -> int | None:
    shape = static_shape(value)
    if shape is None or value.dtype is None or value.dtype == ir.DataType.STRING:
        return None
    return math.ceil(math.prod(shape) * value.dtype.itemsize)


def weight_bytes(graph: ir.Graph) -> int:
    return sum(size_in_bytes(value) or 0 for value in graph.initializers.values())
