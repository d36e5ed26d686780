"""Random directions in a model's outputs, each as long as that place matters to the user.

With such a seed, the square of a gradient times a change is, on average, the harm of that change:
its noise over the signal, as a ratio of powers.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from npufit.graph.gradients import Gradients
from npufit.graph.queries import name_of
from npufit.graph.stepwise import compute
from npufit.runtime.decoder import Decoder, as_rows, role_of
from npufit.tensors.spec import Array, Sample
from npufit.tensors.typical_error import rms
from npufit.verdict.meaning import Meaning
from npufit.verdict.reading import LEAST_SCORE
from npufit.verdict.scale import groups_of

# A probability nearer to 0 or 1 than this is no more sensitive.
_FAINT = 1e-2
# A corner that moves by this share of its box's size harms as much as a score that moves by 1.
_BOX_UNIT = 0.3
# The likely classes count this much, and all classes together the rest.
_FOR_THE_TOP = 0.25
_SAMPLES_FOR_UNITS = 8


class Seeds:
    def __init__(
        self, answers: Sequence[Sample], meanings: Mapping[str, Meaning], decoder: Decoder | None
    ) -> None:
        """`decoder` is a detector's, if the `answers` have a detection."""
        self._meanings, self._random = meanings, np.random.default_rng(0)
        self._weights = {name: _weights_of([a[name] for a in answers]) for name in answers[0]}
        self._tail = (
            ir.serde.deserialize_model(onnx.load_from_string(decoder.graph)) if decoder else None
        )
        self._least = (decoder.threshold if decoder else LEAST_SCORE) / 2
        if self._tail:
            self._gradients = Gradients(self._tail)
            counts = (self._scores(self._run_tail(answer)) >= self._least for answer in answers)
            self._detections = max(float(np.mean([*map(np.sum, counts)])), 1)

    def of(self, outputs: Sample) -> Sample:
        seeds = self._through_tail(outputs)
        for name, array in outputs.items():
            if name not in seeds and array.dtype.kind == "f" and array.size:
                seeds[name] = self._of_output(name, array) / np.float32(np.sqrt(array.size))
        return seeds

    def _normal(self, array: Array) -> Array:
        return self._random.standard_normal(array.shape, np.float32)

    def _of_output(self, name: str, array: Array) -> Array:
        meaning, seed = self._meanings.get(name, Meaning()), self._normal(array)
        if meaning.form.endswith("probabilities"):  # a rare class counts by its logarithm
            nearest = np.minimum(array, 1 - array) if meaning.form.startswith("lone") else array
            length = array.shape[meaning.axis or 0] if meaning.form == "probabilities" else 1
            return np.asarray(
                seed * np.sqrt(length / (np.abs(nearest) + _FAINT / length)), np.float32
            )
        if meaning.form == "logits":  # what all classes gain changes nothing
            axis = meaning.axis or 0
            shares = np.exp(np.nan_to_num(array - array.max(axis, keepdims=True), nan=-np.inf))
            seed *= np.sqrt(
                1 - _FOR_THE_TOP + _FOR_THE_TOP * shares / shares.mean(axis, keepdims=True)
            )
            seed -= seed.mean(axis, keepdims=True)
        weights = self._weights.get(name)
        if weights is None or weights.shape != array.shape:
            return seed / np.float32(rms(np.nan_to_num(array, posinf=0, neginf=0)) or 1)
        return np.asarray(seed * weights)

    def _run_tail(self, outputs: Sample) -> dict[ir.Value, Array]:
        assert self._tail is not None
        known = {value: outputs[name_of(value)] for value in self._tail.graph.inputs}
        return compute(self._tail, [*self._gradients.live, *self._tail.graph.outputs], known)

    def _results(self, tensors: Mapping[ir.Value, Array]) -> Sample:
        assert self._tail is not None
        return {role_of(name_of(value)): tensors[value] for value in self._tail.graph.outputs}

    def _scores(self, tensors: Mapping[ir.Value, Array]) -> Array:
        return np.asarray(as_rows("scores", self._results(tensors)["scores"]).max(-1, initial=0))

    def _through_tail(self, outputs: Sample) -> Sample:
        """Every score counts, and a box only where its score does."""
        if self._tail is None:
            return {}
        tensors, seeds = self._run_tail(outputs), {}
        boxes = as_rows("boxes", self._results(tensors)["boxes"])
        sizes = np.maximum(np.abs(boxes[:, 2:] - boxes[:, :2]).mean(-1), 1)
        live = (self._scores(tensors) >= self._least).astype(np.float32)
        for value in self._tail.graph.outputs:
            role, array = role_of(name_of(value)), tensors[value]
            seed = self._normal(array) / np.float32(np.sqrt(self._detections))
            if role in ("boxes", "keypoints"):
                width = array.size // max(len(live), 1)
                seed *= np.repeat(live / (_BOX_UNIT * sizes * np.sqrt(width)), width).reshape(
                    array.shape
                )
            elif role == "coefficients":
                seed *= np.repeat(live, array.size // max(len(live), 1)).reshape(array.shape)
                seed /= np.float32(np.sqrt(array.size / max(len(live), 1)) * (rms(array) or 1))
            elif role != "scores":
                seed /= np.float32(np.sqrt(array.size) * (rms(array) or 1))
            if array.dtype.kind == "f":
                seeds[value] = seed
        pulled = self._gradients.backwards(tensors, seeds)
        return {name_of(value): seed for value, seed in pulled if value.is_graph_input()}


def _weights_of(arrays: Sequence[Array]) -> Array | None:
    """For each place, one over the spread of the values that share its range."""
    alike = [array for array in arrays if array.shape == arrays[0].shape][:_SAMPLES_FOR_UNITS]
    if arrays[0].dtype.kind != "f" or not arrays[0].size:
        return None
    stacked = np.nan_to_num(np.stack(alike), posinf=0, neginf=0)
    weights = np.zeros(stacked.shape, np.float32)
    for group in groups_of(stacked):
        weights[group.members] = 1 / group.spread if group.spread else 0
    return np.asarray(weights.mean(0)) if weights.any() else None
