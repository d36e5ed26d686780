"""--mean and --std for a model that takes its picture as integers."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from npufit.errors import NpufitError
from npufit.graph.queries import is_one_number, spec_of
from npufit.graph.simplifying.dequantize import reals_of
from npufit.tensors.camera import Camera

# 1/128 often stands for 1/127.5, which moves the last pixel by one step.
_MOST_STEPS = 1.01


def for_integer_input(camera: Camera, graph: ir.Graph) -> Camera:
    """A quantized model's first scale mostly is the training's normalisation. A user who gives
    that normalisation then means the pixels themselves."""
    (value,) = (value for value in graph.inputs if value.name == camera.input)
    dtype = np.dtype(spec_of(value).dtype)
    if dtype.kind not in "iu" or dtype.itemsize > 1:
        return camera
    pixels, lowest = np.arange(256)[:, None], np.iinfo(dtype).min
    wanted, channels = (pixels - camera.mean) / camera.std, len(camera.mean)
    if (wanted == pixels + lowest).all() or camera.scale == "stored":
        return camera
    for node in value.consumers():
        if node.op_type == "DequantizeLinear" and is_one_number(node.inputs[1]):
            reals = reals_of(pixels + lowest, node)
            if np.abs(reals - wanted).max() <= _MOST_STEPS * (reals[1] - reals[0]).item():
                mean, std = (-float(lowest),) * channels, (1.0,) * channels
                return replace(camera, mean=mean, std=std, for_unit_pixels=False)
    if (wanted == np.rint(wanted)).all():
        return camera
    raise NpufitError(
        f"{camera.input!r} takes {dtype}, which cannot hold (pixel - mean) / std. If the model "
        f"takes the pixels themselves, give --mean {-lowest} --std 1. Else give arrays as --inputs."
    )
