"""The layers that promise to be faster in another form, by their sizes and the cost model."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from npufit import codes
from npufit.graph.declined import Declined
from npufit.graph.lineage import origins
from npufit.graph.queries import attribute, is_quantized, operator_of
from npufit.profiles.cost import CostModel
from npufit.results import Finding
from npufit.transforms.rewrites.fast_forms import FAMILIES
from npufit.transforms.rewrites.fast_forms.convolution import Convolution
from npufit.transforms.rewrites.fast_forms.family import Family, Variant

SLOW_LAYER = codes.register(
    "NF198",
    "the layer is slow on this chip",
    "It fits, but its few channels or its long stride leave most of the NPU idle. `fix` and "
    "`build` try equal forms of it, and keep one if the compiler's figures favour it.",
)
# A form must promise to save this many seconds, so a small model is never searched.
_LEAST_SAVING = 2e-4
# `check` names a layer whose time would fall to this share, and save this share of the model's.
_REPORTED_RATIO, _REPORTED_SHARE = 0.5, 0.02


@dataclass(frozen=True)
class SlowLayer:
    node: ir.Node
    family: Family
    # Its forms, in the order in which to try them.
    variants: list[Variant]
    # Guesses: of its time, and of the share of that which its best form takes.
    seconds: float
    ratio: float


def slow_layers(
    graph: ir.Graph, cost: CostModel, disabled: Collection[str], most_ratio: float
) -> Iterator[SlowLayer]:
    """With the forms that should take less than `most_ratio` of the layer's time."""
    families = [family for code, family in FAMILIES.items() if code not in disabled]
    pairs = [(n, family) for n in graph for family in families if operator_of(n) == family.operator]
    for node, family in () if is_quantized(graph) else pairs:
        if (seconds := guessed_seconds(node, cost)) > _LEAST_SAVING:
            most = min(most_ratio * seconds, seconds - _LEAST_SAVING)
            with suppress(Declined):
                if forms := {form: own for form, own in family.guess(node, cost) if own < most}:
                    yield SlowLayer(node, family, [*forms], seconds, min(forms.values()) / seconds)


def guessed_seconds(node: ir.Node, cost: CostModel) -> float:
    if operator_of(node) == "Conv":
        with suppress(Declined):
            return Convolution.of(node).seconds(cost)
    return cost.estimate([node]).seconds


def slow_findings(graph: ir.Graph, cost: CostModel, disabled: Collection[str]) -> list[Finding]:
    """Not for groups: only the compiler knows whether it merges them by itself."""
    found = () if SLOW_LAYER in disabled else slow_layers(graph, cost, disabled, _REPORTED_RATIO)
    layers = [layer for layer in found if attribute(layer.node, "group", 1) == 1]
    total = sum(guessed_seconds(node, cost) for node in graph) if layers else 0.0
    return [
        _finding(layer)
        for layer in layers
        if layer.seconds * (1 - layer.ratio) > _REPORTED_SHARE * total
    ]


def _finding(layer: SlowLayer) -> Finding:
    conv = Convolution.of(layer.node)
    kernel, strides = (" x ".join(map(str, sizes)) for sizes in (conv.kernel, conv.strides))
    message = (
        f"with {conv.channels} input channel{'s' * (conv.channels > 1)}, a kernel of {kernel} and "
        f"a stride of {strides}, it leaves most of the NPU idle (by the cost model; untested on "
        "hardware)"
    )
    finding = Finding(SLOW_LAYER, "slow", origins(layer.node), message, None, layer.node.op_type)
    return finding.with_fix("fix", "tries faster forms of it with the compiler")
