"""A YOLO whose head is cut, as in the vendors' zoos: maps for each of several strides."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from npufit.decoding.families.family import (
    YOLO26,
    YOLOV5,
    YOLOV8,
    YOLOX,
    Family,
    Found,
    NeedsOption,
    Wish,
    as_maps,
    as_points,
    with_object,
)
from npufit.decoding.families.yolo import NAMES, yolox_boxes
from npufit.decoding.sketch import Sketch, width_of
from npufit.decoding.tables import Grid, Outputs, Table
from npufit.errors import NpufitError
from npufit.graph.queries import spec_of

# A side of a YOLOv8 box is a distribution over so many distances.
_BINS = 16
_V5_ANCHORS = [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326]
_V5_HINT = (
    "the outputs look like the maps of a YOLOv5, whose anchors are not in the graph: give --decode "
    "yolov5, and --anchors W,H,W,H,... if they are not COCO's"
)
# The distances of trained boxes, in cells, mostly lie in this range.
_USUAL_DISTANCE = (0.3, 12)
Rows = dict[str, ir.Value]


def recognise(outputs: Outputs, wish: Wish) -> Found | None:
    levels = _levels(outputs) if wish.allows(*NAMES) else []
    if len(levels) < (1 if wish.name else 2):
        return None
    prototypes = None
    if len(levels[0]) == 1 and len(levels) > 1 and len(levels[1]) > 1:
        (prototypes,) = levels.pop(0)
    sketch, masks = Sketch(), prototypes.width if prototypes else 0
    if wish.name == "yolov5" or (wish.name is None and _is_v5(levels, masks)):
        family, parts = YOLOV5, _with_anchors(sketch, levels, masks, wish)
    else:
        made = [_without_anchors(sketch, level, masks, wish) for level in levels]
        found = [level for level in made if level]
        if len(found) < len(made) or len({level[0] for level in found}) > 1:
            return None
        family, parts = found[0][0], [rows for _, rows in found]
    widths = [{name: width_of(value) for name, value in part.items()} for part in parts]
    if not parts or any(own != widths[0] for own in widths):
        return None
    rows = {name: sketch.joined(*(part[name] for part in parts), axis=1) for name in parts[0]}
    if prototypes:
        rows["prototypes"] = as_maps(sketch, prototypes)
    count = sum(level[0].count for level in levels)
    for value, shape in outputs.shapes.items():  # a cut head may still decode the keypoints
        if len(shape) == 4 and shape[2:] in ((2, count), (3, count)):
            rows["keypoints"] = sketch.op(
                "Transpose", sketch.input(spec_of(value)), perm=[0, 3, 1, 2]
            )
    for table in (table for level in levels for table in level):  # also the sums, which it skips
        sketch.input(spec_of(table.value))
    return Found.of(family, sketch, rows)


def _levels(outputs: Outputs) -> list[list[Table]]:
    """From the finest maps to the coarsest: the runs of channels that one layer makes."""
    by_area: dict[tuple[int, ...], list[Table]] = {}
    for both in zip(outputs.tables(4, 1), outputs.tables(4, 3), strict=True):
        if fitting := [table for table in both if _is_map(table)]:
            table = next(filter(_is_in_order, fitting), fitting[0]) if fitting[1:] else fitting[0]
            by_area.setdefault(table.area, []).append(table)
    for table in outputs.tables(5):  # YOLOv5's own export has the anchors as an axis
        if _is_map(table):
            by_area.setdefault(table.area[1:], []).append(table)
    if len(by_area) == 1 and len(outputs.shapes) == 1 and outputs.height < 4 * min(by_area)[0]:
        return []  # a mask or a picture
    return [
        [block for table in by_area[area] for block in table.blocks()]
        for area in sorted(by_area, reverse=True)
    ]


def _is_map(table: Table) -> bool:
    outputs, (height, width) = table.outputs, table.area[-2:]
    stride = outputs.height // height
    return stride > 1 and (height * stride, width * stride) == (outputs.height, outputs.width)


def _is_in_order(table: Table) -> bool:
    return bool(table.grid and np.array_equal(table.grid.cells, _grid(table).cells))


def _grid(table: Table) -> Grid:
    return Grid.of_map(table.outputs, *table.area[-2:])


def _is_v5(levels: Sequence[Sequence[Table]], masks: int) -> bool:
    firsts = [level[0] for level in levels]
    by_anchor = all(len(t.area) == 3 or (t.width % 3 == 0 and t.width >= 18) for t in firsts)
    alike = len({table.width for table in firsts}) == 1 and all(table.grid for table in firsts)
    return by_anchor and alike and all(len(level) == 1 or masks for level in levels)


def _with_anchors(
    sketch: Sketch, levels: Sequence[Sequence[Table]], masks: int, wish: Wish
) -> list[Rows]:
    if wish.name is None and wish.anchors is None:
        raise NeedsOption(_V5_HINT)
    anchors = np.array(_V5_ANCHORS) if wish.anchors is None else wish.anchors
    if anchors.size != 6 * len(levels):
        raise NpufitError(
            f"this YOLOv5 has {len(levels)} maps, so --anchors takes {6 * len(levels)} numbers: "
            "the width and height in pixels of three anchors for each, from the finest map on."
        )
    parts = []
    for level, sizes in zip(levels, anchors.reshape(-1, 3, 1, 2), strict=True):
        if len(level[0].area) == 2 and any(table.width % 3 for table in level):
            return []
        grid = _grid(level[0])
        for anchor, size in enumerate(sizes):
            own = [_of_anchor(sketch, table, anchor) for table in level]
            fields = sketch.joined(*own)
            if (end := width_of(fields) - masks) < 6:
                return []
            raw = sketch.columns(fields, 0, end)
            raw = raw if level[0].cut(0, 5).are_probabilities else sketch.op("Sigmoid", raw)
            doubled = [sketch.op("Mul", sketch.columns(raw, n, n + 2), 2.0) for n in (0, 2)]
            centres = sketch.op("Mul", sketch.op("Add", doubled[0], grid.cells - 0.5), grid.strides)
            sides = sketch.op("Mul", sketch.op("Mul", doubled[1], doubled[1]), size)
            scores = with_object(sketch, sketch.columns(raw, 4, 5), sketch.columns(raw, 5, end))
            parts.append({"boxes": sketch.corners(centres, sides), "scores": scores})
            if masks:
                parts[-1]["coefficients"] = sketch.columns(fields, end, end + masks)
    return parts


def _of_anchor(sketch: Sketch, table: Table, anchor: int) -> ir.Value:
    if len(table.area) == 2:
        return table.cut(anchor * table.width // 3, (anchor + 1) * table.width // 3).tensor(sketch)
    cells = table.count // 3
    return sketch.op("Slice", table.tensor(sketch), [anchor * cells], [(anchor + 1) * cells], [1])


def _without_anchors(
    sketch: Sketch, level: Sequence[Table], masks: int, wish: Wish
) -> tuple[Family, Rows] | None:
    # A vendor's model zoo may add the sum of the scores, which no Conv makes.
    blocks = [*level[:2], *(table for table in level[2:] if table.width > 1 or table.grid)]
    if len(blocks) == 1 and wish.name:
        ends = {"yolov8": (0, 4 * _BINS), "yolo26": (0, 4), "yolox": (0, 4, 5)}[wish.name]
        blocks = [blocks[0].cut(*pair) for pair in zip(ends, (*ends[1:], None), strict=True)]
    sides = [table for table in blocks if table.width in (4, 4 * _BINS)]
    if len(blocks) < 2 or not sides or min(table.width for table in blocks) < 1:
        return None
    if not wish.name and not all(table.grid for table in blocks):
        return None
    boxes = min(sides, key=_are_scores)  # the classes may be as many
    scores, *rest = (table for table in blocks if table is not boxes)
    grid = _grid(boxes)
    is_yolox = (boxes.width, scores.width, len(rest)) == (4, 1, 1) and not masks
    if is_yolox and (wish.name == "yolox" or (wish.name is None and _are_scores(rest[0]))):
        both = with_object(sketch, scores.probabilities(sketch), rest[0].probabilities(sketch))
        return YOLOX, {"boxes": yolox_boxes(sketch, boxes, grid), "scores": both}
    distances, family = boxes.tensor(sketch), YOLOV8
    if boxes.width > 4:
        odds = sketch.op("Softmax", sketch.op("Reshape", distances, [1, -1, 4, _BINS]), axis=-1)
        distances = sketch.op(
            "ReduceSum", sketch.op("Mul", odds, np.arange(_BINS)), [3], keepdims=0
        )
    elif wish.name or _USUAL_DISTANCE[0] < np.median(boxes.values) < _USUAL_DISTANCE[1]:
        family = replace(YOLO26, overlap=YOLOV8.overlap)  # its other head needs suppression
    else:
        return None
    signed = np.concatenate([-grid.strides, grid.strides], axis=1)
    rows = {
        "boxes": sketch.op("Add", sketch.op("Mul", distances, signed), np.tile(grid.centres, 2)),
        "scores": scores.probabilities(sketch),
    }
    if rest and rest[0].width == masks:
        rows["coefficients"] = rest.pop(0).tensor(sketch)
    elif rest and rest[0].width % 3 == 0:
        rows["keypoints"] = _keypoints(sketch, rest.pop(0), grid, doubled=family is YOLOV8)
    return None if rest or (masks and "coefficients" not in rows) else (family, rows)


def _are_scores(table: Table) -> bool:
    """Most cells hold nothing, so their logits are far under 0."""
    return bool(table.squashed[0] or table.values.mean() < -2)


def _keypoints(sketch: Sketch, table: Table, grid: Grid, *, doubled: bool) -> ir.Value:
    points = as_points(sketch, table.tensor(sketch), 3)
    scale, start = (
        (2 * grid.strides, grid.cells * grid.strides) if doubled else (grid.strides, grid.centres)
    )
    moved = sketch.op("Mul", sketch.columns(points, 0, 2), scale[:, None])
    sure = sketch.op("Sigmoid", sketch.columns(points, 2, 3))
    return sketch.joined(sketch.op("Add", moved, start[:, None]), sure)
