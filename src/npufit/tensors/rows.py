"""A tail as a short program for one row, so that only rows that may be a result are computed.

A row is a candidate box, a step of a text or a pixel of a mask. docs/bundle.md has the format.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Callable, Optional

import numpy as np

from npufit.tensors.raw import Quantization, View
from npufit.tensors.spec import Array, Sample

# A gate lets pass what is this little under the threshold, as the score itself is rounded.
_MARGIN = 1e-3


def _softmax(groups: Array) -> Array:
    powers = np.exp(groups - groups.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


# As ONNX's operators of these names.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Div": np.divide,
    "Exp": np.exp,
    "Log": np.log,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Sigmoid": lambda values: 1 / (1 + np.exp(-values)),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}
# Each works on every `group` values that follow each other.
OF_GROUPS: dict[str, Callable[[Array], Any]] = {
    "ReduceMax": lambda groups: groups.max(-1),
    "ReduceSum": lambda groups: groups.sum(-1),
    "Softmax": _softmax,
}


@dataclass(frozen=True)
class Operation:
    """It makes `width` floats for a row, from those of earlier operations."""

    op: str
    width: int
    inputs: Sequence[int] = ()
    # Of Read: where each row starts in a tensor.
    rows: Optional[View] = None
    # Of Read: the values' places from that start. Of Pick: their places in the joined inputs.
    places: Sequence[int] = ()
    # Of Constant: `width` values for all rows, or `width` for each row.
    values: Sequence[float] = ()
    group: int = 0

    @cached_property
    def starts(self) -> Array:
        assert self.rows is not None
        return self.rows.places().ravel()

    def places_of(self, rows: Array) -> Array:
        return np.asarray(self.starts[rows, None] + np.array(self.places, int))

    def read(self, tensors: Sample, rows: Array) -> Array:
        assert self.rows is not None
        return np.asarray(tensors[self.rows.raw].take(self.places_of(rows)))


@dataclass(frozen=True)
class Gate:
    """No score of a row is over the largest value of this Read, or over its Sigmoid."""

    read: int
    sigmoid: bool


@dataclass(frozen=True)
class Level:
    """Rows that share one program, such as the cells of one feature map."""

    rows: int
    operations: Sequence[Operation]
    # For each of the tail's outputs, the operation that makes it.
    outputs: dict[str, int]
    gate: Optional[Gate] = None

    @property
    def tensors(self) -> set[str]:
        return {step.rows.raw for step in self.operations if step.rows}

    def run(self, tensors: Sample, raw: Mapping[str, Quantization], least: float) -> Sample:
        """[rows, width] for each output. Rows that cannot score `least` may be left out."""
        rows = self._passing(tensors, raw, least)
        made: list[Array] = []
        with np.errstate(all="ignore"):
            for step in self.operations:
                made.append(_made(step, made, rows, tensors, raw))
        return {
            name: np.broadcast_to(made[place], (len(rows), self.operations[place].width))
            for name, place in self.outputs.items()
        }

    def _passing(self, tensors: Sample, raw: Mapping[str, Quantization], least: float) -> Array:
        if self.gate is None or (least := least - _MARGIN) <= 0:
            return np.arange(self.rows)
        read = self.operations[self.gate.read]
        assert read.rows is not None
        bound: Any = math.log(least / (1 - least)) if self.gate.sigmoid else least
        tensor = tensors[read.rows.raw]
        if scales := raw.get(read.rows.raw):  # the integers are compared as they are
            bound = np.floor(bound / np.array(scales.scale)) + np.array(scales.zero_point)
            bound = bound.astype(np.int64)
        return np.flatnonzero(_any_at(np.ravel(tensor >= bound), read))


def _any_at(flags: Array, read: Operation) -> Array:
    """For each row, whether a flag is set at one of its places."""
    assert read.rows is not None
    steps = np.unique(np.diff(read.places))
    if len(steps) > 1:
        return np.asarray(flags[read.places_of(np.arange(len(read.starts)))].any(-1))
    shape, strides = (*read.rows.shape, read.width), (*read.rows.strides, int(steps.sum()))
    view: Array = np.ndarray(shape, bool, flags, read.rows.offset + read.places[0], strides)
    return np.ravel(view.any(-1))


def _made(
    step: Operation,
    made: Sequence[Array],
    rows: Array,
    tensors: Sample,
    raw: Mapping[str, Quantization],
) -> Array:
    """What is the same in every row has a single one."""
    inputs = [made[place] for place in step.inputs]
    if step.rows:
        values = step.read(tensors, rows)
        if scales := raw.get(step.rows.raw):
            places, tensor = step.places_of(rows), tensors[step.rows.raw]
            zero, scale = (_at(a, tensor, places) for a in (scales.zero_point, scales.scale))
            return np.asarray((values - zero).astype(np.float32) * scale.astype(np.float32))
        return np.asarray(values, np.float32)
    if step.op == "Constant":
        table = np.array(step.values, np.float32).reshape(-1, step.width)
        return table if len(table) == 1 else table[rows]
    if step.op == "Pick":
        whole = [np.broadcast_to(array, (len(rows), array.shape[1])) for array in inputs]
        return np.concatenate(whole, axis=1).take(step.places, axis=1)
    if step.op in OF_GROUPS:
        count, width = inputs[0].shape
        groups = inputs[0].reshape(count, width // step.group, step.group)
        return np.asarray(OF_GROUPS[step.op](groups)).reshape(count, step.width)
    return np.asarray(ELEMENTWISE[step.op](*inputs), np.float32)


def _at(numbers: Any, tensor: Array, places: Array) -> Array:
    spread = np.broadcast_to(np.array(numbers), tensor.shape)
    return np.asarray(spread[np.unravel_index(places, tensor.shape)])


def run_levels(
    levels: Sequence[Level], tensors: Sample, raw: Mapping[str, Quantization], least: float = 0.0
) -> Sample:
    results = [level.run(tensors, raw, least) for level in levels]
    return {name: np.concatenate([own[name] for own in results]) for name in results[0]}
