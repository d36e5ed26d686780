"""Plain names for a compiler, by which its words lead back to the user's nodes."""

import re

import onnx_ir as ir

from npufit.graph.queries import given

# Compilers make their names by adding to ours.
_TAG = re.compile(r"(?<![A-Za-z0-9])(?:(?P<kind>in|out|node)(?P<number>\d{1,9}))(?![0-9])")


class Numbering:
    """Renames a model's inputs to in0, its outputs to out0, and the rest to node0 or node0_0."""

    def __init__(self, model: ir.Model) -> None:
        graph = model.graph
        self.nodes, self._numbers = list(graph), {node.name: n for n, node in enumerate(graph)}
        self._edges = {
            "in": [[*value.consumers()][:1] for value in graph.inputs],
            "out": [[*filter(None, [value.producer()])] for value in graph.outputs],
            "node": [[node] for node in graph],
        }
        weights = list(graph.initializers.values())
        for stem in ("\0", "weight"):  # in two steps, as the graph allows no name twice
            for number, value in enumerate(weights):
                value.name = f"{stem}{number}"
        for number, node in enumerate(graph):
            node.name = f"node{number}"
            for value in given(node.outputs):
                value.name = value.name and f"node{number}_{value.index()}"
        for stem, values in (("in", graph.inputs), ("out", graph.outputs)):
            for number, value in enumerate(values):
                value.name = f"{stem}{number}"

    def named(self, names: set[str]) -> list[ir.Node]:
        """The nodes that had these names before."""
        return [self.nodes[self._numbers[name]] for name in sorted(names) if name in self._numbers]

    def find(self, text: str) -> list[ir.Node]:
        """The node that the first of our names in the text stands for, if there is one."""
        for found in _TAG.finditer(text):
            known, number = self._edges[found["kind"]], int(found["number"])
            if number < len(known):
                return known[number]
        return []
