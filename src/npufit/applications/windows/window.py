"""One region as a static model, proved equal to it at several lengths."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from npufit.applications.windows.columns import lines_as_columns, longest_row
from npufit.applications.windows.ends import mask_ends
from npufit.applications.windows.regions import Region
from npufit.applications.windows.runs import Runs
from npufit.applications.windows.tracks import Tracks
from npufit.errors import NpufitError, summary
from npufit.graph.declined import Declined, need, need_shape
from npufit.graph.edit import Editor
from npufit.graph.io import plain_session
from npufit.graph.opsets.convert import WORKING_OPSET, convert
from npufit.graph.queries import MEASURING, constant, given, name_of, reads, specs_of, static_shape
from npufit.graph.section import extract
from npufit.graph.simplifying.simplify import drop_unused, simplify
from npufit.graph.work import count_operations
from npufit.runtime.windows import Windows
from npufit.tensors.spec import Sample

# Of an output's peak. The two forms add up the same products, at most in another order.
_TOLERANCES = {"float16": 1e-2}
_TOLERANCE = 2e-4
# A window with fewer operations is proved at more lengths.
_CHEAP, _MORE_LENGTHS = 1e9, 8
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def runner(model: ir.Model) -> Callable[[Sample], Sample]:
    """Takes any tensors that include the model's inputs."""
    inputs, outputs = ([*map(name_of, side)] for side in (model.graph.inputs, model.graph.outputs))
    try:
        session = plain_session(model)
    except Exception as error:  # onnxruntime's errors share no base class
        raise Declined(f"onnxruntime cannot load a part of it ({summary(error)})") from error

    def run(tensors: Sample) -> Sample:
        try:
            arrays = session.run(outputs, {name: tensors[name] for name in inputs})
        except Exception as error:
            raise NpufitError(summary(error)) from error
        return dict(zip(outputs, arrays, strict=True))

    return run


