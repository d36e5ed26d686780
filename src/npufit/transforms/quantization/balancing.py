"""Moving an activation's outlier channels into the weights, where each channel can bear them.

This is SmoothQuant (Xiao et al., 2022) at its middle strength. A channel that is large in the
weights too cannot be moved, and gets a small float product, as in LLM.int8() (Dettmers et al.).
"""

from collections import Counter, defaultdict
from math import prod

import numpy as np
import onnx_ir as ir

from npufit.graph.edit import Editor
from npufit.graph.queries import attribute, constant, given, name_of, static_shape
from npufit.graph.simplifying.simplify import drop_unused
from npufit.tensors.selection import Selection
from npufit.tensors.spec import Array
from npufit.transforms.quantization.calibration import tensor_values
from npufit.transforms.quantization.layers import PRODUCTS, integer_nodes

# A channel that was idle on the samples is not blown up by more than this.
_WIDEST_RATIO = 32.0
# Fewer, as a classifier's last layer gets, miss the peaks of rare features.
_FEWEST_ROWS = 128
# One channel in so many at most stays in floats, if it would widen the range this much.
_ONE_APART_IN, _STANDS_OUT = 64, 3.0


def balance_products(
    model: ir.Model, samples: Selection, fewest_rows: int = _FEWEST_ROWS
) -> list[ir.Node]:
    """Returns the new products that must stay in floats.

    The others get a copy of their input, so that a residual sum reads it unrounded.
    """
    readers = _products_by_input(model.graph)
    peaks: dict[str, Array] = {}
    seen: Counter[str] = Counter()
    wanted = [name_of(r) for r in readers if _may_have_rows(r, fewest_rows / len(samples))]
    for tensors in tensor_values(model, wanted, samples) if wanted else ():
        for name, values in tensors.items():
            sizes = np.abs(np.nan_to_num(values, posinf=0, neginf=0)).reshape(-1, values.shape[-1])
            peaks[name] = np.maximum(peaks.get(name, 0), sizes.max(axis=0, initial=0))
            seen[name] += len(sizes)
    editor, floats = Editor(model), list[ir.Node]()
    for value, nodes in readers.items():
        weights = [_rows(node) for node in nodes]
        factors, apart = np.ones(len(weights[0]), np.float32), np.zeros(len(weights[0]), bool)
        if seen[name := name_of(value)] >= fewest_rows:
            heaviest = np.abs(np.concatenate(weights, axis=1)).max(axis=1)
            factors = np.sqrt(np.maximum(peaks[name], 1e-12) / np.maximum(heaviest, 1e-12))
            factors = np.clip(factors / np.median(factors), 1 / _WIDEST_RATIO, _WIDEST_RATIO)
            apart = _standing_out(np.sqrt(peaks[name] * heaviest))
        draft = editor.draft(nodes[0])
        balanced = draft.op("Mul", value, (~apart / factors).astype(np.float32))
        for node, rows in zip(nodes, weights, strict=True):
            scaled = (rows * (~apart * factors)[:, None]).astype(np.float32)
            if apart.any():
                floats.append(_add_float_product(editor, node, apart))
            node.replace_input_with(0, balanced)
            node.replace_input_with(
                1, draft.constant(scaled.T.copy() if attribute(node, "transB") else scaled)
            )
        draft.keep_node()
    drop_unused(model)
    return floats


def _standing_out(ranges: Array) -> Array:
    usual = np.sort(ranges)[-1 - len(ranges) // _ONE_APART_IN]
    return np.asarray((ranges > _STANDS_OUT * usual) & (usual > 0))


def _add_float_product(editor: Editor, node: ir.Node, channels: Array) -> ir.Node:
    draft, own = editor.draft(node), node.outputs[0]
    picked = draft.op("Gather", node.inputs[0], np.flatnonzero(channels), axis=-1)
    rows = _rows(node)[channels] * np.float32(attribute(node, "alpha", 1.0))
    product, readers = draft.op("MatMul", picked, rows), list(own.uses())
    total = draft.op("Add", own, product)
    draft.add_after_node()
    for reader, place in readers:
        reader.replace_input_with(place, total)
    outputs = editor.model.graph.outputs
    for place in [place for place, value in enumerate(outputs) if value is own]:
        outputs[place] = total
    total.type, total.shape = own.type, own.shape
    own.name, total.name = total.name, own.name
    return draft.nodes[1]


def _may_have_rows(value: ir.Value, rows: float) -> bool:
    shape = static_shape(value)
    return shape is None or prod(shape[:-1]) >= rows


def _products_by_input(graph: ir.Graph) -> dict[ir.Value, list[ir.Node]]:
    nodes, readers = integer_nodes(graph), defaultdict(list)
    integers = {node for node in nodes if node.op_type not in PRODUCTS}
    for node in nodes:
        data = given(node.inputs)[0]
        plain = node.op_type in PRODUCTS and not attribute(node, "transA") and _rows(node).ndim == 2
        if plain and data.producer() not in integers:
            readers[data].append(node)
    return readers


def _rows(node: ir.Node) -> Array:
    """Its weights, with a row for each input channel."""
    weights = np.asarray(constant(node.inputs[1]))
    return weights.T if attribute(node, "transB") else weights
