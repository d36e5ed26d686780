"""Large values for integer inputs. Some chips compute integers in floats, which round them."""

import numpy as np
import onnx_ir as ir

from npufit.analysis.integer_bounds import MOVES
from npufit.analysis.masks import is_mask
from npufit.graph.queries import COMPARISONS, constant, name_of
from npufit.tensors.spec import Sample

# Neither fp16 nor bf16 holds these, and int16 does.
_LARGE = (30001, 2049, 257)
_LARGEST_EXACT = 256
_FROM_ANY_INPUT = ("Add", "Concat", "Max", "Min", "Mul", "Sub", "Where")
_FROM_FIRST_INPUT = (
    *(*MOVES, "Abs", "Cast", "Clip", "CumSum", "Div", "GatherElements", "Mod", "Neg"),
    *("ReduceMax", "ReduceMin", "ReduceSum", "Split"),
)


def large_settings(graph: ir.Graph, sample: Sample) -> list[Sample]:
    """One more setting of the inputs, or none."""
    setting = {}
    for value in graph.inputs:
        own = sample[name_of(value)]
        if own.dtype.kind in "iu" and own.itemsize > 1 and not is_mask(value):
            limits = np.iinfo(own.dtype)
            if values := [n for n in _informative(value) if limits.min <= n <= limits.max]:
                setting[name_of(value)] = np.resize(np.array(values, own.dtype), own.shape)
    return [setting] if setting else []


def _informative(start: ir.Value) -> list[int]:
    """None for an input that is also a size, an index or a real number: it may have to be small."""
    integers, informative = [start], list[int]()
    for value in integers:
        for node, place in value.uses():
            if node.op_type in COMPARISONS:
                informative += _around(node.inputs[1 - place])
            elif _carries(node, place):
                integers += [tensor for tensor in node.outputs if tensor not in integers]
            elif node.op_type != "Shape":
                return []
    shown = any(integer.is_graph_output() for integer in integers[1:])
    return [*(_LARGE if shown else ()), *informative]


def _carries(node: ir.Node, place: int) -> bool:
    passes = node.op_type in _FROM_ANY_INPUT or (node.op_type in _FROM_FIRST_INPUT and not place)
    return passes and all(value.dtype and value.dtype.is_integer() for value in node.outputs)


def _around(compared: ir.Value | None) -> list[int]:
    array = constant(compared)
    if array is None or array.size != 1 or abs(array.item()) <= _LARGEST_EXACT:
        return []
    return [array.item() + step for step in (1, 0, -1)]
