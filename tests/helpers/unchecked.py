"""One rule at one node of a file."""

from npufit.analysis.ranges import observe_ranges
from npufit.graph.edit import Editor
from npufit.graph.io import load_model, save_model
from npufit.graph.simplifying.simplify import simplify
from npufit.transforms.rewrites.assumptions import Assumptions
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rules import all_rules

RULES = {rule.code: rule for rule in all_rules()}


def apply_unchecked(rule, path, feeds):
    """The rule alone, so that the driver's own check cannot hide a fault in it."""
    model = load_model(path).model
    simplify(model)
    nodes = [node for node in model.graph if node.op_type in rule.operators]
    node = next((node for node in nodes if node.name == "here"), nodes[0])
    in_a_build = Assumptions(checks_indices=True)
    attempt = Attempt(Editor(model), node, observe_ranges(model, [feeds]), "fp16", in_a_build)
    written = rule.write(attempt)
    attempt.replace(written if isinstance(written, dict) else {node.outputs[0]: written})
    model.graph.sort()
    return save_model(model, path.with_suffix(".rewritten.onnx"))[-1]
