"""Detectors with boxes in one output and scores in another: DETR, SSD and MediaPipe's."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from npufit.decoding.families.family import (
    BOXES,
    DETR,
    MEDIAPIPE,
    SSD,
    Found,
    NeedsOption,
    Wish,
    are_decoded,
    as_points,
    decoded_boxes,
)
from npufit.decoding.sketch import Sketch
from npufit.decoding.tables import Outputs, Table
from npufit.errors import NpufitError
from npufit.tensors.spec import Array

NAMES = ("boxes", "detr", "mediapipe", "ssd", "ssd-yx")
# SSD's offsets count in these shares of an anchor: of a centre, and of a size's logarithm.
_VARIANCES = (0.1, 0.2)
_SSD_HINT = (
    "the outputs look like offsets from an SSD's anchors, whose sizes are not in the graph: give "
    "--decode ssd (ssd-yx for TensorFlow's order) and --anchors"
)
# Of a size's logarithm, in those shares: 25 times an anchor.
_LARGEST_OFFSET = 16
_FEWEST_ROWS, _MOSTLY = 10, 0.75


def recognise(outputs: Outputs, wish: Wish) -> Found | None:
    tables = outputs.tables(3) if wish.allows(*NAMES) else []
    pairs = [(table, _beside(table)) for table in tables if table.count >= _FEWEST_ROWS]

    def unlikely(boxes: Table) -> tuple[bool, bool]:
        """The classes may be four too. Only DETR's boxes have been through a Sigmoid."""
        return boxes.width != 4, boxes.squashed.all() != (wish.name == "detr")

    for boxes, others in sorted((p for p in pairs if p[1]), key=lambda pair: unlikely(pair[0])):
        if found := _mediapipe(boxes, others, wish) or _four_wide(boxes, others, wish):
            return found
    return None


def _beside(boxes: Table) -> list[Table]:
    """The other outputs that have a row for each box."""
    outputs = boxes.outputs
    lone = [Table(outputs, table.value, None, 0, 1) for table in outputs.tables(2)]
    tables = [*outputs.tables(3), *outputs.tables(3, 1), *lone]
    fitting = [t for t in tables if t.count == boxes.count and t.value is not boxes.value]
    return [*{table.value: table for table in reversed(fitting)}.values()][::-1]


def _mediapipe(boxes: Table, others: list[Table], wish: Wish) -> Found | None:
    """Offsets in pixels from the middle of each cell: a box's centre, its size, and keypoints."""
    scores = others[0]
    shown = boxes.width > 4 and scores.width == 1 and len(others) == 1
    if boxes.width % 2 or not (wish.name == "mediapipe" or (wish.name is None and shown)):
        return None
    if (grid := scores.grid or boxes.grid) is None and wish.anchors is None:
        return None
    if wish.name is None and (boxes.squashed.any() or are_decoded(boxes.cut(0, 4), scores)):
        return None
    if wish.name is None and not _are_sizes_in_pixels(boxes.cut(2, 4).values):
        raise NeedsOption("if this is one of MediaPipe's detectors, give --decode mediapipe")
    centres = grid.centres if grid and wish.anchors is None else _anchors(boxes, wish)[:, :2]
    sketch = Sketch()
    middles = sketch.op("Add", boxes.cut(0, 2).tensor(sketch), centres)
    rows = {"boxes": sketch.corners(middles, boxes.cut(2, 4).tensor(sketch))}
    rows["scores"] = scores.probabilities(sketch)
    if boxes.width > 4:
        points = as_points(sketch, boxes.cut(4).tensor(sketch), 2)
        rows["keypoints"] = sketch.op("Add", points, centres[:, None])
    return Found.of(MEDIAPIPE, sketch, rows)


def _are_sizes_in_pixels(values: Array) -> bool:
    """Anchors that the training never matched stay near 0, and may be most of them."""
    return bool(np.median(values) > 1 or np.quantile(values, 0.9) > _LARGEST_OFFSET)


