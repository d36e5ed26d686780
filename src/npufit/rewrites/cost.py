"""A rough price of some nodes. It is an estimate, good only for telling cheap from dear."""

import math
from collections.abc import Collection, Iterable

import onnx_ir as ir

from npufit.model.graph import attribute, given, static_shape
from npufit.results import Cost

# Orders of magnitude for a small NPU beside an Arm core, not measurements.
_NPU_OPERATIONS_A_SECOND = 5e11
_BYTES_A_SECOND = 8e9
_CPU_VALUES_A_SECOND = 5e7
_SECONDS_A_ROUND_TRIP = 3e-4
_BYTES_A_VALUE = 2
_FREE = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def estimate(nodes: Iterable[ir.Node], on_cpu: Collection[ir.Node]) -> Cost:
    operations = moved = trips = 0
    seconds = 0.0
    for node in nodes:
        values = sum(map(_size, given([*node.inputs, *node.outputs])))
        if node in on_cpu:
            trips += 1
            seconds += _SECONDS_A_ROUND_TRIP + values / _CPU_VALUES_A_SECOND
        elif node.op_type in _FREE:
            continue
        work = _operations(node)
        operations, moved = operations + work, moved + values * _BYTES_A_VALUE
        seconds += work / _NPU_OPERATIONS_A_SECOND + values * _BYTES_A_VALUE / _BYTES_A_SECOND
    return Cost(operations, moved, trips, seconds)


def _size(value: ir.Value | None) -> int:
    return math.prod(static_shape(value) or ())


def _operations(node: ir.Node) -> int:
    outputs = _size(node.outputs[0])
    if node.op_type in ("Conv", "ConvTranspose"):
        places = outputs if node.op_type == "Conv" else _size(node.inputs[0])
        return 2 * places * math.prod((static_shape(node.inputs[1]) or ())[1:])
    if node.op_type in ("Gemm", "MatMul"):
        return 2 * outputs * (static_shape(node.inputs[0]) or (1,))[-1]
    return outputs * int(math.prod(attribute(node, "kernel_shape", [])))
