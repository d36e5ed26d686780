"""Nodes that the import has already written out, as findings of `check` and rewrites of `fix`."""

from collections import defaultdict
from collections.abc import Sequence

from npufit import codes
from npufit.errors import NpufitError
from npufit.graph.lineage import origins
from npufit.graph.queries import is_foreign, operator_of
from npufit.importing.expansion import name_for_expansion
from npufit.importing.source import Source
from npufit.job.target import Target
from npufit.profiles.cost import CostModel
from npufit.results import Finding, Rewrite
from npufit.transforms.rewrites.driver import WRITES_OUT, WRITTEN_OUT, Permissions


def with_replaced(source: Source, target: Target, findings: Sequence[Finding]) -> list[Finding]:
    """`findings` are of the new forms. These are of the nodes that the file has."""
    own = []
    for node in source.replaced:
        if not is_foreign(node) or operator_of(node) in target.profile.operators:
            own += target.assessor.findings(node)
        elif source.framework is None:
            message = f"{name_for_expansion(node)} is not an ONNX operator, so no compiler takes it"
            own.append(
                Finding(codes.NOT_ONNX, "refused", origins(node), message, None, node.op_type)
            )
    own = [finding.with_fix("fix", f"{WRITES_OUT} (rule {WRITTEN_OUT})") for finding in own]
    named = {name for finding in own for name in finding.nodes}
    return own + [f for f in findings if not f.nodes or not {*f.nodes} <= named]


def replacements(source: Source, allowed: Permissions, cost: CostModel) -> list[Rewrite]:
    if source.replaced and WRITTEN_OUT in allowed.disabled:
        raise NpufitError(
            f"this model cannot be imported without rule {WRITTEN_OUT}. Do not name it in "
            "--disable-rule."
        )
    rewrites, new = [], defaultdict(list)
    for other in source.simplified.graph if source.replaced else ():
        new[origins(other)].append(other)
    for node in source.replaced:
        costs = cost.estimate([node]), cost.estimate(new[origins(node)])
        rewrites.append(
            Rewrite(WRITTEN_OUT, origins(node), WRITES_OUT, "refused", True, None, None, *costs)
        )
    return rewrites
