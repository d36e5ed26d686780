"""Normalisations and magnitudes for a chip that has no floats."""

import onnx_ir as ir

from npufit.codes import OPERATOR_CODES
from npufit.graph.lineage import origins
from npufit.graph.opsets.convert import WORKING_OPSET
from npufit.graph.queries import opset_of
from npufit.profiles.assess import Assessor
from npufit.profiles.cost import CostModel
from npufit.results import Rewrite
from npufit.transforms.rewrites.alternatives import force
from npufit.transforms.rewrites.driver import Permissions
from npufit.transforms.rewrites.rules.curves import power_as_pieces
from npufit.transforms.rewrites.rules.magnitudes import magnitude_by_directions
from npufit.transforms.rewrites.rules.normalisation import around_one_root


def write_out_norms(model: ir.Model, assessor: Assessor, allowed: Permissions) -> list[Rewrite]:
    """Before the ranges are taken, as the pieces of a root need the variance's."""

    def is_refused(node: ir.Node) -> bool:
        spared = allowed.taken_back.intersection(origins(node))
        return (
            node.op_type in around_one_root.operators and assessor.never_loads(node) and not spared
        )

    disabled = allowed.disabled & {
        OPERATOR_CODES["cpu"],
        around_one_root.code,
        power_as_pieces.code,
    }
    applies = allowed.calibrated and not disabled and opset_of(model) == WORKING_OPSET
    if not (applies and any(map(is_refused, model.graph))):
        return []
    return force(model, around_one_root, is_refused, assessor.cost, "refused")


def without_squares(model: ir.Model, cost: CostModel, allowed: Permissions) -> list[Rewrite]:
    def is_root(node: ir.Node) -> bool:
        spared = allowed.taken_back.intersection(origins(node))
        return node.op_type in magnitude_by_directions.operators and not spared

    applies = allowed.calibrated and opset_of(model) == WORKING_OPSET
    if not applies or magnitude_by_directions.code in allowed.disabled:
        return []
    return force(model, magnitude_by_directions, is_root, cost, "risk")


def needs_pieces(node: ir.Node, assessor: Assessor) -> bool:
    found = assessor.findings(node) if node.op_type in power_as_pieces.operators else []
    return any(finding.verdict == "refused" for finding in found)
