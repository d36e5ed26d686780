"""A device for each node: what must be, then what is wished, then what is cheapest."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import networkx
import onnx_ir as ir

from npufit.codes import OWN_PART, PLACE_NOT_MET
from npufit.graph.lineage import origins
from npufit.graph.queries import given, name_of, reads, static_shape
from npufit.graph.section import live_nodes
from npufit.graph.shapes import size_in_bytes
from npufit.profiles.cost import CostModel
from npufit.results import Finding
from npufit.transforms.placement.constraints import CPU, NPU, Constraints

_HEAVY = ("Conv", "ConvTranspose", "GRU", "Gemm", "LSTM", "MatMul")
_ACCEPT = "if that is fine, ask for cpu with --place, and this finding goes away"


@dataclass(frozen=True)
class Placement:
    # By the names of the fitted model's nodes.
    devices: dict[str, str]
    findings: list[Finding]


def assign(
    graph: ir.Graph,
    constraints: Constraints,
    unsupported: Sequence[Finding],
    cost: CostModel,
    inexact: Mapping[str, str],
) -> Placement:
    """`unsupported` are the refusals and CPU layers that are known of the target's own device.

    It may get the integers of the `inexact` nodes wrong. Those go by the fitted model's names.
    """
    nodes, default_device = live_nodes(graph), constraints.default_device
    by_origin: dict[str, list[ir.Node]] = {}
    for node in nodes:
        for name in origins(node):
            by_origin.setdefault(name, []).append(node)
    known = sorted(
        (f for f in unsupported if f.nodes), key=lambda found: found.verdict == "refused"
    )
    reasons = {node: found for found in known for node in by_origin.get(found.nodes[0], ())}
    refused = {node: found.message for node, found in reasons.items() if found.verdict == "refused"}
    refused |= {node: inexact[name_of(node)] for node in nodes if name_of(node) in inexact}
    if default_device == NPU:
        loose = dict.fromkeys(filter(_has_loose_size, nodes), "a size here depends on the data")
        refused = loose | {node: why for node, why in refused.items() if node not in loose}
    slow = reasons.keys() - refused.keys()
    fixed: dict[ir.Node, str] = {}
    findings: list[Finding] = []
    groups = _groups(
        nodes,
        [[n for name in names for n in by_origin.get(name, ())] for names in constraints.groups],
    )
    for group in groups:
        unfit = {node: reasons[node].message for node in group if node in reasons}
        unfit |= {node: refused[node] for node in group if node in refused}
        device, finding = _settle(group, constraints, unfit)
        findings += filter(None, [finding])
        lone_cpu_layer = len(group) == 1 and group[0] in slow
        if lone_cpu_layer and constraints.elsewhere.isdisjoint(origins(group[0])):
            device = None if default_device == NPU else default_device  # it may save a part
        fixed |= dict.fromkeys(group, device) if device else {}
    named = {name for found in findings for name in found.nodes}
    for node, reason in refused.items():
        if fixed[node] == CPU and not {*named, *constraints.elsewhere} & {*origins(node)}:
            message = f"{reason}; so it runs in a CPU part"
            findings.append(Finding(OWN_PART, "cpu", origins(node), message, None, node.op_type))
    edges = [v for v in (*graph.inputs, *graph.outputs) if v.name not in constraints.resident]
    devices = _cheapest(edges, nodes, fixed, groups, slow, cost) if default_device == NPU else fixed
    return Placement({name_of(node): devices.get(node, default_device) for node in nodes}, findings)


def _has_loose_size(node: ir.Node) -> bool:
    return any(static_shape(value) is None for value in (*reads(node), *given(node.outputs)))


def _groups(nodes: Sequence[ir.Node], tied: Sequence[Sequence[ir.Node]]) -> list[list[ir.Node]]:
    sets = networkx.utils.UnionFind(nodes)
    for members in tied:
        sets.union(*members)
    groups: dict[ir.Node, list[ir.Node]] = {}
    for node in nodes:
        groups.setdefault(sets[node], []).append(node)
    return list(groups.values())


def _settle(
    group: Sequence[ir.Node], constraints: Constraints, unfit: Mapping[ir.Node, str]
) -> tuple[str | None, Finding | None]:
    """The group's device, or None if it is free; and why that is not the one wished."""
    wished = {
        n: constraints.devices[name]
        for n in group
        for name in origins(n)
        if name in constraints.devices
    }
    devices = {wish.device for wish in wished.values()}
    wanted = min(devices - {CPU}, default=CPU if devices else constraints.default_device)
    forcing: ir.Node | None = None
    if len(devices) > 1:
        forcing = next(node for node, wish in wished.items() if wish.device != wanted)
        reason = f"it is put on {wished[forcing].device} by {wished[forcing].source}"
    elif wanted in constraints.absent:
        source = next(iter(wished.values())).source
        message = (
            f"{constraints.absent[wanted]}; so this is on the CPU, not on {wanted} as requested "
            f"by {source}"
        )
        nodes = origins(*wished, *group)
        return CPU, Finding(PLACE_NOT_MET, "cpu", nodes, message, _ACCEPT)
    elif wanted == constraints.default_device and unfit:
        forcing, reason = next(iter(unfit.items()))
    if forcing is None:
        return (wanted if wished else None), None
    if not wished and len(group) == 1:
        return CPU, None
    by = next((f" by {wish.source}" for wish in wished.values() if wish.device == wanted), "")
    who = "it is" if len(group) == 1 else f"its colocation group of {len(group)} is"
    message = f"{reason}; so {who} on the CPU, not on {wanted} as requested{by}"
    fix = _ACCEPT if len(group) == 1 else "take it out of the group"
    return CPU, Finding(
        PLACE_NOT_MET, "cpu", origins(forcing, *group), message, fix, forcing.op_type
    )


