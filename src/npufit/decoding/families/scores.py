"""Models whose result is in one output's scores: classes, a probability, a text or a mask."""

from collections.abc import Mapping, Sequence

import numpy as np

from npufit.decoding.families.family import Family, Found
from npufit.decoding.sketch import Sketch
from npufit.kinds import Task
from npufit.tensors.spec import Array, TensorSpec
from npufit.verdict.meaning import Meaning
from npufit.verdict.top_class import are_rivals

# Each name of --decode, and the --task that it stands for.
TASKS: dict[str, Task] = {
    "classes": "classes",
    "probability": "classes",
    "text": "sequence",
    "mask": "mask",
}


def fits(name: str, shape: Sequence[int]) -> bool:
    """Whether an output of this shape can hold that result for one picture."""
    axes = sum(size > 1 for size in shape)
    return axes in {"classes": (0, 1, 2), "probability": (0, 1), "text": (2,), "mask": (2, 3)}[name]


def from_meanings(
    meanings: Mapping[str, Meaning], outputs: Mapping[str, Array], wished: str | None
) -> tuple[str, Found] | None:
    """The output that holds a result, and its tail."""
    for name, meaning in meanings.items():
        if wished is None and not _is_plainly_the_result(name, meaning, outputs):
            continue
        array, kind = outputs[name], _kind(meaning, outputs[name])
        if kind and wished in (None, kind, "classes" if kind == "probability" else kind):
            return name, _tail(kind, meaning, TensorSpec(name, array.dtype.name, array.shape))
    return None


def _is_plainly_the_result(name: str, meaning: Meaning, outputs: Mapping[str, Array]) -> bool:
    """The scores of a detector that npufit does not know are no text, no mask and no classes."""
    shape = outputs[name].shape
    if name != next(iter(outputs)) or (len(shape) > 1 and shape[0] != 1):
        return False
    if meaning.task == "mask" and meaning.form.startswith("lone") and meaning.axis is not None:
        return False  # several maps, of which none need win
    rivals = meaning.task == "classes" and are_rivals(meaning)
    return rivals or all(array.shape == shape for array in outputs.values())


def _kind(meaning: Meaning, array: Array) -> str | None:
    axes = sum(size > 1 for size in array.shape)
    if meaning.form == "choices":
        return {("mask", 2): "mask", ("sequence", 1): "text" * meaning.ctc}.get(
            (meaning.task, axes)
        )
    if meaning.task == "classes" or (meaning.task, meaning.form) == ("values", "logits"):
        return ("probability", "classes", None)[min(axes, 2)]
    if meaning.task == "sequence" and meaning.ctc and axes == 2:
        return "text"
    return "mask" if meaning.task == "mask" and axes == 2 + (meaning.axis is not None) else None


def _tail(kind: str, meaning: Meaning, spec: TensorSpec) -> Found:
    sketch, shape = Sketch(), spec.static_shape or ()
    scores, axis = sketch.input(spec), meaning.axis
    if meaning.form == "choices":  # the model has chosen
        sizes = [1] * (2 if kind == "mask" else 1) + [size for size in shape if size > 1]
        chosen = {"classes": sketch.op("Reshape", scores, sizes)}
        return Found.of(Family(kind, 0.5, 1.0), sketch, chosen)
    if meaning.scale:
        scores = sketch.op("Mul", sketch.op("Sub", scores, meaning.zero_point), meaning.scale)
    if meaning.form in ("logits", "lone logits"):
        rivals = meaning.form == "logits" and axis is not None
        scores = sketch.op("Softmax", scores, axis=axis) if rivals else sketch.op("Sigmoid", scores)
    others = [n for n in range(len(shape)) if n != axis]
    area, count = [shape[n] for n in others if shape[n] > 1], 1 if axis is None else shape[axis]
    if axis is not None and area:
        order = [axis, *others] if kind == "mask" else [*others, axis]
        scores = scores if order == sorted(order) else sketch.op("Transpose", scores, perm=order)
    final = {"mask": [1, count, *area], "text": [1, *area, count]}.get(
        kind, [1, int(np.prod(shape))]
    )
    lone = kind in ("mask", "probability") or meaning.form.startswith("lone")
    family = Family(kind, 0.5 if lone else 0.0, 1.0)
    return Found.of(family, sketch, {"scores": sketch.op("Reshape", scores, final)})
