"""Seeded inputs that a decoder takes at any length: tokens, positions and masks."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from npufit.analysis.decoder import Decoder
from npufit.analysis.indices import index_at
from npufit.analysis.masks import final_uses, is_mask
from npufit.analysis.random_samples import index_range
from npufit.graph.queries import COMPARISONS, is_constant, is_one_number, name_of
from npufit.runtime.cache import NEW, PAST, TOTAL, axis_of, shape_at
from npufit.tensors.spec import Array, Sample, TensorSpec

_TAKE_A_POSITION = ("Add", "Mul", "Range", "ScatterElements", "ScatterND", "Slice")
_KEEP_VALUES = ("Cast", "Expand", "Reshape", "Slice", "Squeeze", "Unsqueeze")
_HIDDEN = -1e4


class Feeds:
    def __init__(self, decoder: Decoder) -> None:
        self._values = {name_of(value): value for value in decoder.step.graph.inputs}
        self._flag, self._caches = decoder.flag, {*decoder.pairs, *decoder.kept}

    def is_counter(self, spec: TensorSpec) -> bool:
        """Whether it is one integer that tells the position of a call's first token."""
        lone = all(size == 1 for size in spec.shape or ()) and np.dtype(spec.dtype).kind == "i"
        value = self._values.get(spec.name) if lone else None
        if value is None or is_mask(value):
            return False
        return any(
            node.op_type in _TAKE_A_POSITION
            or (node.op_type in COMPARISONS and not is_one_number(node.inputs[1 - place]))
            for node, place in final_uses(value)
        )

    def at(
        self, specs: Iterable[TensorSpec], past: int, new: int, seed: int = 0, *, gaps: bool = False
    ) -> Sample:
        """With `gaps`, masks hide one earlier token, or the end of the encoder's tokens.

        An input whose size never changes has the same values at each length.
        """
        sample = {}
        for spec in specs:
            moves = axis_of(spec, NEW, PAST, TOTAL) is not None or spec.shape in ((1,), (1, 1))
            place = [*self._values, spec.name].index(spec.name)
            random = np.random.default_rng([seed, place, past * moves])
            array = self._array(spec, past, new, random, gaps)
            sample[spec.name] = np.broadcast_to(array, shape_at(spec, past, new)).astype(spec.dtype)
        return sample

    def _array(
        self, spec: TensorSpec, past: int, new: int, random: np.random.Generator, gaps: bool
    ) -> Array:
        shape, kind = shape_at(spec, past, new), np.dtype(spec.dtype).kind
        if spec.name == self._flag:
            return np.array(past > 0)
        if spec.name in self._caches:
            return random.standard_normal(shape)
        if self.is_counter(spec):
            return np.array(past)
        value, grows = self._values[spec.name], axis_of(spec, PAST, TOTAL) is not None
        positions = _along(spec, NEW, past, new) + _along(spec, TOTAL, 0, past + new)
        if is_mask(value):
            return _mask(value, spec, past, new, gaps)
        # Positions are valid for any use, and other values only for looking rows up.
        looked_up = all(index_at(*use) for use in final_uses(value))
        if kind != "f" and looked_up and (bounds := index_range(value)):
            low, high = bounds
            return random.integers(low, max(high, low + 1), shape)
        if (grows and (kind != "f" or len(shape) < 3)) or (
            kind == "f" and _is_added(value) and (grows or _hides_keys(value))
        ):
            return _mask(value, spec, past, new, gaps)
        return random.standard_normal(shape) if kind == "f" else positions


def _hides_keys(value: ir.Value) -> bool:
    sums = (node.outputs[0] for node, _ in _readers(value))
    return any(node.op_type == "Softmax" for total in sums for node, _ in _readers(total))


def _along(spec: TensorSpec, size: str, first: int, count: int) -> Array:
    """Positions along that axis, or zero if the input lacks it."""
    axis = axis_of(spec, size)
    if axis is None:
        return np.array(0)
    return np.arange(first, first + count).reshape(-1, *[1] * (len(spec.shape or ()) - axis - 1))


def _mask(value: ir.Value, spec: TensorSpec, past: int, new: int, gaps: bool) -> Array:
    shape = shape_at(spec, past, new)
    seen, keys = np.ones(shape, bool), _along(spec, TOTAL, 0, past + new)
    if axis_of(spec, NEW) is not None:
        seen &= keys <= _along(spec, NEW, past, new)
    if gaps and past > 1:
        seen &= keys != 1
    if gaps and shape and axis_of(spec, NEW, PAST, TOTAL) is None:
        seen[..., max(shape[-1] * 3 // 4, 1) :] = False
    if np.dtype(spec.dtype).kind == "f" and _is_added(value):
        return np.where(seen, 0, _HIDDEN)
    fills = (n for n, place in _readers(value) if n.op_type == "Where" and place == 0)
    hides = any(is_constant(n.inputs[1]) and not is_constant(n.inputs[2]) for n in fills)
    return ~seen if hides else seen


def _is_added(value: ir.Value) -> bool:
    return any(node.op_type in ("Add", "Attention") for node, _ in _readers(value))


def _readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    readers = []
    for node, place in value.uses():
        passes = node.op_type in _KEEP_VALUES and place == 0
        readers += _readers(node.outputs[0]) if passes else [(node, place)]
    return readers
