"""A whole YOLO: one output with a row for each candidate, and for masks their prototypes."""

import numpy as np
import onnx_ir as ir

from npufit.decoding.families.family import (
    DETR,
    YOLO26,
    YOLOV5,
    YOLOV8,
    YOLOX,
    Found,
    Wish,
    are_decoded,
    as_maps,
    as_points,
    decoded_boxes,
    with_object,
)
from npufit.decoding.sketch import Sketch
from npufit.decoding.tables import SQUASHES, Grid, Outputs, Table

NAMES = ("yolov5", "yolov8", "yolo26", "yolox")
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))
# A table has at least so many rows. Fewer are a few results of another kind.
_FEWEST_ROWS = 10
_SUPPRESSION = "NonMaxSuppression"


def recognise(outputs: Outputs, wish: Wish) -> Found | None:
    tables = [*outputs.tables(3), *outputs.tables(3, 1), *outputs.tables(2)]
    tables = [table for table in tables if table.width > 4 and table.count >= _FEWEST_ROWS]
    for table in sorted(tables, key=lambda table: table.width):
        if found := _with_classes_chosen(table, wish) or _with_scores(table, wish):
            return found
    return None


def _with_classes_chosen(table: Table, wish: Wish) -> Found | None:
    """A box, a score and a class in each row, as YOLO26 and YOLOv10 end."""
    chooses = table.outputs.count("ArgMax", _SUPPRESSION, "TopK")
    if table.width < 6 or not wish.allows(*NAMES, "boxes") or not chooses:
        return None
    boxes, scores, classes = table.cut(0, 4), table.cut(4, 5), table.cut(5, 6)
    # A model that suppresses boxes itself may find none, and then shows nothing of their form.
    found, suppresses = boxes.values[boxes.values.any(axis=1)], table.outputs.count(_SUPPRESSION)
    are_boxes = (
        np.median(found) > 0 if len(found) else suppresses and not table.outputs.channels_last
    )
    if not (are_boxes and scores.are_probabilities and classes.are_whole):
        return None
    if (more := _more(sketch := Sketch(), table.cut(6))) is None:
        return None
    rows = {"boxes": decoded_boxes(sketch, boxes), "scores": scores.tensor(sketch)}
    rows["classes"] = sketch.op("Reshape", classes.tensor(sketch), [1, -1])
    # It takes the best cells, and then the best of their classes. Others still need suppression.
    final = table.outputs.count("TopK") > 1 or suppresses or wish.name == "yolo26"
    return Found.of(YOLO26 if final else YOLOV8, sketch, rows | more)


def _with_scores(table: Table, wish: Wish) -> Found | None:
    if not wish.allows(*NAMES, "boxes", "detr") or not (wish.name or _may_hold_boxes(table)):
        return None
    is_score = table.squashed | (table.sources == 0)
    # A name tells that the fields are scores, even where the model ends before their Sigmoid.
    inside = (table.values.min(0) >= 0) & (table.values.max(0) <= 1)
    is_score = inside & is_score if is_score[4:].any() else inside | ~inside[4]
    boxes, sketch = table.cut(0, 4), Sketch()
    decoded = are_decoded(boxes, table.cut(4))
    first = 4 + _has_object_score(table, is_score, wish, decoded=decoded)
    same = is_score[first:] & (table.sources[first:] == table.sources[first])
    count = int(np.append(~same, True).argmax())
    if not count or not is_score[4] or (more := _more(sketch, table.cut(first + count))) is None:
        return None
    scores = table.cut(first, first + count).probabilities(sketch)
    if first > 4:
        scores = with_object(sketch, table.cut(4, 5).probabilities(sketch), scores)
    if decoded:
        by_queries = boxes.squashed.all() and boxes.are_probabilities and not table.cut(4).grid
        family = DETR if by_queries else YOLOV5 if first > 4 else YOLOV8
        family = YOLOX if wish.name == "yolox" else family
        return Found.of(
            family, sketch, {"boxes": decoded_boxes(sketch, boxes), "scores": scores} | more
        )
    grid = table.cut(4).grid or _usual_grid(table)
    three_layers = len({*table.sources[[0, 4, first]]}) == 3
    if not grid or not (wish.name == "yolox" or (wish.name is None and three_layers)):
        return None
    return Found.of(YOLOX, sketch, {"boxes": yolox_boxes(sketch, boxes, grid), "scores": scores})


def _may_hold_boxes(table: Table) -> bool:
    """By the graph alone. One layer's scores, as those of a text, are all alike."""
    if not table.outputs.count(*SQUASHES) or not table.squashed[4:6].any():
        return False
    return len({*table.sources}) > 1 or bool(table.cut(4).grid)


def _has_object_score(table: Table, is_score: np.ndarray, wish: Wish, *, decoded: bool) -> bool:
    """Whether the fifth field says "any object", and the classes begin after it."""
    if table.width < 6 or not is_score[5] or wish.name in ("yolov8", "yolo26", "detr"):
        return False
    if wish.name in ("yolov5", "yolox") or not decoded:
        return True
    if wish.classes in (table.width - 4, table.width - 5):
        return wish.classes == table.width - 5
    # YOLOX makes it in a layer of its own, and YOLOv5 makes all fields in one.
    fifth, sixth = table.sources[4:6]
    return bool(fifth != sixth or (table.layer_makes_whole_rows(4) and table.axis != 1))


def _more(sketch: Sketch, rest: Table) -> dict[str, ir.Value] | None:
    """What the fields after the scores are. None: nothing that npufit knows, such as an angle."""
    if not rest.width:
        return {}
    for axis in (1, 3):
        for maps in rest.outputs.tables(4, axis):
            height, width = maps.area
            if (
                maps.width == rest.width
                and height * rest.outputs.width == width * rest.outputs.height
            ):
                return {"coefficients": rest.tensor(sketch), "prototypes": as_maps(sketch, maps)}
    sure = rest.values[:, 2::3]
    size = 3 if rest.width % 3 == 0 and rest.cut(2, 3).squashed[0] else 2
    size = 3 if rest.width % 6 == 3 and sure.min() >= 0 and sure.max() <= 1 else size
    if rest.width % size or np.median(rest.values[:, :2]) <= 0:
        return None
    return {"keypoints": as_points(sketch, rest.pixels(sketch, size), size)}


def _usual_grid(table: Table) -> Grid | None:
    outputs = table.outputs
    for strides in _STRIDES:
        grids = [
            Grid.of_map(outputs, -(-outputs.height // s), -(-outputs.width // s)) for s in strides
        ]
        if sum(len(grid.cells) for grid in grids) == table.count:
            return Grid(*map(np.concatenate, zip(*(vars(g).values() for g in grids), strict=True)))
    return None


def yolox_boxes(sketch: Sketch, boxes: Table, grid: Grid) -> ir.Value:
    offsets, sizes = boxes.cut(0, 2).tensor(sketch), boxes.cut(2, 4).tensor(sketch)
    centres = sketch.op("Mul", sketch.op("Add", offsets, grid.cells), grid.strides)
    return sketch.corners(centres, sketch.op("Mul", sketch.op("Exp", sizes), grid.strides))
