"""The inputs and outputs that a compiler can take, and how the rest is served around it.

Compilers silently drop unused inputs, and outputs that are constant or repeat another tensor. They
crash on scalar inputs and on a Cast from uint8.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from npufit.backends.protocol import Request, refusal
from npufit.graph.edit import Editor
from npufit.graph.lineage import origins, set_origins
from npufit.graph.queries import constant, name_of, source_of, specs_of, static_shape
from npufit.graph.simplifying.simplify import drop_unused
from npufit.graph.views import give_as_floats, take_as_floats
from npufit.runtime.executor import part_inputs, with_part_outputs
from npufit.runtime.manifest import Part
from npufit.tensors.archive import write_npz
from npufit.tensors.spec import Array, Sample

_BYTES = (ir.DataType.UINT8, ir.DataType.INT8)
_NARROW_TYPES = ("float32", "int8", "int16", "int32", "uint8")
LARGEST_INT32 = 2**31 - 1
_CONSTANTS = "constants.npz"
NOTHING_TO_COMPILE = refusal("no output is computed from an input, so there is nothing to compile")


@dataclass(frozen=True)
class Boundary:
    model: ir.Model
    copies: dict[str, str]
    constants: Sample

    def part(self, file: str, engine: str, request: Request) -> Part:
        """Also writes the constants' file."""
        graph, camera = self.model.graph, request.settings.compiled_camera
        inputs = tuple(
            camera.frame if camera and spec.name == camera.input else spec
            for spec in specs_of(graph.inputs)
        )
        if self.constants:
            write_npz(request.folder / _CONSTANTS, self.constants)
        constants = _CONSTANTS if self.constants else None
        return Part(file, engine, inputs, specs_of(graph.outputs), self.copies, constants)

    def results(
        self, part: Part, samples: Sequence[Sample], arrays: Sequence[Sequence[Array]]
    ) -> list[Sample]:
        return [
            with_part_outputs(part, sample, outputs, self.constants)
            for sample, outputs in zip(samples, arrays, strict=True)
        ]


def fit_boundary(model: ir.Model) -> Boundary:
    model = model.clone()
    graph = model.graph
    copies, constants = {}, {}
    kept: dict[ir.Value, ir.Value] = {}
    for output in graph.outputs:
        source = source_of(output, "Identity")
        if (array := constant(source)) is not None:
            constants[name_of(output)] = array
        elif source.is_graph_input() or source in kept:
            copies[name_of(output)] = name_of(kept.get(source, source))
        else:
            kept[source] = output
    graph.outputs.clear()
    graph.outputs.extend(kept.values())
    drop_unused(model)
    inputs = [value for value in graph.inputs if value.uses()]
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    editor = Editor(model)
    for value in inputs:
        if value.dtype in _BYTES:
            take_as_floats(editor, value)
        _give_an_axis(editor, value)
    return Boundary(model, copies, constants)


def narrow_inputs(model: ir.Model) -> None:
    """For a compiler that takes the narrow types alone. The others arrive as float32 or int32."""
    editor = Editor(model)
    for value in model.graph.inputs:
        dtype = value.dtype or ir.DataType.FLOAT
        if dtype.numpy().name not in _NARROW_TYPES:
            uses, draft = list(value.uses()), editor.draft(model.graph[0])
            floats = dtype.is_floating_point()
            value.type = ir.TensorType(ir.DataType.FLOAT if floats else ir.DataType.INT32)
            widened = draft.op("Cast", value, to=dtype)
            for node, place in uses:
                if (node.op_type, place) not in (("Gather", 1), ("Cast", 0)):
                    node.replace_input_with(place, widened)
            if widened.uses():
                draft.keep_node()
            draft.discard()


def narrow_outputs(model: ir.Model) -> None:
    """An int64 or float64 output leaves in 32 bits, and the runtime widens it again."""
    editor, graph = Editor(model), model.graph
    for place, value in enumerate(graph.outputs):
        if value.dtype == ir.DataType.DOUBLE:
            give_as_floats(value)
        elif value.dtype == ir.DataType.INT64:
            name, value.name = name_of(value), editor.names.fresh(f"{name_of(value)}_wide")
            narrow = ir.val(name, ir.DataType.INT32, value.shape)
            cast = ir.node("Cast", [value], {"to": ir.DataType.INT32}, outputs=[narrow])
            cast.name = editor.names.fresh(f"{name}_narrow")
            set_origins(cast, origins(*filter(None, [value.producer()])))
            graph.append(cast)
            graph.outputs[place] = narrow


def _give_an_axis(editor: Editor, value: ir.Value) -> None:
    if static_shape(value) != ():
        return
    uses = list(value.uses())
    value.shape = ir.Shape([1])
    for node, place in uses:
        # Broadcasting makes one value of a vector as good as a scalar.
        if node.op_type in ("Add", "Div", "Mul", "Sub") and static_shape(node.outputs[0]):
            continue
        draft = editor.draft(node)
        node.replace_input_with(place, draft.op("Reshape", value, []))
        draft.keep_node()


def calibration_feeds(part: Part, request: Request) -> Iterator[list[Array]]:
    """A compiler calibrates a camera's input on pixels, before its own normalisation."""
    camera, frames = request.settings.compiled_camera, request.settings.frame_places(part)
    for sample in request.calibration:
        yield [
            camera.planes(array) if camera and place in frames else array
            for place, array in enumerate(part_inputs(part, sample))
        ]
