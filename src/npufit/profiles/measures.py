"""The quantities of a node that a profile can put bounds on."""

import math
from collections.abc import Sequence
from pkgutil import resolve_name

import numpy as np
import onnx_ir as ir

from npufit import codes, progress
from npufit.graph.axes import axes_of
from npufit.graph.queries import (
    attribute,
    constant,
    given,
    input_at,
    is_constant,
    slice_ranges,
    static_shape,
)
from npufit.profiles.measure import Measure, Quantity, Read
from npufit.runtime.plugins import vendors

_ELEMENTWISE = frozenset(
    {"Abs", "Add", "Clip", "Div", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Max", "Mish"}
    | {"Mul", "Relu", "Sigmoid", "Softplus", "Sub", "Tanh"}
)


def _data(node: ir.Node) -> ir.Value | None:
    return next((value for value in given(node.inputs) if not is_constant(value)), None)


def _shape(node: ir.Node) -> tuple[int, ...]:
    return static_shape(_data(node)) or ()


def _type(node: ir.Node) -> str | None:
    data = _data(node)
    if data is None or data.dtype is None:
        return None
    return "float" if data.dtype.is_floating_point() else data.dtype.numpy().name


def _float_type(node: ir.Node) -> str | None:
    tensors = [value for value in given([*node.inputs, *node.outputs]) if not is_constant(value)]
    floats = [value.dtype for value in tensors if value.dtype and value.dtype.is_floating_point()]
    return max(floats, key=lambda dtype: dtype.bitwidth).numpy().name if floats else None


def _at_edge(node: ir.Node) -> str:
    data = _data(node)
    reads_input = data is not None and data.is_graph_input()
    return "alone" if reads_input and node.outputs[0].is_graph_output() else "among others"


def _edges(node: ir.Node) -> list[ir.Value]:
    inputs = [value for value in given(node.inputs) if value.is_graph_input()]
    return inputs + [value for value in node.outputs if value.is_graph_output()]


def _edge_width(node: ir.Node) -> int | None:
    """The worst-aligned last size of the model's inputs and outputs here that are not images."""
    edges = _edges(node)
    if node.op_type in ("Flatten", "Reshape") and len(edges) == 1:
        # The compiler merges its own Reshape with this one, so the far side counts.
        far = node.outputs[0] if edges[0].is_graph_input() else node.inputs[0]
        long_sizes = [size for size in static_shape(far) or () if size > 1]
        return long_sizes[-1] if long_sizes and len(static_shape(edges[0]) or ()) != 4 else None
    floats = [value for value in edges if value.dtype and value.dtype.is_floating_point()]
    widths = [shape[-1] for shape in map(static_shape, floats) if shape and len(shape) != 4]
    if not widths or all(other.op_type in _ELEMENTWISE for other in node.graph or [node]):
        return None  # with nothing but elementwise nodes, the layout never changes
    return min(widths, key=lambda width: math.gcd(width, 64))


def _reshaped(node: ir.Node) -> str | None:
    before, after = (list(static_shape(value) or ()) for value in (node.inputs[0], node.outputs[0]))
    is_reshape = node.op_type in ("Flatten", "Reshape")
    return f"this {node.op_type} goes from {before} to {after}" if is_reshape else None


def layout_of(shape: Sequence[int]) -> str:
    if len(shape) == 4:
        return "rank 4"
    return "a vector" if max(shape, default=1) == math.prod(shape) else "a table"


def _edge_layout(node: ir.Node) -> str | None:
    """The form of the model's inputs and outputs here that is furthest from the chip's own."""
    forms = {layout_of(shape) for shape in map(static_shape, _edges(node)) if shape}
    return max(forms, key=("rank 4", "a vector", "a table").index, default=None)


def _operands(node: ir.Node) -> str | None:
    output = static_shape(node.outputs[0])

    def kind(value: ir.Value) -> str:
        shape = static_shape(value) or ()
        prefix = "constant " if is_constant(value) else ""
        if math.prod(shape) == 1 and shape != output:
            return f"{prefix}scalar"
        return prefix + ("tensor" if math.prod(shape) == math.prod(output or ()) else "broadcast")

    return ", ".join(map(kind, given(node.inputs)[:3])) if output else None


def _constants(node: ir.Node) -> str:
    return ", ".join("constant" if is_constant(v) else "data" for v in given(node.inputs)[:2])


def _listed(values: object) -> str | None:
    return ",".join(map(str, values)) if isinstance(values, list | tuple) else None


def _axis_length(node: ir.Node) -> int | None:
    axes, shape = axes_of(node), static_shape(input_at(node, 0))
    return math.prod(shape[axis] for axis in axes) if axes and shape else None


def _across(node: ir.Node) -> int | None:
    axes, shape = axes_of(node), static_shape(input_at(node, 0)) or ()
    return max((size for n, size in enumerate(shape) if axes and n not in axes), default=None)


def _kernel(node: ir.Node) -> int | None:
    weights = static_shape(input_at(node, 1)) or ()
    return max(attribute(node, "kernel_shape", weights[2:]), default=None)


def _grouping(node: ir.Node) -> str | None:
    groups, shape = attribute(node, "group", 1), _shape(node)
    return "dense" if groups == 1 else "depthwise" if shape[1:2] == (groups,) else "grouped"


def _exponent(node: ir.Node) -> Quantity:
    exponent = constant(input_at(node, 1))
    return "not one constant" if exponent is None or exponent.size != 1 else float(exponent.item())


def _step(node: ir.Node) -> str | None:
    steps = {taken.step for taken in slice_ranges(node) or () if len(taken) > 1} - {1}
    return "1" if not steps else "-1" if steps == {-1} else "larger"


def _scaling(node: ir.Node) -> str | None:
    pairs = list(zip(_shape(node), static_shape(node.outputs[0]) or (), strict=False))
    if not pairs or any(0 in pair for pair in pairs):
        return None
    if all(new % old == 0 for old, new in pairs):
        return "whole, up"
    return "whole, down" if all(old % new == 0 for old, new in pairs) else "fractional"


def _factor(node: ir.Node) -> str | None:
    sizes = zip(_shape(node), static_shape(node.outputs[0]) or (), strict=False)
    powers = [math.log2(new / old).is_integer() for old, new in sizes if old and new]
    return "a power of 2" if all(powers) else "no power of 2"


def _indices(node: ir.Node) -> str:
    indices = constant(input_at(node, 1))
    if indices is None:
        return "data"
    if indices.ndim != 1:
        return "a scalar" if indices.ndim == 0 else "a table"
    return "a run" if (np.diff(indices) == 1).all() else "a list"


def _inner_size(node: ir.Node) -> int | None:
    shape = static_shape(input_at(node, 0))
    return shape[0 if attribute(node, "transA") else -1] if shape else None


def _columns(node: ir.Node) -> int | None:
    shape = static_shape(node.outputs[0])
    return shape[-1] if shape else None


def _odd_stride(node: ir.Node) -> int:
    return int(
        max(stride // math.gcd(stride, 1 << 30) for stride in attribute(node, "strides", [1]))
    )


def _divisor(node: ir.Node) -> str:
    pads_ignored = not attribute(node, "count_include_pad") and (
        any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "").startswith("SAME")
    )
    return "smaller at the border" if pads_ignored or _overhangs(node) else "fixed"


def _overhangs(node: ir.Node) -> bool:
    """Whether ceil_mode has added a window that reaches past the padding."""
    kernel = attribute(node, "kernel_shape", ())
    pads = np.reshape(attribute(node, "pads", [0] * 2 * len(kernel)), (2, -1)).sum(axis=0)
    places = np.array((static_shape(node.outputs[0]) or ())[2:])
    if len(places) != len(kernel) or not attribute(node, "ceil_mode"):
        return False
    reach = (places - 1) * attribute(node, "strides", 1) + kernel
    return bool((reach > pads + _shape(node)[2:]).any())


def _padded_channels(node: ir.Node) -> int | None:
    before, after = _shape(node), static_shape(node.outputs[0]) or ()
    return before[1] if len(before) == len(after) == 4 and before[1] != after[1] else None


def _largest(name: str) -> Read:
    return lambda node: int(max(attribute(node, name, [1])))


def _setting(name: str, default: Quantity | None = None) -> Read:
    return lambda node: attribute(node, name, default)


def _rounding(node: ir.Node) -> str | None:
    rounding: str = attribute(node, "nearest_mode", "round_prefer_floor")
    return rounding if _mode(node) == "nearest" else None


def _mode(node: ir.Node) -> str | None:
    default = {"Resize": "nearest", "Pad": "constant", "DepthToSpace": "DCR"}.get(node.op_type)
    mode: str | None = attribute(node, "mode", default)
    return mode


MEASURES = {
    "float_type": Measure("NF110", "the type", _float_type),
    "type": Measure("NF111", "the type", _type),
    "rank": Measure("NF112", "the rank", lambda node: len(_shape(node))),
    "batch": Measure(
        "NF113", "the batch", lambda node: "1" if _shape(node)[:1] == (1,) else "over 1"
    ),
    "place": Measure("NF114", "its place in the model", _at_edge),
    "edge_width": Measure(
        "NF115",
        "the last size at a model input or output here",
        _edge_width,
        "pad that size when you export, or give the tensor rank 4",
        _reshaped,
    ),
    "operands": Measure("NF116", "the form of its operands", _operands),
    "constants": Measure("NF117", "the kind of its first two inputs", _constants),
    "axes": Measure("NF118", "the axis", lambda node: _listed(axes_of(node))),
    "axis_length": Measure("NF119", "the length along its axis", _axis_length),
    "perm": Measure("NF120", "perm", lambda node: _listed(attribute(node, "perm"))),
    "area": Measure("NF121", "H x W", lambda node: math.prod(_shape(node)[2:])),
    "kernel": Measure("NF122", "the kernel size", _kernel),
    "stride": Measure("NF123", "the stride", _largest("strides")),
    "dilation": Measure("NF124", "the dilation", _largest("dilations")),
    "grouping": Measure("NF125", "the grouping", _grouping),
    "exponent": Measure("NF126", "the exponent", _exponent),
    "step": Measure("NF127", "the step", _step),
    "mode": Measure("NF128", "the mode", _mode),
    "coordinates": Measure(
        "NF129", "the coordinate mode", _setting("coordinate_transformation_mode", "half_pixel")
    ),
    "scaling": Measure("NF130", "the scaling", _scaling),
    "indices": Measure("NF131", "the kind of indices", _indices),
    "inner_size": Measure("NF132", "the number of input channels", _inner_size),
    "columns": Measure("NF133", "the number of output columns", _columns),
    "cast_to": Measure(
        "NF134", "the new type", lambda node: ir.DataType(attribute(node, "to", 0)).name.lower()
    ),
    "direction": Measure("NF135", "the direction", _setting("direction", "forward")),
    "odd_stride": Measure("NF136", "the stride without its factors of 2", _odd_stride),
    "axis_count": Measure("NF137", "the number of its axes", lambda node: len(axes_of(node) or ())),
    "divisor": Measure("NF138", "the divisor of the average", _divisor),
    "edge_layout": Measure(
        "NF139",
        "the form of a model input or output here",
        _edge_layout,
        "give the tensor rank 4 when you export",
    ),
    "factor": Measure("NF140", "the scale factor", _factor),
    "side": Measure("NF141", "the longest side", lambda node: max(_shape(node)[2:], default=None)),
    "kernel_kind": Measure(
        "NF142", "the kernel", lambda node: "over 16" if (_kernel(node) or 0) > 16 else "16 at most"
    ),
    "padding": Measure("NF143", "the padding", _largest("pads")),
    "width": Measure("NF144", "the width", lambda node: next(reversed(_shape(node)), None)),
    "window_area": Measure(
        "NF145", "the window's area", lambda node: math.prod(attribute(node, "kernel_shape", ()))
    ),
    "linear_before_reset": Measure(
        "NF177", "linear_before_reset", _setting("linear_before_reset", 0)
    ),
    "rounding": Measure("NF178", "nearest_mode", _rounding),
    "padded_channels": Measure("NF195", "the number of channels that it pads", _padded_channels),
    "across": Measure("NF175", "the longest of its other axes", _across),
}
_OF_VENDORS = {
    name: measure
    for vendor in reversed([*vendors().values()])  # so that the first of a name counts
    for name, measure in (resolve_name(vendor.measures) if vendor.measures else {}).items()
    if name not in MEASURES
}


def _register(name: str, measure: Measure) -> None:
    advice = f"To avoid it, {measure.advice}." if measure.advice else codes.CHANGE_THE_MODEL
    text = f"A profile bounds it as the measure `{name}`. {advice}"
    codes.register(measure.code, f"{measure.label} is out of bounds", text)


def register_vendors_codes() -> None:
    """After all others, as a plug-in's mistake must not stop the other targets."""
    for name, measure in _OF_VENDORS.items():
        try:
            _register(name, measure)
        except ValueError as error:
            progress.announce(f"a vendor's measure {name} needs another code: {error}.")


for _name, _measure in MEASURES.items():
    _register(_name, _measure)
MEASURES |= _OF_VENDORS
