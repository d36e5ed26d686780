"""Finds the operators at which a chip does worse than the profile that it inherits says.

Starting a compiler costs more than a probe's small model does. So the cases that the profile puts
wholly on the NPU are compiled side by side in one model, and only a group that fails is split.
Sizes are not swept, and what the profile does not put on the NPU is not tried.
"""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from npufit.backends.protocol import Request
from npufit.graph.io import to_proto
from npufit.graph.lineage import record_origins
from npufit.graph.opsets.convert import convert
from npufit.probing.case import Case, make_model
from npufit.probing.families import all_families
from npufit.probing.trials import NoVerdict, Trials, differs

GROUP, FEW, SECONDS = 27, 3, 120
# The time of tpu_mlir grows faster than the number of branches.
GROUP_FOR_SOPHGO = 5


@dataclass(frozen=True)
class Member:
    operator: str
    case: Case
    model: onnx.ModelProto
    sample: dict


def members(target, plain_only):
    """With `plain_only`, the first case of each operator that the profile allows."""
    number = 0
    for family in all_families():
        for case in (*family.first, *family.more, *family.patterns.values()):
            model, sample = make_model(case)
            if any(target.assessor.findings(node) for node in model.graph):
                continue
            model, obstacles = convert(model, target.profile.opset)
            if obstacles:
                continue
            prefix = f"case{(number := number + 1)}_"
            named = onnx.compose.add_prefix(to_proto(model), prefix)
            sample = {prefix + name: array for name, array in sample.items()}
            yield Member(family.operator, case, named, sample)
            if plain_only:
                break


def side_by_side(group):
    whole = onnx.ModelProto()
    whole.CopyFrom(group[0].model)
    for member in group[1:]:
        whole.graph.MergeFrom(member.model.graph)
    model = ir.from_proto(whole)
    record_origins(model)
    return model, {name: array for member in group for name, array in member.sample.items()}


def runs_alone(trials, case):
    try:
        return trials.run(case).runs == "npu"
    except NoVerdict:
        return False


def failing(target, group, alone=False):
    """The operators of those members that do not run rightly on the NPU."""
    settings = replace(target.settings, toolkit=target.installed)
    operators = list(dict.fromkeys(member.operator for member in group))
    if alone or len(group) == 1:  # a probe finds these verdicts in the cache
        trials = Trials(target.backend, settings, target.profile.opset)
        return {member.operator for member in group if not runs_alone(trials, member.case)}
    model, sample = side_by_side(group)
    with tempfile.TemporaryDirectory() as folder:
        request = Request(model, settings, [sample], Path(folder), [sample], SECONDS)
        built = target.backend.compile(request)
    blamed = {name.partition("_")[0] for finding in built.findings for name in finding.nodes}
    named = {m.operator for m in group if m.model.graph.node[0].name.partition("_")[0] in blamed}
    if built.part and all(finding.nodes for finding in built.findings):
        return named | {
            member.operator
            for member in group
            if differs(member.model.SerializeToString(), member.sample, built.outputs[0], settings)
        }
    if len(operators) == 1 and not named:
        return failing(target, group, alone=True)
    parts = [{*operators} - named] if named else [operators[start::FEW] for start in range(FEW)]
    groups = ([member for member in group if member.operator in part] for part in parts)
    return named.union(*(failing(target, rest) for rest in groups if rest))


def screen(target, plain_only=False):
    """How many cases were tried, and the operators that need a probe of their own."""
    cases = list(members(target, plain_only))
    size = GROUP_FOR_SOPHGO if target.profile.backend == "sophgo" else GROUP
    groups = (cases[start : start + size] for start in range(0, len(cases), size))
    return len(cases), sorted(set().union(*(failing(target, group) for group in groups)))
