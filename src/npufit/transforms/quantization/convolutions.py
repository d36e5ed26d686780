"""Preparing Convs for int8: channels of like ranges, and biases that make up for the rounding.

Both follow Nagel et al., 2019, with ranges and means taken from samples.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from npufit.backends.int8_sums import largest_pairs
from npufit.graph.edit import Editor
from npufit.graph.queries import attribute, constant, given, name_of, read_by, set_input
from npufit.graph.simplifying.simplify import drop_unused
from npufit.tensors.spec import Array, Sample
from npufit.transforms.quantization.calibration import tensor_values
from npufit.transforms.quantization.layers import WEIGHT_STEPS, has_weights

# A positive factor for each channel passes through these unchanged.
_KEEP_FACTORS = ("LeakyRelu", "MaxPool", "Relu")
# A channel that was idle on the samples counts as this much of the largest.
_LEAST_SHARE = 1 / 64


def equalize_convolutions(model: ir.Model, samples: Iterable[Sample]) -> dict[str, Array]:
    """Returns the mean of each channel that a Conv then reads, by the tensor's name."""
    convs, editor = [node for node in model.graph if _is_conv(node)], Editor(model)
    peaks, means = _channel_statistics(model, convs, samples)
    for conv in convs:
        if (tensor := _between_convs(conv)) is None:
            continue
        readers, name = tensor.consumers(), name_of(tensor)
        heaviest = np.max([np.abs(_by_input(node)).max(axis=1) for node in readers], axis=0)
        factors = np.sqrt(_floored(peaks[name]) / _floored(heaviest))
        factors /= np.median(factors)
        for place, value in enumerate(given(conv.inputs)[1:], 1):
            _set(editor, conv, place, (np.asarray(constant(value)).T / factors).T)
        for reader in readers:
            grouped = _grouped(reader)
            scaled = grouped * factors.reshape(len(grouped), 1, -1, 1)
            _set(editor, reader, 1, scaled.reshape(_weights(reader).shape))
        means[name] = means[name] / factors
    drop_unused(model)
    return means


def offsets_of(model: ir.Model, samples: Iterable[Sample]) -> dict[str, Array]:
    """The means of those channels that stay far from zero. For the others it gives 0."""
    peaks, means = _channel_statistics(model, [*filter(_is_conv, model.graph)], samples)
    return {name: mean * (2 * np.abs(mean) > peaks[name]) for name, mean in means.items()}


def correct_biases(
    model: ir.Model, nodes: Collection[str], means: Mapping[str, Array], *, by_pairs: bool = True
) -> ir.Model:
    """A copy in which these Convs keep their mean output once their weights are rounded.

    A channel's scale comes from its largest pair of weights, or else from its largest one.
    """
    model = model.clone()
    editor = Editor(model)
    for conv in [node for node in model.graph if node.name in nodes and _is_conv(node)]:
        weights, (data, _, *bias) = _grouped(conv), given(conv.inputs)
        bounds = largest_pairs(conv, _weights(conv)) if by_pairs else np.abs(weights).max((2, 3))
        bounds = np.asarray(bounds).reshape(len(weights), -1, 1, 1)
        steps = np.maximum(bounds, 1e-30) / WEIGHT_STEPS
        lost = (weights - np.rint(weights / steps) * steps).sum(axis=3)
        shift = np.einsum("goi,gi->go", lost, means[name_of(data)].reshape(len(weights), -1))
        _set(editor, conv, 2, shift.ravel() + sum(np.asarray(constant(value)) for value in bias))
    drop_unused(model)
    return model


def _is_conv(node: ir.Node) -> bool:
    return node.op_type == "Conv" and has_weights(node)


def _channel_statistics(
    model: ir.Model, convs: Sequence[ir.Node], samples: Iterable[Sample]
) -> tuple[dict[str, Array], dict[str, Array]]:
    names = [name_of(given(node.inputs)[0]) for node in convs]
    peaks: dict[str, Array] = {}
    means: dict[str, Array] = {}
    for count, tensors in enumerate(tensor_values(model, names, samples) if names else (), 1):
        for name, values in tensors.items():
            values, others = np.nan_to_num(values, posinf=0, neginf=0), (0, *range(2, values.ndim))
            peaks[name] = np.maximum(peaks.get(name, 0), np.abs(values).max(axis=others))
            means[name] = (means.get(name, 0) * (count - 1) + values.mean(axis=others)) / count
    return peaks, means


def _between_convs(conv: ir.Node) -> ir.Value | None:
    """The Conv's result behind its activation, if Convs alone read that."""
    tensor = conv.outputs[0]
    while after := read_by(tensor, *_KEEP_FACTORS):
        tensor = after.outputs[0]
    read = tensor.uses() and not tensor.is_graph_output()
    return tensor if read and all(map(_is_conv, tensor.consumers())) else None


def _weights(conv: ir.Node) -> Array:
    return np.asarray(constant(conv.inputs[1]))


def _grouped(conv: ir.Node) -> Array:
    """Its weights by group, output channel, input channel and place."""
    weights, groups = _weights(conv), attribute(conv, "group", 1)
    return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)


def _by_input(conv: ir.Node) -> Array:
    grouped = _grouped(conv)
    return grouped.swapaxes(1, 2).reshape(len(grouped) * grouped.shape[2], -1)


def _floored(sizes: Array) -> Array:
    return np.asarray(np.maximum(sizes, max(sizes.max() * _LEAST_SHARE, 1e-12)))


def _set(editor: Editor, conv: ir.Node, place: int, values: Array) -> None:
    """As a new constant, since Convs can share the old one."""
    draft = editor.draft(conv)
    set_input(conv, place, draft.constant(np.ascontiguousarray(values, np.float32)))
    draft.keep_node()
