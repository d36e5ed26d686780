"""Unique names, and for each node the nodes of the user's file that it came from."""

from collections import Counter
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from npufit.graph.queries import given, name_of

_ORIGINS = "npufit.origins"


def origins(*nodes: ir.Node) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in nodes for name in node.meta.get(_ORIGINS, ())))


def set_origins(node: ir.Node, names: tuple[str, ...]) -> None:
    node.meta[_ORIGINS] = names


def record_origins(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        # Its first output is the one thing by which a user can find an unnamed node.
        set_origins(node, (node.name or name_of(given(node.outputs)[0]),))


class Names:
    """Hands out names that nothing in a model has yet."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._tries: Counter[str] = Counter()

    @classmethod
    def of(cls, model: ir.Model) -> "Names":
        return cls([*map(name_of, model.graph.all_nodes()), *map(name_of, _values(model))])

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._tries[stem] += 1
            name = f"{stem}_{self._tries[stem]}"
        self._taken.add(name)
        return name


def make_names_unique(model: ir.Model) -> None:
    """Across subgraphs too, so that a node can move out of one. The main graph keeps its names."""
    names = Names.of(model)
    groups: list[list[ir.Node] | list[ir.Value]] = [
        list(model.graph.all_nodes()),
        list(dict.fromkeys((*model.graph.inputs, *model.graph.outputs, *_values(model)))),
    ]
    for group in groups:
        seen = {""}
        for item in group:
            if name_of(item) in seen:
                item.name = names.fresh(item.name or "node")
            seen.add(name_of(item))


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from (*graph.inputs, *graph.initializers.values())
        for node in graph:
            yield from given(node.outputs)
