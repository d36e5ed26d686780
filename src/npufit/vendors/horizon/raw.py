"""Taking the last Dequantize nodes out of the `.bin`, and alike out of the quantized model."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from npufit.backends.worker import WorkerError
from npufit.graph.edit import remove_if_dead
from npufit.graph.moves import replay
from npufit.graph.queries import attribute, constant, given, name_of, opset_of, static_shape
from npufit.tensors.spec import Array

_DEQUANTIZE = "HzDequantize"


class StaysInFloats(WorkerError):
    """`name` is of a node in the quantized model."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(reason, "StaysInFloats")
        self.name = name


@dataclass(frozen=True)
class Ending:
    # What hb_model_modifier must remove for this output, the last node first.
    nodes: list[str]
    # One for each value of the output.
    scales: Array


def end_in_integers(quantized: ir.Model) -> list[Ending | None]:
    """Changes the model. None stands for an output that is no float."""
    floats = [output.dtype == ir.DataType.FLOAT for output in quantized.graph.outputs]
    return [_end(quantized, place) if is_float else None for place, is_float in enumerate(floats)]


def _end(model: ir.Model, place: int) -> Ending:
    output = model.graph.outputs[place]
    moves: list[ir.Node] = []
    node = output.producer()
    while node is not None and node.op_type in ("Reshape", "Transpose"):
        moves.insert(0, node)
        node = given(node.inputs)[0].producer()
    assert node is not None  # `fit_boundary` leaves no output that only repeats an input
    if node.op_type != _DEQUANTIZE:
        raise StaysInFloats(name_of(node), f"a {node.op_type} in floats on the CPU comes last")
    integers, scale = given(node.inputs)[0], constant(node.inputs[1])
    shape = static_shape(integers) or static_shape(node.outputs[0])
    if shape is None or scale is None or integers.dtype is None:
        raise StaysInFloats(name_of(node), "the quantized model does not state its scales")
    along = [-1 if axis == attribute(node, "axis", 1) else 1 for axis in range(len(shape))]
    spread = np.broadcast_to(scale.reshape(along if scale.size > 1 else ()), shape)
    scales = replay(moves, {node.outputs[0]: spread}, opset_of(model))[output]
    value = integers
    for move in moves:
        twin = ir.node(move.op_type, [value, *move.inputs[1:]], dict(move.attributes))
        model.graph.append(twin)
        value = twin.outputs[0]
    ending = ir.node(
        "Identity", [value], outputs=[ir.val(f"raw{place}", integers.dtype, scales.shape)]
    )
    model.graph.append(ending)
    model.graph.outputs[place] = ending.outputs[0]
    # In the .bin, a Transpose here is part of the BPU's own output layout.
    removed = [name_of(last) for last in (*reversed(moves), node) if last.op_type != "Transpose"]
    remove_if_dead((moves or [node])[-1])
    return Ending(removed, scales)