def _four_wide(boxes: Table, others: list[Table], wish: Wish) -> Found | None:
    if boxes.width != 4:
        return None
    classes = next((table for table in others if table.width == 1 and table.are_whole), None)
    if not (others := [table for table in others if table is not classes]):
        return None
    scores, sketch = next((t for t in others if t.are_probabilities), others[0]), Sketch()
    if wish.name in ("ssd", "ssd-yx") or not (wish.name or are_decoded(boxes, scores)):
        if wish.name is None and scores.grid and not boxes.squashed.any():
            raise NeedsOption(_SSD_HINT)
        return _ssd(boxes, scores, others, wish) if wish.name else None
    if wish.name is None and classes and boxes.outputs.channels_last:
        raise NeedsOption("the outputs look like boxes: if x comes before y, give --decode boxes")
    by_queries = wish.name == "detr" or not (scores.grid or scores.are_probabilities or classes)
    rows = {"boxes": decoded_boxes(sketch, boxes), "scores": _scores(sketch, scores, by_queries)}
    if classes:
        rows["classes"] = sketch.op("Reshape", classes.tensor(sketch), [1, -1])
    family = DETR if by_queries else replace(SSD, name="boxes") if _rivals(scores) else BOXES
    return Found.of(family, sketch, rows)


def _rivals(scores: Table) -> bool:
    return scores.width > 1 and bool(np.allclose(scores.values.sum(1), 1, atol=1e-2))


def _scores(sketch: Sketch, scores: Table, background_last: bool) -> ir.Value:
    """Rival classes have one for "no object", which wins in most rows. It scores 0 here."""
    values, last = scores.values, scores.width - 1
    wins = np.bincount(values.argmax(1), minlength=scores.width) / scores.count
    lone = np.mean(values.max(1) < 0) > _MOSTLY or not last
    if not _rivals(scores) and (lone or scores.are_probabilities):
        return scores.probabilities(sketch)
    rows = scores.tensor(sketch)
    rows = rows if scores.are_probabilities else sketch.op("Softmax", rows, axis=-1)
    if wins[last] > _MOSTLY or (background_last and wins[0] <= _MOSTLY):
        return sketch.columns(rows, 0, last)
    return sketch.joined(np.zeros((1, scores.count, 1)), sketch.columns(rows, 1, scores.width))


def _ssd(boxes: Table, scores: Table, others: list[Table], wish: Wish) -> Found:
    sketch, anchors = Sketch(), _anchors(boxes, wish)
    centres, sizes, raw = anchors[:, :2], anchors[:, 2:], boxes.tensor(sketch)
    if wish.name == "ssd-yx":
        raw = sketch.joined(*(sketch.columns(raw, n, n + 1) for n in (1, 0, 3, 2)))
    steps = sizes * _VARIANCES[0]
    middles = sketch.op("Add", sketch.op("Mul", sketch.columns(raw, 0, 2), steps), centres)
    growth = sketch.op("Exp", sketch.op("Mul", sketch.columns(raw, 2, 4), _VARIANCES[1]))
    rows = {"boxes": sketch.corners(middles, sketch.op("Mul", growth, sizes))}
    rows["scores"] = _scores(sketch, scores, background_last=False)
    for table in others:  # RetinaFace's landmarks
        if table is not scores and table.width % 2 == 0:
            moved = sketch.op("Mul", as_points(sketch, table.tensor(sketch), 2), steps[:, None])
            rows["keypoints"] = sketch.op("Add", moved, centres[:, None])
    return Found.of(replace(SSD, name=wish.name or SSD.name), sketch, rows)


def _anchors(boxes: Table, wish: Wish) -> Array:
    """For each row: the centre and the size, in pixels."""
    given, grid = np.ravel(() if wish.anchors is None else wish.anchors), boxes.grid
    if given.size == 4 * boxes.count:
        shares = np.median(given) <= 1
        return np.asarray(given.reshape(-1, 4) * (np.tile(boxes.outputs.sides, 2) if shares else 1))
    count = int(grid.anchors.max()) + 1 if grid else 0
    if grid and given.size == 2 * count:
        return np.hstack([grid.centres, given.reshape(-1, 2)[grid.anchors]])
    sizes = f"the width and height in pixels of each of its {count} kinds of anchor, or "
    raise NpufitError(
        f"--decode {wish.name} needs --anchors with {sizes * bool(grid)}a file of "
        f"{boxes.count:,} rows: the x and y of an anchor's centre, its width and its height."
    )
