"""Where the page draws things: a row for each node, lanes for its edges, and points in the plot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import onnx_ir as ir

from npufit.graph.lineage import origins
from npufit.graph.queries import name_of, reads, spec_of
from npufit.graph.section import live_nodes
from npufit.results import Int8Try
from npufit.tensors.spec import show_shape

ROW, _LANE, _MOST_LANES = 24, 12, 14
_WIDTH, _HEIGHT, _LEFT, _TOP = 560, 190, 46, 10
_LEAST_ERROR, _MOST_ERROR = 1e-8, 10.0


@dataclass(frozen=True)
class Row:
    name: str
    operator: str
    shape: str
    x: int


@dataclass(frozen=True)
class Lanes:
    rows: list[Row]
    # An SVG path.
    edges: str
    width: int


def lay_out(graph: ir.Graph, inferred: ir.Graph, shown: Sequence[str] = ()) -> Lanes:
    """Like a history in git: it needs no zooming at any size. Nodes that only prepare weights are
    left out, unless they are among `shown`."""
    live, wanted = set(live_nodes(graph)), set(shown)
    nodes = [node for node in graph if node in live or wanted.intersection(origins(node))]
    items: list[ir.Value | ir.Node] = [*graph.inputs, *nodes]
    row_of = {item: row for row, item in enumerate(items)}
    sources = [
        sorted(
            {row_of[made] for value in reads(item) if (made := value.producer() or value) in row_of}
        )
        if isinstance(item, ir.Node)
        else []
        for item in items
    ]
    last_read = {source: row for row, earlier in enumerate(sources) for source in earlier}
    lanes: list[int] = []
    busy_until: dict[int, int] = {}
    edges = []
    for row, own in enumerate(sources):
        ending = sorted(lanes[source] for source in own if last_read[source] == row)
        free = (lane for lane in count() if busy_until.get(lane, 0) <= row)
        lanes.append(ending[0] if ending else next(free))
        busy_until[lanes[row]] = last_read.get(row, row)
        x, y = _x(lanes[row]), row * ROW + ROW // 2
        for source in own:
            start = _x(lanes[source])
            edges.append(f"M{start} {source * ROW + ROW // 2}V{y - ROW // 2}Q{start} {y} {x} {y}")
    known = {name_of(value): value for node in inferred for value in node.outputs}
    rows = [_row(item, known, _x(lane)) for item, lane in zip(items, lanes, strict=True)]
    return Lanes(rows, "".join(edges), _x(max(lanes, default=0)) + _LANE)


def _x(lane: int) -> int:
    return _LANE * (min(lane, _MOST_LANES) + 1)


def _row(item: ir.Value | ir.Node, known: Mapping[str, ir.Value], x: int) -> Row:
    value = item.outputs[0] if isinstance(item, ir.Node) else item
    value = known.get(name_of(value), value)
    shape = "" if value.shape is None else show_shape(spec_of(value).shape)
    if isinstance(item, ir.Node):
        return Row((origins(item) or [name_of(item)])[0], item.op_type, shape, x)
    return Row(name_of(item), "input", shape, x)


@dataclass(frozen=True)
class Plot:
    # Each row's x and y.
    points: dict[int, tuple[float, float]]
    # A y and its label, for each power of ten.
    ticks: list[tuple[float, str]]
    tolerance: float | None
    left: int = _LEFT
    right: int = _LEFT + _WIDTH
    bottom: int = _TOP + _HEIGHT


def plot(errors: Mapping[int, float], rows: int, tolerance: float | None) -> Plot:
    def power(error: float) -> float:
        return math.log10(min(max(error, _LEAST_ERROR), _MOST_ERROR))

    powers = [*map(power, errors.values()), *map(power, filter(None, [tolerance]))]
    low = math.floor(min(powers, default=-1))
    high = max(math.ceil(max(powers, default=0)), low + 1)

    def y(exponent: float) -> float:
        return round(_TOP + _HEIGHT * (high - exponent) / (high - low), 1)

    points = {
        row: (round(_LEFT + _WIDTH * (row + 0.5) / rows, 1), y(power(error)))
        for row, error in sorted(errors.items())
    }
    ticks = [
        (y(exponent), f"{10.0**exponent:g}".replace("e-0", "e-"))
        for exponent in range(low, high + 1)
    ]
    return Plot(points, ticks, y(power(tolerance)) if tolerance else None)


@dataclass(frozen=True)
class Scatter:
    # Each try's x, y and label.
    points: list[tuple[float, float, str]]
    # The labels of the axes' far ends. Both start at 0.
    most_time: str
    most_error: str
    left: int = _LEFT
    right: int = _LEFT + _WIDTH
    top: int = _TOP
    bottom: int = _TOP + _HEIGHT


def error_against_time(tried: Sequence[Int8Try]) -> Scatter | None:
    known = [(t.estimated_seconds, t.error, t) for t in tried if t.estimated_seconds and t.error]
    if len(known) < 2:
        return None
    slowest, worst = (1.1 * max(own) for own in zip(*(pair[:2] for pair in known), strict=True))
    points = [
        (
            round(_LEFT + _WIDTH * seconds / slowest, 1),
            round(_TOP + _HEIGHT * (1 - error / worst), 1),
            own.method + f", {own.kept_nodes} kept" * bool(own.kept_nodes),
        )
        for seconds, error, own in known
    ]
    return Scatter(points, f"{slowest * 1e3:.3g} ms", f"{worst:.2g}")
