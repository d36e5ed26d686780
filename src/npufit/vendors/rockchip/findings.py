"""The compiler's log as findings under the user's node names."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from npufit.backends.findings import failed, no_layer_table, on_cpu, refused
from npufit.backends.worker import WorkerDied, WorkerError
from npufit.codes import ERROR_LINE
from npufit.graph.lineage import origins
from npufit.graph.queries import given, name_of
from npufit.results import Actor, Finding, Layers, Symptom
from npufit.timings import CompiledLayer
from npufit.vendors.rockchip import log as logs

# A compiler that died after more turns of one rewrite is taken to have been in a loop.
_MOST_TURNS_A_NODE, _MOST_TURNS_AT_EDGES = 5, 20


class LogReader:
    """`conditions` names the toolchain and the precision, as "rknn-toolkit2 1.2, fp16"."""

    def __init__(self, graph: ir.Graph, log: str, conditions: str, *, died: bool = False) -> None:
        self._graph, self._log, self._conditions = graph, logs.plain(log), conditions
        self._layers = logs.layers(self._log)
        most_turns = _MOST_TURNS_A_NODE * len(graph) + _MOST_TURNS_AT_EDGES
        self._looping = logs.looping_rule(self._log, most_turns) if died else None
        self._last = logs.last_rule(self._log) if died and not self._looping else None
        self.failed_rule = logs.failed_rule(self._log) or self._looping or self._last

    @cached_property
    def _nodes(self) -> dict[str, list[ir.Node]]:
        """By the compiler's names. Made on need, as those in an endless loop take minutes."""
        graph = self._graph
        # Layers that the compiler adds are named after tensors, so those stand for nodes too.
        nodes = {name_of(value): list(value.consumers()[:1]) for value in graph.inputs}
        nodes |= {name_of(value): [node] for node in graph for value in given(node.outputs)}
        nodes |= {name_of(node): [node] for node in graph}
        for removed, added in logs.fusions(self._log):
            staying = {node for name in added for node in _find(nodes, name)}
            merged = [n for name in removed for n in _find(nodes, name) if n not in staying]
            for name in added if merged else ():
                nodes[name] = list(dict.fromkeys([*_find(nodes, name), *merged]))
        return nodes

    def counts(self) -> Layers | None:
        if self._layers is None:
            return None
        cpu = sum(layer.device == "CPU" for layer in self._layers)
        return Layers(npu=len(self._layers) - cpu, cpu=cpu)

    def compiled_layers(self) -> list[CompiledLayer]:
        return [
            CompiledLayer(
                origins(*_find(self._nodes, layer.name)),
                layer.operator,
                "cpu" if layer.device == "CPU" else "npu",
                layer.cycles,
                layer.kilobytes << 10,
                # A lookup reads only what it picks from its table.
                sum(map(math.prod, layer.shapes[layer.operator.startswith("Gather") :])),
                layer.uncounted_operations,
            )
            for layer in self._layers or ()
        ]

    def of_build(self) -> Iterator[Finding]:
        for line in logs.error_lines(self._log):
            message = f'the compiler logs the error "{line}" ({self._conditions})'
            yield refused(
                self._suspects("", line), message, code=ERROR_LINE, symptom=Symptom.of(line)
            )
        for layer in self._layers or ():
            if layer.device == "CPU":
                nodes, sizes = _find(self._nodes, layer.name), ""
                if layer.operator == "Reshape" and layer.shapes:
                    sizes = f", from {list(layer.shapes[0])} to {list(layer.shapes[-1])}"
                yield on_cpu(nodes, layer.operator, layer.name, self._conditions, sizes)
        if self._layers is None:
            yield no_layer_table(self._conditions)

    def of_failure(self, error: WorkerError | WorkerDied, actor: Actor) -> Finding:
        if isinstance(error, WorkerDied):
            reason = "".join(logs.error_lines(self._log)[-1:])
            rewrite = f", repeating its rewrite {self._looping}" if self._looping else ""
            rewrite += f", after its rewrite {self._last}" if self._last else ""
            finding = failed(error, actor, reason, [], self._conditions, rewrite)
        else:
            reason = logs.last_words(str(error))
            finding = failed(
                error, actor, reason, self._suspects(self._log, reason), self._conditions
            )
        option = f"disable_rules=['{self.failed_rule}']"
        fix = f"`npufit build` tries again with {option}, which your own RKNN.config also takes"
        return replace(finding, fix=finding.fix or fix) if self.failed_rule else finding

    def _suspects(self, log: str, reason: str) -> list[ir.Node]:
        return [node for name in logs.suspects(log, reason) for node in _find(self._nodes, name)]


def _find(nodes: Mapping[str, list[ir.Node]], name: str) -> list[ir.Node]:
    """The compiler makes names by appending to ours, as in `conv#2` and `x_rs`."""
    ends = (end for end in range(len(name), 0, -1) if not name[end : end + 1].isalnum())
    return next((nodes[name[:end]] for end in ends if name[:end] in nodes), [])
