"""Carrying scales and zero points along a path's moves, to the model's edge."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from npufit.graph.moves import moved_inputs, replay
from npufit.graph.queries import attribute, constant, given, input_at, is_constant, opset_of
from npufit.graph.simplifying.dequantize import spread_scales
from npufit.tensors.raw import shrink
from npufit.tensors.spec import Array
from npufit.transforms.stripping.edges import Blocked, Path, steered_by_data

# What one run of the model gave the tensors that `needed_tensors` names.
Run = Mapping[ir.Value, Array]
# Scale and zero point travel together, as the real and imaginary part of one array.
Pairs = dict[ir.Value, Array]


def needed_tensors(path: Path) -> list[ir.Value]:
    operands = [v for node in path.moves for v in given(node.inputs) if not is_constant(v)]
    return [*path.edges, *operands, *(node.outputs[0] for node in path.ends)]


def carry(model: ir.Model, path: Path, runs: Sequence[Run]) -> Pairs:
    """`runs` differ in their symbolic sizes, on which the result must not depend."""
    inward = path.ends[0].op_type == "QuantizeLinear"
    first, *others = (
        (_to_inputs if inward else _to_output)(path, run, opset_of(model)) for run in runs
    )
    for pairs in others:
        if not all(np.array_equal(pairs[edge], first[edge]) for edge in path.edges):
            node = (path.moves or path.ends)[-1]
            raise Blocked(node, "its scales depend on a symbolic size; pin that with --shape")
    return first


def _pairs_of(node: ir.Node, shape: tuple[int, ...]) -> Array:
    scale, zero = constant(node.inputs[1]), constant(input_at(node, 2))
    assert scale is not None
    pairs = scale.astype(np.float64) + 1j * (0 if zero is None else zero.reshape(scale.shape))
    return np.broadcast_to(spread_scales(pairs, node, shape), shape)


def _to_output(path: Path, run: Run, opset: int) -> Pairs:
    starts = {node.outputs[0]: _pairs_of(node, run[node.outputs[0]].shape) for node in path.ends}
    moved = replay(path.moves, {**run, **starts}, opset)
    for node in filter(steered_by_data, path.moves):
        pairs = shrink(moved[moved_inputs(node)[0]])
        across = pairs.ndim and node.op_type == "Gather" and pairs.shape[attribute(node, "axis", 0)]
        if pairs.ndim and across != 1:
            raise Blocked(node, "the data decides which scales it picks")
    return {edge: shrink(moved[edge]) for edge in path.edges}


def _to_inputs(path: Path, run: Run, opset: int) -> Pairs:
    """Each value's number goes forward, to see which scale it meets."""
    shapes = [run[edge].shape for edge in path.edges]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    numbers = np.split(np.arange(ends[-1]), ends[:-1])
    starts = {edge: n.reshape(run[edge].shape) for edge, n in zip(path.edges, numbers, strict=True)}
    moved = replay(path.moves, {**run, **starts}, opset)
    met = np.full(ends[-1], np.nan, np.complex128)
    for node in path.ends:
        places = moved[given(node.inputs)[0]]
        pairs, earlier = _pairs_of(node, places.shape), met[places]
        met[places] = pairs
        if (met[places] != pairs).any() or (~np.isnan(earlier) & (earlier != pairs)).any():
            raise Blocked(node, "the same values are also quantized with another scale")
    result = {edge: _filled(met[start]) for edge, start in starts.items()}
    for node in filter(steered_by_data, path.moves):
        if len(np.unique(met[~np.isnan(met)])) > 1:
            raise Blocked(node, "the data decides which scales it picks")
    return result


def _filled(pairs: Array) -> Array:
    """Values that no Quantize reads take whichever scale keeps the array smallest."""
    for axis in range(pairs.ndim):
        known = np.fmax.reduce(pairs, axis, keepdims=True)
        if (np.isnan(pairs) | (pairs == known)).all():
            pairs = known
    return shrink(np.where(np.isnan(pairs), 1, pairs))
