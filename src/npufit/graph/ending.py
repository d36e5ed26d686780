"""Advice to end a model early, with the tensors that `--outputs` must name."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

import onnx_ir as ir

from npufit.graph.lineage import origins
from npufit.graph.queries import name_of, reads, subgraphs
from npufit.results import Finding

_OPTION = "--outputs"
# The option splits at commas. tf2onnx numbers its own tensors, which TensorFlow does not know.
_UNUSABLE = re.compile(r",|__\d+(:\d+)?$")


def ends_before(graph: ir.Graph, nodes: Collection[str]) -> list[str]:
    """The outputs of the model without the user's `nodes` and all that follows them.
    Empty if nothing would be left."""
    data = set(graph.inputs)  # neither weights nor sizes
    for node in graph:
        if node.op_type not in ("Shape", "Size") and data.intersection(reads(node)):
            data.update(node.outputs)
    dropped = {node for node in graph if _is_among(node, nodes)}
    while dropped:
        for node in graph:
            if any(value.producer() in dropped for value in reads(node)):
                dropped.add(node)
        used = [*(v for node in graph if node in dropped for v in reads(node)), *graph.outputs]
        ends = {v: n for v in used if v in data and (n := v.producer()) and n not in dropped}
        if not (more := {node for value, node in ends.items() if not _can_end(value)}):
            return [*map(name_of, ends)]
        dropped |= more
    return []


def _is_among(node: ir.Node, names: Collection[str]) -> bool:
    inner = (_is_among(own, names) for graph in subgraphs(node) for own in graph)
    return any(name in names for name in origins(node)) or any(inner)


def _can_end(value: ir.Value) -> bool:
    is_tensor = value.type is None or isinstance(value.type, ir.TensorType)
    is_text = value.dtype == ir.DataType.STRING
    return is_tensor and not is_text and not _UNUSABLE.search(name_of(value))


def with_ends(advice: str, graph: ir.Graph, nodes: Collection[str]) -> str:
    """`advice` lists ways with ", or ". The one with a bare --outputs gets its tensors, and is
    left out if there are none."""
    if ends := ends_before(graph, nodes):
        return advice.replace(_OPTION, f"`{_OPTION} {shlex.quote(','.join(ends))}`")
    return ", or ".join(way for way in advice.split(", or ") if _OPTION not in way)


def findings_with_ends(findings: Iterable[Finding], graph: ir.Graph) -> tuple[Finding, ...]:
    """Findings with the same advice get one end, before all their nodes."""
    findings, nodes = list(findings), defaultdict[str, set[str]](set)
    for finding in findings:
        if finding.fix and re.search(f"with {_OPTION}(,|$)", finding.fix):
            nodes[finding.fix].update(finding.nodes)
    fixes = {fix: with_ends(fix, graph, names) or None for fix, names in nodes.items()}
    return tuple(replace(f, fix=fixes[f.fix]) if f.fix in fixes else f for f in findings)
