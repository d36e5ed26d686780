"""Ways in which an engine may round a model's weights and results, imitated in float32."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from npufit.graph.queries import PRODUCTS, attribute, sole_consumer
from npufit.precisions import PRECISIONS
from npufit.tensors.spec import Array
from npufit.verdict.scale import LEAST_MASK, loud_from

# Near this number, float32 has the step that fp16 has near zero.
_HAS_FP16_STEP = np.float32(0.75)
# Their other operands are sizes, thresholds or scales, which no engine rounds.
_ONE_OPERAND = frozenset(
    {"DequantizeLinear", "NonMaxSuppression", "OneHot", "Pow", "QuantizeLinear"}
    | {"Range", "Resize", "Upsample"}
)
_MOVES = frozenset(
    {"Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
    | {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
_LAYERS = PRODUCTS | {"Add", "AveragePool", "GlobalAveragePool", "Mul", "Sigmoid", "Softmax"}
_FUSED = frozenset({"BatchNormalization", "Clip", "Relu"})
# The share of values that a calibration by percentile cuts off.
_CUT_OFF = 1e-4
_BLOCK = 1 << 15

# For each sample, the lowest and the highest value; and how many values a sample has.
Extent = tuple[list[tuple[float, float]], int]


class RoundingMode(ABC):
    @abstractmethod
    def weight(self, node: ir.Node, value: ir.Value, array: Array) -> Array: ...

    @abstractmethod
    def result(self, value: ir.Value, array: Array) -> Array: ...


class FloatRounding(RoundingMode):
    """Overflow is no rounding, so large values stay. Underflow is, unless it is to be found."""

    def __init__(
        self, precision: str, seed: int, kernel_errors: Mapping[str, float], underflow: bool = True
    ) -> None:
        self._underflows = underflow and PRECISIONS[precision].has_fp16_range
        self._precision, self._seed, self._kernel_errors = precision, seed, kernel_errors

    def weight(self, node: ir.Node, value: ir.Value, array: Array) -> Array:
        if node.op_type in _ONE_OPERAND and value is not node.inputs[0]:
            return array
        if not self._seed:
            return _in_blocks(self._rounded, array)
        # A compiler folds gains into the weights, so they round at other places.
        random = np.random.default_rng([self._seed, array.size])
        gain = random.uniform(1, 2, array.shape[:1]).astype(np.float32)
        gain = gain.reshape(gain.shape + (1,) * (array.ndim - 1))
        exact = array.size == 1 and array == np.rint(array)
        return array if exact else _in_blocks(self._moved, array, gain)

    def _moved(self, array: Array, gain: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            moved = self._rounded(array * gain) / gain
        kept = np.isfinite(moved)
        return np.asarray(moved if kept.all() else np.where(kept, moved, array), array.dtype)

    def result(self, value: ir.Value, array: Array) -> Array:
        node = value.producer()
        if error := node and self._kernel_errors.get(node.op_type):
            # A polynomial's error is a ripple, and no noise that a later sum would average out.
            pace, phase = np.random.default_rng(self._seed).uniform(2, 8, 2).tolist()
            finite = np.nan_to_num(array, posinf=0, neginf=0)
            array = array + error * np.maximum(np.abs(finite), 1) * np.sin(pace * finite + phase)
        return self._rounded(array)

    def _rounded(self, array: Array) -> Array:
        if array.dtype.itemsize < 4:
            return array
        with np.errstate(over="ignore", invalid="ignore"):
            single = np.array(array, np.float32, ndmin=1)
            if self._underflows:
                single += _HAS_FP16_STEP
                single -= _HAS_FP16_STEP
            # Veltkamp's split, which is many times faster than a cast.
            rounded = single * np.float32(2 ** (23 - PRECISIONS[self._precision].bits) + 1)
            rounded -= np.subtract(rounded, single, out=single)
        rounded, kept = rounded.reshape(array.shape), np.isfinite(rounded).reshape(array.shape)
        return (rounded if kept.all() else np.where(kept, rounded, array)).astype(
            array.dtype, copy=False
        )


def _in_blocks(function: Callable[..., Array], array: Array, *by_row: Array) -> Array:
    """Rounding takes many passes, which are quick over rows that stay in the processor's cache."""
    if array.size <= _BLOCK:
        return function(array, *by_row)
    result, rows = np.empty_like(array), max(_BLOCK * len(array) // array.size, 1)
    for start in range(0, len(array), rows):
        block = slice(start, start + rows)
        result[block] = function(array[block], *(column[block] for column in by_row))
    return result


@dataclass(frozen=True)
class Int8Rounding(RoundingMode):
    extents: Mapping[ir.Value, Extent]
    # Of a result. Weights have those of int8.
    steps: int
    # Whether each node's result is rounded, or only each layer's.
    every_node: bool = False
    symmetric: bool = False
    # Whether the ranges come from other samples, and so cut some values off.
    cuts: bool = False
    per_channel: bool = True

    def weight(self, node: ir.Node, value: ir.Value, array: Array) -> Array:
        if (node.op_type not in PRODUCTS and node.op_type != "Gather") or array.ndim < 2:
            return array
        transposed = node.op_type == "Gemm" and not attribute(node, "transB", 0)
        last = transposed or node.op_type == "MatMul"
        channels = array.ndim - 1 if last else int(node.op_type == "ConvTranspose")
        axes = tuple(o for o in range(array.ndim) if o != channels or not self.per_channel)
        step = np.abs(array).max(axes, keepdims=True) / 127
        # A slightly other step lets each way round to other places.
        step = np.where(step > 0, step, 1) * (1 + 0.03 * self.symmetric + 0.05 * self.cuts)
        return np.asarray(np.rint(array / step) * step, array.dtype)

    def result(self, value: ir.Value, array: Array) -> Array:
        last = _only_output(value)
        if value not in self.extents or not (self.cuts if last else self._rounds(value)):
            return array
        low, high = self._range(*self.extents[value])
        step = (2 * max(-low, high) if self.symmetric else high - low) / self.steps
        if not step:
            return array
        with np.errstate(over="ignore", invalid="ignore"):
            # The verdict sees the step of an output in its values.
            rounded = on_grid(array, low, high, 0 if last else step)
            masks = ~(np.abs(array) < max(LEAST_MASK, 8 * max(-low, high)))
        return np.where(masks, array, rounded).astype(array.dtype, copy=False)

    def _range(self, ends: Sequence[tuple[float, float]], size: int) -> tuple[float, float]:
        skipped = min(1 + int(_CUT_OFF * size * len(ends)), len(ends) // 2) if self.cuts else 0
        lows, highs = (sorted(pair) for pair in zip(*ends, strict=True))
        return min(lows[skipped], 0), max(highs[-1 - skipped], 0)

    def _rounds(self, value: ir.Value) -> bool:
        node, reader = value.producer(), sole_consumer(value)
        if node is None or any(user.op_type in PRODUCTS for user in value.consumers()):
            return True
        if node.op_type == "Concat":
            return self.every_node
        if node.op_type in _MOVES or (reader and reader.op_type in _FUSED):
            return False
        return self.every_node or node.op_type in _LAYERS or node.op_type in _FUSED


def on_grid(array: Array, low: float, high: float, step: float) -> Array:
    """As integers hold it. With no step, it is only cut to their range."""
    cut = np.clip(array, low, high)
    return np.asarray(np.rint(cut / step) * step if step else cut)


def _only_output(value: ir.Value) -> bool:
    return all(
        node.op_type in _MOVES and all(map(_only_output, node.outputs))
        for node in value.consumers()
    )


def extent_of(array: Array) -> tuple[float, float]:
    """Masks aside, as no working int8 model spends its range on them."""
    low, high = float(array.min()), float(array.max())
    if not -low < LEAST_MASK or not high < np.inf:
        array = array[np.isfinite(array)]
        array = array[array > -max(loud_from(array), LEAST_MASK)] if array.size else array
        low, high = float(array.min(initial=0)), float(array.max(initial=0))
    return low, high


def modes_of(
    precision: str,
    extents: Mapping[ir.Value, Extent],
    kernel_errors: Mapping[str, float],
    underflow: bool = True,
) -> list[RoundingMode]:
    """The finest first."""
    if PRECISIONS[precision].is_full:
        return [FloatRounding(precision, seed, {}) for seed in range(3)]
    if not (steps := PRECISIONS[precision].steps):
        return [FloatRounding(precision, seed, kernel_errors, underflow) for seed in range(10)]
    return [
        Int8Rounding(extents, steps),
        Int8Rounding(extents, steps, symmetric=True),
        Int8Rounding(extents, steps, cuts=True),
        Int8Rounding(extents, steps, every_node=True, per_channel=False),
    ]
