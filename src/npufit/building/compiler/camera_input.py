"""A model whose picture input is a camera's frame."""

import numpy as np
import onnx_ir as ir

from npufit.graph.edit import Draft, Editor
from npufit.graph.queries import attribute, constant, name_of, sole_consumer
from npufit.tensors.camera import Camera


def for_camera(model: ir.Model, camera: Camera) -> ir.Model:
    """The input as a compiler's own normalisation gives it: NCHW, in the frame's order."""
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


def from_frames(model: ir.Model, camera: Camera) -> ir.Model:
    """The model takes the frame itself, and computes what `camera.from_frame` does."""
    model = model.clone()
    (picture,) = (value for value in model.graph.inputs if name_of(value) == camera.input)
    uses, draft = list(picture.uses()), Editor(model).draft(model.graph[0])
    picture.type = ir.TensorType(ir.DataType.UINT8)
    picture.shape = ir.Shape(camera.frame.static_shape or ())
    pixels, order = draft.op("Cast", picture, to=ir.DataType.FLOAT), camera.compiled_order
    if camera.takes_nv12:
        pixels, order = _rgb_of_nv12(draft, pixels, camera), "rgb"
    if order != camera.channel_order:
        pixels = draft.op("Gather", pixels, np.array([2, 1, 0]), axis=3)
    centred = draft.op("Sub", pixels, np.array(camera.mean, np.float32))
    result = draft.op("Div", centred, np.array(camera.std, np.float32))
    if camera.channels_first:
        result = draft.op("Transpose", result, perm=[0, 3, 1, 2])
    for node, place in uses:
        node.replace_input_with(place, result)
    draft.keep_node()
    return model


def _rgb_of_nv12(draft: Draft, frame: ir.Value, camera: Camera) -> ir.Value:
    batch, (height, width) = camera.shape[0], camera.size
    luma = draft.op("Slice", frame, [0], [height], [1])
    chroma = draft.op("Slice", frame, [height], [height * 3 // 2], [1])
    # Each U and V serves a square of four pixels.
    squares = draft.op("Reshape", chroma, [batch, height // 2, 1, width // 2, 1, 2])
    spread = draft.op("Expand", squares, [batch, height // 2, 2, width // 2, 2, 2])
    planes = [draft.op("Reshape", plane, [batch, height, width, -1]) for plane in (luma, spread)]
    matrix, black = camera.to_yuv
    yuv = draft.op("Sub", draft.op("Concat", *planes, axis=3), black)
    rgb = draft.op("MatMul", yuv, np.linalg.inv(matrix).T.astype(np.float32))
    return draft.op("Clip", rgb, np.array(0, np.float32), np.array(255, np.float32))
