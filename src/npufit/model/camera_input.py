"""The picture input as a compiler's own normalisation gives it: NCHW, in the frame's order."""

import numpy as np
import onnx_ir as ir

from npufit.model.edit import Editor
from npufit.model.graph import attribute, constant, name_of, sole_consumer
from npufit.tensors.camera import Camera


def for_camera(model: ir.Model, camera: Camera) -> ir.Model:
    model = model.clone()
    (picture,) = (value for value in model.graph.inputs if name_of(value) == camera.input)
    swapped = camera.compiled_order != camera.channel_order
    reader, uses = sole_consumer(picture), list(picture.uses())
    if not uses:
        return model
    draft, result = Editor(model).draft(model.graph[0]), picture
    picture.shape = ir.Shape([camera.shape[0], 3, *camera.size])
    is_conv = reader and reader.op_type == "Conv" and attribute(reader, "group", 1) == 1
    weights = constant(reader.inputs[1]) if reader and is_conv and camera.channels_first else None
    if swapped and reader and weights is not None:
        reader.replace_input_with(1, draft.constant(weights[:, ::-1].copy()))
    elif swapped:
        result = draft.op("Conv", result, np.eye(3, dtype=np.float32)[::-1, :, None, None].copy())
    if not camera.channels_first:
        result = draft.op("Transpose", result, perm=[0, 2, 3, 1])
    for node, place in uses:
        node.replace_input_with(place, result)
    draft.keep_node()
    return model
