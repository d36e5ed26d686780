"""Indices in a form that each chip reads as the original does."""

import numpy as np
import onnx_ir as ir

from npufit.analysis.indices import INDEX_OPERATORS, index_of
from npufit.analysis.integer_bounds import is_integer
from npufit.graph.declined import Declined, need
from npufit.graph.queries import is_constant
from npufit.profiles.patterns.others import NEGATIVE_INDEX
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule


@rule(
    "NF583",
    " ".join(INDEX_OPERATORS),
    "adds the table's size to a negative index",
    asked_by=(NEGATIVE_INDEX,),
)
def count_from_the_start(new: Attempt) -> ir.Value:
    """A negative index counts from the end, and some chips read another place for it. It becomes
    Where(index < 0, index + size, index)."""
    node, index = new.node, index_of(new.node)
    if index is None or index.value.dtype is None:
        raise Declined("its table has no fixed size")
    value, dtype = index.value, index.value.dtype.numpy()
    need(not is_constant(value) and is_integer(value), "its indices are constant, or floats")
    need(not is_integer(value, below=32), "the sum may not fit its type")
    sizes = np.array([high + 1 for _, high in index.spans], dtype).squeeze()
    operands = list(node.inputs)
    below = new.op("Less", value, 0)
    operands[index.place] = new.op("Where", below, new.op("Add", value, sizes), value)
    return new.op(node.op_type, *operands, **node.attributes)