def _cheapest(
    edges: Sequence[ir.Value],
    nodes: Sequence[ir.Node],
    fixed: Mapping[ir.Node, str],
    groups: Sequence[Sequence[ir.Node]],
    slow: Collection[ir.Node],
    cost: CostModel,
) -> dict[ir.Node, str]:
    if all(device == NPU for device in fixed.values()):
        return dict.fromkeys(nodes, NPU)
    on_npu = _cut(edges, nodes, fixed, groups, slow, cost)
    if not on_npu:  # the user asked for the NPU, so a small model's real work goes there anyway
        heavy = {node: NPU for node in nodes if node.op_type in _HEAVY}
        on_npu = _cut(edges, nodes, heavy | dict(fixed), groups, slow, cost)
    return {node: fixed.get(node, NPU if node in on_npu else CPU) for node in nodes}


def _cut(
    edges: Sequence[ir.Value],
    nodes: Sequence[ir.Node],
    fixed: Mapping[ir.Node, str],
    groups: Sequence[Sequence[ir.Node]],
    slow: Collection[ir.Node],
    cost: CostModel,
) -> Collection[ir.Node]:
    """The NPU's side of a minimum cut. An edge with no capacity cannot be cut.

    `edges` are the model's inputs and outputs that the CPU holds.
    """
    flows = networkx.DiGraph()
    flows.add_nodes_from([NPU, CPU])
    users: dict[ir.Value, list[object]] = {edge: [CPU] for edge in edges}
    for node in nodes:
        if node in fixed:
            flows.add_edge(*((NPU, node) if fixed[node] == NPU else (node, CPU)))
        elif node in slow:  # in an NPU part it is a CPU layer, with crossings of its own
            flows.add_edge(node, CPU, capacity=cost.transfer_nanoseconds())
        else:
            flows.add_edge(NPU, node, capacity=cost.cpu_part_nanoseconds(node) + 1)
        for value in given(node.outputs):
            users.setdefault(value, []).append(node)
        for value in filter(users.__contains__, reads(node)):
            users[value].append(node)
    for group in groups:
        networkx.add_cycle(flows, group)
    for value, ends in users.items():
        # A tensor is paid for once, if any of its users are on different sides.
        price = cost.transfer_nanoseconds(size_in_bytes(value) or 0)
        flows.add_edge((value, "in"), (value, "out"), capacity=price)
        flows.add_edges_from(
            edge for end in ends for edge in ((end, (value, "in")), ((value, "out"), end))
        )
    return {v for v in networkx.minimum_cut(flows, NPU, CPU)[1][0] if isinstance(v, ir.Node)}
