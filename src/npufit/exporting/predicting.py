"""What `predict` needs of a bundle, as the tables of c/predicting/predictor.h."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from npufit.errors import NpufitError
from npufit.exporting.program import Call, Program, Step, Tensor
from npufit.exporting.tails import CLevel, c_levels, reading_levels, scales_by_place
from npufit.graph.queries import name_of, static_shape
from npufit.runtime import decoder as tails
from npufit.runtime.decoder import GRAPH, Decoder, as_rows, role_of
from npufit.runtime.loaded import require_predictable
from npufit.runtime.manifest import Part
from npufit.tensors.camera import Camera
from npufit.tensors.raw import Quantization
from npufit.tensors.rows import Operation
from npufit.tensors.spec import TensorSpec

# A token without a name is written as its number and a space.
_LONGEST_NUMBER = 12


@dataclass(frozen=True)
class Pipeline:
    camera: Camera
    decoder: Decoder
    # Only its steps are its own: those that make what the tail reads.
    call: Call
    levels: list[CLevel]
    prototypes: list[CLevel]
    # The part and the port that take the picture, if nothing else reads it.
    port: tuple[int, int] | None

    @property
    def format(self) -> str:
        own = "gray8" if len(self.camera.mean) == 1 else f"{self.camera.channel_order}8"
        return self.camera.format or own

    @property
    def axes(self) -> tuple[int, ...]:
        """Of the rows, the columns and the channels."""
        return (2, 3, 1) if self.camera.channels_first and not self.camera.format else (1, 2, 3)

    @property
    def is_chosen(self) -> bool:
        """Whether the model gives the class of each step or pixel, and no scores."""
        return "scores" not in self.levels[0].level.outputs

    @property
    def rows(self) -> int:
        return sum(own.level.rows for own in self.levels)

    @property
    def longest_text(self) -> int:
        lengths = (len(name.encode(errors="replace")) for name in self.decoder.tail.names)
        return self.rows * max([_LONGEST_NUMBER, *lengths]) * (self.decoder.decoding.task == "text")


def pipeline_of(program: Program, decoder: Decoder) -> Pipeline:
    """It adds the tail's tensors to the program, and a part if the tail runs as a graph."""
    manifest = program.manifest
    camera = require_predictable(manifest)
    whole = next(
        (c for c in program.calls if c.inputs[camera.input].spec.shape == camera.shape),
        program.calls[0],
    )
    shortcut, picture = decoder.tail.shortcut, whole.inputs[camera.input]
    steps = [step for step in whole.steps if not _always_passes(step, picture, camera)]
    if shortcut:
        end = [n for n, step in enumerate(steps) if step.action == "RUN"][-1 - shortcut.skips] + 1
        steps = steps[:end] + [step for step in steps[end:] if step.action == "CHECK_INDEX"]
        checked = shortcut.tensors if manifest.finite else []
        steps += [Step("CHECK_FINITE", source=whole.known[name]) for name in checked]
    entry = whole.entry if shortcut else replace(whole.entry, raw_outputs={})
    known = whole.known if shortcut else whole.outputs
    call = Call(entry, whole.inputs, steps=steps, known=dict(known))
    tail = shortcut or decoder.tail.program or _run_as_a_graph(decoder, program, call)

    def source(read: Operation) -> tuple[Tensor, Quantization | None]:
        assert read.rows is not None
        tensor, raw = call.known[read.rows.raw], entry.raw_outputs.get(read.rows.raw)
        if raw and not scales_by_place(read, tensor, raw):
            return program.real(call, read.rows.raw), None
        return tensor, raw

    levels = c_levels(program, [*tail.levels, *tail.prototypes], source)
    read = [step.tensor for own in levels for step in own.operations]
    ports = [
        (step.part, port)
        for step in call.steps
        if step.part is not None
        for port, tensor in enumerate(program.ports[step.part])
        if tensor is picture
    ]
    is_alone = len(ports) == 1 and picture not in (*read, *(step.source for step in call.steps))
    count, port = len(tail.levels), ports[0] if is_alone else None
    return Pipeline(camera, decoder, call, levels[:count], levels[count:], port)


def _always_passes(step: Step, picture: Tensor, camera: Camera) -> bool:
    """Whether it checks the picture against bounds that no pixel can leave."""
    if step.source is not picture or not (bounds := step.bounds) or bounds.least_peak:
        return False
    pixels = np.array([[0], [255]])
    values = pixels if camera.format else ((pixels - camera.mean) / camera.std).astype(np.float32)
    low, high = float(values.min()), float(values.max())
    return (bounds.min is None or bounds.min <= low) and (bounds.max is None or bounds.max >= high)


def _run_as_a_graph(decoder: Decoder, program: Program, call: Call) -> tails.Program:
    """A tail that cannot be computed by rows becomes a last part, whose outputs the rows read."""
    inferred = onnx.shape_inference.infer_shapes(onnx.load_from_string(decoder.graph))
    graph = ir.from_proto(inferred).graph
    inputs, outputs = (tuple(map(_spec_of, values)) for values in (graph.inputs, graph.outputs))
    program.add_part(call, Part(GRAPH, "onnxruntime", inputs, outputs))
    places = {}
    for spec in outputs:
        shape, role = spec.static_shape or (), role_of(spec.name)
        places[role] = spec.name, as_rows(role, np.arange(math.prod(shape)).reshape(shape))
    prototypes = {role: places.pop(role) for role in places.keys() & {"prototypes"}}
    return tails.Program(reading_levels(places), reading_levels(prototypes))


def _spec_of(value: ir.Value) -> TensorSpec:
    if (shape := static_shape(value)) is None or value.dtype is None:
        raise NpufitError(
            f"in the tail, the size of {name_of(value)!r} is not fixed. Give --decode a graph with "
            "fixed sizes, and leave the threshold and the suppression to npufit."
        )
    return TensorSpec(name_of(value), value.dtype.numpy().name, tuple(shape))
