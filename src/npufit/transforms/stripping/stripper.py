"""Moving a model's Quantize and Dequantize nodes over its edges, as far as they go."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from npufit import codes
from npufit.errors import NpufitError
from npufit.graph.edit import Editor
from npufit.graph.io import save_model
from npufit.graph.lineage import origins
from npufit.graph.queries import LAYERS_WITH_WEIGHTS, is_float, name_of, spec_of, static_shape
from npufit.graph.session import Runner
from npufit.graph.simplifying.simplify import simplify
from npufit.results import Finding
from npufit.tensors.raw import Quantization
from npufit.tensors.spec import Array, Sample
from npufit.transforms.stripping import edges
from npufit.transforms.stripping.carry import Run, carry, needed_tensors
from npufit.transforms.stripping.retype import retype_inputs, retype_outputs

Scales = dict[str, Quantization]


class Stripper:
    def __init__(self, model: ir.Model, sample: Sample, scratch: Path) -> None:
        self._model, self._sample, self._scratch = model, sample, scratch
        self.findings: list[Finding] = []
        self.notices: list[str] = []

    def strip(self) -> tuple[Scales, Scales]:
        graph = self._model.graph
        ends = [value for value in graph.outputs if value.producer()]
        paths = [
            *self._paths(graph.inputs, edges.input_path),
            *self._paths(ends, edges.output_path),
        ]
        runs = self._runs([value for path in paths for value in needed_tensors(path)])
        scales, moved = {}, []
        for path in paths:
            try:
                for edge, pairs in carry(self._model, path, runs).items():
                    spec = replace(spec_of(edge), dtype=path.dtype.numpy().name)
                    scales[edge] = Quantization.of(pairs.real, pairs.imag.astype(int), spec)
                moved.append(path)
            except edges.Blocked as blocked:
                self._report(path.edges[0], blocked)
        raw_inputs, raw_outputs = (
            {name_of(value): scales[value] for value in side if value in scales}
            for side in (graph.inputs, graph.outputs)
        )
        editor, inward = Editor(self._model), [p for p in moved if p.edges[0].is_graph_input()]
        retype_outputs(editor, [path for path in moved if path not in inward])
        for path in inward:
            retype_inputs(editor, path)
        simplify(self._model)
        return raw_inputs, raw_outputs

    def _paths(
        self, values: Sequence[ir.Value], find: Callable[[ir.Value], edges.Path]
    ) -> Iterator[edges.Path]:
        done: set[ir.Value] = set()
        for value in values:
            if value not in done and is_float(value):
                try:
                    if (path := find(value)).ends:
                        done.update(path.edges)
                        yield path
                except edges.Blocked as blocked:
                    self._report(value, blocked)

    def _report(self, edge: ir.Value, blocked: edges.Blocked) -> None:
        node, side = blocked.node, "input" if edge.is_graph_input() else "output"
        stays = f"{side} {edge.name!r} stays in floats"
        if side == "input" and node.op_type in LAYERS_WITH_WEIGHTS:  # it is quantized from later on
            self.notices.append(f"{stays}, as {origins(node)[0]} ({node.op_type}) takes it so")
            return
        fix = "quantize this node too"
        if side == "output":
            fix += ", or end the model before it with --outputs"
        message = f"{blocked}, so {stays}"
        self.findings.append(
            Finding(codes.BLOCKS_STRIP, "cpu", origins(node), message, fix, node.op_type)
        )

    def _runs(self, tensors: list[ir.Value]) -> list[Run]:
        """On the sample, and where sizes are symbolic, on one twice as large along them."""
        graph, samples = self._model.graph, [self._sample]
        if any(static_shape(value) is None for value in graph.inputs):
            samples += _doubled(graph, self._sample)
        self._scratch.mkdir()
        file = save_model(self._model, self._scratch / "model.onnx")[-1]
        inner = [name_of(value) for value in tensors if not value.is_graph_input()]
        runner, runs = Runner(file, inner or [name_of(graph.outputs[0])]), list[Run]()
        for sample in samples:
            try:
                arrays = sample | runner.run(sample)
            except NpufitError:  # the size is symbolic in name only
                continue
            runs.append({value: arrays[name_of(value)] for value in tensors})
        return runs


def _doubled(graph: ir.Graph, sample: Sample) -> list[Sample]:
    """One with all symbolic sizes doubled, and one with the batch alone."""

    def grown(value: ir.Value, axes: int | None) -> Array:
        array = sample[name_of(value)]
        sizes = list(value.shape or ())[:axes]
        for axis in (axis for axis, size in enumerate(sizes) if not isinstance(size, int)):
            array = array.repeat(2, axis)
        return array

    return [{name_of(value): grown(value, axes) for value in graph.inputs} for axes in (None, 1)]
