"""Turning a transformer's residual stream, so that its few loud channels spread over all.

A LayerNormalization without gains commutes with a rotation that keeps the mean (Ashkboos et al.,
2024: SliceGPT and QuaRot). So the rotation hides in the weights, and costs no time.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from npufit.graph.edit import Editor
from npufit.graph.queries import attribute, constant, input_at, name_of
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
)
from npufit.transforms.quantization.layers import add_to_bias, set_constant

# The stream's ranges must shrink to this share.
_WORTH_TURNING = 0.85


def rotate_streams(model: ir.Model, samples: Sequence[Sample]) -> bool:
    """Whether it has turned any."""
    editor, turned = Editor(model), False
    for stream in [
        g for g in closed_groups(live_nodes(model.graph)) if g.normalisations and g.is_linear
    ]:
        after = [group_of(node.outputs[0], data_axis(node)) for node in stream.normalisations]
        if not all(map(_takes_gains, after)):
            continue
        rotation = _rotation(np.size(np.asarray(constant(stream.normalisations[0].inputs[1]))))
        if _shrinks(model, stream, rotation, samples):
            stream.change(editor, rotation)
            for group in after:
                _fold_gains(editor, group, rotation)
            turned = True
    if turned:
        drop_unused(model)
    return turned


def _takes_gains(group: Group) -> bool:
    """Only products read it, so nothing pads it with zeros."""
    moves = all(node.op_type not in ("Add", "Concat", "Pad", "Sub") for node in group.passing)
    products = all(node.op_type != "Conv" for node in group.takers)
    alone = len(group.makers) == 1 and not group.normalisations
    scaled = any(attribute(n, name, 1) != 1 for n in group.takers for name in ("alpha", "beta"))
    linear = Group(passing=group.passing, curves=group.curves).is_linear
    return group.is_closed and alone and moves and products and linear and not scaled


def _rotation(width: int) -> Array:
    """A seeded one that leaves the direction of all ones as it is."""
    random = np.random.default_rng(0)
    first, second = (
        np.linalg.qr(np.column_stack([np.ones(width), random.standard_normal((width, width - 1))]))[
            0
        ]
        for _ in range(2)
    )
    second[:, 0] = first[:, 0]
    return np.asarray(first @ second.T, np.float32)


def _shrinks(model: ir.Model, stream: Group, rotation: Array, samples: Sequence[Sample]) -> bool:
    names = [name_of(value) for node in stream.normalisations if (value := node.inputs[0])]
    shares = [
        np.ptp(array @ rotation) / np.ptp(array)
        for tensors in tensor_values(model, names, samples)
        for array in tensors.values()
        if array.any()
    ]
    return bool(shares) and float(np.mean(shares)) < _WORTH_TURNING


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
