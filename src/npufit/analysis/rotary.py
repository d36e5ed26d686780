"""A rotary embedding's swap of the two halves of each row."""

import numpy as np
import onnx_ir as ir

from npufit.graph.queries import attribute, given, made_by, slice_ranges, static_shape
from npufit.tensors.spec import Array


def swapped_halves(concat: ir.Node) -> tuple[ir.Value, Array] | None:
    """The tensor whose pieces it joins, one of them negated; and the matrix that does the same."""
    shape = static_shape(concat.outputs[0])
    if (
        concat.op_type != "Concat"
        or not shape
        or attribute(concat, "axis") % len(shape) < len(shape) - 1
    ):
        return None
    sources, blocks = set(), []
    for value in given(concat.inputs):
        negation = made_by(value, "Neg")
        cut = made_by(negation.inputs[0] if negation else value, "Slice")
        ranges = slice_ranges(cut) if cut else None
        source = given(cut.inputs)[0] if cut else value
        sizes = static_shape(source) or ()
        if not ranges or ranges[:-1] != [*map(range, sizes[:-1])]:
            return None
        sources.add(source)
        picks = np.arange(sizes[-1])[:, None] == np.array(ranges[-1])
        blocks.append(picks * (-1 if negation else 1))
    if len(sources) != 1 or (matrix := np.concatenate(blocks, axis=1)).min(initial=0) == 0:
        return None
    return sources.pop(), matrix
