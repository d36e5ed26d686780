"""Fused products, activations and normalisations."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need_rank, need_shape
from npufit.graph.edit import Draft
from npufit.graph.opsets.expansions import gelu
from npufit.graph.queries import attribute, given, input_at

Results = Sequence[ir.Value | None]
Form = Callable[[Draft], ir.Value | Results]
_SKIP_EPSILON = 1e-12


def plus(new: Draft, x: ir.Value, *others: ir.Value | None) -> ir.Value:
    for value in given(others):
        x = new.op("Add", x, value)
    return x


def _activated(new: Draft, x: ir.Value, numbers: Sequence[float]) -> ir.Value:
    name = attribute(new.node, "activation")
    if name == "Clip":
        return new.op(name, x, *numbers)
    return new.op(name, x, **dict(zip(("alpha", "beta"), numbers, strict=False))) if name else x


def _without_activation(node: ir.Node) -> dict[str, ir.Attr]:
    return {name: a for name, a in node.attributes.items() if not name.startswith("activation")}


def _conv(new: Draft) -> ir.Value:
    node = new.node
    made = plus(
        new, new.op("Conv", *given(node.inputs[:3]), **_without_activation(node)), input_at(node, 3)
    )
    return _activated(new, made, attribute(node, "activation_params", ()))


def _gemm(new: Draft) -> ir.Value:
    node = new.node
    numbers = (attribute(node, f"activation_{name}") for name in ("alpha", "beta"))
    made = new.op("Gemm", *given(node.inputs), **_without_activation(node))
    return _activated(new, made, [number for number in numbers if number is not None])


def _matmul(new: Draft) -> ir.Value:
    operands = []
    for side, value in zip("AB", given(new.node.inputs), strict=True):
        order = plain = list(range(need_rank(value)))
        if attribute(new.node, f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        if attribute(new.node, f"trans{side}") and len(order) > 1:
            order = [*order[:-2], order[-1], order[-2]]
        operands.append(value if order == plain else new.op("Transpose", value, perm=order))
    product, alpha = new.op("MatMul", *operands), attribute(new.node, "alpha", 1.0)
    return product if alpha == 1 else new.op("Mul", product, alpha)


def _gelu(new: Draft) -> ir.Value:
    return gelu(new, plus(new, *given(new.node.inputs)), by_tanh=new.node.op_type == "FastGelu")


def _quick_gelu(new: Draft) -> ir.Value:
    x, alpha = new.node.inputs[0], attribute(new.node, "alpha", 1.702)
    return new.op("Mul", x, new.op("Sigmoid", x if alpha == 1 else new.op("Mul", x, alpha)))


def _layer_norm(new: Draft, x: ir.Value, *weights: ir.Value | None) -> ir.Value:
    epsilon = attribute(new.node, "epsilon", _SKIP_EPSILON)
    return new.op("LayerNormalization", x, *given(weights), axis=-1, epsilon=epsilon)


def _rms_norm(new: Draft, x: ir.Value, scale: ir.Value | None, epsilon: float) -> ir.Value:
    """As PyTorch spells it, which is the form that compilers know."""
    rank, epsilon = need_rank(x), attribute(new.node, "epsilon", epsilon)
    axes = list(range(attribute(new.node, "axis", -1) % rank - rank, 0))
    mean = new.op("ReduceMean", new.op("Pow", x, 2.0), axes)
    root = new.op("Sqrt", new.op("Add", mean, epsilon))
    return new.op("Mul", new.op("Mul", x, new.op("Div", 1.0, root)), scale)


def _skip_norm(new: Draft) -> Results:
    node = new.node
    x, skip, scale = given(node.inputs[:3])
    if node.op_type == "SkipLayerNormalization":
        total = plus(new, x, input_at(node, 4), skip)
        return _layer_norm(new, total, scale, input_at(node, 3)), None, None, total
    total = plus(new, x, input_at(node, 3), skip)
    return _rms_norm(new, total, scale, _SKIP_EPSILON), None, None, total


def _embeddings(new: Draft) -> Results:
    ids, segments, words, positions, kinds, scale, bias, mask, places = (
        input_at(new.node, place) for place in range(9)
    )
    batch, length = need_shape(ids)
    total = new.op("Gather", words, ids)
    total = plus(new, total, new.op("Gather", positions, places or np.arange(length)[None]))
    total = plus(new, total, segments and new.op("Gather", kinds, segments))
    counts = new.op("ReduceSum", mask, [1], keepdims=0) if mask else None
    return (
        _layer_norm(new, total, scale, bias),
        counts or new.constant(np.zeros(batch, np.int32)),
        total,
    )


FORMS: dict[str, Form] = {
    "BiasGelu": _gelu,
    "EmbedLayerNormalization": _embeddings,
    "FastGelu": _gelu,
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "Gelu": _gelu,
    "QuickGelu": _quick_gelu,
    "SimplifiedLayerNormalization": lambda new: _rms_norm(
        new, given(new.node.inputs)[0], new.node.inputs[1], 1e-5
    ),
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
}
