"""What a bundle runs: its entries, their steps, the state, and the tensors' true layouts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Optional

import numpy as np

from npufit.bounds import Bounds
from npufit.tensors.raw import Quantization, View
from npufit.tensors.spec import TensorSpec


@dataclass(frozen=True)
class Layout:
    """An input or output as the part's file has it. It is read from there, and never guessed."""

    name: str
    # Its place among the file's inputs, or outputs.
    index: int
    dtype: str
    shape: tuple[int, ...]
    # Counted in values, one for each axis of `shape`.
    strides: tuple[int, ...]
    # Of the whole buffer, with its padding.
    size_bytes: int
    # Such as "NHWC". None: the axes are in the same order as in the part's tensor.
    order: Optional[str] = None
    # As in `Quantization`. None: the values are not quantized.
    scale: Any = None
    zero_point: Any = None


def row_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def plain_layout(spec: TensorSpec, index: int, raw: Quantization | None) -> Layout | None:
    """As an engine on the host has it. None: a size is open."""
    if (shape := spec.static_shape) is None:
        return None
    size = math.prod(shape) * np.dtype(spec.dtype).itemsize
    scales = (raw.scale, raw.zero_point) if raw else ()
    return Layout(spec.name, index, spec.dtype, shape, row_strides(shape), size, None, *scales)


@dataclass(frozen=True)
class Step:
    """Runs one part. Tensors pass from step to step by name."""

    # An index into the manifest's `parts`, since two parts may share a file and its weights.
    part: int


@dataclass(frozen=True)
class Entry:
    """What runs for one set of input shapes."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    steps: tuple[Step, ...]
    raw_outputs: dict[str, Quantization] = field(default_factory=dict)
    tail: dict[str, View] = field(default_factory=dict)
    # By the name of one of `inputs`.
    domain: dict[str, Bounds] = field(default_factory=dict)
    # By the name of an output of the first step, which then only computes indices to be checked.
    indices: dict[str, Bounds] = field(default_factory=dict)


@dataclass(frozen=True)
class State:
    """`output` of one call is `input` of the next, whichever entries the two calls run."""

    input: str
    output: str
    # The .npz that holds the first value, under the input's name. None: zeros.
    initial: Optional[str] = None
    # Of a cache: the axis that grows in the original. The entry's size there is the limit.
    growing_axis: Optional[int] = None


@dataclass(frozen=True)
class Decoding:
    """What result the bundle's tail makes of the outputs."""

    task: str
    # A name for --decode, or that of the user's file.
    family: str
    threshold: float
    overlap: float

    def __post_init__(self) -> None:
        if self.task not in ("detections", "classes", "probability", "text", "mask"):
            raise ValueError(f"there is no task {self.task!r}")
