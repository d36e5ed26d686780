"""What hb_mapper prints, as findings under the user's node names."""

import re
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from npufit.backends.findings import failed, no_layer_table, on_cpu, refused
from npufit.backends.logs import one_line, without_colours
from npufit.backends.worker import WorkerDied, WorkerError
from npufit.codes import NOT_RAW
from npufit.graph.queries import name_of
from npufit.results import Actor, Finding, Layers
from npufit.vendors.horizon.prepare import number_in

_ROW = re.compile(r"^(\S+) +(BPU|CPU) +(?:id\(\d+\)|--) +(\S+)", re.MULTILINE)
_ERROR = re.compile(r"^[\d-]+ [\d:,]+ ERROR (?:.*error message: )?(?:ERROR: )?(.*)$", re.MULTILINE)
_LATENCY = re.compile(r"FPS=\S+ latency = (\d+\.?\d*) us")
_REMOVED = re.compile(r"Node '(.*)' is removed")
_UNSUPPORTED = re.compile(r"not support these cpu operators: (.*)")
_TRANSPOSED = re.compile(
    r"input (\S+) connects to node .*(?:node will be added|It will be removed)"
    r"|transpose node will be added for input (\S+)"
)
_NOTHING_ON_BPU = "no node can execute on BPU"


class LogReader:
    """`conditions` names the toolchain and the precision, as "hb_mapper 1.2, int8"."""

    def __init__(self, nodes: Sequence[ir.Node], log: str, conditions: str) -> None:
        self._nodes, self._log, self._conditions = nodes, without_colours(log), conditions
        self.removed = set(_REMOVED.findall(self._log))
        # Inputs that the .bin takes in another layout than the quantized model does.
        self.transposed = sorted({"".join(groups) for groups in _TRANSPOSED.findall(self._log)})
        self._rows = [
            (name, device, operator)
            for name, device, operator in _ROW.findall(self._log)
            if not any(removed.endswith(name.lstrip(".")) for removed in self.removed)
        ]
        self.has_table = bool(self._rows)

    def _find(self, name: str) -> list[ir.Node]:
        number = number_in(name)
        if number is not None and number < len(self._nodes):
            return [self._nodes[number]]
        edges = (
            node
            for node in self._nodes
            for value in (*node.inputs, *node.outputs)
            if value and (value.is_graph_input() or value.is_graph_output())
            if re.search(rf"(^|_){re.escape(name_of(value))}(_|$)", name)
        )
        return list(edges)[:1]

    def counts(self) -> Layers:
        cpu = sum(device == "CPU" for _, device, _ in self._rows)
        seconds = sum(map(float, _LATENCY.findall(self._log))) / 1e6
        return Layers(len(self._rows) - cpu, cpu, seconds or None)

    def of_build(self) -> Iterator[Finding]:
        for name, device, operator in self._rows:
            if device == "CPU":
                yield on_cpu(self._find(name), operator, name, self._conditions)
        if not self.has_table:
            yield no_layer_table(self._conditions)

    def of_transposed(self) -> Finding:
        message = (
            f"the compiler transposes the input {self.transposed[0]!r} for some of the nodes that "
            f"read it and not for others, so its .bin would be wrong ({self._conditions})"
        )
        fix = "give the model this input with 3 or 5 axes, followed by a Reshape"
        return refused(self._find(self.transposed[0]), message, fix)

    def not_raw(self, name: str, reason: str) -> Finding:
        message = f"the output cannot be integers: {reason} ({self._conditions})"
        fix = "end the model before this node with --outputs, or leave out --raw-outputs"
        return refused(self._find(name), message, fix, code=NOT_RAW)

    def reason(self, error: WorkerError | WorkerDied) -> str:
        lines = [line for line in _ERROR.findall(self._log) if "Please double check" not in line]
        return one_line(lines[0] if lines else str(error))

    def has_nothing_on_bpu(self, error: WorkerError | WorkerDied) -> bool:
        return isinstance(error, WorkerError) and _NOTHING_ON_BPU in self.reason(error)

    def of_failure(self, error: WorkerError | WorkerDied, actor: Actor) -> Finding:
        reason = self.reason(error) if isinstance(error, WorkerError) else ""
        lacking = set(re.findall(r"\w+", "".join(_UNSUPPORTED.findall(reason))))
        nodes = [node for node in self._nodes if node.op_type in lacking]
        if not nodes and (number := number_in(reason)) is not None:
            nodes = list(self._nodes[number : number + 1])
        return failed(error, actor, reason, nodes, self._conditions)
