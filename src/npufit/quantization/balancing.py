"""Moving an activation's outlier channels into the weights, where each channel can bear them.

This is SmoothQuant (Xiao et al., 2022) at its middle strength.
"""

from collections import Counter, defaultdict
from math import prod

import numpy as np
import onnx_ir as ir

from npufit.model.edit import Editor
from npufit.model.graph import attribute, constant, given, name_of, static_shape
from npufit.model.simplify import drop_unused
from npufit.quantization.calibration import tensor_values
from npufit.quantization.layers import PRODUCTS, integer_nodes
from npufit.tensors.selection import Selection
from npufit.tensors.spec import Array

# A channel that was idle on the samples is not blown up by more than this.
_WIDEST_RATIO = 32.0
# Fewer, as a classifier's last layer gets, miss the peaks of rare features.
_FEWEST_ROWS = 128


def balance_products(model: ir.Model, samples: Selection) -> None:
    """The products also get a copy of their input, so that a residual sum reads it unrounded."""
    readers = _products_by_input(model.graph)
    peaks: dict[str, Array] = {}
    seen: Counter[str] = Counter()
    wanted = [name_of(each) for each in readers if _may_have_rows(each, len(samples))]
    for tensors in tensor_values(model, wanted, samples) if wanted else ():
        for name, values in tensors.items():
            sizes = np.abs(np.nan_to_num(values, posinf=0, neginf=0)).reshape(-1, values.shape[-1])
            peaks[name] = np.maximum(peaks.get(name, 0), sizes.max(axis=0, initial=0))
            seen[name] += len(sizes)
    editor = Editor(model)
    for value, nodes in readers.items():
        weights = [_rows(node) for node in nodes]
        factors = np.ones(len(weights[0]), np.float32)
        if seen[name := name_of(value)] >= _FEWEST_ROWS:
            heaviest = np.abs(np.concatenate(weights, axis=1)).max(axis=1)
            factors = np.sqrt(np.maximum(peaks[name], 1e-12) / np.maximum(heaviest, 1e-12))
            factors = np.clip(factors / np.median(factors), 1 / _WIDEST_RATIO, _WIDEST_RATIO)
        draft = editor.draft(nodes[0])
        balanced = draft.op("Mul", value, (1 / factors).astype(np.float32))
        for node, rows in zip(nodes, weights, strict=True):
            scaled = (rows * factors[:, None]).astype(np.float32)
            node.replace_input_with(0, balanced)
            node.replace_input_with(
                1, draft.constant(scaled.T.copy() if attribute(node, "transB") else scaled)
            )
        draft.keep_node()
    drop_unused(model)


def _may_have_rows(value: ir.Value, samples: int) -> bool:
    shape = static_shape(value)
    return shape is None or prod(shape[:-1]) * samples >= _FEWEST_ROWS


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
