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
    attempt, made = Attempt(editor, node, {}), None
    opsets = editor.model.opset_imports
    with suppress(Declined):
        proposal = Proposal.written(family.rule(variant), attempt)
        lineage, old = origins(node, *proposal.removed_nodes), cost.estimate(proposal.removed_nodes)
        if (error := apply_if_equal(proposal, opsets, most_values=_MOST_JUDGED)) is not None:
            _pass_names_on(attempt)
            editor.model.graph.sort()  # a form may read tensors that are made after the node
            exact, costs = (True, None, error), (old, cost.estimate(attempt.nodes))
            made = Rewrite(family.code, lineage, family.description, "slow", *exact, *costs)
    attempt.discard()
    return made


def _pass_names_on(attempt: Attempt) -> None:
    """The rest of a plan knows a node by its name."""
    olds = {new: attempt.stands_for.get(new, attempt.node) for new in attempt.nodes if new.graph}
    heirs = {old: new for new, old in olds.items() if new.op_type == old.op_type and not old.graph}
    for old, new in heirs.items():
        new.name = old.name


def with_seconds(rewrite: Rewrite, before: float, after: float) -> Rewrite:
    old, new = rewrite.cost_before, rewrite.cost_after
    return replace(
        rewrite, cost_before=replace(old, seconds=before), cost_after=replace(new, seconds=after)
    )
