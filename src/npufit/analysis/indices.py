"""The tensors that a node reads as indices, and the values at which the original does not fail."""

from dataclasses import dataclass

import onnx_ir as ir

from npufit.graph.queries import (
    RECURRENT,
    attribute,
    constant,
    given,
    input_at,
    made_by,
    static_shape,
)

_ALONG_ONE_AXIS = ("Gather", "GatherElements", "ScatterElements")
_ALONG_SEVERAL = ("GatherND", "ScatterND")
INDEX_OPERATORS = (*_ALONG_ONE_AXIS, *_ALONG_SEVERAL, "OneHot")
_LENGTHS_INPUT = 4
_LAST_KEY_INPUT = 5

# The least and the greatest value.
Span = tuple[float, float]


@dataclass(frozen=True)
class Index:
    node: ir.Node
    place: int
    # The valid values. Several are for the columns of its last axis.
    spans: tuple[tuple[int, int], ...]

    @property
    def value(self) -> ir.Value:
        value = self.node.inputs[self.place]
        assert value is not None
        return value

    @property
    def widest(self) -> tuple[int, int]:
        return min(low for low, _ in self.spans), max(high for _, high in self.spans)

    @property
    def narrowest(self) -> tuple[int, int]:
        return max(low for low, _ in self.spans), min(high for _, high in self.spans)

    @property
    def is_strict(self) -> bool:
        """Whether another value is an error. OneHot gives zeros for it."""
        return self.node.op_type != "OneHot"


def index_of(node: ir.Node) -> Index | None:
    """None: it takes no index, or its table has no fixed size."""
    table = input_at(node, 0)
    if node.op_type == "GroupQueryAttention":
        return _last_key(node)
    if node.domain or table is None:
        return None
    shape, operator = list(table.shape or ()), node.op_type
    place, sizes = 1, list[object]()
    if operator == "OneHot" and (depth := constant(node.inputs[1])) is not None:
        place, sizes = 0, [int(depth.item())]
    elif operator in _ALONG_ONE_AXIS and shape:
        sizes = [shape[attribute(node, "axis", 0)]]
    elif operator in _ALONG_SEVERAL and (columns := list(given(node.inputs)[1].shape or ())[-1:]):
        count = columns[0] if isinstance(columns[0], int) else 0
        sizes = [*shape[attribute(node, "batch_dims", 0) :][:count]]
    elif operator in RECURRENT and given(node.inputs[_LENGTHS_INPUT:][:1]) and shape:
        return _lengths(node, _LENGTHS_INPUT, shape[attribute(node, "layout", 0)])
    elif operator == "ReverseSequence" and shape:
        return _lengths(node, 1, shape[attribute(node, "time_axis", 0)])
    spans = tuple((-size, size - 1) for size in sizes if isinstance(size, int))
    return Index(node, place, spans) if spans and len(spans) == len(sizes) else None


def _lengths(node: ir.Node, place: int, steps: object) -> Index | None:
    return Index(node, place, ((0, steps),)) if isinstance(steps, int) else None


def _last_key(node: ir.Node) -> Index | None:
    """npufit writes this operator out for a full cache, with no padding."""
    query, past = (static_shape(input_at(node, place)) for place in (0, 3))
    if query is None or input_at(node, _LAST_KEY_INPUT) is None:
        return None
    last = query[1] + (past[2] if past else 0) - 1
    return Index(node, _LAST_KEY_INPUT, ((last, last),))


def index_at(node: ir.Node, place: int) -> Index | None:
    index = index_of(node)
    return index if index and index.place == place else None


def counted_from_start(value: ir.Value) -> tuple[ir.Value, int] | None:
    """For `Where(i < 0, i + sizes, i)`: i, and the largest of the sizes."""
    where = made_by(value, "Where")
    if where is None:
        return None
    flag, raised, index = given(where.inputs)
    less, add = made_by(flag, "Less"), made_by(raised, "Add")
    if less is None or add is None or less.inputs[0] is not index or add.inputs[0] is not index:
        return None
    zero, sizes = constant(less.inputs[1]), constant(add.inputs[1])
    if zero is None or zero.any() or sizes is None or static_shape(value) != static_shape(index):
        return None
    return index, int(sizes.max())
