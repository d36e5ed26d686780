"""Layers whose result is only split up, as into queries, keys and values."""

from collections.abc import Iterator
from math import prod

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import Declined, need, need_shape
from npufit.graph.moves import PICKS, picked
from npufit.graph.queries import given, operator_of, read_by
from npufit.graph.work import VIEWS, value_count
from npufit.profiles.cost import CostModel
from npufit.tensors.spec import Array
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.fast_forms.columns import Columns
from npufit.transforms.rewrites.fast_forms.family import Site, Variant, family, moving_seconds

_MOST_PARTS = 4


def _find(node: ir.Node, cost: CostModel) -> Site:
    layer = Columns.of(node)
    moves, parts = _parts(layer.result)
    again = (len(parts) - 1) * value_count(node.inputs[0]) * cost.bytes_per_value
    variants: dict[Variant, float] = {(): again / cost.bytes_per_second}
    return Site([*layer.nodes, *moves], moving_seconds(moves, cost), variants)


def _parts(whole: ir.Value) -> tuple[list[ir.Node], list[ir.Value]]:
    """The moves that take it apart, and the first tensors that are smaller than it."""
    moves, values, size = list[ir.Node](), [whole], value_count(whole)
    for value in values:
        if prod(need_shape(value)) >= size:
            readers = value.consumers()
            only_moved = all(operator_of(r) in PICKS and r.inputs[0] is value for r in readers)
            need(only_moved and not value.is_graph_output(), "its result is needed in one piece")
            moves += readers
            values += [output for reader in readers for output in given(reader.outputs)]
    parts = [value for value in values if value_count(value) < size]
    need(1 < len(parts) <= _MOST_PARTS, "its result is not split into a few parts")
    need(sum(map(value_count, parts)) <= size, "the parts overlap")
    return moves, parts


@family("NF722", "Conv MatMul", "computes each part alone, for speed", _find, drops_layers=True)
def layer_for_each_part(new: Attempt, variant: Variant) -> dict[ir.Value, ir.Value]:
    """The weights are split in place of the result, as for the queries, keys and values of an
    attention, or the two halves of a YOLO block. Each part then needs one Transpose at most, and in
    int8 it gets a scale of its own. It is made only where the compiler's figures favour it."""
    layer = Columns.of(new.node)
    return dict(_alone(new, layer, part) for part in _parts(layer.result)[1])


def _alone(new: Attempt, layer: Columns, part: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The last tensor after the part that is some whole columns in another order, and its form."""
    shape = need_shape(layer.result)
    every = np.arange(prod(shape)).reshape(shape)
    for value in reversed([*_moved_on(part)]):
        places = picked(value)[1]
        columns = np.flatnonzero(np.bincount(np.unravel_index(places.ravel(), shape)[layer.axis]))
        ordered = places.transpose(order := _slowest_first(places))
        if np.array_equal(ordered.ravel(), every.take(columns, layer.axis).ravel()):
            result = new.reshape(layer.only(new, columns), ordered.shape)
            if order != sorted(order):
                result = new.op("Transpose", result, perm=np.argsort(order).tolist())
            return value, result
    raise Declined("a part is not made of whole columns")


def _moved_on(value: ir.Value) -> Iterator[ir.Value]:
    yield value
    while move := read_by(value, *VIEWS, "Transpose"):
        yield (value := move.outputs[0])


def _slowest_first(places: Array) -> list[int]:
    """Its axes, by the step that they take in the source. One of size 1 keeps its place."""
    long = [axis for axis, size in enumerate(places.shape) if size > 1]
    by_step = iter(sorted(long, key=lambda axis: -np.moveaxis(places, axis, -1).flat[1]))
    return [next(by_step) if axis in long else axis for axis in range(places.ndim)]
