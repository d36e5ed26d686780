"""Like ranges for a tensor's channels, so that one scale serves them all.

Across a Relu that is free (Nagel et al., 2019). Across a smooth activation such as SiLU there are
two ways. Its loud channels can shrink for free, as far out it is a Relu; that bends them a little,
as rounding does. Or a second Conv gives the scaled values, and the first one only the gate.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from npufit.graph.edit import Editor
from npufit.graph.queries import given, made_by, name_of
from npufit.graph.stepwise import compute
from npufit.tensors.spec import Array
from npufit.transforms.quantization.channel_groups import Group, by_groups, data_axis
from npufit.transforms.quantization.effects import Channels
from npufit.transforms.quantization.layers import STEPS, WEIGHT_STEPS, float_inputs

_STRENGTHS, _SHRINKINGS = (0.25, 0.5, 0.75, 1.0), np.geomspace(1, 1 / 32, 11)[1:]
# A channel's highest peak counts as at most this many times its usual one.
_MOST_SURPRISE = 16.0
# Channels that matter little keep room to spare, at the price of this share of more noise.
_FOR_ROOM = 0.3
_LEAST_SHARE = 1 / 256
# Rounding weights by their effect leaves this share of their harm. A bend is no white noise.
_OF_WEIGHTS, _OF_A_BEND = 0.4, 6.0
_WORTH_CHANGING = 0.9
# Below this, a gate lets nothing through.
_CLOSED_GATE = -7.0


@dataclass(frozen=True)
class Levelling:
    """Each channel is divided by its size, and this harm is left."""

    sizes: Array | None
    harm: float


def watched(group: Group, rounded: Collection[ir.Value]) -> dict[ir.Value, int]:
    """The tensors whose channels have to be measured."""
    bent = [value for nodes in group.curves for value in _ends(nodes)]
    axes = {value: axis for value, axis in group.axes.items() if value in rounded or value in bent}
    dense = [node for node in group.takers if by_groups(node).shape[2] > 1]
    axes |= {given(node.inputs)[0]: data_axis(node) for node in dense}
    return axes | {node.outputs[0]: data_axis(node) for node in dense}


class Leveller:
    def __init__(
        self,
        model: ir.Model,
        group: Group,
        rounded: Collection[ir.Value],
        channels: Mapping[ir.Value, Channels],
        symmetric: bool,
    ) -> None:
        self._model, self.group, self._symmetric, self._channels = model, group, symmetric, channels
        self._gated = {_ends(nodes)[0]: self._before_the_gate(nodes) for nodes in group.curves}
        self._values = [value for value in group.axes if value in rounded]
        self._rounded = [self._gated.get(value) or channels[value] for value in self._values]
        self._dense = [
            (
                np.abs(weights).max(3),
                weights.shape[3],
                channels[given(node.inputs)[0]],
                channels[node.outputs[0]],
            )
            for node in group.takers
            if (weights := by_groups(node)).shape[2] > 1
        ]

    def free(self) -> Levelling:
        """The best that adds no layer."""
        if not self.group.curves:
            return self.exact()
        tried = (
            np.maximum(_reach(own) / (share * (_reach(own).max() or 1)), 1)
            for own in self._worst(self._rounded)
            for share in _SHRINKINGS
        )
        return self._best(
            [Levelling(s, self._harm(self._rounded, s) + self._bend(s)) for s in tried]
        )

    def exact(self) -> Levelling:
        """With curves, that takes `with_own_gates`, and the second Convs' results are rounded."""
        rounded = [
            *self._rounded,
            *(own for v, own in self._gated.items() if v not in self._values),
        ]
        tried = (_with_room(own) ** power for own in self._worst(rounded) for power in _STRENGTHS)
        return self._best([Levelling(sizes, self._harm(rounded, sizes)) for sizes in tried])

    def _before_the_gate(self, curve: Sequence[ir.Node]) -> Channels:
        before, after = (self._channels[value] for value in _ends(curve))
        low = np.maximum(before.low, _CLOSED_GATE)
        return replace(before, low=low, peaks=[np.maximum(own, -low) for own in after.peaks])

    def _best(self, tried: Sequence[Levelling]) -> Levelling:
        plain = self._harm(self._rounded, np.ones(len(self._rounded[0].low)))
        best = min(tried, key=lambda levelling: levelling.harm)
        return best if best.harm < _WORTH_CHANGING * plain else Levelling(None, plain)

    def _worst(self, rounded: Sequence[Channels]) -> list[Channels]:
        return sorted(rounded, key=lambda own: -self._noise(own, np.ones(1)))[:2]

    def _noise(self, own: Channels, sizes: Array) -> float:
        low, high = (own.low / sizes).min(), (own.high / sizes).max()
        span = 2 * max(-low, high) if self._symmetric else high - low
        return float((span / STEPS) ** 2 / 12 * (own.weight * sizes**2).sum())

    def _harm(self, rounded: Sequence[Channels], sizes: Array) -> float:
        """A dense layer pays for it, as its weights for one output then differ more."""
        harm = sum(self._noise(own, sizes) for own in rounded)
        for weights, places, before, after in self._dense:
            grouped = sizes.reshape(len(weights), 1, -1).astype(np.float32)
            steps = (weights * grouped).max(2) / WEIGHT_STEPS
            spreads = (before.variance.reshape(grouped.shape) / grouped**2).sum(2) * places
            harm += _OF_WEIGHTS * float(((steps**2 / 12 * spreads).ravel() * after.weight).sum())
        return harm

    def _bend(self, sizes: Array) -> float:
        harm = 0.0
        for nodes in self.group.curves:
            start, end = _ends(nodes)
            values = self._channels[start].examples
            both = np.stack([values, values / sizes]).astype(np.float32)
            exact, shrunk = compute(self._model, [end], {start: both})[end].reshape(both.shape)
            harm += float(
                (np.var(shrunk * sizes - exact, axis=0) * self._channels[end].weight).sum()
            )
        return _OF_A_BEND * harm


