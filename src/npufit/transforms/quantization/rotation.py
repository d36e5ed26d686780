"""Turning a transformer's residual stream, so that its few loud channels spread over all.

A LayerNormalization without gains commutes with a rotation that keeps the mean (Ashkboos et al.,
2024: SliceGPT and QuaRot). So the rotation hides in the weights, and costs no time.
Where the residual sum reads the normalisation itself, as in BERT, one more product is the bridge
from one stream to the next.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import onnx_ir as ir

from npufit.graph.edit import Editor
from npufit.graph.queries import attribute, constant, given, input_at, name_of
from npufit.graph.section import live_nodes
from npufit.graph.simplifying.simplify import drop_unused
from npufit.tensors.spec import Array, Sample
from npufit.transforms.quantization.calibration import tensor_values
from npufit.transforms.quantization.channel_groups import (
    Group,
    by_groups,
    change_inputs,
    closed_groups,
    data_axis,
    group_of,
    is_normalisation,
)
from npufit.transforms.quantization.layers import add_to_bias, has_weights, set_constant

# The stream's ranges must shrink to this share; and to this one, if that takes more products.
_WORTH_TURNING, _WORTH_A_BRIDGE = 0.85, 0.6


def rotate_streams(model: ir.Model, samples: Sequence[Sample]) -> bool:
    """Whether it has turned any."""
    rotations, bridged = _worth_turning(model.clone(), samples)
    editor = Editor(model)
    for node in [node for node in model.graph if node.name in bridged]:
        _bridge(editor, node)
    for stream in _streams(model.graph) if rotations else ():
        if (rotation := rotations.get(name_of(stream.normalisations[0]))) is not None:
            stream.change(editor, rotation)
            for node in stream.normalisations:
                _fold_gains(editor, _after(node), rotation)
    drop_unused(model)
    return bool(rotations)


def _worth_turning(copy: ir.Model, samples: Sequence[Sample]) -> tuple[dict[str, Array], set[str]]:
    """By their names: each normalisation's rotation, and those that need a bridge."""
    editor, norms = Editor(copy), [*filter(is_normalisation, live_nodes(copy.graph))]
    bridges = {_bridge(editor, n): name_of(n) for n in norms if not _takes_gains(_after(n))}
    streams, chosen, bridged = _streams(copy.graph), dict[str, Array](), set[str]()
    rotations = [_rotation(_width(s.normalisations[0]), seed) for seed, s in enumerate(streams)]
    shares = _shrinkings(copy, streams, rotations, samples)
    for stream, rotation, share in zip(streams, rotations, shares, strict=True):
        after = (node for norm in stream.normalisations for node in _after(norm).takers)
        needed = {bridges[node] for node in (*stream.makers, *after) if node in bridges}
        if share < (_WORTH_A_BRIDGE if needed else _WORTH_TURNING):
            chosen |= dict.fromkeys(map(name_of, stream.normalisations), rotation)
            bridged |= needed
    return chosen, bridged


def _streams(graph: ir.Graph) -> list[Group]:
    return [
        stream
        for stream in closed_groups(live_nodes(graph))
        if stream.normalisations and stream.is_linear
        if all(_takes_gains(_after(node)) for node in stream.normalisations)
    ]


def _after(normalisation: ir.Node) -> Group:
    return group_of(normalisation.outputs[0], data_axis(normalisation))


def _width(normalisation: ir.Node) -> int:
    return np.size(np.asarray(constant(normalisation.inputs[1])))


def _bridge(editor: Editor, normalisation: ir.Node) -> ir.Node:
    """A product that changes nothing yet, for all that read this node but products."""
    value, draft = normalisation.outputs[0], editor.draft(normalisation)
    uses = [
        use for use in value.uses() if use.node.op_type != "MatMul" or not has_weights(use.node)
    ]
    copy = draft.op("MatMul", value, np.eye(_width(normalisation), dtype=np.float32))
    shifted = draft.op("Add", copy, np.zeros(_width(normalisation), np.float32))
    draft.pass_through(value, shifted, uses)
    return draft.nodes[0]


def _takes_gains(group: Group) -> bool:
    """Only products read it, so nothing pads it with zeros."""
    moves = all(node.op_type not in ("Add", "Concat", "Pad", "Sub") for node in group.passing)
    products = all(node.op_type != "Conv" for node in group.takers)
    alone = len(group.makers) == 1 and not group.normalisations
    scaled = any(attribute(n, name, 1) != 1 for n in group.takers for name in ("alpha", "beta"))
    linear = Group(passing=group.passing, curves=group.curves).is_linear
    return group.is_closed and alone and moves and products and linear and not scaled


def _rotation(width: int, seed: int) -> Array:
    """It leaves the direction of all ones as it is.

    Between two equal ones a bridge would be nearly diagonal, which int8 weights hold badly.
    """
    random = np.random.default_rng(seed)
    first, second = (
        np.linalg.qr(np.column_stack([np.ones(width), random.standard_normal((width, width - 1))]))[
            0
        ]
        for _ in range(2)
    )
    second[:, 0] = first[:, 0]
    return np.asarray(first @ second.T, np.float32)


def _shrinkings(
    model: ir.Model, streams: Sequence[Group], rotations: Sequence[Array], samples: Sequence[Sample]
) -> list[float]:
    """For each stream, the mean share of their ranges that its tensors would keep."""
    names = [[name_of(given(n.inputs)[0]) for n in stream.normalisations] for stream in streams]
    shares: list[list[float]] = [[] for _ in streams]
    for tensors in tensor_values(model, [*chain(*names)], samples) if streams else ():
        for own, inputs, rotation in zip(shares, names, rotations, strict=True):
            arrays = (tensors[name] for name in inputs if np.ptp(tensors[name]))
            own += [np.ptp(array @ rotation) / np.ptp(array) for array in arrays]
    return [float(np.mean(own or [1])) for own in shares]


def _fold_gains(editor: Editor, group: Group, rotation: Array) -> None:
    (normalisation,) = group.makers
    gains, shifts = (constant(input_at(normalisation, place)) for place in (1, 2))
    assert gains is not None
    for node in group.takers:
        weights = by_groups(node)[0, ..., 0]
        change_inputs(editor, node, gains[:, None] * rotation)
        if shifts is not None:
            add_to_bias(editor, node, weights @ shifts)
    set_constant(editor, normalisation, 1, np.ones_like(gains))
    set_constant(editor, normalisation, 2, np.zeros_like(gains))
    group.rename(editor)
