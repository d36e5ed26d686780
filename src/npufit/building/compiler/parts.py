"""A placed model, compiled as parts that run in order."""

import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from npufit import progress
from npufit.backends.protocol import Compilation, Recording, Request, get_backend
from npufit.building.compiler.camera_input import for_camera, from_frames
from npufit.codes import NOT_RAW
from npufit.graph.lineage import origins
from npufit.graph.opsets.convert import convert
from npufit.graph.queries import given, is_float, name_of, opset_of
from npufit.graph.section import edges_of, extract, live_nodes
from npufit.graph.session import running
from npufit.job.target import Target
from npufit.kinds import Engine
from npufit.results import Finding, Layers, Placed
from npufit.runtime.manifest import Part
from npufit.tensors.raw import Quantization
from npufit.tensors.spec import Array, Sample
from npufit.timings import CompiledLayer
from npufit.transforms.placement.constraints import CPU, NPU
from npufit.transforms.placement.schedule import schedule


def split(model: ir.Model, target: Target) -> list[tuple[str, list[ir.Node], ir.Model]]:
    """Each part's device, nodes and model."""
    graph, nodes = model.graph, live_nodes(model.graph)
    devices = {node: target.device_of(node) for node in nodes}
    made = {*graph.inputs, *(value for node in nodes for value in node.outputs)}
    parts, scheduled = [], schedule(nodes, devices)
    for own in scheduled:
        inputs, outputs = edges_of(graph, own)
        if own is scheduled[-1]:
            outputs += [output for output in graph.outputs if output not in made]
        part, device = extract(model, inputs, outputs), devices[own[0]]
        newest = target.opset or target.profile.opset
        if device == target.default_device and newest and opset_of(part) > newest:
            part = convert(part, newest)[0]  # what kept the whole from going there is elsewhere
        parts.append((device, own, part))
    return parts


def compile_parts(target: Target, request: Request, *, compiler: bool = True) -> Compilation:
    """Without the `compiler`, each part is its ONNX."""
    pieces, tensors = split(request.model, target), [dict(sample) for sample in request.samples]
    parts, placed, counts = list[Part](), list[Placed](), list[Layers]()
    findings, recordings = list[Finding](), list[Recording]()
    raw, compiled, notices = dict[str, Quantization](), list[CompiledLayer](), list[str]()
    graph = request.model.graph
    read_by_tail = (v for node in graph if node.name in target.tail for v in given(node.inputs))
    ends = {*map(name_of, (*graph.outputs, *read_by_tail))}
    for number, (device, nodes, model) in enumerate(pieces):
        progress.step(f"part {number + 1} of {len(pieces)}, for {device}")
        names = [*map(name_of, model.graph.inputs)]
        own = replace(
            request,
            model=model,
            samples=[{name: _real(sample, name, raw) for name in names} for sample in tensors],
            folder=(folder := request.folder / f"part{number}"),
            calibration=_inputs_of(request, names),
        )
        own = _with_edges(own, ends, on_target=device == target.default_device)
        built = _compile(target, own, device) if compiler else _by("onnxruntime", own)
        raw |= built.raw_outputs
        findings += built.findings
        if built.part is None:
            return replace(built, findings=findings)
        recordings += built.recordings
        compiled += built.compiled_layers
        notices += built.notices
        tensors = [before | after for before, after in zip(tensors, built.outputs, strict=True)]
        parts.append(_moved_up(built.part, folder))
        placed.append(Placed(parts[-1].file, parts[-1].engine, device, origins(*nodes)))
        counts += [built.layers] if built.layers else [Layers(0, len(nodes))] * (device == CPU)
    if request.settings.raw_outputs and not raw:
        return Compilation([*findings, _ends_on_the_cpu(request.model.graph)])
    seconds = sum(count.estimated_npu_seconds or 0 for count in counts) or None
    layers = Layers(sum(count.npu for count in counts), sum(count.cpu for count in counts), seconds)
    *earlier, last = parts
    shown = layers if compiler and layers.npu else None
    on_the_target = any(part.device == target.default_device for part in placed)
    engine: Engine | None = None if on_the_target else "onnxruntime"
    whole = Compilation(findings, last, tensors, shown, notices=notices)
    whole = replace(whole, earlier=earlier, placed=placed)
    return replace(
        whole, engine=engine, recordings=recordings, raw_outputs=raw, compiled_layers=compiled
    )


def _real(tensors: Sample, name: str, raw: Mapping[str, Quantization]) -> Array:
    return raw[name].to_real(tensors[name]) if name in raw else tensors[name]


def _with_edges(request: Request, ends: Collection[str], *, on_target: bool) -> Request:
    """Frames for a part that reads the picture, and integers from one that ends the model."""
    model, settings, camera = request.model, request.settings, request.settings.compiled_camera
    if camera and camera.input in map(name_of, model.graph.inputs):
        model = for_camera(model, camera) if on_target else from_frames(model, camera)
    else:
        camera = None
    last = any(name_of(output) in ends and is_float(output) for output in model.graph.outputs)
    settings = replace(
        settings,
        camera=camera if on_target else None,
        raw_outputs=settings.raw_outputs and on_target and last,
    )
    return replace(request, model=model, settings=settings)


def _ends_on_the_cpu(graph: ir.Graph) -> Finding:
    nodes = [node for output in graph.outputs if (node := output.producer())]
    return Finding(
        NOT_RAW,
        "refused",
        origins(*nodes),
        "no float output comes from a part on the NPU, so none can be integers",
        "--place its last layers on npu, or leave out --raw-outputs",
        source="compiler",
    )


def _compile(target: Target, request: Request, device: str) -> Compilation:
    if device == target.default_device:
        request.folder.mkdir()
        return target.compile(request)
    if device == CPU and target.engine:
        # A CPU part beside an NPU runs on the board's Arm cores.
        built = _by(target.engine, request, "aarch64" if target.default_device == NPU else CPU)
        if built.part:
            return built
        shutil.rmtree(request.folder)
    return _by("onnxruntime" if device == CPU else device, request)


def _by(backend: str, request: Request, chip: str = CPU) -> Compilation:
    request.folder.mkdir()
    settings = replace(request.settings, chip=chip, vendor_options={})
    return get_backend(backend).compile(replace(request, settings=settings))


def _inputs_of(request: Request, names: Sequence[str]) -> Iterator[Sample]:
    """A later part is calibrated on what the float model hands it."""
    with running(request.model, names) as runner:
        camera = request.settings.compiled_camera
        for sample in request.calibration:
            picture = {camera.input: camera.from_frame(sample[camera.input])} if camera else {}
            yield runner.run(sample | picture) | {n: sample[n] for n in picture if n in names}


def _moved_up(part: Part, folder: Path) -> Part:
    """The part's own files go to the top of the bundle, and what else was written under sim/."""
    bundle = folder.parent

    def move(name: str, to: str) -> str:
        (folder / name).rename(bundle / to)
        return to

    file = move(part.file, folder.name + Path(part.file).suffix)
    constants = part.constants and move(part.constants, f"{folder.name}.{part.constants}")
    moved = replace(part, file=file, constants=constants)
    for data in folder.glob("*.data"):  # an ONNX file names its weights' file
        move(data.name, data.name)
    if any(folder.iterdir()):
        (bundle / moved.beside("")).parent.mkdir(exist_ok=True)
        folder.rename(bundle / moved.beside(""))
    shutil.rmtree(folder, ignore_errors=True)
    return moved
