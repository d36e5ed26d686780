"""Where the compiler puts a layer on the CPU, other equal forms are tried."""

from collections.abc import Iterator, Sequence
from functools import cache

import onnx_ir as ir

from npufit.building.search.fitting import Form, count_findings, in_form
from npufit.building.search.plan import Trial
from npufit.building.search.search import Proposals, Repair, Search
from npufit.codes import CPU_LAYER
from npufit.graph.declined import Declined
from npufit.graph.edit import Editor
from npufit.graph.lineage import origins
from npufit.graph.opsets.convert import WORKING_OPSET, convert
from npufit.graph.queries import given, is_constant, name_of
from npufit.graph.shapes import weight_bytes
from npufit.results import Finding
from npufit.transforms.rewrites.alternatives import alternatives, keep_apart
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.driver import Permissions
from npufit.transforms.rewrites.rule import Rule
from npufit.transforms.rewrites.rules import all_rules
from npufit.transforms.rewrites.rules.defaults import explicit_defaults
from npufit.transforms.rewrites.rules.permutations import reshape_in_steps

# Each try is a whole build, so a large model gets few.
_TRIES, _FEW_TRIES, _MANY_NODES, _MANY_BYTES = 6, 1, 1500, 50 << 20


def propose(search: Search, trial: Trial) -> Proposals:
    found = [f for f in trial.findings if f.verdict == "cpu" and f.source == "compiler"]
    if not found or not trial.works:
        return
    model, plan, target = trial.fitted.model, trial.plan, search.job.target
    base, obstacles = convert(model.clone(), WORKING_OPSET)
    covered: set[tuple[str, str]] = set()
    if obstacles:
        return
    most, predicted = _most_tries(model.graph), cache(lambda: count_findings(model, target))
    for rule, node in _candidates(base.graph, found, search.job.allowed):
        tried = {form for other in search.tried for form in other.forms if form.cures == "cpu"}
        if len(tried) >= most:
            return
        if (rule.code, origins(node)[0]) in covered or not _applies(rule, node, base):
            continue
        # Its sizes decide where a Reshape runs, so the nodes around it tell nothing of others.
        places = map(name_of, _at(base.graph, found, "Reshape")) if rule is reshape_in_steps else ()
        form = Form(rule.code, name_of(node), "cpu", tuple(places))
        changed, rewrites = in_form(model, form, target)
        covered |= {(rule.code, name) for rewrite in rewrites for name in rewrite.nodes}
        if rewrites and (rule.asked_by or count_findings(changed, target) <= predicted()):
            yield f"rule {rule.code} for a CPU layer", plan.with_form(form)


def keeps(old: Trial, new: Trial) -> bool:
    return new.works and new.cpu_layers < old.cpu_layers and not new.is_slower_than(old)


def _candidates(
    graph: ir.Graph, found: Sequence[Finding], allowed: Permissions
) -> Iterator[tuple[Rule, ir.Node]]:
    """First the rules that are for this. The others have had their turn where a limit is known."""
    found = [finding for finding in found if finding.code not in allowed.disabled]
    nodes = _at(graph, found)
    nodes += [r for node in nodes for r in node.successors() if r.op_type == "Concat"]
    for rule in all_rules():
        if CPU_LAYER in rule.asked_by and rule.code not in allowed.disabled:
            yield from ((rule, node) for node in nodes if node.op_type in rule.operators)
    unpredicted = _at(graph, [finding for finding in found if finding.code == CPU_LAYER])
    no_help = keep_apart, explicit_defaults
    yield from (p for p in alternatives(unpredicted, allowed.disabled) if p[0] not in no_help)


def _at(graph: ir.Graph, found: Sequence[Finding], *operators: str) -> list[ir.Node]:
    """Only floats, as a form does not know which integers the chip holds."""
    names = {name for finding in found for name in finding.nodes}
    return [
        node
        for node in graph
        if names.intersection(origins(node))
        and (not operators or node.op_type in operators)
        and all(v.dtype == ir.DataType.FLOAT or is_constant(v) for v in given(node.inputs))
    ]


def _applies(rule: Rule, node: ir.Node, model: ir.Model) -> bool:
    """Without the copy of the model that a form takes."""
    attempt = Attempt(Editor(model), node, {})
    try:
        return bool(rule.write(attempt))
    except Declined:
        return False
    finally:
        attempt.discard()


def _most_tries(graph: ir.Graph) -> int:
    return _FEW_TRIES if len(graph) > _MANY_NODES or weight_bytes(graph) > _MANY_BYTES else _TRIES


REPAIR = Repair(70, propose, keeps)