def _ends(curve: Sequence[ir.Node]) -> tuple[ir.Value, ir.Value]:
    return float_inputs(curve[0])[0], curve[-1].outputs[0]


def _reach(own: Channels) -> Array:
    """How far each channel may go on other samples. One that is seldom loud is hard to foresee."""
    peaks, usual = np.max(own.peaks, axis=0), np.median(own.peaks, axis=0)
    surprise = np.minimum(peaks / np.maximum(usual, 1e-30), _MOST_SURPRISE)
    # One that was mostly idle may turn out like any other.
    like_others = np.where(2 * usual <= peaks, np.median(peaks), 0)
    return np.asarray(np.minimum(np.maximum(peaks * np.sqrt(surprise), like_others), peaks.max()))


def _with_room(own: Channels) -> Array:
    reach, weight = _reach(own), np.maximum(own.weight, 1e-30)
    room = _FOR_ROOM * np.mean(weight * reach**2) / weight
    return np.asarray(np.clip(np.sqrt(reach**2 + room) / (reach.max() or 1), _LEAST_SHARE, 1))


def unbent(model: ir.Model, bends: Mapping[str, tuple[str, Array]]) -> ir.Model:
    """A copy whose shrunk curves are exact. `bends` are as `bends_of` gives them."""
    model = model.clone()
    editor, nodes = Editor(model), {node.name: node for node in model.graph}
    for first, (last, sizes) in bends.items():
        start, end = _ends([nodes[first], nodes[last]])
        for value, factors in ((start, sizes), (end, 1 / sizes)):
            uses, draft = [*value.uses()], editor.draft(value.producer() or nodes[first])
            scaled = draft.op("Mul", value, factors.astype(np.float32))
            draft.add_after_node()
            for node, place in uses:
                node.replace_input_with(place, scaled)
    return model


def bends_of(group: Group, sizes: Array) -> dict[str, tuple[str, Array]]:
    """By the first node of each curve: its last node, and the sizes along its tensors' channels."""
    bends = {}
    for nodes in group.curves:
        start, _ = _ends(nodes)
        later = len(start.shape or ()) - group.axes[start] - 1
        bends[name_of(nodes[0])] = name_of(nodes[-1]), sizes.reshape(-1, *[1] * later)
    return bends


def gated_convs(group: Group) -> list[ir.Node]:
    """The Conv before each curve, if all curves are a value times its own gate."""
    convs = [made_by(_ends(nodes)[0], "Conv") for nodes in group.curves]
    simple = all(len(nodes) == 2 or nodes[0].op_type == "HardSwish" for nodes in group.curves)
    return [*filter(None, convs)] if simple and all(conv in group.makers for conv in convs) else []


def with_own_gates(editor: Editor, group: Group) -> None:
    """Gives each curve a second Conv, so that factors pass through it."""
    for conv, nodes in zip(gated_convs(group), group.curves, strict=True):
        draft, start = editor.draft(nodes[-1]), conv.outputs[0]
        if len(nodes) == 2:
            gate = nodes[0].outputs[0]
        else:
            gate = draft.op("HardSigmoid", start, alpha=1 / 6, beta=0.5)
        second = draft.op("Conv", *conv.inputs, **conv.attributes)
        draft.commit([draft.op("Mul", second, gate)])
