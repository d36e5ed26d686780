"""A model and its sample with random values in place of the learnt and the private ones."""

import numpy as np
import onnx_ir as ir

from npufit.graph.queries import constant, name_of
from npufit.graph.simplifying.simplify import simplify
from npufit.tensors.spec import Array, Sample

# Their constants say what the operator does, and are not learnt.
_SETTINGS = {"Clip", "Pad", "Pow", "Range", "Resize", "Upsample"}


def disguised(model: ir.Model, sample: Sample) -> tuple[ir.Model, Sample]:
    model, random = model.clone(), np.random.default_rng(0)
    simplify(model)  # Constant nodes hold weights too
    for graph in model.graphs():
        for value in graph.initializers.values():
            if (array := constant(value)) is not None and _is_learnt(value, array):
                value.const_value = ir.tensor(_like(array, random), name=name_of(value))
    return model, {name: _like(array, random) for name, array in sample.items()}


def _is_learnt(value: ir.Value, array: Array) -> bool:
    readers = {node.op_type for node in value.consumers()}
    quantized = any(word in r for r in readers for word in ("Quantize", "QLinear", "Integer"))
    weights = array.dtype.kind == "f" or (quantized and array.dtype.kind in "iu")
    return weights and array.size > 1 and not readers <= _SETTINGS


def _like(array: Array, random: np.random.Generator) -> Array:
    """Of the same size and sign, so that a variance stays positive and an index valid."""
    values = array[np.abs(array.astype(np.float64)) < 1e30]
    if not values.size or array.dtype.kind == "b":
        return array
    if array.dtype.kind != "f":
        return random.integers(values.min(), values.max(), array.shape, array.dtype, endpoint=True)
    mean, spread = (float(f"{n:.1g}") for n in (values.mean(), values.std(dtype=np.float64)))
    drawn = random.normal(mean, spread, array.shape)
    return np.asarray(np.abs(drawn) if values.min() >= 0 else drawn, array.dtype)
