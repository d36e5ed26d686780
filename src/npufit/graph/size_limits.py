"""The largest model that npufit takes on. A file of 1 KB can describe far more."""

import graphlib
import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import onnx
import onnx_ir as ir

from npufit.errors import NpufitError
from npufit.tensors.spec import show_shape

MOST_NODES = 500_000
MOST_DEPTH = 24
MOST_TENSOR_BYTES = 16 << 30
TOO_DEEP = (
    f"nests subgraphs or functions more than {MOST_DEPTH} deep, which is npufit's limit. "
    "Export it with fewer branches and loops inside one another."
)

# A domain, a name and an overload.
_Operator = tuple[str, str, str]


def require_bounded_graph(model: onnx.ModelProto, path: Path) -> None:
    """Counts each function's body once for each call, without writing it out."""
    bodies = {(f.domain, f.name, f.overload): _uses(f.node) for f in model.functions}
    callees = {name: {c for c, _ in uses if c in bodies} for name, uses in bodies.items()}
    extents: dict[_Operator, tuple[int, int]] = {}
    try:
        for name in graphlib.TopologicalSorter(callees).static_order():
            nodes, depth = _extent(bodies[name], extents)
            extents[name] = nodes, depth + 1
    except graphlib.CycleError:
        raise NpufitError(f"a function in {path} calls itself. Export the model again.") from None
    nodes, depth = _extent(_uses(model.graph.node), extents)
    if depth > MOST_DEPTH:
        raise NpufitError(f"{path} {TOO_DEEP}")
    if nodes > MOST_NODES:
        raise NpufitError(
            f"{path} has {nodes:,} nodes, and npufit's limit is {MOST_NODES:,}. "
            "Export it in parts, or with its loops not unrolled."
        )


def _uses(nodes: Iterable[onnx.NodeProto], depth: int = 0) -> Counter[tuple[_Operator, int]]:
    """How often each operator stands at each depth."""
    uses: Counter[tuple[_Operator, int]] = Counter()
    for node in nodes:
        uses[(node.domain, node.op_type, node.overload), depth] += 1
        for attr in node.attribute:
            for graph in [attr.g] if attr.HasField("g") else attr.graphs:
                uses.update(_uses(graph.node, depth + 1))
    return uses


def _extent(
    uses: Counter[tuple[_Operator, int]], functions: dict[_Operator, tuple[int, int]]
) -> tuple[int, int]:
    nodes = deepest = 0
    for (operator, depth), count in uses.items():
        size, inner = functions.get(operator, (1, 0))
        nodes, deepest = nodes + count * max(size, 1), max(deepest, depth + inner)
    return nodes, deepest


def require_bounded(value: ir.Value, symbolic_size: int = 1) -> None:
    """`symbolic_size` is for those past the first axis."""
    if value.shape is None or value.dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED):
        return
    assert value.dtype is not None
    sizes = [
        size if isinstance(size, int) else symbolic_size if axis else 1
        for axis, size in enumerate(value.shape)
    ]
    if (size := math.prod(sizes) * value.dtype.bitwidth // 8) > MOST_TENSOR_BYTES:
        raise NpufitError(
            f"tensor {value.name!r} of shape {show_shape(sizes)} takes {size >> 30:,} GiB, and "
            f"npufit's limit is {MOST_TENSOR_BYTES >> 30} GiB a tensor. Give smaller sizes with "
            "--shape, or export the model for smaller inputs."
        )
