"""Whether a symbolic first axis is a batch, or else time or a count."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npufit.analysis.random_samples import seeded_samples
from npufit.errors import NpufitError
from npufit.graph.queries import is_random, name_of
from npufit.graph.session import Runner
from npufit.tensors.spec import Array, Sample

_BATCH = re.compile(r"batch|^bs?$", re.IGNORECASE)
_TIME_OR_COUNT = re.compile(r"seq|time|len|frames|steps|tokens|^t$", re.IGNORECASE)
# Their results are one list for the whole batch.
_LISTS = ("NonMaxSuppression", "NonZero")


def not_batches(graph: ir.Graph, file: Path | None, constants: Sample) -> list[str]:
    """The inputs whose symbolic first axis is no batch. `file` is the graph's, if it can run.

    The rows of a batch do not affect one another, so where the name does not tell, a run does.
    """
    by_symbol = defaultdict(list)
    for value in graph.inputs:
        if value.shape and not isinstance(size := value.shape[0], int):
            by_symbol[size.value or ""].append(name_of(value))
    found = []
    for symbol, names in by_symbol.items():
        if not _BATCH.search(symbol) and (
            _TIME_OR_COUNT.search(symbol) or (file and _rows_mix(graph, file, names, constants))
        ):
            found += names
    return found


def lengths_first(graph: ir.Graph) -> list[str]:
    """The inputs whose symbolic first axis is another's later axis, or is all that they have."""
    shapes = {name_of(value): list(value.shape) for value in graph.inputs if value.shape}
    later = {size for shape in shapes.values() for size in shape[1:]}
    leading = {shape[0] for shape in shapes.values() if shape[1:]}
    return [
        name
        for name, (first, *_) in shapes.items()
        if not isinstance(first, int) and not _BATCH.search(first.value or "")
        if (first.value and first in later) or first not in leading
    ]


def _rows_mix(graph: ir.Graph, file: Path, names: list[str], constants: Sample) -> bool:
    if any(node.op_type in _LISTS or is_random(node) for node in graph):
        return False
    try:
        first, other = seeded_samples(graph, 2)
        second = first | {name: other[name] for name in names}
        both = first | {name: np.concatenate([first[name], second[name]]) for name in names}
        runner = Runner(file, [*map(name_of, graph.outputs)])
        runs = [runner.run(sample | constants) for sample in (first, second, both)]
    except NpufitError:  # it takes one row only, or a later step says what is wrong with it
        return False
    return not all(_side_by_side(*(run[name] for run in runs)) for name in runs[0])


def _side_by_side(first: Array, second: Array, both: Array) -> bool:
    if first.shape != second.shape or first.dtype.kind not in "biuf":
        return True
    if both.shape == first.shape and np.array_equal(first, second):
        return True  # it does not follow from these inputs
    forms = [np.concatenate([first, second], axis) for axis in range(first.ndim)]
    # A Squeeze takes a batch of one away.
    forms += [np.stack([first, second], axis) for axis in range(first.ndim + 1)]
    finite = np.nan_to_num(both.astype(float), posinf=0, neginf=0)
    near = 1e-2 * float(np.abs(finite).max(initial=0))
    return not both.size or any(
        np.isclose(form, both, 0, near, equal_nan=True).mean() > 0.99
        for form in forms
        if form.shape == both.shape
    )
