"""The clean-up that every model gets: shapes, constants, and nodes that do nothing."""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from npufit.model.bounds import require_bounded
from npufit.model.edit import Draft, Editor
from npufit.model.fold import Folder
from npufit.model.graph import (
    attribute,
    constant,
    given,
    input_at,
    is_constant,
    is_empty,
    made_by,
    name_of,
    opset_of,
    set_attribute,
    subgraphs,
)
from npufit.model.inline import inline_functions
from npufit.model.lineage import Names, origins, set_origins
from npufit.model.shapes import infer

Visit = Callable[[ir.Node], None]
_RECURRENT = ("GRU", "LSTM", "RNN")


def simplify(model: ir.Model, visit: Visit | None = None) -> None:
    """One pass in graph order is enough, as each node is inferred after its inputs are folded.

    `visit` sees each node at that point.
    """
    inline_functions(model)
    drop_unused(model)
    for value in model.graph.inputs:
        require_bounded(value)
    _simplify_graph(model.graph, Editor(model), Folder(opset_of(model)), visit)
    drop_unused(model)


def drop_unused(model: ir.Model) -> None:
    RemoveUnusedNodesPass()(model)
    # The pass blanks an unused output before a used one, as an LSTM's; compilers need its name.
    blank = [value for node in model.graph for value in node.outputs if not value.name]
    names = Names.of(model) if blank else Names()
    for value in blank:
        if (node := value.producer()) and node.op_type in _RECURRENT:
            value.name = names.fresh(f"{node.name}_unused")
            infer(node, model.opset_imports)


def _simplify_graph(graph: ir.Graph, editor: Editor, folder: Folder, visit: Visit | None) -> None:
    for node in graph:
        if node.op_type == "If" and _take_branch(node, editor.names):
            continue
        for inner in subgraphs(node):
            _simplify_graph(inner, editor, folder, visit)
        if node.op_type == "Range":
            _make_scalars(editor.draft(node))
        if node.op_type == "Concat":
            _drop_empty_pieces(editor, node)
        infer(node, editor.model.opset_imports)
        if visit:
            visit(node)
        for value in node.outputs:
            require_bounded(value)
        if node.domain or (node.op_type == "Identity" and _must_stay(node)):
            continue
        draft = editor.draft(node)
        if (results := _plainer(draft, folder)) is not None:
            draft.commit(results)


def _make_scalars(draft: Draft) -> None:
    """Engines take a vector of one value for Range's scalars; shape inference does not."""
    for index, value in enumerate(draft.node.inputs):
        if (array := constant(value)) is not None and array.shape == (1,):
            draft.node.replace_input_with(index, draft.constant(array[0]))
    draft.keep_node()


def _drop_empty_pieces(editor: Editor, concat: ir.Node) -> None:
    """Compilers fail on an empty tensor, such as the part that a RotaryEmbedding leaves alone."""
    pieces = given(concat.inputs)
    kept = [each for each in pieces if not is_empty(each)]
    if not kept or kept == pieces:
        return
    concat.resize_inputs(len(kept))
    for index, piece in enumerate(kept):
        concat.replace_input_with(index, piece)
    for split in {made_by(each, "Split") for each in pieces if each not in kept}:
        used = [each for each in split.outputs if not is_empty(each)] if split else []
        if split and len(used) == 1:
            editor.draft(split).replace({used[0]: given(split.inputs)[0]})


def _must_stay(identity: ir.Node) -> bool:
    return identity.outputs[0].is_graph_output() and not _can_take_over(identity)


def _can_take_over(node: ir.Node) -> bool:
    """Whether the tensor that a do-nothing node reads can itself become the graph's output."""
    source = given(node.inputs)[0]
    producer = source.producer()
    return producer is not None and producer.graph is node.graph and not source.is_graph_output()


def _plainer(draft: Draft, folder: Folder) -> list[ir.Value] | None:
    node = draft.node
    if node.op_type == "Constant":
        if "sparse_value" in node.attributes:
            return None
        tensor = ir.convenience.get_const_tensor(node.outputs[0])
        return None if tensor is None else [draft.constant(tensor)]
    if _does_nothing(node):
        source = given(node.inputs)[0]
        if node.outputs[0].is_graph_output() and _can_take_over(node):
            _take_over(node.outputs[0], source)
            return None
        return [source]
    if node.op_type == "CastLike" and (dtype := given(node.inputs)[1].dtype) is not None:
        node.op_type = "Cast"
        node.resize_inputs(1)
        set_attribute(node, "to", int(dtype))
        return _plainer(draft, folder)
    arrays = folder.fold(node)
    return None if arrays is None else [draft.constant(array) for array in arrays]


def _take_over(output: ir.Value, source: ir.Value) -> None:
    source.name, output.name = output.name, source.name
    source.shape = output.shape
    output.replace_all_uses_with(source, replace_graph_outputs=True)


def _does_nothing(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return bool(given(node.inputs)[0].dtype == attribute(node, "to"))
    if node.op_type == "Dropout":
        mode = input_at(node, 2)
        return len(given(node.outputs)) == 1 and (
            mode is None or (is_constant(mode) and not constant(mode))
        )
    return node.op_type == "Identity" or (node.op_type == "Concat" and len(node.inputs) == 1)


def _take_branch(node: ir.Node, names: Names) -> bool:
    """Replaces an If whose condition is known. The branch follows it, so the pass meets it next."""
    graph = node.graph
    condition = constant(node.inputs[0])
    if condition is None or graph is None:
        return False
    branch: ir.Graph = attribute(node, "then_branch" if condition.item() else "else_branch")
    results, body = list(branch.outputs), list(branch)
    branch.outputs.clear()
    for value in list(branch.initializers.values()):
        graph.initializers.add(branch.initializers.pop(name_of(value)))
    branch.remove(body)
    # The pass skips nodes that a draft puts before it, so these go in by hand.
    links = []
    for output, result in zip(node.outputs, results, strict=True):
        link = ir.Node("", "Identity", [result], name=names.fresh(f"{node.name}_result"))
        set_origins(link, origins(node))
        link.outputs[0].type, link.outputs[0].shape = output.type, output.shape
        link.outputs[0].name, output.name = output.name, None
        output.replace_all_uses_with(link.outputs[0], replace_graph_outputs=True)
        links.append(link)
    graph.insert_after(node, [*body, *links])
    for unused in subgraphs(node):
        for inner in unused.all_nodes():
            inner.resize_inputs(0)
    graph.remove(node, safe=True)
    return True
