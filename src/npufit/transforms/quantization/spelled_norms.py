"""A LayerNormalization that an exporter has spelled out, as one node again."""

import numpy as np
import onnx_ir as ir

from npufit.analysis.floors import squared
from npufit.graph.edit import Editor
from npufit.graph.queries import (
    attribute,
    constant,
    given,
    input_at,
    is_one_number,
    made_by,
    read_by,
    static_shape,
)


def join_layer_norms(model: ir.Model) -> None:
    """Compilers join them too, so nothing inside them is rounded."""
    editor = Editor(model)
    for division in [node for node in model.graph if node.op_type == "Div"]:
        if not (found := _normalised(division)) or not (shape := static_shape(found[0])):
            continue
        last, constants = (
            division,
            [np.ones(shape[-1], np.float32), np.zeros(shape[-1], np.float32)],
        )
        for place, operator in enumerate(("Mul", "Add")):
            after = read_by(last.outputs[0], operator)
            rows = [own for own in map(constant, after.inputs if after else ()) if own is not None]
            if after and rows and rows[0].shape == shape[-1:]:
                last, constants[place] = after, rows[0]
        draft = editor.draft(last)
        draft.commit(
            [draft.op("LayerNormalization", found[0], *constants, axis=-1, epsilon=found[1])]
        )


def _normalised(division: ir.Node) -> tuple[ir.Value, float] | None:
    """The x and the e of (x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + e)."""
    centring, root = made_by(division.inputs[0], "Sub"), made_by(division.inputs[1], "Sqrt")
    floor = made_by(root.inputs[0], "Add") if root else None
    if not (centring and floor and is_one_number(floor.inputs[1])):
        return None
    (x, mean), centred = given(centring.inputs), centring.outputs[0]
    square = _averaged(floor.inputs[0])
    whole = square and squared(square) is centred and _averaged(mean) is x
    epsilon = np.asarray(constant(floor.inputs[1])).item()
    return (x, epsilon) if whole and x.dtype == ir.DataType.FLOAT else None


def _averaged(value: ir.Value | None) -> ir.Value | None:
    """The tensor of whose rows it has the means."""
    node = made_by(value, "ReduceMean")
    if (
        not node
        or not attribute(node, "keepdims", 1)
        or (axes := constant(input_at(node, 1))) is None
    ):
        return None
    data = given(node.inputs)[0]
    return data if axes.tolist() in ([-1], [len(data.shape or ()) - 1]) else None
