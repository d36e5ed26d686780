"""The model in the number types that the target computes in, with its edges unchanged."""

import onnx_ir as ir

from npufit.graph.queries import is_quantized
from npufit.graph.simplifying.dequantize import (
    moves_in_floats,
    quantizes_at_run_time,
    without_scales,
)
from npufit.importing.floats import compute_in_float32, computes_in
from npufit.precisions import PRECISIONS
from npufit.profiles.schema import Profile

_OF_INTEGERS = ("ConvInteger", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger")


def retype(model: ir.Model, profile: Profile) -> tuple[list[str], list[ir.Node]]:
    """Returns what to tell the user, and the nodes of its quantization that are gone."""
    notices, dropped, graph = [], [], model.graph
    if profile.static_shapes and is_quantized(graph):
        moves_in_floats(model)
        refuses = profile.operators.get("DequantizeLinear") in ("refused", "wrong")
        if refuses or quantizes_at_run_time(graph):
            dropped = [node for node in graph.clone() if node.op_type in _OF_INTEGERS]
            without_scales(model)
            why = f"{profile.name}'s compiler takes none" if refuses else "they must be fixed here"
            calibrates = PRECISIONS[profile.precision].needs_calibration
            new = "; the scales are new, from the samples" * calibrates
            notices.append(
                f"the model's own quantization scales are not used, as {why}. Its weights are "
                f"taken as floats{new}"
            )
    if computes_in(model, types := _unusable_floats(profile, model)):
        compute_in_float32(model, types)
        notices.append(
            "the model computes in float32 here; its inputs and outputs keep their types"
        )
    return notices, dropped


def _unusable_floats(profile: Profile, model: ir.Model) -> list[ir.DataType]:
    """No NPU has float64, nor has onnxruntime's Conv. Quantizers start from float32."""
    convolves = any(node.op_type in ("Conv", "ConvTranspose") for node in model.graph)
    types = [ir.DataType.DOUBLE] * (profile.static_shapes or convolves)
    return types + [ir.DataType.FLOAT16] * PRECISIONS[profile.precision].is_integer
