"""A tail's graph while it is written."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from npufit.graph.edit import Editor, Operand
from npufit.graph.queries import name_of, static_shape
from npufit.runtime.decoder import OUTPUT_PREFIX
from npufit.tensors.spec import Array, TensorSpec

_OPSET, _IR_VERSION = 17, 8


class Sketch:
    """Its inputs are those of the model's outputs that it reads."""

    def __init__(self) -> None:
        place = ir.node("Identity", [], name="decode")
        graph = ir.Graph([], [], nodes=[place], opset_imports={"": _OPSET}, name="decode")
        self._model = ir.Model(graph, ir_version=_IR_VERSION)
        self._draft = Editor(self._model).draft(place)

    def input(self, spec: TensorSpec) -> ir.Value:
        """As float32."""
        inputs = self._model.graph.inputs
        if spec.name not in map(name_of, inputs):
            dtype = ir.DataType.from_numpy(np.dtype(spec.dtype))
            inputs.append(ir.val(spec.name, dtype, ir.Shape(spec.static_shape or ())))
        value = next(value for value in inputs if value.name == spec.name)
        return value if spec.dtype == "float32" else self.op("Cast", value, to=ir.DataType.FLOAT)

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Arrays are taken as float32."""
        own = [i.astype(np.float32) if isinstance(i, np.ndarray) else i for i in inputs]
        return self._draft.op(op_type, *own, **attributes)

    def columns(self, rows: ir.Value, start: int, end: int) -> ir.Value:
        whole = (start, end) == (0, width_of(rows))
        return rows if whole else self.op("Slice", rows, [start], [end], [-1])

    def joined(self, *parts: ir.Value | Array, axis: int = -1) -> ir.Value:
        alone = len(parts) == 1 and isinstance(parts[0], ir.Value)
        return parts[0] if alone else self.op("Concat", *parts, axis=axis)  # type: ignore[return-value]

    def corners(self, centres: ir.Value, sizes: ir.Value) -> ir.Value:
        halves = self.op("Mul", sizes, 0.5)
        return self.joined(self.op("Sub", centres, halves), self.op("Add", centres, halves))

    def finished(self, outputs: Mapping[str, ir.Value]) -> ir.Model:
        graph = self._model.graph
        for name, value in outputs.items():
            graph.outputs.append(output := self.op("Identity", value))
            output.name = OUTPUT_PREFIX * (name in map(name_of, graph.inputs)) + name
        self._draft.keep_node()
        graph.remove(self._draft.node)
        return self._model


def width_of(value: ir.Value) -> int:
    return (static_shape(value) or (0,))[-1]
