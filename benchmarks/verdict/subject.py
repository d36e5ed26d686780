"""A model under test, with its data and its task's metric."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

# By input or output name, with the samples stacked on an extra first axis.
Samples = dict[str, np.ndarray]

CALIBRATION = 32
VERIFICATION = 16


@dataclass
class Subject:
    task: str
    metric: str
    model: onnx.ModelProto
    calibration: Samples
    verification: Samples
    evaluation: Samples
    # From the outputs on the evaluation set to points, 0 to 100.
    score: Callable[[Samples], float]


def draw(sample, rng, count):
    """Returns the stacked inputs and the list of truths of `count` calls of `sample(rng)`."""
    inputs, truths = zip(*(sample(rng) for _ in range(count)), strict=True)
    return np.stack(inputs).astype(np.float32), list(truths)


def from_generator(task, metric, model, sample, rng, count):
    """Makes the subject for a model with one input. `metric` is a function of metrics.py."""
    name = model.graph.input[0].name
    sets = [draw(sample, rng, size) for size in (CALIBRATION, VERIFICATION, count)]
    feeds = [{name: inputs[:, None]} for inputs, _ in sets]
    truths = sets[-1][1]

    def score(outputs):
        return metric(*(value[:, 0] for value in outputs.values()), truths)

    return Subject(task, metric.title, model, *feeds, score)
