"""Function calls replaced with their bodies, under the caller's lineage."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from npufit.graph.lineage import make_names_unique, origins, set_origins
from npufit.graph.queries import given, name_of, subgraphs


def inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    makers = {
        name_of(value): origins(node)
        for node in model.graph.all_nodes()
        for value in given(node.outputs)
    }
    old_nodes = set(model.graph.all_nodes())
    domains = {function.domain for function in model.functions.values()}
    for function in model.functions.values():
        # ONNX requires a function's operators to mean the same at the model's opsets.
        shared = function.opset_imports.keys() & model.opset_imports.keys()
        function.opset_imports.update({domain: model.opset_imports[domain] for domain in shared})
    InlinePass()(model)
    _hand_down(model.graph, old_nodes, makers, ())
    make_names_unique(model)
    for domain in domains - {"", *(node.domain for node in model.graph.all_nodes())}:
        model.opset_imports.pop(domain, None)


def _hand_down(
    graph: ir.Graph,
    old_nodes: set[ir.Node],
    makers: dict[str, tuple[str, ...]],
    inherited: tuple[str, ...],
) -> None:
    """A body ends in its call's outputs, so going backwards each new node meets its call first."""
    for node in reversed(graph):
        if node not in old_nodes:
            names = map(name_of, node.outputs)
            inherited = next((makers[name] for name in names if name in makers), inherited)
            set_origins(node, inherited)
            node.name = f"{inherited[0]}_{node.op_type}" if inherited else node.name
        for inner in subgraphs(node):
            _hand_down(inner, old_nodes, makers, origins(node))
