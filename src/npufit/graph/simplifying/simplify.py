"""The clean-up that every model gets: shapes, constants, and nodes that do nothing."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from npufit.graph.edit import Draft, Editor
from npufit.graph.lineage import Names, origins
from npufit.graph.queries import (
    RECURRENT,
    attribute,
    constant,
    given,
    input_at,
    is_constant,
    is_empty,
    made_by,
    name_of,
    operator_of,
    opset_of,
    set_attribute,
    static_shape,
    subgraphs,
)
from npufit.graph.shapes import infer
from npufit.graph.simplifying.fold import Folder
from npufit.graph.simplifying.inline import inline_functions
from npufit.graph.simplifying.loops import Unroller
from npufit.graph.simplifying.offsets import fixed_range, fixed_slice
from npufit.graph.simplifying.sequences import without_sequence
from npufit.graph.size_limits import require_bounded
from npufit.tensors.spec import Array

Visit = Callable[[ir.Node], None]


def simplify(
    model: ir.Model, visit: Visit | None = None, *, fixed_sizes: bool = False
) -> list[str]:
    """One pass in graph order is enough, as each node is inferred after its inputs are folded.

    `visit` sees each node at that point. With `fixed_sizes`, a Slice at a run-time offset is
    taken to stay within its tensor. Returns those.
    """
    inline_functions(model)
    drop_unused(model)
    for value in model.graph.inputs:
        require_bounded(value)
    walk = _Pass(model, visit, fixed_sizes)
    walk.over(model.graph)
    drop_unused(model)
    return list(dict.fromkeys(walk.fixed_slices))


def drop_unused(model: ir.Model) -> None:
    RemoveUnusedNodesPass()(model)
    # The pass blanks an unused output before a used one, as an LSTM's; compilers need its name.
    blank = [value for node in model.graph for value in node.outputs if not value.name]
    names = Names.of(model) if blank else Names()
    for value in blank:
        if (node := value.producer()) and node.op_type in RECURRENT:
            value.name = names.fresh(f"{node.name}_unused")
            infer(node, model.opset_imports)


class _Pass:
    def __init__(self, model: ir.Model, visit: Visit | None, fixed_sizes: bool) -> None:
        self._editor, self._folder = Editor(model), Folder(opset_of(model))
        self._unroller, self._visit, self._fixed_sizes = Unroller(self._editor), visit, fixed_sizes
        self.fixed_slices: list[str] = []

    def over(self, graph: ir.Graph) -> None:
        editor = self._editor
        for node in graph:
            if node.op_type == "If" and _take_branch(editor.draft(node)):
                continue
            for inner in subgraphs(node):
                self.over(inner)
            if self._unroller.unroll(node) or self._in_fixed_sizes(editor.draft(node)):
                continue
            if node.op_type == "Concat":
                _drop_empty_pieces(editor, node)
            if operator_of(node) == "Resize":
                _respell_tensorflows_nearest(node)
            if operator_of(node) == "Einsum":  # with spaces, a compiler does not know the equation
                set_attribute(node, "equation", attribute(node, "equation", "").replace(" ", ""))
            infer(node, editor.model.opset_imports)
            if self._visit:
                self._visit(node)
            for value in node.outputs:
                require_bounded(value)
            if node.domain or (node.op_type == "Identity" and _must_stay(node)):
                continue
            draft = editor.draft(node)
            if (results := _plainer(draft, self._folder)) is not None:
                draft.commit(results)

    def _in_fixed_sizes(self, draft: Draft) -> bool:
        """Replaces a node whose result has a fixed size that ONNX cannot infer."""
        node = draft.node
        if operator_of(node) == "Range":
            _make_scalars(self._editor.draft(node))
            result = fixed_range(draft)
        elif operator_of(node) == "Slice" and self._fixed_sizes:
            result = fixed_slice(draft)
            self.fixed_slices += origins(node) if result else ()
        else:
            result = without_sequence(draft)
        if result:
            draft.follow_with([result])
        return result is not None


def _make_scalars(draft: Draft) -> None:
    """Engines take a vector of one value for Range's scalars; shape inference does not."""
    for index, value in enumerate(draft.node.inputs):
        if (array := constant(value)) is not None and array.shape == (1,):
            draft.node.replace_input_with(index, draft.constant(array[0]))
    draft.keep_node()


def _drop_empty_pieces(editor: Editor, concat: ir.Node) -> None:
    """Compilers fail on an empty tensor, such as the part that a RotaryEmbedding leaves alone."""
    pieces = given(concat.inputs)
    kept = [value for value in pieces if not is_empty(value)]
    if not kept or kept == pieces:
        return
    concat.resize_inputs(len(kept))
    for index, piece in enumerate(kept):
        concat.replace_input_with(index, piece)
    for split in {made_by(value, "Split") for value in pieces if value not in kept}:
        used = [value for value in split.outputs if not is_empty(value)] if split else []
        if split and len(used) == 1:
            editor.draft(split).replace({used[0]: given(split.inputs)[0]})


def _respell_tensorflows_nearest(resize: ir.Node) -> None:
    """tf2onnx writes a mode that ONNX dropped at opset 13. floor(x) is x - 0.5, rounded half up."""
    names = ("mode", "coordinate_transformation_mode", "nearest_mode")
    mode, *rest = (attribute(resize, name, "nearest") for name in names)
    if (mode, *rest) == ("nearest", "tf_half_pixel_for_nn", "floor"):
        set_attribute(resize, "coordinate_transformation_mode", "half_pixel")
        set_attribute(resize, "nearest_mode", "round_prefer_ceil")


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
    for known in (_product_with_zero, _lookup_in_one_value):
        if (array := known(node)) is not None:
            return [draft.constant(array)]
    arrays = folder.fold(node)
    return None if arrays is None else [draft.constant(array) for array in arrays]


def _product_with_zero(node: ir.Node) -> Array | None:
    """`rate * 0` keeps an unused input in an export. A compiler that drops it then miscounts."""
    shape = static_shape(node.outputs[0])
    if node.op_type != "Mul" or shape is None or math.prod(shape) != 1:
        return None
    zeros = [array for array in map(constant, node.inputs) if array is not None and not array.any()]
    return np.zeros(shape, zeros[0].dtype) if zeros else None


def _lookup_in_one_value(node: ir.Node) -> Array | None:
    """As in a text model's token types, which are all zero."""
    if node.op_type not in ("Gather", "GatherElements"):
        return None
    table, shape = constant(node.inputs[0]), static_shape(node.outputs[0])
    if table is None or shape is None or table.dtype.kind != "i" or not table.size:
        return None
    return np.full(shape, table.flat[0]) if (table == table.flat[0]).all() else None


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


def _take_branch(draft: Draft) -> bool:
    """Replaces an If whose condition is known."""
    node = draft.node
    if (condition := constant(node.inputs[0])) is None:
        return False
    branch: ir.Graph = attribute(node, "then_branch" if condition.item() else "else_branch")
    results, body = list(branch.outputs), list(branch)
    branch.outputs.clear()
    assert node.graph is not None
    for value in list(branch.initializers.values()):
        node.graph.initializers.add(branch.initializers.pop(name_of(value)))
    branch.remove(body)
    draft.nodes += body
    draft.follow_with(results)
    return True
