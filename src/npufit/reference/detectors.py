"""Recognising a detector's outputs: boxes with their scores, in one output or in several."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from npufit.tensors.spec import Array
from npufit.verdict.meaning import Form, Meaning
from npufit.verdict.scale import are_probabilities

_BOX, _PIXELS, _MOSTLY = 4, 8.0, 0.75


def detector_meanings(
    graph: ir.Graph, outputs: Mapping[str, Sequence[Array]], *, hinted: bool
) -> dict[str, Meaning]:
    """Of those outputs that make up the detections. Each comes with its value on every sample."""
    hinted = hinted or any(node.op_type == "NonMaxSuppression" for node in graph)
    for name, arrays in outputs.items():
        shape = arrays[0].shape
        if arrays[0].dtype.kind != "f" or len(shape) not in (2, 3):
            continue
        # Two axes are rows and fields, unless the first is a batch of one.
        if len(shape) == 2 and shape[0] == 1 and (not hinted or shape[1] > 2 * _BOX):
            continue
        for axis in dict.fromkeys([len(shape) - 1, 1]):
            rows = _rows(arrays, axis)
            if rows is None or np.mean(rows[:, :_BOX] >= 0) < _MOSTLY:
                continue
            # Unless something says that it is a detector, only boxes in pixels are sure.
            sure = hinted or np.abs(rows[:, :_BOX]).max(0).min() >= _PIXELS
            corners = bool(np.mean(rows[:, 2:4] >= rows[:, :2]) > 0.99)
            if rows.shape[1] == _BOX:
                others = _beside(name, axis, outputs)
                if others and (sure or (are_probabilities(rows) and _are_sparse(others, outputs))):
                    return {name: Meaning("detections", "boxes", axis, corners), **others}
            elif sure and (
                form := _form_of(rows[:, _BOX:], last=axis == len(shape) - 1, corners=corners)
            ):
                return {name: Meaning("detections", form, axis, corners)}
    return {}


def _rows(arrays: Sequence[Array], axis: int) -> Array | None:
    widths = {array.shape[axis] for array in arrays}
    if len(widths) > 1 or (width := widths.pop()) < _BOX:
        return None
    rows = np.concatenate([np.moveaxis(array, axis, -1).reshape(-1, width) for array in arrays])
    return rows if len(rows) and np.isfinite(rows).all() else None


def _are_sparse(meanings: Mapping[str, Meaning], outputs: Mapping[str, Sequence[Array]]) -> bool:
    """Whether these are class scores by which most boxes hold nothing."""
    for name, meaning in meanings.items():
        if meaning.form in ("logits", "probabilities"):
            return True
        if meaning.axis is not None:
            best = np.concatenate([array.max(meaning.axis).ravel() for array in outputs[name]])
            return bool(np.mean(best < (0 if meaning.form == "lone logits" else 0.5)) > _MOSTLY)
    return False


def _form_of(rest: Array, *, last: bool, corners: bool) -> Form | None:
    whole = rest.shape[1] == 2 and np.array_equal(rest[:, 1], np.rint(rest[:, 1]))
    if whole and are_probabilities(rest[:, 0]):
        return "box, score and class"
    if not are_probabilities(rest):
        return None
    # Those with a score for "any object" are the older ones, which put the fields last.
    return (
        "box, object and scores" if last and rest.shape[1] > 1 and not corners else "box and scores"
    )


def _beside(boxes: str, axis: int, outputs: Mapping[str, Sequence[Array]]) -> dict[str, Meaning]:
    """The scores and the classes that go with these boxes. Empty: there are no scores."""
    counts = [array.size // _BOX for array in outputs[boxes]]
    found: dict[bool, tuple[str, Meaning]] = {}
    for name, arrays in outputs.items():
        if name == boxes or not arrays[0].ndim:
            continue
        flat = np.concatenate([array.ravel() for array in arrays])
        if [array.size for array in arrays] == counts:
            if np.array_equal(flat, np.rint(flat)):
                found.setdefault(False, (name, Meaning("detections", "choices")))
            else:
                form: Form = "lone probabilities" if are_probabilities(flat) else "lone logits"
                found.setdefault(True, (name, Meaning("detections", form)))
        elif arrays[0].dtype.kind == "f" and arrays[0].ndim == outputs[boxes][0].ndim:
            for place in dict.fromkeys([axis, *range(1, arrays[0].ndim)]):
                if [array.size // max(array.shape[place], 1) for array in arrays] == counts:
                    found.setdefault(True, (name, _class_scores(arrays, place)))
    return dict(found.values()) if True in found else {}


def _class_scores(arrays: Sequence[Array], axis: int) -> Meaning:
    """Rival classes have one for "no object", which wins for most boxes."""
    rows = np.concatenate([np.moveaxis(a, axis, -1).reshape(-1, a.shape[axis]) for a in arrays])
    rivals = rows.shape[1] > 1 and np.mean(rows.argmax(1) == rows.shape[1] - 1) > 0.5
    if are_probabilities(rows):
        return Meaning("detections", "probabilities" if rivals else "lone probabilities", axis)
    return Meaning("detections", "logits" if rivals and rows.max() > 0 else "lone logits", axis)
