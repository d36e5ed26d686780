"""Each task's own metric, in points from 0 to 100. It takes the outputs, then the truths."""

import numpy as np

OVERLAPS = np.linspace(0.5, 0.95, 10)


def titled(title):
    def name(metric):
        metric.title = title
        return metric

    return name


@titled("top-1")
def top1(scores, truths):
    return 100 * np.mean(scores.argmax(-1) == truths)


def _edit_distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


@titled("100 - character error rate")
def characters(scores, truths):
    """Greedy CTC decoding, with class 0 as the blank."""
    errors = 0
    for path, truth in zip(scores.argmax(-1), truths, strict=True):
        errors += _edit_distance(path[(np.diff(path, prepend=0) != 0) & (path != 0)], truth)
    return 100 * max(0, 1 - errors / sum(map(len, truths)))


def _mean_iou(found, truths, classes):
    pairs = [(found == label, truths == label) for label in range(classes)]
    return 100 * np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs])


@titled("mIoU")
def segments(scores, truths):
    return _mean_iou(scores.argmax(1), np.stack(truths), scores.shape[1])


@titled("mIoU")
def text_regions(probabilities, truths):
    # PaddleOCR's own threshold.
    return _mean_iou(probabilities[:, 0] > 0.3, np.stack(truths), 2)


@titled("PCK at 3 pixels")
def keypoints(heat, truths):
    """The heat maps have half the image's size."""
    peaks = heat.reshape(*heat.shape[:2], -1).argmax(-1)
    rows, columns = np.divmod(peaks, heat.shape[-1])
    points = np.stack([columns, rows], -1) * 2 + 1
    return 100 * np.mean(np.linalg.norm(points - np.stack(truths), axis=-1) <= 3)


@titled("share of the noise power removed")
def noise_removed(signals, truths):
    clean, noise = map(np.stack, zip(*truths, strict=True))
    return 100 * max(0, 1 - np.mean((signals - clean) ** 2) / np.mean(noise**2))


@titled("mean R squared")
def explained(values, truths):
    truths = np.stack(truths)
    return 100 * np.mean(np.maximum(0, 1 - np.mean((values - truths) ** 2, 0) / truths.var(0)))


def _iou(a, b):
    a, b = a[:, None], b[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    common = sides.clip(0).prod(-1)
    areas = [(box[..., 2:] - box[..., :2]).clip(0).prod(-1) for box in (a, b)]
    return common / (areas[0] + areas[1] - common + 1e-9)


def _matches(boxes, labels, truth):
    """For boxes by falling score, whether each finds a new object, at each overlap."""
    overlaps = _iou(boxes, truth[:, :4]) * (labels[:, None] == truth[:, 4])
    hits = np.zeros((len(boxes), len(OVERLAPS)), bool)
    taken = np.zeros((len(truth), len(OVERLAPS)), bool)
    for index, best in enumerate(overlaps.argmax(1)):
        hits[index] = (overlaps[index, best] >= OVERLAPS) & ~taken[best]
        taken[best] |= hits[index]
    return hits


def _mean_average_precision(detections, truths):
    rows = [
        (_matches(boxes, labels, truth), scores, labels)
        for (boxes, scores, labels), truth in zip(detections, truths, strict=True)
    ]
    hits, scores, labels = map(np.concatenate, zip(*rows, strict=True))
    order = np.argsort(-scores, kind="stable")
    hits, labels = hits[order], labels[order]
    averages = []
    for label, count in enumerate(np.bincount(np.concatenate(truths)[:, 4].astype(int))):
        found = hits[labels == label]
        precision = found.cumsum(0) / np.arange(1, len(found) + 1)[:, None]
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        averages.append((envelope * found).sum(0).mean() / count)
    return 100 * np.mean(averages)


def _confident(scores):
    # Applications show a box from a score of 0.25, so the metric counts the same boxes.
    order = np.argsort(-scores, kind="stable")
    return order[scores[order] >= 0.25]


@titled("mAP at 0.5:0.95")
def listed_boxes(boxes, scores, labels, truths):
    detections = []
    for index, row in enumerate(scores):
        kept = _confident(row)
        detections.append((boxes[index, kept], row[kept], labels[index, kept]))
    return _mean_average_precision(detections, truths)


@titled("mAP at 0.5:0.95")
def dense_boxes(grids, truths):
    """Each grid is YOLOv8's: a column for each cell, of centre, size and the classes' scores."""
    detections = []
    for grid in grids:
        cells = grid.T[_confident(grid[4:].max(0))]
        boxes = np.hstack([cells[:, :2] - cells[:, 2:4] / 2, cells[:, :2] + cells[:, 2:4] / 2])
        labels = cells[:, 4:].argmax(1)
        twins = (_iou(boxes, boxes) > 0.5) & (labels[:, None] == labels)
        kept = []
        for index in range(len(cells)):
            if not twins[index, kept].any():
                kept.append(index)
        detections.append((boxes[kept], cells[kept, 4:].max(1), labels[kept]))
    return _mean_average_precision(detections, truths)
