"""How far along the open axis each operator reads, or why it cannot run in windows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from npufit.applications.windows.runs import Runs
from npufit.graph.declined import need
from npufit.graph.queries import attribute, given, operator_of, opset_of
from npufit.graph.sliding_window import same_pads
from npufit.runtime.windows import Scaling

POINTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf
    Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less
    LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
    DequantizeLinear QuantizeLinear""".split()  # noqa: SIM905
)
_MIXES = "it works along the whole length"


@dataclass(frozen=True)
class Fill:
    """What a node finds past the end of its input."""

    # "average" is zeros that do not count.
    mode: Literal["constant", "edge", "reflect", "average"] = "constant"
    # How many positions it reads there. A constant fills them all.
    count: int = 0
    value: float = 0.0


@dataclass(frozen=True)
class Reach:
    """A node takes n positions to (n * times + plus) // over.

    With `first` or `end` for `plus`, the same tells where the positions that are right start and
    end, when those of its input start or end at n.
    """

    times: int = 1
    over: int = 1
    plus: int = 0
    first: int = 0
    end: int = 0
    fill: Fill | None = None

    def scaling(self, plus: int) -> Scaling:
        return Scaling(self.times, plus, self.over)


@dataclass(frozen=True)
class _Site:
    node: ir.Node
    runs: Runs
    # Its inputs that are cut into windows.
    cut: Sequence[ir.Value]
    opset: int

    @property
    def axis(self) -> int:
        return self.runs.axis(self.cut[0])

    @property
    def rank(self) -> int:
        return len(self.runs.shape(self.cut[0]))

    def only_data(self) -> None:
        need(list(self.cut) == [self.node.inputs[0]], "its weights change with the length")


def reach_of(model: ir.Model, node: ir.Node, cut: Sequence[ir.Value], runs: Runs) -> Reach:
    """Raises Declined. Whatever a rule here says, the lengths in the runs must bear it out."""
    operator = operator_of(node)
    known = _READERS.get("Reduce" if operator.startswith("Reduce") else operator)
    read = need(known, "npufit knows no way to run that operator in windows")
    reach = read(_Site(node, runs, cut, opset_of(model)))
    for value in cut:
        lengths = tuple(map(reach.scaling(reach.plus).of, runs.lengths(value)))
        need(all(runs.lengths(tensor) == lengths for tensor in given(node.outputs)), _MIXES)
    return reach


def _anywhere(_: _Site) -> Reach:
    """For an operator that cannot mix the positions and keep their number."""
    return Reach()


def _along(default: int, *, onwards: bool = False) -> Callable[[_Site], Reach]:
    """For an operator that works along its `axis`, and with `onwards` along all later ones."""

    def read(site: _Site) -> Reach:
        site.only_data()
        flattens = site.node.op_type.endswith("max") and site.opset < 13
        axis = attribute(site.node, "axis", 1 if flattens else default) % site.rank
        need(site.axis < axis if onwards or flattens else site.axis != axis, _MIXES)
        return Reach()

    return read


def _per_item(site: _Site) -> Reach:
    site.only_data()
    need(site.axis == 0, _MIXES)
    return Reach()


def _gather(site: _Site) -> Reach:
    if list(site.cut) == [site.node.inputs[1]]:  # a table's row for each position
        return Reach()
    return _along(0)(site)


def _product(site: _Site) -> Reach:
    node = site.node
    for place, value in enumerate(given(node.inputs)[:2]):
        if value in site.cut:
            rank = len(site.runs.shape(value))
            turned = bool(attribute(node, ("transA", "transB")[place])) != bool(place)
            need(site.runs.axis(value) != max(rank - 1 - turned, 0), _MIXES)
    return Reach()


def _einsum(site: _Site) -> Reach:
    terms, _, result = attribute(site.node, "equation").replace(" ", "").partition("->")
    need(result and "." not in terms, "its equation does not name each axis")
    operands = zip(given(site.node.inputs), terms.split(","), strict=True)
    letters = {term[site.runs.axis(value)] for value, term in operands if value in site.cut}
    need(letters == {result[site.runs.axis(site.node.outputs[0])]}, _MIXES)
    return Reach()


def _reshape(site: _Site) -> Reach:
    """The values of one position must stay together, as in a pixel shuffle."""
    runs, result = site.runs, site.node.outputs[0]
    old, new, axis = runs.shape(site.cut[0]), runs.shape(result), runs.axis(result)
    need(math.prod(old[: site.axis]) == math.prod(new[:axis]), _MIXES)
    return _regrouped(math.prod(old[site.axis + 1 :]), math.prod(new[axis + 1 :]))


def _blocks(site: _Site) -> Reach:
    need(site.axis != 1, _MIXES)
    size = attribute(site.node, "blocksize") if site.axis else 1
    return _regrouped(size, 1) if site.node.op_type == "DepthToSpace" else _regrouped(1, size)


