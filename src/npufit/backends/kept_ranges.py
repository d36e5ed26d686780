"""Whether a compiler has kept the ranges that npufit gave it."""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from npufit.graph.given_ranges import given_ranges, layer_edges
from npufit.graph.lineage import origins
from npufit.graph.queries import made_by, name_of, read_by

# A zero point is a whole number, and some compilers count 128 steps for our 127.
_SAME = 1.02
# Each compiler has rules of its own, such as for a Concat. A few small changes do no harm.
_FEW, _ONE_BIT = 0.2, 2
_NAMED = 3
_FLAT = ("HardSigmoid", "Sigmoid", "Tanh")


def changed_ranges(
    graph: ir.Graph, found: Mapping[str, Sequence[float] | None], conditions: str
) -> list[str]:
    """Notices. `found` has the ends of the compiler's tensors, or None for a higher precision."""
    wanted, edges, changes = given_ranges(graph), layer_edges(graph), {}
    known = [value for value in edges if name_of(value) in found and not _is_at_a_table(value)]
    if edges and found.keys().isdisjoint(map(name_of, edges)):
        return [f"the compiler's results do not show that it kept npufit's ranges ({conditions})"]
    for value in known:
        if (ends := found[name_of(value)]) and (reach := _reach(wanted[name_of(value)])):
            factor = max(_reach(ends) / reach, reach / (_reach(ends) or reach))
            changes[value] = factor if edges[value].rounded else math.inf
    changed = sorted((v for v in changes if changes[v] > _SAME), key=lambda v: -changes[v])
    if not changed or (len(changed) <= _FEW * len(known) and changes[changed[0]] <= _ONE_BIT):
        return []
    nodes = [value.producer() or value.consumers()[0] for value in changed]
    return [
        f"the compiler changed npufit's range or precision for {len(changed)} of {len(known)} "
        f"tensors, most at {', '.join(map(repr, origins(*nodes)[:_NAMED]))} ({conditions})"
    ]


def _is_at_a_table(value: ir.Value) -> bool:
    """Compilers have their own ranges for these functions, which are flat beyond them."""
    return bool(made_by(value, *_FLAT) or read_by(value, *_FLAT))


def _reach(ends: Sequence[float]) -> float:
    return max(map(abs, ends))
