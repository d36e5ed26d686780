"""A model with npufit's ranges in the cache, as it takes far longer to make than to read."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir

from npufit.backends import cache
from npufit.graph.given_ranges import (
    LayerEdge,
    give_range,
    given_ranges,
    layer_edges,
    mark_layer_edge,
)
from npufit.graph.io import load_model, save_model
from npufit.graph.lineage import origins, set_origins
from npufit.graph.queries import name_of

_MODEL, _FACTS = "model.onnx", "facts.json"


def store_model(key: str, model: ir.Model) -> ir.Model:
    lineage = {name_of(node): origins(node) for node in model.graph.all_nodes()}
    edges = {name_of(value): edge for value, edge in layer_edges(model.graph).items()}
    with TemporaryDirectory(prefix="npufit-") as name:
        Path(name, _FACTS).write_text(json.dumps([lineage, given_ranges(model.graph), edges]))
        if len(save_model(model, Path(name, _MODEL))) == 1:  # else its weights stay on disk
            cache.store(key, Path(name))
    return model


def fetch_model(key: str) -> ir.Model | None:
    with TemporaryDirectory(prefix="npufit-") as name:
        if not cache.fetch(key, Path(name)):
            return None
        model = load_model(Path(name, _MODEL)).model
        lineage, ranges, edges = json.loads(Path(name, _FACTS).read_bytes())
    for node in model.graph.all_nodes():
        set_origins(node, tuple(lineage[node.name]))
    tensors = ir.convenience.create_value_mapping(model.graph)
    for tensor, ends in ranges.items():
        give_range(tensors[tensor], *ends)
    for tensor, edge in edges.items():
        mark_layer_edge(tensors[tensor], LayerEdge(*edge))
    return model
