"""What an output means, and how it holds that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from npufit.kinds import Task
from npufit.tensors.spec import Array

Form = Literal[
    # Plain numbers.
    "numbers",
    # The scores of rival classes along the axis, before or after a Softmax.
    "logits",
    "probabilities",
    # Scores that are each a yes or a no, before or after a Sigmoid.
    "lone logits",
    "lone probabilities",
    # The classes that the model has already chosen.
    "choices",
    # One map for each keypoint along the axis, with its peak at the point.
    "maps",
    # Detections: four numbers a box, along the axis.
    "boxes",
    # Detections: a box, and then scores or a score and a class, along the axis.
    "box and scores",
    "box, object and scores",
    "box, score and class",
]


@dataclass(frozen=True)
class Meaning:
    task: Task = "values"
    form: Form = "numbers"
    # With an axis, "values" may be rival classes after all, so int8 must keep the top one.
    axis: int | None = None
    # Of boxes: x1, y1, x2, y2, and not the centre and the size.
    corners: bool = False
    # Of a sequence: repeats merge and class 0 is the blank.
    ctc: bool = False
    # Of integers that a QuantizeLinear made: the scale and the zero point of the numbers in them.
    scale: float | None = None
    zero_point: int = 0
    # Of lone scores: the probability from which the answer is yes.
    threshold: float = 0.5
    # Where a name gave this meaning: the one without names, which the output is held to as well.
    unnamed: Meaning | None = None

    def numbers(self, array: Array) -> Array:
        if self.scale is None or array.dtype.kind == "f":
            return array
        return np.asarray((array.astype(np.float32) - self.zero_point) * self.scale, np.float32)

    def integers(self, numbers: Array) -> Array:
        return np.asarray(np.rint(numbers / (self.scale or 1) + self.zero_point))
