"""Random nodes as inputs, so that two models can be compared on the same noise."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from npufit.graph.edit import Draft, Editor
from npufit.graph.lineage import origins
from npufit.graph.queries import (
    attribute,
    given,
    is_random,
    name_of,
    opset_of,
    static_shape,
    subgraphs,
)
from npufit.graph.simplifying.inline import inline_functions
from npufit.graph.simplifying.simplify import simplify
from npufit.runtime.noise import NoiseInput

# A prime, so that where a tensor is larger than the pool, its rows still start at different places.
POOL = 262_139
# Nested loops are numbered as if each inner one ran this many times.
_TURNS = 1009
_OPSET_WITH_RANGE = 11
_MARK = "npufit.random"


def replace_random_nodes(model: ir.Model) -> tuple[NoiseInput, ...]:
    """Adds an input for each random node that the outputs need, and changes no other node.

    Pin the input shapes first. Where the noise's shape is then fixed, the input has that shape.
    Else it is a flat pool, which the graph cuts to the shape, and repeats if it is too short.
    A node in a Scan stays, as does one that needs a pool below opset 11.
    """
    if any(is_random(node) for f in model.functions.values() for node in f.all_nodes()):
        inline_functions(model)
    found = list(_random_nodes(model.graph, ()))
    if not found:
        return ()
    editor, copies, noise = Editor(model), _as_simplified(model, found), []
    for node, loops in found:
        if not (seen := copies[name_of(node)]) or any(loop.op_type != "Loop" for loop in loops):
            continue
        shapes = {_noise_shape(draw) for draw in seen}
        shape = shapes.pop() if len(shapes) == 1 else None
        if (is_pool := shape is None or bool(loops)) and opset_of(model) < _OPSET_WITH_RANGE:
            continue
        if shape is not None and loops:
            unrolled = len(loops) == 1 and len(seen) > 1
            shape = (len(seen) * max(math.prod(shape), 1),) if unrolled else None
        value = ir.Value(
            name=editor.names.fresh("noise"),
            type=ir.TensorType(ir.DataType.FLOAT),
            shape=ir.Shape((POOL,) if shape is None else shape),
        )
        model.graph.inputs.append(value)
        noise.append(_described(node, name_of(value)))
        draft, dtype = editor.draft(node), seen[0].outputs[0].dtype or ir.DataType.FLOAT
        drawn = _from_pool(draft, value, loops) if is_pool else value
        draft.commit([_result(draft, drawn, dtype)])
    return tuple(noise)


def _random_nodes(
    graph: ir.Graph, loops: tuple[ir.Node, ...]
) -> Iterator[tuple[ir.Node, tuple[ir.Node, ...]]]:
    """Each with the nodes around it that run it many times."""
    for node in graph:
        if is_random(node):
            yield node, loops
        for body in subgraphs(node):
            yield from _random_nodes(body, loops if node.op_type == "If" else (*loops, node))


def _as_simplified(
    model: ir.Model, found: Sequence[tuple[ir.Node, object]]
) -> dict[str, list[ir.Node]]:
    """Only simplification shows the shapes. It drops dead nodes, and copies those of a loop."""
    for node, _ in found:
        node.meta[_MARK] = name_of(node)
    simplify(simplified := model.clone())
    copies = defaultdict(list)
    for node in filter(is_random, simplified.graph.all_nodes()):
        copies[node.meta[_MARK]].append(node)
    return copies


def _noise_shape(node: ir.Node) -> tuple[int, ...] | None:
    shape = static_shape(node.inputs[0]) if node.inputs else tuple(attribute(node, "shape", ()))
    if node.op_type == "Multinomial" and shape is not None:
        return attribute(node, "sample_size", 1), *shape
    return shape


def _described(node: ir.Node, name: str) -> NoiseInput:
    origin = (*origins(node), name_of(node))[0]
    if node.op_type == "Multinomial":
        return NoiseInput(name, origin, "gumbel")
    if node.op_type.startswith("RandomNormal"):
        mean, scale = attribute(node, "mean", 0.0), attribute(node, "scale", 1.0)
        return NoiseInput(name, origin, "normal", mean, scale)
    low, high = attribute(node, "low", 0.0), attribute(node, "high", 1.0)
    return NoiseInput(name, origin, "uniform", low, high - low)


def _from_pool(draft: Draft, pool: ir.Value, loops: Sequence[ir.Node]) -> ir.Value:
    node, op = draft.node, draft.op
    if node.inputs:
        shape = op("Shape", node.inputs[0])
    else:
        shape = draft.constant(np.array(attribute(node, "shape", ()), np.int64))
    if node.op_type == "Multinomial":
        shape = op("Concat", [attribute(node, "sample_size", 1)], shape, axis=0)
    count = op("ReduceProd", shape, keepdims=0)
    places = op("Range", np.array(0, np.int64), count, np.array(1, np.int64))
    for depth, loop in enumerate(reversed(loops)):  # each turn takes the next stretch
        turn = attribute(loop, "body").inputs[0]
        stretch = op("Mul", count, np.array(pow(_TURNS, depth, POOL), np.int64))
        places = op("Add", places, op("Mul", stretch, turn))
    places = op("Mod", places, op("Size", pool))
    return op("Reshape", op("Gather", pool, places), shape)


def _result(draft: Draft, noise: ir.Value, dtype: ir.DataType) -> ir.Value:
    node, op = draft.node, draft.op
    if node.op_type in ("Bernoulli", "Multinomial"):
        chances = op("Cast", given(node.inputs)[0], to=int(ir.DataType.FLOAT))
        if node.op_type == "Bernoulli":
            noise = op("Less", noise, chances)
        else:  # the largest of log-probabilities plus Gumbel noise is a fair draw
            best = op("ArgMax", op("Add", noise, chances), axis=2, keepdims=0)
            noise = op("Transpose", best, perm=[1, 0])
    return op("Cast", noise, to=int(dtype))
