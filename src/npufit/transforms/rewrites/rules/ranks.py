"""Nodes of over five axes, which few chips take."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby

import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.queries import given, slice_ranges, source_of
from npufit.graph.work import VIEWS
from npufit.profiles.measures import MEASURES
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule

_MOST_AXES = 5
_BROADCASTING = ("Add", "Div", "Mul", "Sub")
_REDUCING = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
_ALONG_AXES = (*_REDUCING, "Concat", "Gather", "Slice", "Softmax", "Split")


@rule(
    "NF616",
    " ".join(sorted((*_BROADCASTING, *_ALONG_AXES, *VIEWS))),
    "computes it with fewer axes",
    asked_by=(MEASURES["rank"].code,),
)
def with_fewer_axes(new: Attempt) -> Mapping[ir.Value, ir.Value]:
    """For over five axes, as in a pooling by ReduceMax or in deformable attention. Neighbouring
    axes that the node treats alike become one, and the Reshapes between such nodes go."""
    node = new.node
    ranks = [len(need_shape(value)) for value in given([*node.inputs, *node.outputs])]
    need(max(ranks) > _MOST_AXES, "it has few axes")
    if node.op_type in VIEWS:
        results = [source_of(new.x, *VIEWS)]
        need(len(need_shape(results[0])) <= _MOST_AXES, "it is made with as many axes")
    else:
        results = [_broadcast(new)] if node.op_type in _BROADCASTING else _along_axes(new)
    pairs = zip(node.outputs, results, strict=True)
    return {old: new.reshape(result, need_shape(old)) for old, result in pairs}


def _runs(roles: Sequence[Hashable], axes: Sequence[int]) -> list[list[int]]:
    """These axes, in runs of the same role."""
    runs = [list(run) for _, run in groupby(axes, roles.__getitem__)]
    need(len(runs) <= _MOST_AXES, "too few of its axes can be joined")
    return runs


def _joined(new: Attempt, value: ir.Value, runs: list[list[int]], rank: int) -> ir.Value:
    shape = (*[1] * rank, *need_shape(new.floats(value)))[-rank:]
    sizes = [math.prod(shape[axis] for axis in run) for run in runs]
    return new.reshape(source_of(value, *VIEWS), sizes)


def _broadcast(new: Attempt) -> ir.Value:
    operands, shape = given(new.node.inputs), new.output_shape
    shapes = [(*[1] * len(shape), *need_shape(value))[-len(shape) :] for value in operands]
    roles = [tuple(size > 1 for size in sizes) for sizes in zip(*shapes, strict=True)]
    runs = _runs(roles, [axis for axis, size in enumerate(shape) if size > 1])
    return new.op(new.node.op_type, *(_joined(new, value, runs, len(shape)) for value in operands))


def _along_axes(new: Attempt) -> list[ir.Value]:
    node, shape, axes = new.node, need_shape(new.x), new.axes
    roles = [axis if axis in axes else None for axis in range(len(shape))]
    runs = _runs(roles, [axis for axis, size in enumerate(shape) if size > 1 or axis in axes])
    places = [runs.index([axis]) for axis in axes]
    if node.op_type == "Concat":
        pieces = (_joined(new, value, runs, len(shape)) for value in given(node.inputs))
        return [new.op("Concat", *pieces, axis=places[0])]
    x = _joined(new, new.x, runs, len(shape))
    if node.op_type in _REDUCING:
        return [new.op(node.op_type, x, places)]
    if node.op_type == "Gather":
        return [new.op("Gather", x, need_constant(node.inputs[1]).ravel(), axis=places[0])]
    if node.op_type == "Softmax":
        return [new.op("Softmax", x, axis=places[0])]
    if node.op_type == "Split":
        sizes = [need_shape(value)[axes[0]] for value in node.outputs]
        return list(new.op_outputs("Split", len(sizes), x, sizes, axis=places[0]))
    ranges = need(slice_ranges(node), "its bounds are not constant")
    starts, ends, steps = zip(
        *((ranges[axis].start, ranges[axis].stop, ranges[axis].step) for axis in axes), strict=True
    )
    need(min(steps) > 0, "it steps backwards")
    return [new.op("Slice", x, starts, ends, places, steps)]