def _regrouped(times: int, over: int) -> Reach:
    need(times and over, "its tensors are empty")
    common = math.gcd(times, over)
    return Reach(times // common, over // common, first=over // common - 1)


def _concat(site: _Site) -> Reach:
    """Along the open axis, only what pads the start."""
    *before, last = given(site.node.inputs)
    if attribute(site.node, "axis") % site.rank != site.axis:
        return Reach()
    need(list(site.cut) == [last] and last not in before, _MIXES)
    size = sum(site.runs.shape(value)[site.axis] for value in before)
    return Reach(plus=size, first=size, end=size)


def _slice(site: _Site) -> Reach:
    site.only_data()
    node, runs = site.node, site.runs
    starts, ends = runs.steady_setting(node, 1, "starts"), runs.setting(node, 2, "ends") or []
    axes = [axis % site.rank for axis in runs.steady_setting(node, 3, "axes") or range(len(starts))]
    if site.axis not in axes:
        return Reach()
    place = axes.index(site.axis)
    start, step = starts[place], (runs.steady_setting(node, 4, "steps") or [1] * len(axes))[place]
    need(start >= 0 and step > 0, "it counts from the end")
    pairs = zip((end[place] for end in ends), runs.lengths(site.cut[0]), strict=True)
    # A fixed end that no sample reaches is a bound, which a longer input may pass.
    crops = {-end if end < 0 else 0 if end >= (1 << 31) - 1 else n - end for end, n in pairs}
    need(len(crops) == 1, "it ends at a fixed position")
    return _sliding(1, step, -start, -max(crops.pop(), 0), None)


def _pad(site: _Site) -> Reach:
    site.only_data()
    node, runs, mode = site.node, site.runs, attribute(site.node, "mode", "constant")
    pads = runs.steady_setting(node, 1, "pads")
    axes = [axis % site.rank for axis in runs.steady_setting(node, 3, "axes") or range(site.rank)]
    before, after = pads[axes.index(site.axis) :: len(axes)] if site.axis in axes else (0, 0)
    if max(before, after) <= 0:
        return _sliding(1, 1, before, after, None)
    need(mode != "wrap", "it pads one end with the other")
    (value,) = runs.steady_setting(node, 2, "value") or [0.0]
    need(math.isfinite(value), "it pads with an infinity")
    fill = Fill(mode, after, value) if after > 0 else None
    mirrored = 0 if mode == "constant" else max(after, 0) + 1  # what its fill reads must be right
    return Reach(plus=before + after, first=before + mirrored, end=before, fill=fill)


def _sliding(extent: int, stride: int, before: int, after: int, fill: Fill | None) -> Reach:
    end = before - extent + stride
    return Reach(1, stride, end + after, before + stride - 1, end, fill if after > 0 else None)


def _kernel(site: _Site) -> Reach:
    node, place, count = site.node, site.axis - 2, site.rank - 2
    site.only_data()
    if site.axis == 0:
        return Reach()
    need(place >= 0 and len(given(node.outputs)) == 1, _MIXES)
    kernel = attribute(node, "kernel_shape") or site.runs.shape(given(node.inputs)[1])[2:]
    stride, gap = (attribute(node, name, [1] * count)[place] for name in ("strides", "dilations"))
    extent = (kernel[place] - 1) * gap + 1
    before, after = attribute(node, "pads", [0] * 2 * count)[place::count]
    automatic = attribute(node, "auto_pad", "NOTSET")
    if node.op_type == "ConvTranspose":
        need("output_shape" not in node.attributes, "the size of its output is fixed")
        extra = attribute(node, "output_padding", [0] * count)[place]
        if automatic.startswith("SAME"):
            total = max(extent + extra - stride, 0)
            before = total // 2 if automatic == "SAME_UPPER" else total - total // 2
            after = total - before
        first = extent - stride - before
        plus = first - after + extra
        return Reach(stride, 1, plus, first, -before, Fill() if plus > -before else None)
    if automatic.startswith("SAME"):
        need(stride == 1, "its padding changes with the length")
        before, after = same_pads([1], [extent], [1], [1], automatic)
    need(stride == 1 or not attribute(node, "ceil_mode"), "its padding changes with the length")
    fill = Fill()
    if node.op_type == "MaxPool":
        need(gap == 1 or not after, "it is dilated and padded")
        fill = Fill("edge", after)
    elif node.op_type == "AveragePool" and not attribute(node, "count_include_pad"):
        fill = Fill("average")
    return _sliding(extent, stride, before, after, fill)


def _resize(site: _Site) -> Reach:
    site.only_data()
    node = site.node
    times = max(site.runs.lengths(node.outputs[0])) // max(site.runs.lengths(site.cut[0]))
    need(times, "it shrinks the open axis")
    old = site.opset < 11
    mode, rounding = attribute(node, "mode", "nearest"), attribute(node, "nearest_mode", "round")
    places = (
        "asymmetric" if old else attribute(node, "coordinate_transformation_mode", "half_pixel")
    )
    need(places != "tf_crop_and_resize", "it crops by a share of the length")
    floors = old or rounding == "floor"
    repeats = floors if places == "asymmetric" else rounding.startswith("round")
    need(times == 1 or places == "asymmetric" or places.endswith("half_pixel"), _MIXES)
    if times == 1 or (mode == "nearest" and repeats):
        return Reach(times)
    need(not attribute(node, "exclude_outside"), "its weights change at the ends")
    count = 2 if mode == "cubic" else 1
    return Reach(times, 1, 0, count * times, -count * times, Fill("edge", count))


_READERS: dict[str, Callable[[_Site], Reach]] = {
    **dict.fromkeys((*POINTWISE, "BatchNormalization", "Expand", "Reduce", "Tile"), _anywhere),
    **dict.fromkeys(("ArgMax", "ArgMin", "Split", "Transpose"), _anywhere),
    **dict.fromkeys(("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"), _anywhere),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), _per_item),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "LpNormalization", "Softmax"), _along(-1)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _along(-1, onwards=True)),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"), _kernel),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    **dict.fromkeys(("Gemm", "MatMul"), _product),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Concat": _concat,
    "Einsum": _einsum,
    "Gather": _gather,
    "LRN": _along(1),
    "Pad": _pad,
    "Slice": _slice,
}
