"""What a window needs of an Ascend core's L1 buffer. docs/ascend.md gives the model's basis."""

import math
from contextlib import suppress
from functools import partial

import onnx_ir as ir

from npufit.analysis.patches.recognise import TENSORFLOW_PATCHES, view_of
from npufit.graph.declined import Declined
from npufit.graph.queries import attribute, input_at, operator_of, static_shape
from npufit.profiles.measure import Measure

# In NC1HWC0, even one channel fills a block of 16 halves, and a second buffer loads meanwhile.
_BYTES_A_PIXEL = 16 * 2 * 2
# The cube unit computes this many output pixels at once.
_PIXELS_A_STEP = 16
_L1 = "the number of bytes that it needs of the L1 buffer"


def patch_bytes(node: ir.Node, *, capped: bool) -> int | None:
    """Of TensorFlow's operator, or of the one that an identity Conv stands for."""
    with suppress(Declined):
        view = view_of(node)
        if operator_of(node) == TENSORFLOW_PATCHES:
            height, width = (static_shape(view.source) or ())[1:3]
            kernel, stride, rate = (attribute(node, n)[1] for n in ("ksizes", "strides", "rates"))
            columns = view.shape[2]
        elif len(view.shape) == 4:
            height, width = (static_shape(view.source) or ())[2:]
            kernel, columns = (static_shape(node.inputs[1]) or ())[2], view.shape[3]
            stride, rate = (attribute(node, name, [1])[0] for name in ("strides", "dilations"))
        else:
            return None
        steps = _PIXELS_A_STEP // math.gcd(columns, _PIXELS_A_STEP) - 1
        rows = min(height, steps * stride + 1 + ((kernel - 1) * rate + 1) // 2)
        if capped:
            rows = min(rows, ((_PIXELS_A_STEP - 1) * stride // width + 1) * stride + 1)
        return int(rows * width * _BYTES_A_PIXEL)
    return None


def conv_bytes(node: ir.Node) -> int | None:
    """The least that any tiling needs: the input under one step's output pixels."""
    image, weights = static_shape(input_at(node, 0)), static_shape(input_at(node, 1))
    if not image or not weights or len(image) != 4:
        return None
    rates, stride = attribute(node, "dilations", [1, 1]), attribute(node, "strides", [1, 1])[1]
    rows, columns = ((size - 1) * rate + 1 for size, rate in zip(weights[2:], rates, strict=True))
    columns += (_PIXELS_A_STEP - 1) * stride
    return int(min(rows, image[2]) * min(columns, image[3]) * _BYTES_A_PIXEL)


def as_patches(node: ir.Node, *, capped: bool) -> str | None:
    if (needed := patch_bytes(node, capped=capped)) is None:
        return None
    return f"the ExtractImagePatches that this identity Conv stands for needs {needed:,}"


def _patches_l1(code: str, *, capped: bool) -> Measure:
    return Measure(code, _L1, partial(patch_bytes, capped=capped))


def _conv_l1(code: str, *, capped: bool) -> Measure:
    advice = "use a smaller kernel or dilation"
    return Measure(code, _L1, conv_bytes, advice, partial(as_patches, capped=capped))


MEASURES = {
    "patches_l1": _patches_l1("NF146", capped=True),
    "patches_l1_2020": _patches_l1("NF147", capped=False),
    "conv_l1": _conv_l1("NF148", capped=True),
    "conv_l1_2020": _conv_l1("NF149", capped=False),
}
