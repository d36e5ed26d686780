"""Attention in the plain form that compilers fuse. Caches and windows are left to ONNX's body."""

import math

import numpy as np
import onnx_ir as ir

from npufit.graph.edit import Draft
from npufit.graph.queries import attribute, given, input_at, static_shape

_PLAIN_ATTRIBUTES = {"softcap": 0, "left_window_size": -1, "right_window_size": -1}


def attention(new: Draft) -> ir.Value | None:
    node = new.node
    query, key, value = given(node.inputs[:3])
    mask, output = input_at(node, 3), static_shape(node.outputs[0])
    plain = (
        len(given(node.outputs)) == 1
        and not given(node.inputs[4:])
        and all(attribute(node, name, off) == off for name, off in _PLAIN_ATTRIBUTES.items())
        and query.dtype == ir.DataType.FLOAT
        and attribute(node, "softmax_precision", query.dtype) == query.dtype
        and all(static_shape(tensor) for tensor in given(node.inputs))
    )
    if not plain or output is None:
        return None
    if mask is not None and _sizes(mask)[-1] != _sizes(key)[-2]:
        return None  # a short mask is padded, not broadcast
    query = by_head(new, query, attribute(node, "q_num_heads"))
    key, value = (by_head(new, tensor, attribute(node, "kv_num_heads")) for tensor in (key, value))
    _, heads, queries, depth = _sizes(query)
    key, value = (repeat_heads(new, tensor, heads) for tensor in (key, value))

    scale = attribute(node, "scale", 1 / math.sqrt(depth))
    turned = new.op("Transpose", key, perm=[0, 1, 3, 2])
    scores = new.op("MatMul", new.op("Mul", query, scale), turned)
    if mask is not None:
        if mask.dtype == ir.DataType.BOOL:
            mask = new.op("Where", mask, 0.0, -math.inf)
        scores = new.op("Add", scores, mask)
    if attribute(node, "is_causal"):
        future = np.triu(np.full((queries, _sizes(key)[2]), -np.inf, np.float32), 1)
        scores = new.op("Add", scores, future)
    weights = new.op("Softmax", scores, axis=-1)
    if mask is not None:  # a query that may attend to nothing gives zeros
        weights = new.op("Where", new.op("IsNaN", weights), 0.0, weights)
    result = new.op("MatMul", weights, value)
    if len(output) == 4:
        return result
    return new.op("Reshape", new.op("Transpose", result, perm=[0, 2, 1, 3]), output)


def _sizes(value: ir.Value) -> tuple[int, ...]:
    return static_shape(value) or ()


def by_head(new: Draft, value: ir.Value, heads: int) -> ir.Value:
    if len(_sizes(value)) == 4:
        return value
    split = new.op("Reshape", value, [*_sizes(value)[:2], heads, -1])
    return new.op("Transpose", split, perm=[0, 2, 1, 3])


def repeat_heads(new: Draft, value: ir.Value, heads: int) -> ir.Value:
    batch, own, length, depth = _sizes(value)
    if own == heads:
        return value
    repeated = new.op("Concat", *[value] * (heads // own), axis=2)
    return new.op("Reshape", repeated, [batch, heads, length, depth])
