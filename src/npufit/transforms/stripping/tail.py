"""The cheap end of a model: outputs that are only strided views of an earlier tensor."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from npufit.graph.cut import upstream
from npufit.graph.moves import moved_inputs, replay
from npufit.graph.queries import given, is_constant, is_float, name_of, opset_of, static_shape
from npufit.graph.simplifying.simplify import drop_unused
from npufit.graph.work import VIEWS
from npufit.tensors.raw import View
from npufit.tensors.spec import Array


def cut_tail(model: ir.Model) -> tuple[ir.Model, dict[str, View]]:
    """The model up to those tensors, and a view for each float output."""
    model = model.clone()
    heads = dict(_heads(model))
    outputs = [heads[value][0] if value in heads else value for value in model.graph.outputs]
    model.graph.outputs.clear()
    model.graph.outputs.extend(dict.fromkeys(outputs))
    drop_unused(model)
    return model, {name_of(output): view for output, (_, view) in heads.items()}


def tail_nodes(model: ir.Model) -> list[ir.Node]:
    tails = (upstream([output], stop={head}) for output, (head, _) in _heads(model))
    return [node for tail in tails for node in tail]


def _heads(model: ir.Model) -> Iterator[tuple[ir.Value, tuple[ir.Value, View]]]:
    for output in model.graph.outputs:
        if is_float(output) and static_shape(output) is not None:
            yield output, _head(output, opset_of(model))


def _head(output: ir.Value, opset: int) -> tuple[ir.Value, View]:
    head, size = output, math.prod(static_shape(output) or ())
    best = output, View(name_of(output), 0, (size,), (1,))
    moves: list[ir.Node] = []
    last = output  # the output before the changes of shape that end it
    while size and (node := head.producer()) and (source := _source(node)):
        last = source if head is last and node.op_type in VIEWS else last
        head, shape = source, static_shape(source) or ()
        moves.insert(0, node)
        places = replay(moves, {head: np.arange(math.prod(shape)).reshape(shape)}, opset)[last]
        if view := _as_view(name_of(head), places):
            best = head, view
    return best


def _source(node: ir.Node) -> ir.Value | None:
    """What the node moves in a fixed way, if the model computes that."""
    moved = moved_inputs(node)
    fixed = len(moved) == 1 and all(map(is_constant, given(node.inputs[1:])))
    return moved[0] if fixed and moved[0].producer() and static_shape(moved[0]) else None


def _as_view(raw: str, places: Array) -> View | None:
    places = np.atleast_1d(places)
    offset = int(places.flat[0])
    strides = [
        int(places.take(1, axis).flat[0]) - offset if size > 1 else 0
        for axis, size in enumerate(places.shape)
    ]
    view = View(raw, offset, places.shape, tuple(strides))
    return view if np.array_equal(view.places(), places) else None