@dataclass(frozen=True)
class Window:
    model: ir.Model
    cuts: Windows
    # The region as it was, for any length. Of its inputs, `measured` give only their shapes.
    _whole: ir.Model
    _measured: Sequence[ir.Value]
    _tracks: Tracks

    def samples(self, tensors: Sample) -> Iterator[Sample]:
        return self.cuts.cut(tensors, specs_of(self.model.graph.inputs))

    def stretched(self, tensors: Sample, length: int) -> Sample:
        """The region's inputs, repeated or cropped to about this length."""
        lengths, tensors = self._tracks.near(length), dict(tensors)
        for strip in self.cuts.inputs:
            places = np.arange(lengths[strip.name])
            tensors[strip.name] = tensors[strip.name].take(places, strip.axis, mode="wrap")
        for value in self._measured:
            shape = np.maximum(self._tracks.shape_at(value, lengths), 0).astype(int)
            tensors[name_of(value)] = np.zeros(shape, (value.dtype or ir.DataType.FLOAT).numpy())
        return tensors

    def prove(self, tensors: Sample) -> None:
        """Raises Declined. `tensors` are real inputs of the region."""
        base = self._tracks.strip(self._tracks.base)
        seen = tensors[base.name].shape[base.axis]
        past_a_seam = base.size + 1 + (seen - base.size - 1) % base.hop
        lengths = {2, base.size // 5, base.size // 5 + 1, past_a_seam}
        if count_operations(self.model.graph) < _CHEAP:
            starts = (1, base.size - _MORE_LENGTHS // 2, base.size + base.hop)
            lengths.update(start + more for start in starts for more in range(_MORE_LENGTHS))
        original, window = runner(self._whole), runner(self.model)
        for length in sorted(size for size in lengths if size > 0):
            stretched = self.stretched(tensors, length)
            first = self.cuts.inputs[0]
            if stretched[first.name].shape[first.axis] < self.cuts.shortest:
                continue
            try:
                wanted = original(stretched)
            except NpufitError as error:  # the original need not take every length
                need(length != past_a_seam, f"it does not run at a length of {length} ({error})")
                continue
            got = self.cuts.run(stretched, specs_of(self.model.graph.inputs), window)
            for name, array in wanted.items():
                peak = np.abs(array[np.isfinite(array)]).max(initial=0)
                limit = _TOLERANCES.get(array.dtype.name, _TOLERANCE) * peak
                need(
                    array.shape == got[name].shape
                    and np.allclose(got[name], array, rtol=0, atol=limit, equal_nan=True),
                    f"at a length of {length}, its windows give other values for {name!r}",
                )


def make_window(
    model: ir.Model, region: Region, outputs: Sequence[ir.Value], runs: Runs, widest: int | None
) -> Window:
    """Raises Declined. Lines longer than `widest` become columns."""
    tracks = Tracks(region, outputs, runs)
    read = dict.fromkeys(value for local in region.values() for value in local.inputs)
    inputs = [value for value in read if value.producer() not in region]
    measured = _only_measured(region, inputs, runs)
    whole = extract(model, [*inputs, *measured], outputs)
    window = whole.clone()
    graph = window.graph
    for value in (*whole.graph.inputs, *whole.graph.outputs, *graph.outputs):
        value.shape = None
    for copy, value in zip(graph.inputs, [*inputs, *measured], strict=True):
        copy.shape = ir.Shape(tracks.shape_at(value, tracks.window))
    simplify(window)
    for value in graph.inputs[len(inputs) :]:
        need(not value.uses(), f"it needs the values of {value.name!r}")
        graph.inputs.remove(value)
    results = tuple(map(tracks.strip, outputs))
    for value, strip in zip(graph.outputs, results, strict=True):
        need(static_shape(value) == strip.shape, f"{value.name!r} changes its size irregularly")
    masks = mask_ends(window, region, tracks)
    cuts = Windows(tuple(map(tracks.strip, tracks.inputs)), masks, results, tracks.shortest())
    window, obstacles = convert(window, WORKING_OPSET)
    _drop_idle_nodes(window)
    if widest and not obstacles and longest_row(window.graph) > widest:
        lines_as_columns(window, [cut.name for cut in (*cuts.inputs, *masks)])
    drop_unused(window)
    return Window(window, cuts, whole, measured, tracks)


def _only_measured(region: Region, inputs: Sequence[ir.Value], runs: Runs) -> list[ir.Value]:
    """The tensors outside the region whose shapes it reads."""
    pending = [value for node in region for value in reads(node)]
    needed = {*inputs, *(value for node in region for value in node.outputs)}
    measured: list[ir.Value] = []
    while pending:
        value = pending.pop()
        if value not in needed and value in runs.live and (node := value.producer()):
            needed.update(node.outputs)
            (measured if node.op_type in MEASURING else pending).extend(reads(node))
    return [value for value in dict.fromkeys(measured) if value not in needed]


def _drop_idle_nodes(model: ir.Model) -> None:
    """What only served open sizes: sums with zeros that were as long as the data, and the like."""
    editor = Editor(model)
    for node in list(model.graph):
        operands = given(node.inputs)
        if node.graph is None or node.outputs[0].is_graph_output():
            continue
        kept = []
        if node.op_type in ("Expand", "Reshape"):
            kept = operands[:1]
        elif node.op_type == "Slice":
            steps = constant(operands[4]) if operands[4:] else np.ones(1)
            kept = operands[:1] if steps is not None and (steps == 1).all() else []
        elif node.op_type in _NEUTRAL:
            orders = [operands, operands[::-1]][: 1 + (node.op_type in ("Add", "Mul"))]
            fixed = [(value, constant(other)) for value, other in orders]
            kept = [v for v, a in fixed if a is not None and (a == _NEUTRAL[node.op_type]).all()]
        if kept and need_shape(kept[0]) == need_shape(node.outputs[0]):
            editor.draft(node).commit(kept[:1])
