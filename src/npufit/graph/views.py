"""Views and casts at a model's inputs and outputs, which the runtime can do for a chip."""

import math
from collections.abc import Callable, Container

import onnx_ir as ir

from npufit.graph.edit import Editor, remove_if_dead
from npufit.graph.queries import attribute, given, is_float, read_by, source_of, static_shape
from npufit.graph.work import VIEWS

Shape = tuple[int, ...]
_MOVES = (*VIEWS, "Slice", "Transpose")


def is_input_cast(node: ir.Node) -> bool:
    """Whether it casts an input to float, and that input can arrive as floats."""
    if node.op_type != "Cast" or attribute(node, "to") != ir.DataType.FLOAT:
        return False
    source = source_of(given(node.inputs)[0], *_MOVES)
    # A draft's cast is judged as if the input's other readers will follow.
    return source.is_graph_input() and (node.graph is None or bool(_moved_and_cast(source)))


def is_output_cast(node: ir.Node) -> bool:
    """Whether it only makes an output of other floats from float32, as the runtime can."""
    return (
        node.op_type == "Cast"
        and attribute(node, "to") in (ir.DataType.FLOAT16, ir.DataType.DOUBLE)
        and given(node.inputs)[0].dtype == ir.DataType.FLOAT
        and node.outputs[0].is_graph_output()
        and not node.outputs[0].uses()
    )


def give_as_floats(value: ir.Value) -> None:
    if (cast := value.producer()) and is_output_cast(cast):
        cast.op_type, value.type = "Identity", ir.TensorType(ir.DataType.FLOAT)
        cast.attributes.clear()


def _moved_and_cast(value: ir.Value) -> tuple[list[ir.Value], list[ir.Node]] | None:
    moved, casts = [value], []
    for tensor in moved:
        for node, place in tensor.uses():
            if node.graph is None:
                continue
            if node.op_type == "Cast" and attribute(node, "to") == ir.DataType.FLOAT:
                casts.append(node)
            elif node.op_type in _MOVES and not place:
                moved.append(node.outputs[0])
            else:
                return None
    ends = [*moved, *(cast.outputs[0] for cast in casts)]
    return None if any(end.is_graph_output() for end in ends) else (moved, casts)


def take_as_floats(editor: Editor, value: ir.Value) -> None:
    """Where an input is only moved and then cast to float, it can arrive as floats."""
    moved, casts = _moved_and_cast(value) or ([], [])
    for tensor in moved:
        tensor.type = ir.TensorType(ir.DataType.FLOAT)
    for cast in casts:
        editor.draft(cast).commit(given(cast.inputs))


def with_plain_edges(
    model: ir.Model, is_slow: Callable[[Shape], bool], kept: Container[str] = ()
) -> ir.Model:
    """A copy that takes and gives float32 where it can, and images where a shape is slow."""
    model = model.clone()
    graph, editor = model.graph, Editor(model)

    def needs_image(value: ir.Value, far: ir.Value) -> bool:
        shapes = [static_shape(value), static_shape(far)]
        if None in shapes or value.name in kept or not all(shapes[0] or ()):
            return False
        return is_float(value) and any(is_slow(shape or ()) for shape in shapes)

    for value in graph.inputs:
        if value.name not in kept and value.uses():
            take_as_floats(editor, value)
        if value.uses() and not value.is_graph_output():
            far = _after_views(value)
            if needs_image(value, far):
                _start_as_image(editor, value, far)
    for value in [tensor for tensor in graph.outputs if tensor.name not in kept]:
        give_as_floats(value)
    for value in list(graph.outputs):
        far = source_of(value, *VIEWS)
        if far.producer() and not value.uses() and needs_image(value, far):
            _end_as_image(editor, value, far)
    graph.sort()
    return model


def _after_views(value: ir.Value) -> ir.Value:
    while (node := read_by(value, *VIEWS)) and not node.outputs[0].is_graph_output():
        value = node.outputs[0]
    return value


def _as_image(shape: Shape) -> Shape:
    """In the form that a compiler gives such a tensor between its layers."""
    if len(shape) >= 4:
        return (math.prod(shape[:-3]), *shape[-3:])
    if len(shape) == 3:
        return (*shape[:2], 1, shape[2])
    rows, columns = (1, 1, *shape)[-2:]
    return (1, columns, 1, 1) if rows == 1 else (1, rows, 1, columns)


def _start_as_image(editor: Editor, value: ir.Value, far: ir.Value) -> None:
    shape, uses = static_shape(far) or (), list(far.uses())
    value.shape = ir.Shape(_as_image(shape))
    draft = editor.draft(uses[0].node)
    reshaped = value if len(shape) == 4 else draft.op("Reshape", value, shape)
    for node, place in uses:
        node.replace_input_with(place, reshaped)
    draft.keep_node()
    if view := far.producer():
        remove_if_dead(view)


def _end_as_image(editor: Editor, output: ir.Value, far: ir.Value) -> None:
    last = output.producer()
    assert last is not None
    draft = editor.draft(last)
    draft.replace_output(output, draft.op("Reshape", far, _as_image(static_shape(far) or ())))
    remove_if_dead(last)
