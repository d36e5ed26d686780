"""Putting the chosen forms into a model."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from npufit.graph.declined import Declined
from npufit.graph.edit import Editor
from npufit.graph.lineage import origins
from npufit.graph.queries import name_of
from npufit.profiles.cost import CostModel
from npufit.results import Rewrite
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.equality import apply_if_equal
from npufit.transforms.rewrites.fast_forms import FAMILIES
from npufit.transforms.rewrites.fast_forms.family import Variant
from npufit.transforms.rewrites.proposal import Proposal


@dataclass(frozen=True)
class FastForm:
    """One form of a family, at a node of the fitted model."""

    code: str
    node: str
    variant: Variant
    # Of the layer alone, before and after, by the compiler's figures.
    seconds: tuple[float, float] = field(default=(0.0, 0.0), compare=False)


def apply_fast_forms(model: ir.Model, forms: Iterable[FastForm], cost: CostModel) -> list[Rewrite]:
    """Each one whose node is there, and that is equal on its own subgraph."""
    editor, nodes, made = Editor(model), {name_of(node): node for node in model.graph}, []
    for form in (form for form in forms if form.node in nodes):
        node, rule = nodes[form.node], FAMILIES[form.code].rule(form.variant)
        attempt, lineage = Attempt(editor, node, {}), origins(node)
        with suppress(Declined):
            proposal = Proposal.written(rule, attempt)
            before = replace(cost.estimate([node]), seconds=form.seconds[0])
            after = replace(cost.estimate(attempt.nodes), seconds=form.seconds[1])
            if (error := apply_if_equal(proposal, model.opset_imports)) is not None:
                attempt.nodes[-1].name = form.node  # by which the rest of a plan knows it
                exact = True, None, error
                made.append(
                    Rewrite(rule.code, lineage, rule.description, "slow", *exact, before, after)
                )
        attempt.discard()
    return made
