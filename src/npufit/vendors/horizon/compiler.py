"""One compilation: the `.bin`, the quantized model's outputs, and what the log says."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npufit import progress
from npufit.backends import cache
from npufit.backends.boundary import NOTHING_TO_COMPILE, fit_boundary, narrow_inputs
from npufit.backends.protocol import Compilation, Request
from npufit.backends.sdk import Environment
from npufit.backends.worker import JobDied, JobError
from npufit.errors import NpufitError
from npufit.graph.io import save_model
from npufit.graph.queries import name_of
from npufit.results import Finding
from npufit.runtime.executor import part_inputs
from npufit.runtime.manifest import SIMULATOR_FOLDER, Part
from npufit.runtime.program import Layout
from npufit.runtime.typed import from_json
from npufit.tensors.archive import read_npz, write_npz
from npufit.tensors.raw import Quantization, shrink
from npufit.tensors.spec import Array
from npufit.vendors.horizon import config
from npufit.vendors.horizon.contents import Contents, read_contents
from npufit.vendors.horizon.layouts import read_layouts
from npufit.vendors.horizon.log import NOTHING_ON_BPU, LogReader
from npufit.vendors.horizon.mapper import JOB_SCRIPT, Mapper
from npufit.vendors.horizon.precision import node_settings
from npufit.vendors.horizon.prepare import (
    add_an_axis,
    add_anchor,
    slice_in_place_of_gather,
    tag_names,
    tensor_names,
)
from npufit.vendors.horizon.raw import Blocked, end_in_integers
from npufit.vendors.horizon.simulator import QUANTIZED_MODEL, TENSOR_NAMES

_BINARY, _QUANTIZED, _SCALES, _LOG = "model.bin", "quantized.onnx", "scales.npz", "log.txt"
_LAYOUTS = "layouts.json"


def compile_model(environment: Environment, request: Request) -> Compilation:
    built = _Build(environment, request).run()
    if request.trial_seconds and any(NOTHING_ON_BPU in each.message for each in built.findings):
        # A probe wants to know whether the CPU has the operator.
        model, folder = request.model.clone(), request.folder / "anchored"
        samples = [request.samples[0] | add_anchor(model)]
        folder.mkdir()
        anchored = replace(
            request, model=model, samples=samples, calibration=samples, folder=folder
        )
        return _Build(environment, anchored).run()
    return built


def _contents(mapper: Mapper, binary: Path) -> Contents:
    mapper.unpack(binary)
    try:
        return read_contents(mapper.folder)
    except ValueError as error:
        raise JobError(f"the .bin file is not usable, as {error}", "ValueError") from error


class _Build:
    def __init__(
        self,
        environment: Environment,
        request: Request,
        nhwc: Sequence[str] = (),
        five_axes: Sequence[str] = (),
    ) -> None:
        self._environment, self._request = environment, request
        self._nhwc, self._five_axes = nhwc, five_axes
        self._basis = f"hb_mapper {environment.version}, {request.settings.precision}"
        self._nodes: list[ir.Node] = []

    def run(self) -> Compilation:
        request, folder = self._request, self._request.folder
        boundary = fit_boundary(request.model)
        if not boundary.model.graph.outputs:
            return NOTHING_TO_COMPILE
        narrow_inputs(boundary.model)
        slice_in_place_of_gather(boundary.model)
        add_an_axis(boundary.model, self._five_axes)
        part = boundary.part(_BINARY, "horizon", request)
        self._write_sources(boundary.model, part)
        feeds = [part_inputs(part, sample) for sample in request.samples]
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        key = cache.key_of([*files, JOB_SCRIPT], feeds, self._basis, request.settings)
        cached = request.trial_seconds is None
        with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
            results = Path(scratch)
            if not (cached and cache.fetch(key, results)):
                if failures := self._run_toolchain(part, feeds, results):
                    return Compilation(failures)
                if cached:
                    cache.store(key, results)
            reader = self._reader((results / _LOG).read_text(encoding="utf-8"))
            if reader.transposed and not request.trial_seconds:
                return self._keep_layouts(reader)
            arrays = [list(read_npz(results / f"{i}.npz").values()) for i in range(len(feeds))]
            scales = read_npz(results / _SCALES) if request.settings.raw_outputs else {}
            listed = json.loads((results / _LAYOUTS).read_bytes()) if cached else [{}, {}]
            shutil.move(results / _BINARY, folder / _BINARY)
            shutil.move(results / _QUANTIZED, folder / QUANTIZED_MODEL)
        outputs = tuple(
            replace(spec, dtype=array.dtype.name) if spec.name in scales else spec
            for spec, array in zip(part.outputs, arrays[0], strict=True)
        )
        part = replace(part, outputs=outputs)
        raw = {
            spec.name: Quantization.of(scales[spec.name], np.array(0), spec)
            for spec in outputs
            if spec.name in scales
        }
        taken, given = ({n: e and from_json(e, Layout) for n, e in side.items()} for side in listed)
        for name in raw:
            if layout := given.get(name):
                own = shrink(scales[name].reshape(layout.shape))
                given[name] = replace(layout, scale=own.tolist(), zero_point=0)
        part = replace(part, input_layouts=taken, output_layouts=given)
        simulated = boundary.results(part, request.samples, arrays)
        return Compilation(list(reader.of_build()), part, simulated, reader.counts(), raw)

    def _keep_layouts(self, reader: LogReader) -> Compilation:
        """On x3 the compiler transposes an input that the BPU reads as NHWC, unless it is declared
        so. If other nodes read it too, either declaration gives some of them the wrong layout.
        """
        if self._five_axes:
            return Compilation([reader.of_transposed()])
        five_axes = reader.transposed if self._nhwc else []
        nhwc = [name for name in self._nhwc or reader.transposed if name not in five_axes]
        # The calibration files are written, and its samples may be an iterator that has ended.
        request = replace(self._request, calibration=())
        return _Build(self._environment, request, nhwc, five_axes).run()

    def _reader(self, log: str) -> LogReader:
        return LogReader(self._nodes, log, self._basis)

    def _write_sources(self, model: ir.Model, part: Part) -> None:
        request = self._request
        by_name = {name_of(node): node for node in model.graph}
        untagged = model.clone()
        self._nodes = tag_names(model)

        def tagged(names: Sequence[str]) -> list[str]:
            return [name_of(by_name[name]) for name in names if name in by_name]

        nodes = node_settings(
            request.settings.chip,
            bpu=tagged(request.requested),
            sensitive=tagged(request.plan.sensitive),
            mixing=tagged(request.plan.mixing),
        )
        (request.folder / SIMULATOR_FOLDER).mkdir(exist_ok=True)
        save_model(model, request.folder / config.MODEL)
        names = json.dumps(tensor_names(untagged, model))
        (request.folder / TENSOR_NAMES).write_text(names, encoding="utf-8")
        inputs = [name_of(value) for value in model.graph.inputs]
        config.write_config(part, request, inputs, nodes, self._nhwc)

    def _run_toolchain(
        self, part: Part, feeds: Sequence[Sequence[Array]], results: Path
    ) -> list[Finding]:
        """Fills `results`. Returns the findings of a failure."""
        request, python = self._request, self._environment.python
        progress.step(f"compiling for {request.settings.chip} ({self._basis})")
        with closing(Mapper(python, request.settings, part, request.trial_seconds)) as mapper:
            shutil.copy(request.folder / config.CONFIG, mapper.folder)
            (mapper.folder / SIMULATOR_FOLDER).symlink_to(
                (request.folder / SIMULATOR_FOLDER).absolute()
            )
            actor = "compiler"
            try:
                mapper.command(
                    "hb_mapper", "makertbin", "--model-type", "onnx", "-c", config.CONFIG
                )
                made = mapper.folder / config.OUTPUT_FOLDER
                shutil.move(made / f"{config.PREFIX}.bin", results / _BINARY)
                shutil.move(made / f"{config.PREFIX}_quantized_model.onnx", results / _QUANTIZED)
                actor = "simulator"
                if request.settings.raw_outputs:
                    self._remove_dequantize(mapper, part, feeds[0], results)
                if not request.trial_seconds:
                    layouts = read_layouts(mapper, _contents(mapper, results / _BINARY), part)
                    (results / _LAYOUTS).write_text(json.dumps(layouts, default=vars))
                mapper.open(results / _QUANTIZED)
                for index, feed in enumerate(feeds):
                    progress.step(f"simulating sample {index + 1} of {len(feeds)}")
                    outputs = dict(enumerate(mapper.simulate(feed)))
                    write_npz(results / f"{index}.npz", {str(i): a for i, a in outputs.items()})
            except Blocked as blocked:
                return [self._reader(mapper.log()).not_raw(blocked.name, str(blocked))]
            except (JobError, JobDied) as failure:
                return self._failure(mapper, failure, actor)
            (results / _LOG).write_text(mapper.log(), encoding="utf-8")
        return []

    def _failure(self, mapper: Mapper, failure: JobError | JobDied, actor: str) -> list[Finding]:
        reader, settings = self._reader(mapper.log()), self._request.settings
        if settings.vendor_options and "yaml file parse failed" in mapper.log():
            reason = reader.reason(failure)
            raise NpufitError(
                f"hb_mapper rejects its settings ({reason}). Correct --vendor-option."
            )
        finding = reader.of_failure(failure, actor)
        if not reader.has_table and not self._request.trial_seconds:
            # The checker needs no calibration, so it can often still say where the nodes would go.
            with suppress(JobError, JobDied):
                model = ("--model-type", "onnx", "--model", config.MODEL)
                mapper.command("hb_mapper", "checker", *model, "--march", settings.chip)
            reader = self._reader(mapper.log())
        return [finding, *(reader.of_build() if reader.has_table else ())]

    def _remove_dequantize(
        self, mapper: Mapper, part: Part, feed: Sequence[Array], results: Path
    ) -> None:
        mapper.open(results / _QUANTIZED)
        reals = mapper.simulate(feed)
        quantized = ir.load(results / _QUANTIZED)
        endings = end_in_integers(quantized)
        ir.save(quantized, results / _QUANTIZED)
        names = list(dict.fromkeys(name for each in endings if each for name in each.nodes))
        binary = str(results / _BINARY)
        # By name: by type it would also take nodes at the inputs, and change their layout.
        removals = [word for name in names for word in ("-r", name)]
        mapper.command("hb_model_modifier", binary, "-o", binary, *removals)
        removed = self._reader(mapper.log()).removed
        for name in [name for name in names if name not in removed]:
            raise Blocked(name, "hb_model_modifier does not remove the Dequantize here")
        mapper.open(results / _QUANTIZED)
        scales = {}
        for spec, ending, raw, real in zip(
            part.outputs, endings, mapper.simulate(feed), reals, strict=True
        ):
            if ending is not None:
                if not np.allclose(raw * ending.scales, real, rtol=1e-5, atol=0):
                    raise Blocked(ending.nodes[-1], "its scales do not give back the floats")
                scales[spec.name] = ending.scales.reshape(spec.static_shape or ())
        write_npz(results / _SCALES, scales)
