"""The faults that compilers and quantizers make. Each returns its node and what it did there."""

import numpy as np
from mutant import Mutant, NoPlace, attribute, set_attribute

ACTIVATIONS = ("Clip", "Erf", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh")


def _text(span):
    return f"{span.start}:{span.stop}"


def _factor(m):
    return np.float32((1 + m.between(0.05, 7)) ** m.pick([-1, 1]))


def one_weight(m):
    def edit(weights):
        place = tuple(int(m.rng.integers(size)) for size in weights.shape)
        times = m.between(1, 64) * m.pick([-1, 1])
        weights[place] = np.float16(np.clip(times * np.abs(weights).max(), -6e4, 6e4))
        return f"weight {place} is {times:.3g} times the largest"

    layer = m.pick(m.layers())
    return layer, m.edit_weights(layer, edit)


def flipped_signs(m):
    def edit(weights):
        count = m.count(weights.size, 0.01, 0.5)
        weights.flat[m.rng.choice(weights.size, count, replace=False)] *= -1
        return f"{count} of {weights.size} weights have the wrong sign"

    layer = m.pick(m.layers())
    return layer, m.edit_weights(layer, edit)


def misread_filters(m):
    def edit(weights):
        span = m.span(len(weights))
        weights[span] = np.roll(weights[span], 1)
        return f"filters {_text(span)} of {len(weights)} are read one weight off"

    layer = m.pick(m.layers())
    return layer, m.edit_weights(layer, edit)


def mirrored_kernels(m):
    def edit(weights):
        span = m.span(len(weights), 0.2)
        weights[span] = np.flip(weights[span], tuple(range(2, weights.ndim)))
        return f"the kernels of filters {_text(span)} of {len(weights)} are mirrored"

    layer = m.pick(n for n in m.layers() if np.prod(m.constants[n.input[1]].dims[2:]) > 1)
    return layer, m.edit_weights(layer, edit)


def _padded(m):
    conv = m.pick(node for node in m.nodes("Conv") if any(attribute(node, "pads", [])))
    return conv, attribute(conv, "pads")


def padding_on_one_side(m):
    conv, pads = _padded(m)
    rank = len(pads) // 2
    axes = range(rank) if m.strength > 0.5 else [m.pick(range(rank))]
    for axis in axes:
        pads[axis], pads[axis + rank] = 0, pads[axis] + pads[axis + rank]
    set_attribute(conv, "pads", pads)
    return conv, f"pads are {pads}"


def wrong_padding_value(m):
    conv, pads = _padded(m)
    rank = len(pads) // 2
    widths = np.array([0, 0, *pads[:rank], 0, 0, *pads[rank:]])
    value = np.float32(np.abs(m.values[conv.input[0]]).max() * m.between(0.1, 1) * m.pick([-1, 1]))
    set_attribute(conv, "pads", [0] * len(pads))
    if m.rng.random() < 0.25:
        m.before(conv, "Pad", widths, mode="edge")
        return conv, "pads with the edge's values"
    m.before(conv, "Pad", widths, value)
    return conv, f"pads with {value:.3g}"


def unwritten_edge(m):
    def axes(node):
        shape = m.result(node).shape
        return [i for i in range(2 if len(shape) == 4 else 1, len(shape)) if shape[i] > 2]

    node = m.pick(filter(axes, m.nodes()))
    axis = m.pick(axes(node))
    size = m.result(node).shape[axis]
    count = m.count(size, 0.05, 0.5)
    span = m.pick([slice(0, count), slice(size - count, size)])
    m.overwrite(node, axis, span, 0)
    return node, f"{_text(span)} of {size} on axis {axis} is zero"


def _reorder(m, reorder, verb):
    layer = m.pick(n for n in m.layers() if m.result(n).shape[m.channel_axis(n)] > 1)
    axis = m.channel_axis(layer)
    order = np.arange(m.result(layer).shape[axis])
    span = m.span(len(order), least=2)
    order[span] = reorder(order[span].copy())
    m.after(layer, "Gather", order, axis=axis)
    return layer, f"channels {_text(span)} of {len(order)} are {verb}"


def reversed_channels(m):
    return _reorder(m, np.flip, "reversed")


def rotated_channels(m):
    return _reorder(m, lambda order: np.roll(order, 1), "rotated by one")


def swapped_inputs(m):
    """On the first layer of an image model, this is BGR for RGB."""

    def edit(weights):
        size = weights.shape[1]
        span = m.span(size, least=3)
        weights[:, span] = weights[:, span][:, ::-1]
        return f"input channels {_text(span)} of {size} are reversed"

    layers = [node for node in m.layers() if attribute(node, "group", 1) == 1]
    layer = m.pick(layers[:1] if m.rng.random() < 0.3 else layers)
    return layer, m.edit_weights(layer, edit)


def dropped_bias(m):
    layer = m.pick(n for n in m.layers() if len(n.input) > 2 and n.input[2] in m.constants)
    bias = m.own_input(layer, 2)
    span = m.span(bias.size, 0.3, 3)
    bias.flat[span] = 0
    layer.input[2] = m.constant(bias)
    return layer, f"biases {_text(span)} of {bias.size} are dropped"


def dropped_operand(m):
    node, kept = m.pick(
        (node, index)
        for node in m.nodes("Add", "Mul", "Sub")
        for index, name in enumerate(node.input)
        if name in m.values and m.values[name].shape == m.result(node).shape
    )
    detail = f"{node.op_type} passes on operand {kept} alone"
    m.bypass(node, kept)
    return node, detail


def dropped_activation(m):
    node = m.pick(m.nodes(*ACTIVATIONS))
    detail = f"{node.op_type} is dropped"
    m.bypass(node, 0)
    return node, detail


def short_sum(m):
    def edit(weights):
        terms = np.zeros(weights.shape[1:], bool)
        count = m.count(terms.size, 0.05, 0.7)
        terms.flat[-count:] = True
        weights[:, terms] = 0
        return f"the sum lacks its last {count} of {terms.size} terms"

    layer = m.pick(m.layers())
    return layer, m.edit_weights(layer, edit)


def dead_class(m):
    layer = m.pick(m.last_layers())
    axis = m.channel_axis(layer)
    result = m.result(layer)
    channel = int(m.rng.integers(result.shape[axis]))
    # Of thousands of characters, a random one would hardly ever be in the text.
    if m.rng.random() < 0.5:
        channel = int(m.pick(np.unique(result.argmax(axis))))
    value = m.pick([0, result.min()])
    m.overwrite(layer, axis, channel, value)
    return layer, f"channel {channel} of {result.shape[axis]} is always {value:.3g}"


def dead_channels(m):
    layer = m.pick(m.layers())
    axis = m.channel_axis(layer)
    size = m.result(layer).shape[axis]
    span = m.span(size, 0.05, 0.7)
    m.overwrite(layer, axis, span, 0)
    return layer, f"channels {_text(span)} of {size} are zero"


def tensor_scale(m):
    node, factor = m.pick(m.nodes()), _factor(m)
    m.after(node, "Mul", factor)
    return node, f"the result is scaled by {factor:.3g}"


def channel_scales(m):
    def edit(weights):
        span, factor = m.span(len(weights), 0.1), _factor(m)
        weights[span] *= factor
        return f"filters {_text(span)} of {len(weights)} are scaled by {factor:.3g}"

    layer = m.pick(m.layers())
    return layer, m.edit_weights(layer, edit)


def narrow_range(m):
    layer = m.pick(m.layers())
    share = m.between(0.7, 0.03)
    limit = np.float32(np.abs(m.result(layer)).max() * share)
    m.after(layer, "Clip", -limit, limit)
    return layer, f"the result saturates at {share:.2f} of its peak"


def dequantize_scale(m):
    node, factor = m.pick(m.nodes("DequantizeLinear")), _factor(m)
    node.input[1] = m.constant(m.own_input(node, 1) * factor)
    return node, f"dequantizes with {factor:.3g} times the scale"


def zero_point(m):
    node = m.pick(m.nodes("DequantizeLinear"))
    steps = round(m.between(2, 128)) * m.pick([-1, 1])
    m.after(node, "Add", m.own_input(node, 1) * np.float32(steps))
    return node, f"the zero point is off by {steps}"


FAULTS = {
    "weight": [one_weight, flipped_signs, misread_filters, mirrored_kernels],
    "border": [padding_on_one_side, wrong_padding_value, unwritten_edge],
    "channel order": [reversed_channels, rotated_channels, swapped_inputs],
    "dropped term": [dropped_bias, dropped_operand, dropped_activation, short_sum],
    "dead class": [dead_class, dead_class, dead_channels],
    "wrong scale": [tensor_scale, channel_scales, narrow_range, dequantize_scale, zero_point],
}


def mutate(model, values, kind, rng):
    """Returns a copy of the model with one fault of this kind, and the fault's description."""
    mutant = Mutant(model, values, rng)
    for index in rng.permutation(len(FAULTS[kind])):
        try:
            node, detail = FAULTS[kind][index](mutant)
        except NoPlace:
            continue
        return mutant.model, f"{node.name or node.output[0]}: {detail}"
    raise NoPlace(kind)
