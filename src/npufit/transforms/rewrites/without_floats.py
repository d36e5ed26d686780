"""Normalisations and spectra for a chip that has no floats."""

from collections.abc import Callable

import onnx_ir as ir

from npufit.codes import OPERATOR_CODES
from npufit.graph.lineage import origins
from npufit.graph.opsets.convert import WORKING_OPSET
from npufit.graph.queries import attribute, opset_of, schema_at
from npufit.profiles.assess import Assessor
from npufit.profiles.cost import CostModel
from npufit.results import Rewrite
from npufit.transforms.rewrites.alternatives import force
from npufit.transforms.rewrites.driver import Permissions
from npufit.transforms.rewrites.rule import Rule
from npufit.transforms.rewrites.rules.convolutions import stride_into_channels
from npufit.transforms.rewrites.rules.curves import power_as_pieces
from npufit.transforms.rewrites.rules.magnitudes import magnitude_by_directions
from npufit.transforms.rewrites.rules.normalisation import around_one_root

_SHORTEST_HOP = 16


def write_out_norms(
    model: ir.Model, assessor: Assessor, allowed: Permissions, opset: int
) -> list[Rewrite]:
    """Before the ranges are taken, as the pieces of a root need the variance's.

    An `opset` without LayerNormalization would get a division, with a tensor hidden inside it.
    """

    def is_refused(node: ir.Node) -> bool:
        spared = allowed.taken_back.intersection(origins(node))
        lacks = assessor.never_loads(node) or schema_at(node.op_type, opset) is None
        return node.op_type in around_one_root.operators and lacks and not spared

    disabled = allowed.disabled & {
        OPERATOR_CODES["cpu"],
        around_one_root.code,
        power_as_pieces.code,
    }
    applies = allowed.calibrated and not disabled and opset_of(model) == WORKING_OPSET
    if not (applies and any(map(is_refused, model.graph))):
        return []
    return force(model, around_one_root, is_refused, assessor.cost, "refused")


def for_quiet_signals(model: ir.Model, cost: CostModel, allowed: Permissions) -> list[Rewrite]:
    """A spectrum in forms for which 16 bits are enough, and which compilers have in 16 bits."""

    def applied(rule: Rule, where: Callable[[ir.Node], bool]) -> list[Rewrite]:
        def is_place(node: ir.Node) -> bool:
            is_free = allowed.taken_back.isdisjoint(origins(node))
            return node.op_type in rule.operators and is_free and where(node)

        return [] if rule.code in allowed.disabled else force(model, rule, is_place, cost, "risk")

    def cuts_frames(conv: ir.Node) -> bool:
        strides = attribute(conv, "strides", [1])
        return len(strides) == 1 and strides[0] >= _SHORTEST_HOP

    if not allowed.calibrated or opset_of(model) != WORKING_OPSET:
        return []
    return [*applied(stride_into_channels, cuts_frames), *applied(magnitude_by_directions, bool)]


def needs_pieces(node: ir.Node, assessor: Assessor) -> bool:
    found = assessor.findings(node) if node.op_type in power_as_pieces.operators else []
    return any(finding.verdict == "refused" for finding in found)
