"""Putting a form into a model."""

from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from npufit.graph.declined import Declined
from npufit.graph.edit import Editor
from npufit.graph.lineage import origins
from npufit.profiles.cost import CostModel
from npufit.results import Rewrite
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.equality import apply_if_equal
from npufit.transforms.rewrites.fast_forms.family import Family, Variant
from npufit.transforms.rewrites.proposal import Proposal

# These are the largest tensors of a model, which take longer to judge than to compile.
_MOST_JUDGED = 1 << 14


def apply_form(
    editor: Editor, node: ir.Node, family: Family, variant: Variant, cost: CostModel
) -> Rewrite | None:
    """None: it does not apply, or is not equal on its own subgraph."""
    attempt, name, made = Attempt(editor, node, {}), node.name, None
    opsets = editor.model.opset_imports
    with suppress(Declined):
        proposal = Proposal.written(family.rule(variant), attempt)
        lineage, old = origins(node, *proposal.removed_nodes), cost.estimate(proposal.removed_nodes)
        if (error := apply_if_equal(proposal, opsets, most_values=_MOST_JUDGED)) is not None:
            heirs = [new for new in attempt.nodes if new.op_type == node.op_type and new.graph]
            heirs[-1].name = name  # by which the rest of a plan knows it
            exact, costs = (True, None, error), (old, cost.estimate(attempt.nodes))
            made = Rewrite(family.code, lineage, family.description, "slow", *exact, *costs)
    attempt.discard()
    return made


def with_seconds(rewrite: Rewrite, before: float, after: float) -> Rewrite:
    old, new = rewrite.cost_before, rewrite.cost_after
    return replace(
        rewrite, cost_before=replace(old, seconds=before), cost_after=replace(new, seconds=after)
    )
