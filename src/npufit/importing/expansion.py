"""Writing out operators that ONNX lacks: ATen's, onnxruntime's, TensorFlow's and the user's."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import onnx_ir as ir

from npufit.analysis.patches.forms import as_gathers
from npufit.analysis.patches.recognise import (
    TENSORFLOW_PATCHES,
    followed,
    has_unbuilt_kernel,
    view_of,
)
from npufit.errors import NpufitError, summary
from npufit.graph.declined import Declined, need
from npufit.graph.edit import Draft, Editor
from npufit.graph.lineage import origins
from npufit.graph.opsets.convert import WORKING_OPSET, convert
from npufit.graph.queries import given, is_foreign, operator_of, opset_of, schema_at
from npufit.graph.simplifying.simplify import simplify
from npufit.importing.aten import expand_aten
from npufit.importing.microsoft import expand_fused, is_fused

Expansion = Callable[..., Any]
# Whether a node is to be written out.
Known = Callable[[ir.Node], bool]
_registered: dict[str, Expansion] = {}


def register_expansion(operator: str, expansion: Expansion) -> None:
    """Says what an operator of your own computes, for all later calls in this process.

    `operator` is "domain.Name", or "aten.name" for an ATen node. `expansion(op, *inputs,
    **attributes)` returns its outputs, made with `op("Mul", x, 0.5)` from opset 19's operators.
    """
    if not isinstance(operator, str) or not callable(expansion):
        raise NpufitError("register_expansion takes an operator's name and a function.")
    _registered[operator] = expansion


def name_for_expansion(node: ir.Node) -> str:
    if node.op_type == "ATen" and "operator" in node.attributes:
        return f"aten.{node.attributes['operator'].value}".replace("aten::", "")
    return operator_of(node)


def is_known(node: ir.Node) -> bool:
    name = name_for_expansion(node)
    known = name in _registered or name == TENSORFLOW_PATCHES or node.op_type == "ATen"
    return known and is_foreign(node)


def is_known_or_fused(node: ir.Node) -> bool:
    """For a compiler. onnxruntime runs its own fused operators as they are."""
    return is_known(node) or is_fused(node)


def has_expansions(model: ir.Model, known: Known = is_known) -> bool:
    bodies = (node for function in model.functions.values() for node in function)
    return any(map(known, (*model.graph.all_nodes(), *bodies)))


def with_shapes(model: ir.Model, known: Known) -> ir.Model:
    """A simplified copy, with the shapes behind each foreign node inferred from its expansion."""
    model = model.clone()
    at_working_opset = Editor(
        ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": WORKING_OPSET}), ir_version=10)
    )
    at_working_opset.names = Editor(model).names

    def infer(node: ir.Node) -> None:
        if known(node):
            draft = at_working_opset.draft(node)
            for output, result in zip(given(node.outputs), _expanded(draft), strict=True):
                output.type, output.shape = result.type or output.type, result.shape or output.shape
            draft.discard()

    simplify(model, infer)
    return model


def expand(model: ir.Model, known: Known) -> ir.Model:
    """`model` is from `with_shapes`. The result is a copy at the working opset."""
    converted, obstacles = convert(model.clone(), WORKING_OPSET)
    for obstacle in obstacles[:1]:
        raise NpufitError(
            f"the model's own operators are written out at opset {WORKING_OPSET}, and at "
            f"{', '.join(obstacle.nodes)} {obstacle.reason}. Export it at that opset."
        )
    editor = Editor(converted)
    for node in [n for n in converted.graph.all_nodes() if known(n)]:
        draft = editor.draft(node)
        draft.commit(_expanded(draft))
    simplify(converted)
    used = {"", *(node.domain for node in converted.graph.all_nodes())}
    for domain in converted.opset_imports.keys() - used:
        del converted.opset_imports[domain]
    return converted


def _expanded(new: Draft) -> Sequence[ir.Value]:
    node, name = new.node, name_for_expansion(new.node)
    try:
        if name in _registered:
            attributes = {key: attr.value for key, attr in node.attributes.items()}
            for key in ("operator", "overload_name") if node.op_type == "ATen" else ():
                attributes.pop(key, None)
            results = _registered[name](new.op, *node.inputs, **attributes)
        elif name == TENSORFLOW_PATCHES:
            results = as_gathers(new, view_of(node))
        elif is_fused(node):
            results = expand_fused(new)
        else:
            results = expand_aten(new, name.removeprefix("aten."))
        results = [results] if isinstance(results, ir.Value) else list(results)
        need(len(results) == len(given(node.outputs)), "its expansion gives other outputs")
        for made in new.nodes:
            schema = schema_at(made.op_type, WORKING_OPSET)
            need(schema, f"ONNX has no operator {made.op_type}")
            fitting = schema and schema.min_input <= len(made.inputs) <= schema.max_input
            need(fitting, f"{made.op_type} does not take {len(made.inputs)} inputs")
    except Exception as error:  # the user's function can raise anything
        if name not in _registered and not isinstance(error, Declined):
            raise
        fix = f"Export the model again, or define it with npufit.register_expansion({name!r}, f)."
        raise NpufitError(
            f"node {origins(node)[0]!r} ({name}) cannot be written in ONNX: {summary(error)}. "
            + ("Correct its expansion." if name in _registered else fix)
        ) from error
    return results


def drop_unbuilt_kernels(model: ir.Model) -> ir.Model:
    """A simplified model whose patches need no identity kernel, which can take gigabytes."""
    if not any(map(has_unbuilt_kernel, model.graph)):
        return model
    converted = convert(model.clone(), max(opset_of(model), 11))[0]
    editor = Editor(converted)
    for node in [n for n in converted.graph if has_unbuilt_kernel(n)]:
        with suppress(Declined):
            draft, (value, view) = editor.draft(node), [*followed(node)][-1]
            draft.replace({value: as_gathers(draft, view)})
    return converted
