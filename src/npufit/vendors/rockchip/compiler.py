"""One compilation: the `.rknn` file, the simulator's outputs, and what the log says."""

import json
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npufit.analysis.ranges import Ranges
from npufit.backends.boundary import calibration_feeds
from npufit.backends.compiler import Answers, Compiler
from npufit.backends.protocol import Compilation, Int8Plan, refusal
from npufit.backends.worker import WorkerDied, WorkerError
from npufit.codes import NOT_RAW
from npufit.files import sha256
from npufit.graph.declined import Declined
from npufit.graph.given_ranges import given_ranges, layer_edges
from npufit.graph.io import save_model
from npufit.graph.queries import given, is_constant, name_of, sole_consumer, static_shape
from npufit.results import Actor
from npufit.runtime.manifest import SIMULATOR_FOLDER, Part, Settings
from npufit.tensors.raw import Quantization
from npufit.tensors.spec import Array
from npufit.transforms.quantization.calibration import ends_of
from npufit.vendors.rockchip.findings import LogReader
from npufit.vendors.rockchip.hybrid import Hybrid
from npufit.vendors.rockchip.layouts import PICTURE_CHANNELS, with_layouts
from npufit.vendors.rockchip.raw import raw_part, scales_in
from npufit.vendors.rockchip.simulator import SIMULATOR_MODEL
from npufit.vendors.rockchip.toolkit import DATASET, Toolkit

_SCALES = "scales.json"
_SWALLOWED = ("Add", "BatchNormalization", "Clip", "Flatten", "Mul", "Relu", "Reshape", "Transpose")


class RknnCompiler(Compiler[Toolkit]):
    toolchain, engine, file = "rknn-toolkit2", "rknn", "model.rknn"

    def write_sources(self) -> object:
        self._source = self.request.folder / SIMULATOR_MODEL
        self._source.parent.mkdir()
        files = save_model(self.model, self._source)
        if self.calibrates:
            feeds: Iterable[Sequence[Array]] = calibration_feeds(self.part, self.request)
            own = given_ranges(self.model.graph)
            ranges = self._with_ends(own, feeds := [*feeds]) if own else {}
            files += _write_dataset(self.request.folder, feeds)
            hybrid = Hybrid(
                tensors=_kept_tensors(self.model.graph, self.request.plan), ranges=ranges
            )
            files.append(hybrid.write(self._source))
        self._hashes = [*map(sha256, files)]
        return self._hashes

    def _with_ends(
        self, ranges: Ranges, feeds: Sequence[Sequence[Array]]
    ) -> dict[str, list[float]]:
        camera, frames = self.settings.compiled_camera, self.settings.frame_places(self.part)
        names, samples = [*map(name_of, self.model.graph.inputs)], []
        for feed in feeds:
            samples.append(sample := dict(zip(names, feed, strict=True)))
            for name in (names[place] for place in frames):
                assert camera is not None
                mean, std = (
                    np.reshape(camera.in_compiled_order(n), (-1, 1, 1))
                    for n in (camera.mean, camera.std)
                )
                sample[name] = ((sample[name] - mean) / std).astype(np.float32)
        seen = ends_of(self.model, [*ranges], samples)
        return {name: [*seen[name].seen, *ends] for name, ends in ranges.items()}

    def start_worker(self) -> Toolkit:
        return Toolkit(self.python, self.settings, self.part, self.request.trial_seconds)

    def build(self, worker: Toolkit) -> None:
        worker.build(self._source)
        if self.settings.raw_outputs and self.calibrates:
            with closing(self.start_worker()) as second:
                second.write_scales(self._source, self.results / _SCALES)
        worker.call("export", file=str(self.results / self.file))

    def read_times(self, worker: Toolkit) -> Compilation:
        return self._from_log(self.part, worker.log(), {})

    def _from_log(self, part: Part, log: str, scales: dict[str, Quantization]) -> Compilation:
        reader = LogReader(self.model.graph, log, self.conditions)
        built = Compilation([*reader.of_build()], part, (), reader.counts(), scales)
        return replace(built, compiled_layers=reader.compiled_layers())

    def start_simulator(self, worker: Toolkit) -> None:
        worker.call("start_simulator")

    def read_failure(
        self, worker: Toolkit, error: WorkerError | WorkerDied, actor: Actor
    ) -> Compilation:
        died = isinstance(error, WorkerDied)
        reader = LogReader(self.model.graph, worker.log(), self.conditions, died=died)
        workaround = _without(reader.failed_rule, self.settings)
        return Compilation([reader.of_failure(error, actor)], workaround=workaround)

    def read_results(self, answers: Answers, log: str) -> Compilation:
        part, binary, scales = self.part, self.results / self.file, dict[str, Quantization]()
        if (kept := len(answers[0])) != len(part.outputs):
            message = (
                f"the compiler keeps {kept} of the {len(part.outputs)} outputs ({self.conditions})"
            )
            return refusal(message, "export the model without outputs that repeat another")
        if self.settings.raw_outputs:
            if self.calibrates:
                table = json.loads((self.results / _SCALES).read_bytes())
            else:  # then the file itself has the scales
                table = scales_in(with_layouts(part, binary, log, (), answers))
            try:
                part, scales = raw_part(part, table, answers)
            except Declined as declined:
                fix = "leave out --raw-outputs"
                return refusal(f"{declined} ({self.conditions})", fix, NOT_RAW)
        if not self.is_trial:
            part = with_layouts(part, binary, log, self.settings.frame_places(part), answers)
        recording = self.recording(answers, "simulator", self._hashes)
        return replace(self._from_log(part, log, scales), recordings=[recording])


def _without(rule: str | None, settings: Settings) -> dict[str, object]:
    disabled = settings.vendor_options.get("disable_rules") or []
    disabled = [disabled] if isinstance(disabled, str) else disabled
    return {"disable_rules": [*disabled, rule]} if rule and rule not in disabled else {}


def _write_dataset(bundle: Path, feeds: Iterable[Sequence[Array]]) -> list[Path]:
    """The simulator is rebuilt for each run, so the calibration samples stay in the bundle."""
    folder = bundle / SIMULATOR_FOLDER
    files, lines = [], []
    for index, feed in enumerate(feeds):
        names = [f"calibration-{index}-{place}.npy" for place in range(len(feed))]
        for name, array in zip(names, feed, strict=True):
            np.save(folder / name, array)
            files.append(folder / name)
        lines.append(" ".join(names) + "\n")
    (folder / DATASET).write_text("".join(lines), encoding="utf-8")
    return files


def _kept_tensors(graph: ir.Graph, plan: Int8Plan) -> list[str]:
    kept = [node for node in graph if node.name in (*plan.sensitive, *plan.mixing)]
    tensors = [value for node in kept for value in given(node.outputs)]
    for value in tensors:
        # A layer that swallows the nodes after it makes the last one's tensor.
        after = sole_consumer(value)
        if (
            after
            and after.op_type in _SWALLOWED
            and sum(not is_constant(operand) for operand in after.inputs) == 1
        ):
            tensors.append(after.outputs[0])
    edges = layer_edges(graph)
    for value in (own for own in graph.inputs if own in edges and not edges[own].rounded):
        shape = static_shape(value) or ()
        # A picture has 8 bits, and the NPU reads those as they are.
        tensors += [value] * (len(shape) != 4 or shape[1] not in PICTURE_CHANNELS)
    return sorted({*map(name_of, tensors)})
