"""Steps that take a node back under the opset, past 19, at which its operator changed."""

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import Declined, need, need_constant, need_shape
from npufit.graph.edit import Draft
from npufit.graph.opsets.step import Step, drop
from npufit.graph.queries import attribute, given, input_at, set_attribute, set_input
from npufit.graph.sliding_window import geometry


def _grid_sample_20(new: Draft) -> None:
    rank = len(given(new.node.inputs)[0].shape or ())
    need(rank == 4, "before opset 20 it samples images of rank 4 only")
    mode = attribute(new.node, "mode", "linear")
    set_attribute(new.node, "mode", {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode))


def _dft_20(new: Draft) -> None:
    axis = input_at(new.node, 2)
    index = -2 if axis is None else int(need_constant(axis).item())
    set_attribute(new.node, "axis", index % len(need_shape(new.node.inputs[0])))
    new.node.resize_inputs(2 if input_at(new.node, 1) else 1)


def _reduce_booleans_20(new: Draft) -> ir.Value | None:
    node, x = new.node, given(new.node.inputs)[0]
    if x.dtype != ir.DataType.BOOL:
        return None
    need(0 not in (x.shape or ()), "before opset 20 it does not take empty boolean tensors")
    numbers = new.op("Cast", x, to=ir.DataType.FLOAT)
    reduced = new.op(node.op_type, numbers, *node.inputs[1:], **node.attributes)
    return new.op("Cast", reduced, to=ir.DataType.BOOL)


def _quantize_21(new: Draft) -> None:
    """The zero point's type says what `output_dtype` said."""
    dtype = attribute(new.node, "output_dtype")
    if dtype and input_at(new.node, 2) is None:
        zeros = np.zeros(need_shape(new.node.inputs[1]), ir.DataType(dtype).numpy())
        set_input(new.node, 2, new.constant(zeros))
    new.node.attributes.pop("output_dtype", None)


def _dequantize_23(new: Draft) -> None:
    if attribute(new.node, "output_dtype") == given(new.node.inputs)[1].dtype:
        del new.node.attributes["output_dtype"]


def _pool_22(new: Draft) -> None:
    """From 22 on, `ceil_mode` drops a last window that starts in the padding."""
    node = new.node
    if not attribute(node, "ceil_mode") or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return
    sizes, counts = need_shape(node.inputs[0])[2:], need_shape(node.outputs[0])[2:]
    rank, window = len(sizes), attribute(node, "kernel_shape")
    strides, dilations, pads = geometry(node, window)
    overhang = [
        (counts[axis] - 1) * strides[axis]
        + (kernel - 1) * dilations[axis]
        + 1
        - (sizes[axis] + pads[axis] + pads[rank + axis])
        for axis, kernel in enumerate(window)
    ]
    if min(overhang) >= 0:
        return
    counted = max(overhang) > 0 and attribute(node, "count_include_pad")
    need(not counted, "its ceil_mode with count_include_pad has no equivalent form before opset 22")
    ends = [pad + max(extra, 0) for pad, extra in zip(pads[rank:], overhang, strict=True)]
    set_attribute(node, "pads", pads[:rank] + ends)
    set_attribute(node, "ceil_mode", 0)


def _mod_28(new: Draft) -> ir.Value | None:
    a, b = given(new.node.inputs)
    if attribute(new.node, "fmod") or a.dtype is None or not a.dtype.is_floating_point():
        return None
    rest = new.op("Mod", a, b, fmod=1)
    signs = new.op("Mul", new.op("Sign", rest), new.op("Sign", b))
    return new.op("Where", new.op("Less", signs, 0.0), new.op("Add", rest, b), rest)


def _space_to_depth_28(new: Draft) -> ir.Value | None:
    if attribute(new.node, "mode", "DCR") == "DCR":
        return None
    block, x = attribute(new.node, "blocksize"), new.node.inputs[0]
    n, c, h, w = need_shape(x)
    blocks = new.op("Reshape", x, [n, c, h // block, block, w // block, block])
    moved = new.op("Transpose", blocks, perm=[0, 1, 3, 5, 2, 4])
    return new.op("Reshape", moved, [n, c * block * block, h // block, w // block])


def _gemm_29(new: Draft) -> ir.Value | None:
    node, (a, b, *bias) = new.node, given(new.node.inputs)
    rank = len(need_shape(a)) if a.shape is None else len(a.shape)
    if rank == 2:
        return None
    if attribute(node, "transA") and rank > 1:
        a = new.op("Transpose", a, perm=[*range(rank - 2), rank - 1, rank - 2])
    if attribute(node, "transB"):
        b = new.op("Transpose", b, perm=[1, 0])

    def scaled(value: ir.Value, name: str) -> ir.Value:
        factor = attribute(node, name, 1.0)
        return value if factor == 1 else new.op("Mul", value, factor)

    product = scaled(new.op("MatMul", a, b), "alpha")
    return new.op("Add", product, scaled(bias[0], "beta")) if bias else product


def _wide_indices_29(new: Draft) -> None:
    indices = given(new.node.inputs)[1]
    if indices.dtype != ir.DataType.INT64:
        set_input(new.node, 1, new.op("Cast", indices, to=ir.DataType.INT64))


def _scatter_29(new: Draft) -> None:
    if attribute(new.node, "reduction") == "mean":
        raise Declined("before opset 29 it has no reduction by the mean")
    _wide_indices_29(new)


def _hamming_window_29(new: Draft) -> ir.Value:
    """Its default coefficients changed, so it becomes the constant that it stands for."""
    node, size = new.node, int(need_constant(new.node.inputs[0]).item())
    phase = 2 * np.pi * np.arange(size) / (size if attribute(node, "periodic", 1) else size - 1)
    window = attribute(node, "alpha", 0.54) - attribute(node, "beta", 0.46) * np.cos(phase)
    return new.constant(window.astype(ir.DataType(attribute(node, "output_datatype", 1)).numpy()))


def _mean_variance_29(new: Draft) -> ir.Value:
    """It gained an epsilon, and a variance that cannot come out negative."""
    x, axes = new.node.inputs[0], list(attribute(new.node, "axes", [0, 2, 3])) or None
    centred = new.op("Sub", x, new.op("ReduceMean", x, axes))
    spread = new.op("Sqrt", new.op("ReduceMean", new.op("Mul", centred, centred), axes))
    return new.op("Div", centred, new.op("Add", spread, attribute(new.node, "epsilon", 1e-9)))


DOWN: dict[tuple[str, int], Step] = {
    ("DFT", 20): _dft_20,
    ("GridSample", 20): _grid_sample_20,
    ("ReduceMax", 20): _reduce_booleans_20,
    ("ReduceMin", 20): _reduce_booleans_20,
    ("QuantizeLinear", 21): _quantize_21,
    ("AveragePool", 22): _pool_22,
    ("LpPool", 22): _pool_22,
    ("MaxPool", 22): _pool_22,
    ("DequantizeLinear", 23): _dequantize_23,
    ("Cast", 24): drop("round_mode"),  # it applies to float8e8m0 only, a type that came with it
    ("Mod", 28): _mod_28,
    ("SpaceToDepth", 28): _space_to_depth_28,
    ("GatherND", 29): _wide_indices_29,
    ("Gemm", 29): _gemm_29,
    ("HammingWindow", 29): _hamming_window_29,
    ("MeanVarianceNormalization", 29): _mean_variance_29,
    ("ScatterElements", 29): _scatter_29,
    ("ScatterND", 29): _scatter_29,
}
