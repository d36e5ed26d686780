"""Fused attentions and their rotary embedding. By head, a tensor is [batch, heads, rows, size]."""

import math

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_rank, need_shape
from npufit.graph.edit import Draft
from npufit.graph.opsets.attention import by_head, repeat_heads
from npufit.graph.queries import attribute, given, input_at
from npufit.importing.microsoft.layers import Form, Results, plus
from npufit.tensors.spec import Array

_MASKED = -10000.0


def _floats(new: Draft, values: Array) -> Array:
    dtype = given(new.node.inputs)[0].dtype or ir.DataType.FLOAT
    return values.astype(dtype.numpy())


def _as_floats(new: Draft, value: ir.Value) -> ir.Value:
    return new.op("Cast", value, to=given(new.node.inputs)[0].dtype)


def _attend(
    new: Draft, query: ir.Value, key: ir.Value, value: ir.Value, *biases: ir.Value | None
) -> ir.Value:
    batch, heads, rows, size = need_shape(query)
    key, value = (repeat_heads(new, tensor, heads) for tensor in (key, value))
    scores = new.op("MatMul", query, new.op("Transpose", key, perm=[0, 1, 3, 2]))
    scores = new.op("Mul", scores, attribute(new.node, "scale") or 1 / math.sqrt(size))
    if cap := attribute(new.node, "softcap"):
        scores = new.op("Mul", new.op("Tanh", new.op("Div", scores, cap)), cap)
    mixed = new.op("MatMul", new.op("Softmax", plus(new, scores, *biases), axis=-1), value)
    return new.op("Reshape", new.op("Transpose", mixed, perm=[0, 2, 1, 3]), [batch, rows, -1])


def _padding(new: Draft, mask: ir.Value | None, batch: int, keys: int) -> ir.Value | None:
    """What a mask adds to the scores. It holds lengths, or ones by key, or by query and key."""
    if mask is None:
        return None
    shape = need_shape(mask)
    if len(shape) > 1:  # any positive value shows a key
        mask = new.op("Clip", _as_floats(new, mask), 0.0, 1.0)
    else:
        need(shape == (batch,), "its mask also holds where each sequence starts")
        lengths = new.op("Reshape", _as_floats(new, mask), [batch, 1])
        mask = new.op("Clip", new.op("Sub", lengths, _floats(new, np.arange(keys))), 0.0, 1.0)
    need(len(shape) <= 3, "its mask has four axes")
    ones = new.op("Reshape", mask, [shape[0], 1, -1, keys])
    return new.op(
        "Mul", new.op("Sub", 1.0, ones), attribute(new.node, "mask_filter_value", _MASKED)
    )


def _future(new: Draft, rows: int, keys: int) -> ir.Value | None:
    if not attribute(new.node, "unidirectional") or rows == 1:
        return None
    return new.constant(_floats(new, np.triu(np.full((rows, keys), -np.inf), 1 + keys - rows)))


def _after(new: Draft, past: ir.Value | None, fresh: ir.Value) -> ir.Value:
    return new.op("Concat", past, fresh, axis=2) if past else fresh


