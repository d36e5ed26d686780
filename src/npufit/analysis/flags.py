"""Inputs that switch a model: a lone integer or a few booleans. Samples must try each setting."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from npufit.graph.queries import COMPARISONS, constant, given, name_of, reads, static_shape
from npufit.tensors.spec import Array, Sample

_MOST_BOOLEANS, _MOST_VALUES, _MOST_SETTINGS = 4, 4, 12


def flags_of(graph: ir.Graph) -> list[ir.Value]:
    def is_flag(value: ir.Value) -> bool:
        shape = value.shape
        if shape is None or value.dtype is None or value.dtype.is_floating_point():
            return False
        # A symbolic batch before it does not make a flag a sequence.
        size = math.prod(n if isinstance(n, int) else 2**axis for axis, n in enumerate(shape))
        few = value.dtype == ir.DataType.BOOL and static_shape(value) and size <= _MOST_BOOLEANS
        return size == 1 or bool(few)

    return [value for value in graph.inputs if is_flag(value)]


def other_settings(graph: ir.Graph, sample: Sample) -> list[Sample]:
    """Values for the flags that `sample` does not have: one flag at a time, and then all."""
    others = {
        name_of(value): _others(graph, value, sample[name_of(value)]) for value in flags_of(graph)
    }
    alone = [
        {name: values[turn]}
        for turn in range(_MOST_VALUES)
        for name, values in others.items()
        if values[turn:]
    ]
    together = {name: values[0] for name, values in others.items() if values}
    return [together] * (len(together) > 1) + alone[:_MOST_SETTINGS]


def unvaried(graph: ir.Graph, samples: Sequence[Sample]) -> list[str]:
    names = map(name_of, flags_of(graph))
    return [n for n in names if all(np.array_equal(sample[n], samples[0][n]) for sample in samples)]


def _others(graph: ir.Graph, flag: ir.Value, own: Array) -> list[Array]:
    if own.dtype.kind == "b":
        return [np.asarray(~own)]
    if own.size != 1:  # its open axis was no batch
        return []
    nodes = list(_after(graph, flag))
    compared = [
        int(array.item()) + step
        for node in nodes
        if node.op_type in COMPARISONS
        for array in map(constant, node.inputs)
        if array is not None and array.size == 1 and np.isfinite(array).all()
        for step in ((0,) if node.op_type == "Equal" else (1, -1, 0))
    ]
    # An integer that is divided by zero ends the process.
    divides = any(node.op_type in ("Div", "Mod") for node in nodes)
    limits = np.iinfo(own.dtype)
    values = [
        number
        for number in dict.fromkeys([*compared, 0, 2, 3])
        if number != own.item() and max(limits.min, divides) <= number <= limits.max
    ]
    return [np.full_like(own, value) for value in values[:_MOST_VALUES]]


def _after(graph: ir.Graph, flag: ir.Value) -> Iterator[ir.Node]:
    """The nodes that read the flag, or what is computed from it and constants alone."""
    reached = {flag}
    for node in graph.all_nodes():
        if reached.intersection(reads(node)):
            yield node
            if all(v in reached or v.const_value is not None for v in given(node.inputs)):
                reached.update(node.outputs)
