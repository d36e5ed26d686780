"""A model's outputs as tables of rows and fields, with what its graph and one run show of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from npufit.decoding.sketch import Sketch
from npufit.graph.moves import moved_inputs, replay
from npufit.graph.queries import (
    given,
    is_constant,
    made_by,
    operator_of,
    opset_of,
    spec_of,
    static_shape,
)
from npufit.graph.simplifying.dequantize import output_scales
from npufit.graph.work import VIEWS
from npufit.tensors.rows import ELEMENTWISE
from npufit.tensors.spec import Array, Sample
from npufit.verdict.scale import are_probabilities

SQUASHES = ("HardSigmoid", "Sigmoid", "Softmax")
_VALUE_BY_VALUE = (*ELEMENTWISE, *SQUASHES, "Cast", "Clip", "DequantizeLinear", "QuantizeLinear")
_MAKE_MAPS = ("Conv", "DepthToSpace")
# An origin is one integer: a tensor's number, whether a Sigmoid followed, and a place in it.
_SQUASHED, _TENSOR = 1 << 32, 1 << 33
# The correlation of a coordinate with its cell's.
_FOLLOWS = 0.7
# Coordinates up to this are shares of the picture.
_MOST_SHARE = 2.5
_MOST_VALUES = 1 << 24


class Outputs:
    """Of a model with fixed shapes, for one picture. `run` is called once, and only if needed."""

    def __init__(self, model: ir.Model, size: Sequence[int], run: Callable[[], Sample]) -> None:
        self.model, self._run = model, run
        self.height, self.width = size
        shapes = {value: static_shape(value) or (0,) for value in model.graph.outputs}
        self.shapes = {v: own for v, own in shapes.items() if 0 < math.prod(own) <= _MOST_VALUES}
        # Number 0 stands for constants.
        self.tensors: list[ir.Value | None] = [None]
        self._origins: dict[ir.Value, Array] = {}

    @cached_property
    def arrays(self) -> Sample:
        return self._run()

    @property
    def sides(self) -> Array:
        return np.array([self.width, self.height])

    @property
    def channels_last(self) -> bool:
        """As TensorFlow's models take them. Those often give shares, or y before x."""
        return any(value.shape and value.shape[-1] == 3 for value in self.model.graph.inputs)

    def count(self, *operators: str) -> int:
        return sum(node.op_type in operators for node in self.model.graph)

    def tables(self, rank: int, axis: int = -1) -> list["Table"]:
        """Each output of that rank, with its fields along that axis."""
        own = {value: shape for value, shape in self.shapes.items() if len(shape) == rank}
        return [Table(self, v, axis % rank, 0, shape[axis]) for v, shape in own.items()]

    def origins(self, value: ir.Value) -> Array:
        """For each value, the layer's output that it was moved or scaled from."""
        if value not in self._origins:
            self._origins[value] = self._origins_of(value, static_shape(value) or ())
        return self._origins[value]

    def _origins_of(self, value: ir.Value, shape: tuple[int, ...]) -> Array:
        if is_constant(value):
            return np.zeros(shape, np.int64)
        node = value.producer()
        live = [v for v in given(node.inputs if node else ()) if not is_constant(v)]
        if node and live and all(map(static_shape, live)) and shape:
            operator = operator_of(node)
            if operator in VIEWS:
                return self.origins(live[0]).reshape(shape)
            if (moved := moved_inputs(node)) and {*live} <= {*moved}:
                arrays = {source: self.origins(source) for source in moved}
                return replay([node], arrays, opset_of(self.model))[value]
            # Several tensors meet in a residual stream, and to follow those would never end.
            if operator in _VALUE_BY_VALUE and len({*live}) == 1 and static_shape(live[0]) == shape:
                return self.origins(live[0]) | _SQUASHED * (operator in SQUASHES)
        self.tensors.append(value)
        return (len(self.tensors) - 1) * _TENSOR + np.arange(math.prod(shape)).reshape(shape)


@dataclass(frozen=True)
class Grid:
    """For each row: its cell's x and y, the cell's size in pixels, and which anchor it is."""

    cells: Array
    strides: Array
    # They count on from one feature map to the next.
    anchors: Array

    @classmethod
    def of_map(cls, outputs: Outputs, height: int, width: int) -> "Grid":
        cells = np.indices((height, width)).reshape(2, -1)[::-1].T
        strides = np.broadcast_to(outputs.sides / [width, height], cells.shape)
        return cls(cells, strides, np.zeros(len(cells), int))

    @property
    def centres(self) -> Array:
        return np.asarray((self.cells + 0.5) * self.strides)

    def is_followed_by(self, points: Array) -> bool:
        """Whether these x and y lie at their cells, as offsets from a cell do not."""
        with np.errstate(all="ignore"):
            pairs = zip(points.T, self.centres.T, strict=True)
            return all(np.corrcoef(*pair)[0, 1] > _FOLLOWS for pair in pairs)


