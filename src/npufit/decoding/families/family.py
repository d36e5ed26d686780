"""What the families share."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from npufit.decoding.sketch import Sketch, width_of
from npufit.decoding.tables import Table
from npufit.tensors.resizing import Resize
from npufit.tensors.spec import Array

_AS_OPENCV = Resize("letterbox", antialias=False)


@dataclass(frozen=True)
class Family:
    """What its makers' own programs do."""

    name: str
    threshold: float = 0.25
    # At 1, no box suppresses another.
    overlap: float = 0.45
    resize: Resize | None = None


YOLOV5 = Family("yolov5", resize=_AS_OPENCV)
YOLOV8 = Family("yolov8", overlap=0.7, resize=_AS_OPENCV)
YOLO26 = Family("yolo26", overlap=1.0, resize=_AS_OPENCV)
YOLOX = Family("yolox", resize=Resize("letterbox", antialias=False, centred=False))
MEDIAPIPE = Family("mediapipe", 0.5, 0.3, Resize("letterbox", antialias=False, fill=0))
SSD = Family("ssd", 0.5, resize=Resize(antialias=False))
DETR = Family("detr", 0.5, 1.0)
BOXES = Family("boxes")


@dataclass(frozen=True)
class Wish:
    """What the user has said."""

    # None: the graph must show the family.
    name: str | None = None
    anchors: Array | None = None
    # How many classes have names, or 0.
    classes: int = 0

    def allows(self, *names: str) -> bool:
        return self.name is None or self.name in names


@dataclass(frozen=True)
class Found:
    family: Family
    graph: ir.Model

    @classmethod
    def of(cls, family: Family, sketch: Sketch, outputs: Mapping[str, ir.Value]) -> "Found":
        return cls(family, sketch.finished(outputs))


class NeedsOption(Exception):
    """The graph shows a kind of detector, and not all of its numbers. This says what to give."""


def with_object(sketch: Sketch, anything: ir.Value, classes: ir.Value) -> ir.Value:
    """The Clips change nothing. They show that the score for "any object" bounds the product."""
    return sketch.op("Mul", *(sketch.op("Clip", part, 0.0, 1.0) for part in (anything, classes)))


def as_points(sketch: Sketch, rows: ir.Value, size: int) -> ir.Value:
    return sketch.op("Reshape", rows, [1, -1, width_of(rows) // size, size])


def as_maps(sketch: Sketch, table: Table) -> ir.Value:
    """[1, fields, height, width]."""
    rows = sketch.op("Transpose", table.tensor(sketch), perm=[0, 2, 1])
    return sketch.op("Reshape", rows, [1, table.width, *table.area])


def decoded_boxes(sketch: Sketch, table: Table) -> ir.Value:
    """From corners or from centres and sizes, in pixels or in shares."""
    boxes = table.pixels(sketch)
    if are_corners(table.values):
        return boxes
    return sketch.corners(sketch.columns(boxes, 0, 2), sketch.columns(boxes, 2, 4))


def are_corners(boxes: Array) -> bool:
    """A size is often less than its centre. An untrained model may turn a few boxes inside out."""
    return bool(np.mean(boxes[:, 2:] >= boxes[:, :2]) > 0.97)


def are_decoded(boxes: Table, scores: Table) -> bool:
    """Whether four fields are places in the picture, and not offsets from an anchor."""
    values = boxes.values
    if grid := scores.grid:
        centres = (values[:, :2] + values[:, 2:]) / 2 if are_corners(values) else values[:, :2]
        if grid.is_followed_by(centres):
            return True
    elif boxes.are_probabilities or are_corners(values):
        return True
    # Offsets are small, and half of them are negative.
    return bool(
        np.quantile(values, 0.9) > min(boxes.outputs.sides) / 4 and np.mean(values < 0) < 0.1
    )
