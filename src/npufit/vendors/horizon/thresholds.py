"""npufit's ranges as hb_mapper's own calibration nodes.

hb_mapper writes such nodes into its `*_calibrated_model.onnx`. It keeps those that a float model
already has, and calibrates the other tensors as usual.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from npufit.graph.given_ranges import given_ranges, layer_edges
from npufit.graph.queries import attribute, given, made_by, name_of
from npufit.transforms.quantization.layers import float_inputs

_DOMAIN, _CALIBRATION = "horizon", "HzCalibration"
# As in the nodes that it writes for a tensor with one threshold.
_SETTINGS: dict[str, Any] = {"constant": 1, "switch": "ON", "quant_attrs": 69905}


def with_thresholds(model: ir.Model, settings: Mapping[str, Mapping[str, str]]) -> ir.Model:
    """A copy. `settings` are those of its nodes, which say how each one reads its inputs."""
    model, ranges = model.clone(), given_ranges(model.graph)
    edges = layer_edges(model.graph)
    # In int16, a sum is no longer one layer with the Conv before it.
    inner_terms = [
        (value, node)
        for node in model.graph
        if node.op_type == "Add" and settings.get(name_of(node), {}).get("InputType") == "int16"
        for value in float_inputs(node)
        if len(float_inputs(node)) == 2 and value not in edges and name_of(value) in ranges
    ]
    for value, edge in edges.items():
        wide, narrow = list[tuple[ir.Node, int]](), list[tuple[ir.Node, int]]()
        # A Conv with an Add that is not in int16 itself falls apart if its result is.
        stays_narrow = edge.rounded and _is_narrow_sum(value, settings)
        for use in value.uses():
            own = settings.get(name_of(use.node), {})
            if own.get("ON") != "CPU":
                is_wide = not edge.rounded or own.get("InputType") == "int16"
                is_wide = (is_wide and not stays_narrow) or _splits_for_int16(use.node, settings)
                (wide if is_wide else narrow).append(use)
        widened = _calibrate(value, wide, "int16", (edge.low, edge.high))
        _calibrate(widened, narrow, "uint8" if edge.unsigned else "int8", ranges[name_of(value)])
    for value, add in inner_terms:
        _calibrate(
            value, [use for use in value.uses() if use.node is add], "int16", ranges[name_of(value)]
        )
    return model


def _splits_for_int16(node: ir.Node, settings: Mapping[str, Mapping[str, str]]) -> bool:
    """The compiler stops if it has to widen the results of a Split itself."""
    types = (settings.get(name_of(reader), {}).get("InputType") for reader in node.successors())
    return node.op_type == "Split" and "int16" in types


def _is_narrow_sum(value: ir.Value, settings: Mapping[str, Mapping[str, str]]) -> bool:
    bound = made_by(value, "Clip", "Relu")
    add = made_by(given(bound.inputs)[0] if bound else value, "Add")
    return bool(add and len(float_inputs(add)) == 2 and name_of(add) not in settings)


def _calibrate(
    value: ir.Value, uses: Sequence[tuple[ir.Node, int]], qtype: str, ends: Sequence[float]
) -> ir.Value:
    """Returns what they read now."""
    if not uses or not any(ends):
        return value
    graph = uses[0][0].graph
    assert graph is not None
    result = ir.Value(name=f"{value.name}_as_{qtype}", type=value.type, shape=value.shape)
    attributes: dict[str, Any] = _SETTINGS | {"thresholds": [max(map(abs, ends))], "qtype": qtype}
    node = ir.node(
        _CALIBRATION, [value], attributes, domain=_DOMAIN, outputs=[result], name=result.name
    )
    if maker := value.producer():
        graph.insert_after(maker, node)
    else:
        graph.insert_before(graph[0], node)
    for reader, place in uses:
        reader.replace_input_with(place, result)
    graph.opset_imports[_DOMAIN] = 1
    return result


def ranges_in(calibrated: Path) -> dict[str, list[float] | None]:
    """None: the tensor has 16 bits."""
    ranges = dict[str, list[float] | None]()
    for node in (node for node in ir.load(calibrated).graph if node.op_type == _CALIBRATION):
        end, is_int8 = max(attribute(node, "thresholds", [0])), "int8" in attribute(node, "qtype")
        ranges[name_of(given(node.inputs)[0])] = [-end, end] if is_int8 else None
    return ranges
