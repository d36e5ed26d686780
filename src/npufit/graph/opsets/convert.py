"""Bringing a model to another opset, node by node, or naming the nodes that cannot go."""

from dataclasses import dataclass

import onnx
import onnx_ir as ir

from npufit.graph.declined import Declined
from npufit.graph.edit import Draft, Editor
from npufit.graph.lineage import origins
from npufit.graph.opsets.down import DOWN
from npufit.graph.opsets.expansions import EXPANSIONS
from npufit.graph.opsets.features import FEATURES
from npufit.graph.opsets.functions import call_schema_function
from npufit.graph.opsets.respell import RESPELL
from npufit.graph.opsets.step import Form
from npufit.graph.opsets.up import UP
from npufit.graph.queries import opset_of, schema_at
from npufit.graph.simplifying.simplify import simplify

# Rules and limits are written against this opset alone, so that each sees one spelling.
WORKING_OPSET = 19
LOWEST_OPSET = 11


@dataclass(frozen=True)
class Obstacle:
    nodes: tuple[str, ...]
    operator: str
    reason: str


def convert(model: ir.Model, opset: int) -> tuple[ir.Model, list[Obstacle]]:
    """A simplified model at `opset`; or `model` itself and what is in the way."""
    if opset_of(model) == opset:
        return model, []
    converted = model
    for stop in (max(opset, WORKING_OPSET), opset):  # the steps under 19 all start from it
        if opset_of(converted) != stop:
            converted = converted.clone()
            if obstacles := _convert(converted, stop):
                return model, obstacles
    return converted, []


def _convert(model: ir.Model, opset: int) -> list[Obstacle]:
    source = opset_of(model)
    reasons: dict[ir.Node, str] = {}
    while _expand(model, opset, reasons):
        simplify(model)
    model.opset_imports[""] = opset
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if not node.domain and node.graph is not None and node not in reasons:
            try:
                _convert_node(editor, node, source, opset)
            except Declined as declined:
                reasons[node] = str(declined)
    left = [node for node in model.graph.all_nodes() if node in reasons]
    if not left:
        simplify(model)
    return [Obstacle(origins(node), node.op_type, reasons[node]) for node in left]


def _exists(op_type: str, opset: int) -> bool:
    schema = schema_at(op_type, opset)
    return schema is not None and not schema.deprecated


def _expand(model: ir.Model, opset: int, reasons: dict[ir.Node, str]) -> bool:
    """Writes out what `opset` lacks: in our form, else in the one that ONNX defines."""
    editor, expanded = Editor(model), False
    reasons.clear()
    for node in list(model.graph.all_nodes()):
        if node.domain or node.graph is None:
            continue
        versions = range(WORKING_OPSET, opset, -1)
        forms = [FEATURES.get((node.op_type, version)) for version in versions]
        missing = not _exists(node.op_type, opset)
        try:
            expanded |= any(
                _write_out(editor.draft(node), form)
                for form in ([EXPANSIONS.get(node.op_type)] if missing else forms)
                if form
            ) or (missing and call_schema_function(model, node))
        except Declined as declined:
            reasons[node] = str(declined)
    return expanded


def _write_out(draft: Draft, form: Form) -> bool:
    try:
        if (results := form(draft)) is not None:
            draft.commit([results] if isinstance(results, ir.Value) else results)
        return results is not None
    finally:
        draft.discard()


def _convert_node(editor: Editor, node: ir.Node, source: int, opset: int) -> None:
    old, new = schema_at(node.op_type, source), schema_at(node.op_type, opset)
    if old is None:
        return  # not ONNX's, such as ATen: the profile reports it
    draft = editor.draft(node)
    steps = UP if opset > source else DOWN if opset >= WORKING_OPSET else RESPELL
    versions = range(source + 1, opset + 1) if opset > source else range(source, opset, -1)
    for version in versions:
        step = steps.get((node.op_type, version))
        if step and (result := step(draft)) is not None:
            draft.commit([result])
            return
    if new is None or new.deprecated:
        raise Declined(f"{node.op_type} has no equivalent form at that opset")
    draft.keep_node()
    _hold_to_schema(node, old, new)


def _hold_to_schema(node: ir.Node, old: onnx.defs.OpSchema, new: onnx.defs.OpSchema) -> None:
    """Most versions only add types, or attributes whose defaults keep the old meaning."""
    for name in [name for name in node.attributes if name not in new.attributes]:
        value = node.attributes[name].value
        default = old.attributes[name].default_value if name in old.attributes else None
        if default is None or not default.name or value != ir.from_proto(default).value:
            raise Declined(f"{name}={value!r} has no equivalent form at that opset")
        del node.attributes[name]
    if any(node.inputs[new.max_input :]):
        raise Declined(f"at that opset it takes {new.max_input} inputs")
    allowed = {c.type_param_str: c.allowed_type_strs for c in new.type_constraints}
    for values, formals in ((node.inputs, new.inputs), (node.outputs, new.outputs)):
        for index, value in enumerate(values):
            if value is not None and isinstance(value.type, ir.TensorType):
                formal = formals[min(index, len(formals) - 1)].type_str
                dtype = value.type.dtype.name.lower()
                if f"tensor({dtype})" not in allowed.get(formal, [formal]):
                    raise Declined(f"at that opset it does not take {dtype}")
