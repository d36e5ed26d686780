"""Equal forms for a place where a compiler goes wrong and no finding asks for a rule."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress

import onnx_ir as ir

from npufit.graph.declined import Declined, need
from npufit.graph.edit import Editor
from npufit.graph.lineage import origins
from npufit.graph.queries import given, operator_of, subgraphs
from npufit.profiles.cost import CostModel
from npufit.results import Rewrite, Verdict
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.equality import apply_if_equal
from npufit.transforms.rewrites.proposal import Proposal
from npufit.transforms.rewrites.rule import Rule, rule
from npufit.transforms.rewrites.rules import all_rules
from npufit.transforms.rewrites.rules.defaults import explicit_defaults


@rule("NF701", "", "separates it from the layer before, with an activation that changes nothing")
def keep_apart(new: Attempt) -> Mapping[ir.Value, ir.Value]:
    """Most wrong builds come from merging two layers. A LeakyRelu of slope 1 between them
    prevents that. It is tried only where a build has been found wrong."""
    node = new.node
    need(not node.domain and not any(subgraphs(node)), "it is no plain operator")
    made = [v for v in given(node.inputs) if v.producer() and v.dtype == ir.DataType.FLOAT]
    need(made, "no layer comes before it")
    fenced = {value: new.op("LeakyRelu", value, alpha=1.0) for value in dict.fromkeys(made)}
    operands = [value and fenced.get(value, value) for value in node.inputs]
    results = new.op_outputs(node.op_type, len(node.outputs), *operands, **node.attributes)
    return {old: result for old, result in zip(node.outputs, results, strict=True) if old.name}


def alternatives(
    nodes: Collection[ir.Node], disabled: Collection[str]
) -> Iterator[tuple[Rule, ir.Node]]:
    """What to try, the particular before the general, from the last node back."""
    exact = [rule for rule in all_rules() if rule.exact and not rule.asked_by]
    exact.insert(0, explicit_defaults)  # it costs nothing
    pairs = [
        (rule, n) for n in reversed([*nodes]) for rule in exact if operator_of(n) in rule.operators
    ]
    pairs += [(keep_apart, node) for node in [*nodes][1:]]
    return (pair for pair in pairs if pair[0].code not in disabled)


def like(example: ir.Node) -> Callable[[ir.Node], bool]:
    """Whether a node stands as `example` does, since networks repeat their blocks."""

    def setting(node: ir.Node) -> list[object]:
        before = [value and (made := value.producer()) and made.op_type for value in node.inputs]
        return [node.op_type, *before]

    wanted = setting(example)
    return lambda node: setting(node) == wanted


def force(
    model: ir.Model,
    chosen: Rule,
    where: Callable[[ir.Node], bool],
    cost: CostModel,
    cures: Verdict = "wrong",
) -> list[Rewrite]:
    """Applies the rule wherever it is equal at these nodes."""
    editor, made = Editor(model), []
    for node in [node for node in model.graph if where(node)]:
        attempt = Attempt(editor, node, {})
        with suppress(Declined):
            need(node.graph is not None, "an earlier rewrite has replaced it")
            proposal = Proposal.written(chosen, attempt)
            nodes = origins(node, *proposal.removed_nodes)
            on_cpu = [node] * (cures == "cpu")
            costs = cost.estimate(proposal.removed_nodes, on_cpu), cost.estimate(attempt.nodes)
            need(not on_cpu or costs[1].seconds <= costs[0].seconds, "it would be slower")
            if (error := apply_if_equal(proposal, model.opset_imports)) is not None:
                words, exact = chosen.description, chosen.exact
                made.append(Rewrite(chosen.code, nodes, words, cures, exact, None, error, *costs))
        attempt.discard()
    model.graph.sort()
    return made
