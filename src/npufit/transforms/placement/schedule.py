"""Nodes with their devices as the fewest parts that run in order."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from npufit.graph.queries import given, reads
from npufit.graph.shapes import size_in_bytes

# A tensor whose size depends on the data stays within its part wherever it can.
_LOOSE = 1 << 60


def schedule(nodes: Sequence[ir.Node], devices: Mapping[ir.Node, str]) -> list[list[ir.Node]]:
    kinds = list(dict.fromkeys(devices[node] for node in nodes))
    turns = (_earliest(nodes, devices, kinds[i:] + kinds[:i]) for i in range(len(kinds)))
    turn_of = min(turns, key=lambda order: len({*order.values()}))
    _put_off(nodes, devices, turn_of)
    return [[n for n in nodes if turn_of[n] == turn] for turn in sorted({*turn_of.values()})]


def _earliest(
    nodes: Sequence[ir.Node], devices: Mapping[ir.Node, str], cycle: Sequence[str]
) -> dict[ir.Node, int]:
    """The devices take turns, and each runs all that it can."""
    turn_of: dict[ir.Node, int] = {}
    for node in nodes:
        makers = (value.producer() for value in reads(node))
        ready = max((turn_of[maker] for maker in makers if maker in turn_of), default=0)
        turn_of[node] = ready + (cycle.index(devices[node]) - ready) % len(cycle)
    return turn_of


def _put_off(
    nodes: Sequence[ir.Node], devices: Mapping[ir.Node, str], turn_of: dict[ir.Node, int]
) -> None:
    """Moves a node to its readers' part where fewer bytes then pass between parts."""
    readers: dict[ir.Value, list[ir.Node]] = {}
    for node in nodes:
        for value in reads(node):
            readers.setdefault(value, []).append(node)

    def passed(node: ir.Node) -> int:
        total = 0
        for value in {*reads(node), *given(node.outputs)}:
            maker = value.producer()
            if maker in turn_of or value.is_graph_input():
                turns = {turn_of[reader] for reader in readers.get(value, ())} - {
                    turn_of[maker] if maker else -1
                }
                size = size_in_bytes(value)
                # Each loose tensor outweighs the one before it, so that their makers follow.
                total += len(turns) * (_LOOSE * (1 + (maker is node)) if size is None else size)
        return total

    for node in reversed(nodes):
        later = [reader for value in node.outputs for reader in readers.get(value, ())]
        first = min(later, key=turn_of.__getitem__, default=None)
        if first is not None and devices[first] == devices[node]:
            now, before = turn_of[node], passed(node)
            turn_of[node] = turn_of[first]
            if passed(node) > before:
                turn_of[node] = now
