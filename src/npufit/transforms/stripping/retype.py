"""Making a path's moves work on integers, so that its Q or DQ nodes drop out."""

import onnx_ir as ir

from npufit.graph.edit import Editor
from npufit.graph.moves import moved_inputs
from npufit.graph.queries import given, name_of
from npufit.transforms.stripping.edges import Path


def retype_inputs(editor: Editor, path: Path) -> None:
    integers = ir.TensorType(path.dtype)
    for value in (*path.edges, *(tensor for node in path.moves for tensor in node.outputs)):
        value.type = integers
    for node in path.ends:
        editor.draft(node).commit(given(node.inputs)[:1])


def retype_outputs(editor: Editor, paths: list[Path]) -> None:
    """The moves are copied, as other nodes may still read the floats."""
    graph = editor.model.graph
    twins = {node.outputs[0]: given(node.inputs)[0] for path in paths for node in path.ends}
    for node in (node for path in paths for node in path.moves if node.outputs[0] not in twins):
        draft, moved = editor.draft(node), moved_inputs(node)
        inputs = [twins[value] if value in moved else value for value in node.inputs]
        outputs = draft.op_outputs(node.op_type, len(node.outputs), *inputs, **node.attributes)
        graph.extend(draft.nodes)
        twins |= zip(node.outputs, outputs, strict=True)
    for path in paths:
        (output,) = path.edges
        name = name_of(output)
        output.name = editor.names.fresh(f"{name}_real")
        raw = ir.val(name, path.dtype, output.shape)
        ending = ir.node("Identity", [twins[output]], outputs=[raw], name=editor.names.fresh(name))
        graph.append(ending)
        graph.outputs[graph.outputs.index(output)] = raw
