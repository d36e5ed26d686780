"""The compiler's log as findings under the user's node names."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from npufit.backends.worker import JobDied, JobError
from npufit.codes import CPU_LAYER, CRASH, ERROR_LINE, REFUSAL
from npufit.graph.lineage import origins
from npufit.graph.queries import given, name_of
from npufit.results import Finding, Layers
from npufit.timings import CompiledLayer
from npufit.vendors.rockchip import log as logs

# A compiler that died after more turns of one rewrite is taken to have been in a loop.
_MOST_TURNS_A_NODE, _MOST_TURNS_AT_EDGES = 5, 20


class LogReader:
    """`basis` says who spoke, as "rknn-toolkit2 1.2, fp16"."""

    def __init__(self, graph: ir.Graph, log: str, basis: str, *, died: bool = False) -> None:
        self._graph, self._log, self._basis = graph, logs.plain(log), basis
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
                origins(*_find(self._nodes, each.name)),
                each.operator,
                "cpu" if each.device == "CPU" else "npu",
                each.cycles,
                each.kilobytes << 10,
                sum(map(math.prod, each.shapes)),
            )
            for each in self._layers or ()
        ]

    def of_build(self) -> Iterator[Finding]:
        for line in logs.error_lines(self._log):
            message = f'the compiler logs the error "{line}" ({self._basis})'
            yield self._refusal(ERROR_LINE, message, logs.suspects("", line))
        for layer in self._layers or ():
            if layer.device == "CPU":
                nodes = _find(self._nodes, layer.name)
                own = bool(nodes) and nodes[0].op_type == layer.operator
                what = "it" if own else f"a {layer.operator} layer of its own here"
                what = what if nodes else f"its {layer.operator} layer {layer.name!r}"
                sizes = ""
                if layer.operator == "Reshape" and layer.shapes:
                    sizes = f", from {list(layer.shapes[0])} to {list(layer.shapes[-1])}"
                message = f"the compiler puts {what} on the CPU{sizes} ({self._basis})"
                operator = nodes[0].op_type if nodes else layer.operator
                yield Finding(
                    CPU_LAYER, "cpu", origins(*nodes), message, None, operator, "compiler"
                )
        if self._layers is None:
            message = (
                f"the compiler printed no layer table, so placement is unknown ({self._basis})"
            )
            yield Finding(CPU_LAYER, "unknown", (), message, source="compiler")

    def of_failure(self, failure: JobError | JobDied, actor: str) -> Finding:
        option = f"disable_rules=['{self.failed_rule}']"
        fix = f"`npufit build` tries again with {option}, which your own RKNN.config also takes"
        if isinstance(failure, JobDied):
            last = "".join(f', after "{line}"' for line in logs.error_lines(self._log)[-1:])
            last += f", repeating its rewrite {self._looping}" if self._looping else ""
            last += f", after its rewrite {self._last}" if self._last else ""
            crash = self._refusal(CRASH, f"the {actor} {failure}{last} ({self._basis})", [])
            return replace(crash, fix=failure.fix or (fix if self.failed_rule else None))
        reason = logs.last_words(str(failure))
        message = f'the {actor} stops with "{reason}" ({self._basis})'
        finding = self._refusal(REFUSAL, message, logs.suspects(self._log, reason))
        return replace(finding, fix=fix) if self.failed_rule else finding

    def _refusal(self, code: str, message: str, names: list[str]) -> Finding:
        nodes = [node for name in names for node in _find(self._nodes, name)]
        operator = nodes[0].op_type if nodes else None
        return Finding(code, "refused", origins(*nodes), message, None, operator, "compiler")


def _find(nodes: Mapping[str, list[ir.Node]], name: str) -> list[ir.Node]:
    """The compiler makes names by appending to ours, as in `conv#2` and `x_rs`."""
    ends = (end for end in range(len(name), 0, -1) if not name[end : end + 1].isalnum())
    return next((nodes[name[:end]] for end in ends if name[:end] in nodes), [])
