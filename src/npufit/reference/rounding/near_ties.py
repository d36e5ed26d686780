"""Running the original's end again and again, with its near-ties falling at random."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from npufit.analysis.floors import chooses_a_floor
from npufit.errors import NpufitError
from npufit.graph.queries import PRODUCTS, given, is_constant, name_of, reads
from npufit.graph.stepwise import Tensors
from npufit.reference.rounding.decisions import (
    Evaluate,
    Uncertainty,
    decide_anew,
    decided,
    decides,
    deciding_inputs,
    in_doubt,
    selection_axis,
)
from npufit.tensors.spec import Array, Sample
from npufit.verdict.floor import Selected, TieTolerance

# With whole layers behind the decisions, each try takes long.
_TRIES, _TRIES_THROUGH_LAYERS = 32, 12
# Matching rows takes the square of their count.
_MOST_ROWS = 2000


def tail_of(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """The nodes that may decide by floats, and all that follow them."""
    reached: set[ir.Value] = set()
    tail = []
    for node in nodes:
        types = [value.dtype for value in given(node.inputs) if not is_constant(value)]
        floats = any(dtype is None or dtype.is_floating_point() for dtype in types)
        if (decides(node) and floats) or reached.intersection(reads(node)):
            reached.update(node.outputs)
            tail.append(node)
    return tail


def tie_tolerance(
    graph: ir.Graph,
    tail: Sequence[ir.Node],
    exact: Tensors,
    rounded: Tensors,
    evaluate: Evaluate,
    precision: str,
) -> TieTolerance:
    """`exact` and `rounded` hold what the nodes of `tail` read."""
    made = {value for node in tail for value in node.outputs}
    outputs = [value for value in graph.outputs if value in made]
    random = np.random.default_rng(0)
    doubts = {
        node: {
            value: Uncertainty.between(exact[value], rounded[value], precision)
            for value in deciding_inputs(node, exact)
            if in_doubt(node, exact[value])
        }
        for node in tail
        if decides(node) and not chooses_a_floor(node)
    }

    def through(step: Callable[[ir.Node, Tensors], Tensors]) -> Sample | None:
        tensors = dict(exact)
        try:
            for node in tail:
                tensors |= step(node, tensors)
        except NpufitError:  # no later node takes what this try has chosen
            return None
        return {name_of(value): tensors[value] for value in outputs}

    def at_random(node: ir.Node, tensors: Tensors) -> Tensors:
        moves = {v: doubt.draw(tensors[v], random) for v, doubt in doubts.get(node, {}).items()}
        return (
            decide_anew(node, tensors, moves, evaluate, random)
            if moves
            else evaluate(node, tensors)
        )

    wanted = {name_of(value): exact[value] for value in outputs}
    selections, taken = [], set[str]()
    for node in reversed(doubts):
        if selection := _selection(node, wanted, taken, exact, evaluate, through):
            selections.append(selection)
            taken.update(selection.axes)
    heavy = any(node.op_type in PRODUCTS for node in tail)
    seen = {name: [] if name in taken else [values, values] for name, values in wanted.items()}
    for _ in range(_TRIES_THROUGH_LAYERS if heavy else _TRIES):
        for name, array in (through(at_random) or {}).items():
            if name in taken:
                seen[name].append(array)
            elif array.shape == wanted[name].shape:
                seen[name] = [np.fmin(seen[name][0], array), np.fmax(seen[name][1], array)]
    return TieTolerance(seen, selections)


def _selection(
    chooser: ir.Node,
    wanted: Sample,
    taken: set[str],
    exact: Tensors,
    evaluate: Evaluate,
    through: Callable[[Callable[[ir.Node, Tensors], Tensors]], Sample | None],
) -> Selected | None:
    """The outputs whose rows a node chooses: they grow or turn round when its choice does."""
    if not decided(chooser):
        return None
    indices = evaluate(chooser, exact)[decided(chooser)[0]]
    axis = selection_axis(chooser, indices)
    if axis is None or indices.shape[axis] > _MOST_ROWS:
        return None
    count, listed = indices.shape[axis], chooser.op_type == "TopK"
    lanes = indices.size // max(count, 1) if listed else 1

    def changed(node: ir.Node, tensors: Tensors) -> Tensors:
        made = evaluate(node, tensors)
        change = np.flip if listed else _one_more
        return {v: change(a, axis) for v, a in made.items()} if node is chooser else made

    axes = {}
    for name, array in (((not listed or count > 1) and through(changed)) or {}).items():
        ours = wanted[name]
        for place in range(ours.ndim) if name not in taken else ():
            if listed:
                side_by_side = lanes == 1 or math.prod(ours.shape[:place]) == lanes
                found = ours.shape[place] == count and side_by_side and _turned(ours, array, place)
            else:
                found = array.ndim == ours.ndim and array.shape[place] != ours.shape[place]
            if found:
                axes[name] = place
                break
    return Selected(axes, lanes) if axes else None


def _one_more(indices: Array, axis: int) -> Array:
    row = np.zeros_like(indices, shape=[1 if a == axis else n for a, n in enumerate(indices.shape)])
    return np.concatenate([indices, row], axis)


def _turned(ours: Array, theirs: Array, axis: int) -> bool:
    if ours.shape != theirs.shape:
        return False
    near = 1e-4 * float(np.abs(ours.astype(np.float64)).max(initial=0))
    return bool(np.allclose(np.flip(ours, axis), theirs, rtol=0, atol=near))