def _attention(new: Draft) -> Results:
    node = new.node
    x, weights, bias, mask, past, added = (input_at(node, place) for place in range(6))
    need(
        not attribute(node, "do_rotary") and not input_at(node, 6), "it rotates, or shares a cache"
    )
    matrix = need_constant(weights)
    ends = np.cumsum(attribute(node, "qkv_hidden_sizes") or [matrix.shape[1] // 3] * 3)[:2]
    shifts = np.split(need_constant(bias), ends) if bias else [None] * 3
    projected = []
    for part, shift in zip(np.split(matrix, ends, 1), shifts, strict=True):
        made = new.op("MatMul", x, np.ascontiguousarray(part))
        made = made if shift is None else new.op("Add", made, shift)
        projected.append(by_head(new, made, attribute(node, "num_heads")))
    query, *pair = projected
    pasts = [past and new.op("Gather", past, np.array(place)) for place in range(2)]
    key, value = (_after(new, *both) for both in zip(pasts, pair, strict=True))
    (batch, _, rows, _), keys = need_shape(query), need_shape(key)[2]
    biases = _padding(new, mask, batch, keys), _future(new, rows, keys), added
    present = None
    if given(node.outputs[1:]):
        present = new.op("Concat", *(new.op("Unsqueeze", t, [0]) for t in (key, value)), axis=0)
    return _attend(new, query, key, value, *biases), present


def _multi_head(new: Draft) -> Results:
    node = new.node
    bias, mask, added, past_key, past_value = (input_at(node, place) for place in range(3, 8))
    operands = given(node.inputs[:3])
    need(len(operands) == 3 and not given(node.inputs[8:]), "it is packed, or shares a cache")
    if bias:
        ends = np.cumsum([need_shape(operands[0])[-1]] * 2)
        operands = [
            new.op("Add", operand, shift) if need_rank(operand) == 3 else operand
            for operand, shift in zip(operands, np.split(need_constant(bias), ends), strict=True)
        ]
    query, key, value = (by_head(new, o, attribute(node, "num_heads")) for o in operands)
    key, value = _after(new, past_key, key), _after(new, past_value, value)
    (batch, _, rows, _), keys = need_shape(query), need_shape(key)[2]
    biases = _padding(new, mask, batch, keys), _future(new, rows, keys), added
    return _attend(new, query, key, value, *biases), key, value


def _group_query(new: Draft) -> Results:
    """For a cache that grows by each call's tokens, in a batch without padding."""
    node = new.node
    heads, shared = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    past_key, past_value, _, _, cosines, sines, places, added = (
        input_at(node, place) for place in range(3, 11)
    )
    plain = not given(node.inputs[11:]) and attribute(node, "smooth_softmax", 0) != 1
    need(plain, "its Softmax has a sink")
    operands = given(node.inputs[:3])
    if len(operands) == 1:
        size = need_shape(operands[0])[-1] // (heads + 2 * shared)
        sizes = [heads * size, shared * size, shared * size]
        operands = [*new.op_outputs("Split", 3, operands[0], sizes, axis=2)]
    query, key, value = map(by_head, [new] * 3, operands, (heads, shared, shared))
    rows, before = need_shape(query)[2], need_shape(past_key)[2] if past_key else 0
    now = np.arange(before, before + rows)
    if attribute(node, "do_rotary"):
        tables = [new.op("Gather", table, places or now[None]) for table in (cosines, sines)]
        paired = bool(attribute(node, "rotary_interleaved"))
        query, key = (_rotated(new, tensor, *tables, paired=paired) for tensor in (query, key))
    key, value = _after(new, past_key, key), _after(new, past_value, value)
    ago, window = now[:, None] - np.arange(before + rows), attribute(node, "local_window_size", -1)
    seen = (ago >= 0) & ((ago < window) | (window < 0))
    hidden = None if seen.all() else new.constant(_floats(new, np.where(seen, 0, -np.inf)))
    return _attend(new, query, key, value, hidden, added), key, value


def _rotated(
    new: Draft, x: ir.Value, cosines: ir.Value, sines: ir.Value, *, paired: bool
) -> ir.Value:
    """The tables are [batch, rows, pairs]. A pair is two neighbours, or one of each half."""
    pairs, size = need_shape(cosines)[-1], need_shape(x)[-1]
    cosines, sines = (new.op("Unsqueeze", value, [1]) for value in (cosines, sines))
    bounds = [(0, 2 * pairs), (1, 2 * pairs)] if paired else [(0, pairs), (pairs, 2 * pairs)]
    one, other = (new.op("Slice", x, [a], [b], [3], [1 + paired]) for a, b in bounds)
    first = new.op("Sub", new.op("Mul", one, cosines), new.op("Mul", other, sines))
    second = new.op("Add", new.op("Mul", one, sines), new.op("Mul", other, cosines))
    turned = new.op("Concat", first, second, axis=3)
    if paired:
        turned = new.op("Gather", turned, np.arange(2 * pairs).reshape(2, -1).T.ravel(), axis=3)
    if size == 2 * pairs:
        return turned
    return new.op("Concat", turned, new.op("Slice", x, [2 * pairs], [size], [3]), axis=3)


def _rotary(new: Draft) -> ir.Value:
    node = new.node
    x, places, cosines, sines = given(node.inputs)
    need(attribute(node, "scale", 1.0) == 1, "it scales its angles")
    shape = need_shape(x)
    heads = attribute(node, "num_heads") or shape[-1] // (2 * need_shape(cosines)[-1])
    split = by_head(new, x, heads)
    if need_shape(places) == (1,):  # the first row's place
        places = new.op("Add", places, np.arange(need_shape(split)[2])[None])
    tables = [new.op("Gather", value, places) for value in (cosines, sines)]
    turned = _rotated(new, split, *tables, paired=bool(attribute(node, "interleaved")))
    if len(shape) == 4:
        return turned
    return new.op("Reshape", new.op("Transpose", turned, perm=[0, 2, 1, 3]), shape)


FORMS: dict[str, Form] = {
    "Attention": _attention,
    "GroupQueryAttention": _group_query,
    "MultiHeadAttention": _multi_head,
    "RotaryEmbedding": _rotary,
}
