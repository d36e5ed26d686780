"""Running a graph one node at a time, so that any tensor can be read or replaced on the way."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from npufit.errors import NpufitError, summary
from npufit.graph.cut import upstream
from npufit.graph.ending import with_ends
from npufit.graph.io import OLDEST_OPSET
from npufit.graph.lineage import origins
from npufit.graph.queries import given, name_of, reads, schema_at, subgraphs
from npufit.runtime.onnxruntime_executor import exact_bytes, open_session
from npufit.tensors.spec import Sample

# An array, or a list of them for a sequence.
Tensors = dict[ir.Value, Any]


def feed(graph: ir.Graph, sample: Sample) -> Tensors:
    return {value: sample[name_of(value)] for value in graph.inputs}


def compute(model: ir.Model, wanted: Iterable[ir.Value], known: Mapping[ir.Value, Any]) -> Tensors:
    """`wanted` from `known`."""
    wanted = list(wanted)
    nodes, tensors = upstream(wanted, known), dict(known)
    spent = last_reads(nodes, keep=wanted)
    for node in nodes:
        made = evaluate(model, node, tensors)
        tensors |= {value: array for value, array in made.items() if value not in known}
        for value in spent.get(node, ()):
            tensors.pop(value, None)
    return {value: _operand(value, tensors) for value in wanted}


def last_reads(
    nodes: Sequence[ir.Node], keep: Iterable[ir.Value] = ()
) -> dict[ir.Node, list[ir.Value]]:
    """For each node, the tensors that no later one reads."""
    last = {value: node for node in nodes for value in (*node.outputs, *reads(node))}
    for value in keep:
        last.pop(value, None)
    spent: dict[ir.Node, list[ir.Value]] = {}
    for value, node in last.items():
        spent.setdefault(node, []).append(value)
    return spent


def evaluate(model: ir.Model, node: ir.Node, tensors: Mapping[ir.Value, Any]) -> Tensors:
    return Stepper(model).evaluate(node, tensors)


class Stepper:
    """Keeps each node's session, for runs on many samples."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._sessions: dict[ir.Node, tuple[object, Any]] = {}

    def evaluate(self, node: ir.Node, tensors: Mapping[ir.Value, Any]) -> Tensors:
        # Weights go in as inputs, which saves copying them, unless NumPy lacks their type.
        values, outputs = list(dict.fromkeys(reads(node))), given(node.outputs)
        stored = [value for value in values if value not in tensors and not _is_plain(value)]
        operands = {value: _operand(value, tensors) for value in values if value not in stored}
        feeds = {name_of(value): array for value, array in operands.items()}
        form = [(getattr(a, "shape", None), getattr(a, "dtype", None)) for a in feeds.values()]
        try:
            if self._sessions.get(node, (None,))[0] != form:
                proto = exact_bytes(_alone(self._model, node, feeds, stored))
                self._sessions[node] = form, open_session(proto, optimise=False, threads=1)
            arrays = self._sessions[node][1].run(None, feeds)
        except Exception as error:  # onnxruntime's errors share no base class
            fix = "Export the model without it, or end the model before it with --outputs"
            raise NpufitError(
                f"onnxruntime cannot run node {(origins(node) or [node.name])[0]!r} by itself "
                f"({summary(error)}). {with_ends(fix, self._model.graph, origins(node))}"
            ) from error
        return dict(zip(outputs, arrays, strict=True))


def _is_plain(value: ir.Value) -> bool:
    return value.const_value is None or value.const_value.dtype.numpy().isbuiltin == 1


def _operand(value: ir.Value, tensors: Mapping[ir.Value, Any]) -> Any:
    if value in tensors or value.const_value is None:
        return tensors[value]
    return value.const_value.numpy()


def _alone(
    model: ir.Model, node: ir.Node, feeds: Mapping[str, Any], stored: Sequence[ir.Value]
) -> onnx.ModelProto:
    opsets = dict(model.opset_imports)
    # The oldest opset that means the same, as onnxruntime lags behind ONNX.
    schema = schema_at(node.op_type, opsets[""])
    if schema and not node.domain and not model.functions and not any(subgraphs(node)):
        opsets[""] = max(schema.since_version, OLDEST_OPSET)
    graph = onnx.helper.make_graph(
        [ir.serde.serialize_node(node)],
        "step",
        [_declared(name, array) for name, array in feeds.items()],
        [onnx.ValueInfoProto(name=name_of(value)) for value in given(node.outputs)],
    )
    for value in stored:
        assert value.const_value is not None
        graph.initializer.append(ir.serde.serialize_tensor(value.const_value))
        graph.initializer[-1].name = name_of(value)
    return onnx.helper.make_model(
        graph,
        opset_imports=[onnx.helper.make_opsetid(*item) for item in opsets.items()],
        functions=[ir.serde.serialize_function(function) for function in model.functions.values()],
        ir_version=10,
    )


def _declared(name: str, array: Any) -> onnx.ValueInfoProto:
    if isinstance(array, list):
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array[0].dtype if array else np.dtype("f"))
        return onnx.helper.make_tensor_sequence_value_info(name, dtype, None)
    dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_value_info(name, dtype, array.shape)
