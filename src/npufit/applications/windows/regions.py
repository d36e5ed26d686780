"""The groups of nodes that can run in windows together."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from npufit.applications.windows.reach import POINTWISE, Reach, reach_of
from npufit.applications.windows.runs import Runs
from npufit.applications.windows.sizes import HEAVY, deciding_sizes, shaping_inputs
from npufit.graph.declined import Declined, need
from npufit.graph.queries import given, is_float, reads
from npufit.graph.section import live_nodes

_SPREADING = ("ConstantOfShape", "Expand", "Tile")


@dataclass(frozen=True)
class Local:
    """A node whose result at a position depends only on the positions near it."""

    reach: Reach
    # What it reads in windows, and what it reads whole. A window makes the rest by itself.
    cut: tuple[ir.Value, ...]
    whole: tuple[ir.Value, ...]

    @property
    def inputs(self) -> tuple[ir.Value, ...]:
        return (*self.cut, *self.whole)


# In the graph's order. No path leaves a region and comes back to it.
Region = dict[ir.Node, Local]


class Survey:
    def __init__(self, model: ir.Model, runs: Runs) -> None:
        self._runs, self._nodes = runs, live_nodes(model.graph)
        # Tensors that are the same at every position, with the data that they are spread from.
        self._even: dict[ir.Value, tuple[ir.Value, ...]] = {}
        self._local: dict[ir.Node, Local] = {}
        # Why each other node with an open axis cannot run in windows.
        self.obstacles: dict[ir.Node, str] = {}
        # Rounding there would change a length, and so move all that follows.
        deciding = deciding_sizes(model.graph)
        for node in self._nodes:
            try:
                need(node not in deciding or node.op_type not in HEAVY, "its values decide a size")
                cut, whole = self._operands(node)
                if cut:
                    self._local[node] = Local(reach_of(model, node, cut, runs), cut, whole)
                elif self._spreads(node):
                    self._even[node.outputs[0]] = whole
            except Declined as declined:
                self.obstacles[node] = str(declined)

    def _operands(self, node: ir.Node) -> tuple[tuple[ir.Value, ...], tuple[ir.Value, ...]]:
        runs, shaping = self._runs, shaping_inputs(node)
        need(not runs.data.intersection(shaping), "the data decide the size of its result")
        cut, whole = list[ir.Value](), list[ir.Value]()
        for value in dict.fromkeys(reads(node)):
            if value in self._even:
                whole += self._even[value]
            elif value in runs.live and value not in shaping and not runs.is_steady(value):
                (cut if runs.open_axes(value) else whole).append(value)
        return tuple(cut), tuple(whole)

    def _spreads(self, node: ir.Node) -> bool:
        runs, result = self._runs, node.outputs[0]
        if node.op_type not in (*_SPREADING, *POINTWISE, "Transpose", "Unsqueeze"):
            return False
        if len(runs.open_axes(result)) != 1:
            return False
        return node.op_type != "Tile" or runs.shape(given(node.inputs)[0])[runs.axis(result)] == 1

    def regions(self) -> list[Region]:
        """Each after those that it reads."""
        # A node's depth counts how often a path to it has left the local nodes.
        depths: dict[ir.Node, int] = {}
        levels: dict[int, Region] = defaultdict(dict)
        for node in self._nodes:
            local = self._local.get(node)
            before = (value.producer() for value in (local.inputs if local else reads(node)))
            depths[node] = max(
                (depths[o] + (o in self._local and not local) for o in before if o in depths),
                default=0,
            )
            level = levels[depths[node]]
            # What comes before the first heavy node would only add inputs.
            if local and (node.op_type in HEAVY or any(v.producer() in level for v in local.cut)):
                level[node] = local
        return [r for depth in sorted(levels) for r in _connected(_trimmed(levels[depth]))]


def _trimmed(level: Region) -> Region:
    """Without the nodes at its end that make integers or flags, which the CPU does better."""
    for node in reversed(list(level)):
        outputs = given(node.outputs)
        floats = all(is_float(value) for value in outputs)
        if not floats and not any(r in level for value in outputs for r in value.consumers()):
            del level[node]
    return level


def _connected(level: Region) -> Iterator[Region]:
    left = dict(level)
    while left:
        group, pending = set(), [next(iter(left))]
        while pending:
            if (node := pending.pop()) in left:
                group.add(node)
                for value in (*left.pop(node).cut, *node.outputs):
                    readers = [r for r in value.consumers() if r in left and value in left[r].cut]
                    pending += [*readers, *filter(None, [value.producer()])]
        yield {node: local for node, local in level.items() if node in group}
