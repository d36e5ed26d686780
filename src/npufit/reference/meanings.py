"""What each output means: from the last operators, the shapes, the values and the names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast, get_args

import numpy as np
import onnx_ir as ir

from npufit.arguments import Tasks
from npufit.errors import NpufitError, require_known
from npufit.graph.queries import attribute, name_of, source_of, static_shape
from npufit.graph.simplifying.dequantize import output_scales
from npufit.importing.source import Source
from npufit.kinds import Task
from npufit.reference.detectors import detector_meanings
from npufit.runtime.decoder import Decoder
from npufit.tensors.slices import own_ranges
from npufit.tensors.spec import Array, Sample
from npufit.verdict.meaning import Form, Meaning
from npufit.verdict.scale import are_probabilities

_KEEP_VALUES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_CHOOSERS = ("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_WORDS: dict[Task, str] = {
    "keypoints": r"(?:key)?points?|kpts?|landmarks?|heat_?maps?|pose|joints?",
    "embedding": r"embed\w*|emb|features?|feat|pooler|hidden|descriptors?",
    "signal": r"audio|wav|wave\w*|speech|signal|denoised|enhanced",
    "mask": r"masks?|seg|segment\w*",
}
_DETECTOR_WORDS = re.compile(r"box|det(?:s|ection|\b|_)", re.IGNORECASE)
# Of a CTC model's steps, at least this share is blank.
_LEAST_BLANK, _LEAST_EMBEDDING = 0.3, 16
_FEWEST_SAMPLES, _FEW_COLUMNS, _APART, _UNLIKE_SPREADS = 8, 16, 4.0, 2.0
_FAR_APART = 50.0
# The correlation of neighbours.
_SMOOTH = 0.8
# A wide output of these, such as a text encoder's pooled one, holds features and no class scores.
_ENDS_OF_FEATURES, _FEWEST_FEATURES = ("LayerNormalization", "Tanh"), 64


def meanings_and_decoder(
    source: Source, answers: Sequence[Sample], tasks: Tasks | None
) -> tuple[dict[str, Meaning], Decoder | None]:
    """A tail is for one picture, so a batch of several has none."""
    graph, tail, first = source.simplified.graph, source.tail, answers[0]
    wished = {**tail.tasks(first), **_wished(tasks, list(first))}
    read = tail.decoder.tail.inputs if tail.decoder else ()
    if any(name not in own or _is_a_batch(own[name]) for name in read for own in answers):
        return infer_meanings(graph, answers, wished), None
    boxes = read if tail.decoder and tail.decoder.reader else ()
    if any(wished.get(name, "detections") != "detections" for name in boxes):
        boxes = ()
    meanings = infer_meanings(graph, answers, {n: t for n, t in wished.items() if n not in boxes})
    for name in boxes:
        own = meanings[name].unnamed or meanings[name]
        plain = Meaning("detections", scale=own.scale, zero_point=own.zero_point)
        meanings[name] = own if own.task == "detections" else plain
    return tail.completed(meanings, first, takes_pictures=bool(source.camera and tail.size))


def _is_a_batch(array: Array) -> bool:
    return array.ndim > 2 and len(array) > 1


def infer_meanings(
    graph: ir.Graph, answers: Sequence[Sample], tasks: Tasks | None
) -> dict[str, Meaning]:
    """A name proves nothing. It adds a meaning to the one that the output has without it."""
    wished = _wished(tasks, list(answers[0]))
    values = {name_of(value): value for value in graph.outputs}
    scaled = {name: _scaled(values[name]) for name in answers[0]}
    arrays = {name: [scaled[name].numbers(a[name]) for a in answers] for name in answers[0]}
    unnamed, named = (_meanings(graph, arrays, wished, by_names=flag) for flag in (False, True))
    meanings = {}
    for name, own in scaled.items():
        first, second = (
            replace(found[name], scale=own.scale, zero_point=own.zero_point)
            for found in (unnamed, named)
        )
        meanings[name] = first if first == second else replace(second, unnamed=first)
    return meanings


def _meanings(
    graph: ir.Graph,
    arrays: Mapping[str, Sequence[Array]],
    wished: Mapping[str, Task],
    *,
    by_names: bool,
) -> dict[str, Meaning]:
    values = {name_of(value): value for value in graph.outputs}
    free = {n: array for n, array in arrays.items() if wished.get(n, "detections") == "detections"}
    declared = [name for name in free if name in wished]
    hinted = bool(declared) or (by_names and any(map(_DETECTOR_WORDS.search, values)))
    meanings = detector_meanings(graph, free, hinted=hinted)
    if declared and not meanings:
        raise NpufitError(
            f"--task detections: {', '.join(declared)} holds no boxes that npufit can read. It "
            "reads rows of four numbers, with scores in the same output or in another. For a "
            "detector's raw maps, give --task values."
        )
    for name in arrays.keys() - meanings.keys():
        task = None if name in declared else wished.get(name)
        meanings[name] = _meaning(values[name], arrays[name], task, name if by_names else "")
    return meanings


def _scaled(value: ir.Value) -> Meaning:
    scales = output_scales(value)
    return Meaning(scale=scales[0], zero_point=scales[1]) if scales else Meaning()


def _wished(tasks: Tasks | None, outputs: Sequence[str]) -> dict[str, Task]:
    if isinstance(tasks, Mapping):
        pairs = list(tasks.items())
    else:
        entries = [tasks] if isinstance(tasks, str) else tasks or []
        pairs = [(name, task) for name, _, task in (str(e).rpartition("=") for e in entries)]
    wished: dict[str, Task] = {}
    for name, task in sorted(pairs, key=lambda pair: bool(pair[0])):
        if task not in get_args(Task):
            raise NpufitError(f"--task is {task!r}. Give one of {', '.join(get_args(Task))}.")
        if name:
            require_known(name, outputs, "--task: the model has no output")
        wished |= dict.fromkeys([name] if name else outputs, cast(Task, task))
    return wished


def _last_operator(value: ir.Value) -> str:
    value = source_of(value, *_KEEP_VALUES, "Resize", "DequantizeLinear", "QuantizeLinear")
    node = value.producer()
    if node and node.op_type == "TopK" and value.index() == 1:
        sizes = static_shape(value)
        return "ArgMax" if sizes and sizes[attribute(node, "axis", -1)] == 1 else "TopK"
    return node.op_type if node else ""


def _named(name: str) -> Task | None:
    words = re.sub(r"[^a-z]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return next((task for task, word in _WORDS.items() if re.search(rf"\b({word})\b", words)), None)


def _meaning(value: ir.Value, arrays: Sequence[Array], task: Task | None, name: str) -> Meaning:
    first, last, named = arrays[0], _last_operator(value), _named(name)
    stacked = np.stack([array for array in arrays if array.shape == first.shape])
    # Of a tensor with several axes, the first is the batch.
    axes = [axis for axis, size in enumerate(first.shape) if size > 1 and (axis or first.ndim == 1)]
    if not first.size or not np.isfinite(stacked).any():
        return Meaning()
    if last == "TopK" and first.dtype.kind != "f" and len(axes) == 1 and not (task or named):
        return Meaning("values", "choices", axes[0])
    if first.dtype.kind != "f" or last in _CHOOSERS:
        return _of_choices(stacked, len(axes), task or named, chosen=last in _CHOOSERS)
    if last == "TopK" and task is None:  # its scores are in order, and no longer by class
        return Meaning()
    stacked = np.nan_to_num(stacked.astype(np.float32), posinf=0, neginf=0)
    form, axis = _scores_in(stacked, axes, last)
    is_features = last in _ENDS_OF_FEATURES and first.size >= _FEWEST_FEATURES
    asked, task = task, task or _task_of(stacked, axes, form, axis, named, name)
    if is_features and not (asked or named) and task in (None, "classes"):
        return Meaning()
    if task is None:
        return _of_one_row(stacked, axes[0]) if len(axes) == 1 else Meaning()
    if task == "keypoints":
        maps = first.ndim >= 3 and min(first.shape[-2:]) > 4
        return Meaning(task, "maps" if maps else "numbers")
    if task == "embedding" and first.ndim:
        return Meaning(task, axis=1 if first.ndim == 4 else axes[-1] if axes else first.ndim - 1)
    if task not in ("classes", "sequence", "mask"):
        return Meaning("values" if task == "embedding" else task)
    if axis is None:
        axis = _class_axis(first.shape, axes, task)
    if form == "numbers":
        form = _form_of_scores(stacked, axis)
    if task == "sequence" and axis is not None:
        form = "probabilities" if form == "lone probabilities" else form
        blank = float(np.mean(stacked.argmax(axis + 1) == 0))
        return Meaning(task, form, axis, ctc=blank >= _LEAST_BLANK)
    return Meaning(task, form, axis)


def _of_choices(stacked: Array, rank: int, task: Task | None, *, chosen: bool) -> Meaning:
    if chosen and task is None:
        task = "classes" if not rank else "sequence" if rank == 1 else "mask"
        task = "classes" if stacked.dtype.kind == "b" and rank < 2 else task
    if task not in ("classes", "sequence", "mask"):
        return Meaning(task if task in ("keypoints", "signal") else "values")
    blank = float(np.mean(stacked == 0))
    return Meaning(task, "choices", ctc=task == "sequence" and blank >= _LEAST_BLANK)


def _scores_in(stacked: Array, axes: Sequence[int], last: str) -> tuple[Form, int | None]:
    """Whether these are surely scores, and the axis of rival classes."""
    if last == "LogSoftmax":
        return "logits", _scores_in(np.exp(np.minimum(stacked, 0)), axes, "")[1]
    if are_probabilities(stacked):
        for axis in reversed(axes):
            if np.allclose(stacked.sum(axis + 1), 1, atol=1e-2):
                return "probabilities", axis
    return "lone probabilities" if last == "Sigmoid" else "numbers", None


def _class_axis(shape: Sequence[int], axes: Sequence[int], task: Task) -> int | None:
    if task != "mask":
        return axes[-1] if axes else None
    if len(axes) < 3:
        return None
    return axes[0] if shape[axes[0]] <= shape[axes[-1]] else axes[-1]


def _task_of(
    stacked: Array, axes: Sequence[int], form: Form, axis: int | None, named: Task | None, name: str
) -> Task | None:
    shape = stacked.shape[1:]
    picture = len(shape) == 4 and len(axes) >= 2
    if form != "numbers":
        if named == "keypoints" and picture:
            return "keypoints"
        if form == "lone probabilities":
            # Three channels from 0 to 1 are a picture.
            return "classes" if not picture else "values" if shape[1] == 3 else "mask"
        if len(axes) == 3 and axis == axes[0]:
            return "mask"
        return "classes" if len(axes) == 1 else "sequence" if len(axes) == 2 else "values"
    wide = bool(axes) and shape[axes[-1]] >= _LEAST_EMBEDDING
    if wide and np.allclose(np.linalg.norm(stacked, axis=axes[-1] + 1), 1, atol=1e-3):
        return "embedding"
    if (named == "embedding" and wide) or (named == "mask" and picture):
        return named
    if named in ("keypoints", "signal"):
        return named
    if "logit" in name.lower() and len(axes) > 1:
        return "mask" if picture else "sequence" if len(axes) == 2 else "values"
    return None


def _of_one_row(stacked: Array, axis: int) -> Meaning:
    """Numbers of which nothing is known. A user may well take the highest as the class."""
    rows = np.moveaxis(stacked, axis + 1, -1).reshape(-1, stacked.shape[axis + 1])
    if _is_smooth(rows):
        return Meaning()
    # Far from zero they may as well be a forecast, whose own type is too coarse for a top class.
    near_zero = abs(rows.mean()) <= _FAR_APART * rows.std()
    if axis == 1 and near_zero and _are_alike(rows):
        return Meaning("classes", _form_of_scores(stacked, axis), axis)
    # A class that is banned, or never wins, does not make the others unlike.
    live = rows.max(axis=0) >= min(rows.max(axis=1).min(), 0)
    rivals = live.sum() > 1 and _are_alike(rows[:, live])
    return Meaning("values", "logits" if rivals else "numbers", axis)


def _form_of_scores(stacked: Array, axis: int | None) -> Form:
    if are_probabilities(stacked):
        return "lone probabilities"
    return "lone logits" if axis is None else "logits"


def _is_smooth(rows: Array) -> bool:
    """Neighbours move together in a wave, and in the x and y of an outline. Rivals do not."""
    if rows.shape[1] < _FEW_COLUMNS:
        return False
    rows = rows.astype(np.float64) - rows.mean(axis=0) * (len(rows) > 1)
    rows -= rows.mean(axis=1, keepdims=True)
    alike = max(float((rows[:, lag:] * rows[:, :-lag]).mean()) for lag in (1, 2, 3))
    return alike > _SMOOTH * float(np.square(rows).mean())


def _are_alike(rows: Array) -> bool:
    """Whether the columns may be rivals. A few that never overlap are different quantities."""
    means, spreads = rows.mean(axis=0), rows.std(axis=0)
    apart = np.abs(means - np.median(means)) > _APART * np.maximum(spreads, np.median(spreads))
    few = len(rows) >= _FEWEST_SAMPLES and rows.shape[1] <= _FEW_COLUMNS
    unlike = few and apart.any() and spreads.max() > _UNLIKE_SPREADS * spreads.min()
    fixed = len(rows) > 1 and np.ptp(means) > _FAR_APART * spreads.max()
    return not (unlike or fixed or any(own_ranges(rows)))