@dataclass(frozen=True)
class Table:
    """The fields from `start` to `end` of one output."""

    outputs: Outputs
    value: ir.Value
    # None: each value is a row.
    axis: int | None
    start: int
    end: int

    @property
    def width(self) -> int:
        return self.end - self.start

    @property
    def area(self) -> tuple[int, ...]:
        """The output's sizes without the batch and the fields."""
        shape = self.outputs.shapes[self.value]
        return tuple(size for axis, size in enumerate(shape) if axis not in (0, self.axis))

    @property
    def count(self) -> int:
        shape = self.outputs.shapes[self.value]
        return math.prod(shape) // (1 if self.axis is None else shape[self.axis])

    def cut(self, start: int, end: int | None = None) -> "Table":
        last = self.end if end is None else self.start + end
        return replace(self, start=self.start + start, end=last)

    def _rows(self, array: Array) -> Array:
        array = array if self.axis is None else np.moveaxis(array, self.axis, -1)
        return array.reshape(self.count, -1)[:, self.start : self.end]

    @cached_property
    def values(self) -> Array:
        scale, zero = output_scales(self.value) or (1, 0)
        own = self._rows(self.outputs.arrays[self.value.name or ""]).astype(np.float32)
        return np.asarray((own - zero) * scale)

    @cached_property
    def _origins(self) -> Array:
        return self._rows(self.outputs.origins(self.value))

    @property
    def sources(self) -> Array:
        """For each field, a number for the layer that makes it in the first row. 0: a constant."""
        return np.asarray(self._origins[0] // _TENSOR)

    @property
    def squashed(self) -> Array:
        """For each field, whether it has been through a Sigmoid or a Softmax."""
        return np.asarray(self._origins[0] & _SQUASHED > 0)

    def layer_makes_whole_rows(self, field: int) -> bool:
        """Whether the layer of this field has values for all the others too. Its size tells that
        even where the arithmetic of a box hides the layer."""
        sources = self._origins[:, field] // _TENSOR
        shape = static_shape(layer) if (layer := self.outputs.tensors[sources[0]]) else ()
        return bool(math.prod(shape or ()) >= np.sum(sources == sources[0]) * self.width)

    @property
    def are_probabilities(self) -> bool:
        return are_probabilities(self.values)

    @property
    def are_whole(self) -> bool:
        return np.array_equal(self.values, np.rint(self.values))

    def blocks(self) -> list["Table"]:
        """The runs of fields that one layer makes."""
        ends = [0, *(np.flatnonzero(np.diff(self.sources)) + 1).tolist(), self.width]
        return [self.cut(*pair) for pair in pairwise(ends)]

    @cached_property
    def grid(self) -> Grid | None:
        """Where its first field comes from the cells of Convs."""
        numbers, places = np.divmod(self._origins[:, 0] & ~_SQUASHED, _TENSOR)
        cells, strides = np.zeros((2, self.count, 2))
        anchors, earlier = np.zeros(self.count, int), 0
        for number in dict.fromkeys(numbers.tolist()):
            tensor, rows = self.outputs.tensors[number], numbers == number
            if not made_by(tensor, *_MAKE_MAPS) or len(shape := static_shape(tensor) or ()) != 4:
                return None
            _, channels, y, x = np.unravel_index(places[rows], shape)
            cells[rows], strides[rows] = np.stack([x, y], -1), self.outputs.sides / shape[:1:-1]
            distinct, own = np.unique(channels, return_inverse=True)
            anchors[rows], earlier = earlier + own, earlier + len(distinct)
        return Grid(cells, strides, anchors)

    def tensor(self, sketch: Sketch) -> ir.Value:
        """[1, rows, fields]."""
        value, shape = sketch.input(spec_of(self.value)), self.outputs.shapes[self.value]
        if scales := output_scales(self.value):
            value = sketch.op("Mul", sketch.op("Sub", value, scales[1]), scales[0])
        if self.axis not in (None, len(shape) - 1):
            order = [axis for axis in range(len(shape)) if axis != self.axis]
            value = sketch.op("Transpose", value, perm=[*order, self.axis])
        if len(shape) != 3 or self.axis is None:
            value = sketch.op("Reshape", value, [1, self.count, -1])
        return sketch.columns(value, self.start, self.end)

    def probabilities(self, sketch: Sketch) -> ir.Value:
        own = self.tensor(sketch)
        return own if self.are_probabilities else sketch.op("Sigmoid", own)

    def pixels(self, sketch: Sketch, size: int = 2) -> ir.Value:
        """Its points, each of `size` numbers, in pixels even where the model gives shares."""
        points = self.values.reshape(-1, size)[:, :2]
        points = points[points.any(axis=1)]  # a model that suppresses boxes pads with zeros
        if not len(points) or np.quantile(np.abs(points), 0.9) > _MOST_SHARE:
            return self.tensor(sketch)
        sides = np.append(self.outputs.sides, [1] * (size - 2))
        return sketch.op("Mul", self.tensor(sketch), np.tile(sides, self.width // size))
