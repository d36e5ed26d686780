"""GridSample as arithmetic on the grid and GatherElements."""

from itertools import product

import onnx_ir as ir

from npufit.graph.declined import need_shape
from npufit.graph.edit import Draft
from npufit.graph.queries import attribute, given

_CUBIC = -0.75
# A pixel's place along one axis, and its weight.
_Tap = tuple[ir.Value, ir.Value]


def grid_sample(new: Draft) -> ir.Value:
    x, grid = given(new.node.inputs)
    batch, channels, height, width = need_shape(x)
    _, rows, columns, _ = need_shape(grid)
    points = new.op("Cast", new.op("Reshape", grid, [batch, 1, -1, 2]), to=ir.DataType.FLOAT)
    across, down = (
        _taps(new, new.op("Reshape", new.op("Slice", points, [i], [i + 1], [3]), [0, 1, -1]), size)
        for i, size in enumerate((width, height))
    )
    pixels, total = new.op("Reshape", x, [batch, channels, -1]), None
    for (column, by_column), (row, by_row) in product(across, down):
        places = new.op("Add", new.op("Mul", row, width), column)
        places = new.op("Expand", places, [batch, channels, rows * columns])
        weight = new.op("Cast", new.op("Mul", by_column, by_row), to=x.dtype)
        share = new.op("Mul", new.op("GatherElements", pixels, places, axis=2), weight)
        total = share if total is None else new.op("Add", total, share)
    return new.op("Reshape", total, [batch, channels, rows, columns])


def _taps(new: Draft, coordinate: ir.Value, size: int) -> list[_Tap]:
    corners = attribute(new.node, "align_corners")
    low, high = (0.0, size - 1.0) if corners else (-0.5, size - 0.5)
    place = new.op("Mul", new.op("Add", coordinate, 1.0), (high - low) / 2)
    taps = []
    for pixel, weight in _neighbours(new, new.op("Add", place, low)):
        padding = attribute(new.node, "padding_mode", "zeros")
        if padding == "reflection" and high > low:
            period = 2 * (high - low)
            turned = new.op("Mod", new.op("Abs", new.op("Sub", pixel, low)), period, fmod=1)
            pixel = new.op("Sub", high, new.op("Abs", new.op("Sub", turned, high - low)))
        inside = new.op("Clip", pixel, 0.0, size - 1.0)
        if padding == "zeros":
            outside = new.op("Clip", new.op("Abs", new.op("Sub", pixel, inside)), 0.0, 1.0)
            weight = new.op("Mul", weight, new.op("Sub", 1.0, outside))
        taps.append((new.op("Cast", inside, to=ir.DataType.INT64), weight))
    return taps


def _neighbours(new: Draft, place: ir.Value) -> list[_Tap]:
    mode = attribute(new.node, "mode", "bilinear")
    if mode == "nearest":
        return [(new.op("Round", place), new.op("Cast", 1.0, to=ir.DataType.FLOAT))]
    first = new.op("Floor", place)
    past = new.op("Sub", place, first)
    short = new.op("Sub", 1.0, past)
    if mode == "bilinear":
        return [(first, short), (new.op("Add", first, 1.0), past)]

    def near(distance: ir.Value) -> ir.Value:
        slope = new.op("Sub", new.op("Mul", distance, _CUBIC + 2), _CUBIC + 3)
        return new.op("Add", new.op("Mul", slope, new.op("Mul", distance, distance)), 1.0)

    def far(beyond: ir.Value, rest: ir.Value) -> ir.Value:
        return new.op("Mul", new.op("Mul", beyond, _CUBIC), new.op("Mul", rest, rest))

    weights = (far(past, short), near(past), near(short), far(short, past))
    return [(new.op("Add", first, step - 1.0), weight) for step, weight in enumerate(weights)]
