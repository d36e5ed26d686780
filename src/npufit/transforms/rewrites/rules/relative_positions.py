"""Scores that an attention picks by the distance between two tokens."""

import math

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.queries import constant, given, made_by, sole_consumer
from npufit.tensors.spec import Array
from npufit.transforms.rewrites.attempt import MOST_NEW_WEIGHTS, Attempt
from npufit.transforms.rewrites.rule import rule
from npufit.transforms.rewrites.rules.movement import along_axis
from npufit.transforms.rewrites.rules.padding import pad_or_crop
from npufit.transforms.rewrites.rules.permutations import aligned


@rule("NF617", "GatherElements", "shifts each row with Reshapes")
def diagonals_by_reshaping(new: Attempt) -> ir.Value:
    """For constant indices that are the same along each diagonal, as in DeBERTa. Each distance gets
    one column. The rows are then read with a length that is one less, which shifts each of them."""
    shape, indices = need_shape(new.x), need_constant(new.node.inputs[1])
    need(len(shape) > 1 and new.axes == (len(shape) - 1,), "it does not pick from rows")
    need(indices.size and indices.shape[:-1] == shape[:-1], "it leaves rows out")
    heads, (queries, keys) = math.prod(shape[:-2]), indices.shape[-2:]
    height, width = aligned(queries), aligned(keys)
    places = height + np.arange(keys) - np.arange(queries)[:, None]
    tables, columns = indices.reshape(-1, queries, keys) % shape[-1], np.zeros(height + width, int)
    columns[places] = tables[0]
    need((tables == columns[places]).all(), "its indices differ along a diagonal")
    x = new.reshape(_picked(new, columns), [1, heads, queries, len(columns)])
    x = new.reshape(pad_or_crop(new, x, 2, 0, height, 0.0), [1, heads, len(columns), height])
    x = new.reshape(new.slice(x, 2, 1, len(columns)), [1, heads, height, len(columns) - 1])
    if len(shape) == 4 and shape[0] == 1:
        return new.op("Slice", x, [0, 0], [queries, keys], [2, 3])
    x = new.reshape(new.op("Slice", x, [0, 0], [queries, width], [2, 3]), [*shape[:-1], width])
    return new.slice(x, len(shape) - 1, 0, keys)


def _picked(new: Attempt, columns: Array) -> ir.Value:
    """Those columns of the scores. A product with a constant makes just them."""
    x, (*others, length) = new.x, need_shape(new.x)
    product = made_by(x, "MatMul") if sole_consumer(x) else None
    if product and (weights := constant(product.inputs[1])) is not None and weights.ndim > 1:
        return new.op("MatMul", given(product.inputs)[0], np.take(weights, columns, axis=-1))
    need(length * len(columns) <= MOST_NEW_WEIGHTS, "the matrix would be too large")
    return along_axis(new, x, len(others), np.arange(length)[:, None] == columns)
