"""The layers that promise to be faster in another form, by their sizes and the cost model."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from npufit import codes
from npufit.graph.declined import Declined
from npufit.graph.lineage import origins
from npufit.graph.queries import is_quantized, operator_of
from npufit.profiles.cost import CostModel
from npufit.results import Finding
from npufit.transforms.rewrites.fast_forms.convolution import Convolution
from npufit.transforms.rewrites.fast_forms.family import Family, Site
from npufit.transforms.rewrites.fast_forms.gathering import gathered_input

SLOW_LAYER = codes.register(
    "NF198",
    "the layer is slow on this chip",
    "It fits, but its few channels or its long stride leave most of the NPU idle. `fix` and "
    "`build` try equal forms of it, and keep one if the compiler's figures favour it. "
    "`--disable-rule NF198` turns off all forms for speed.",
)
# Forms must promise to save this many seconds, so a small model is never searched.
LEAST_SAVING = 2e-4
# `check` names a layer whose time would fall to this share, and save this share of the model's.
_REPORTED_RATIO, _REPORTED_SHARE = 0.5, 0.02


def sites(
    graph: ir.Graph, family: Family, cost: CostModel, most_ratio: float
) -> Iterator[tuple[ir.Node, Site]]:
    """Each with those of its forms that should take less than `most_ratio` of its time."""
    for node in graph:
        if operator_of(node) in family.operators:
            with suppress(Declined):
                site = family.find(node, cost)
                most = most_ratio * site.seconds
                if forms := {form: own for form, own in site.variants.items() if own < most}:
                    yield node, replace(site, variants=forms)


def guessed_seconds(node: ir.Node, cost: CostModel) -> float:
    if operator_of(node) == "Conv":
        with suppress(Declined):
            return Convolution.of(node).seconds(cost)
    return cost.estimate([node]).seconds


def slow_findings(graph: ir.Graph, cost: CostModel, disabled: Collection[str]) -> list[Finding]:
    """Not for the other families: only the compiler knows whether it finds those forms itself."""
    if {SLOW_LAYER, gathered_input.code} & {*disabled} or is_quantized(graph):
        return []
    found = sites(graph, gathered_input, cost, _REPORTED_RATIO)
    savings = {node: site.saving for node, site in found if site.saving > LEAST_SAVING}
    total = sum(guessed_seconds(node, cost) for node in graph) if savings else 0.0
    return [_finding(node) for node, saving in savings.items() if saving > _REPORTED_SHARE * total]


def _finding(node: ir.Node) -> Finding:
    conv = Convolution.of(node)
    kernel, strides = (" x ".join(map(str, sizes)) for sizes in (conv.kernel, conv.strides))
    message = (
        f"with {conv.channels} input channel{'s' * (conv.channels > 1)}, a kernel of {kernel} and "
        f"a stride of {strides}, it leaves most of the NPU idle (by the cost model; untested on "
        "hardware)"
    )
    finding = Finding(SLOW_LAYER, "slow", origins(node), message, None, node.op_type)
    return finding.with_fix("fix", "tries faster forms of it with the compiler")
