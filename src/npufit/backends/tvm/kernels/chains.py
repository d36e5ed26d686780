"""Which layers run together, and the graph around them with its images' channels last."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from npufit.backends.tvm.kernels.epilogue import dtype_of
from npufit.backends.tvm.kernels.layers import Layer, find_layers
from npufit.backends.tvm.kernels.stages import Stage, stages_of
from npufit.backends.tvm.machine import Machine
from npufit.graph.declined import Declined, need, need_constant, need_shape
from npufit.graph.edit import Draft, Editor
from npufit.graph.queries import attribute, constant, given, input_at, operator_of
from npufit.graph.simplifying.simplify import drop_unused

_LAST, _FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_ELEMENTWISE = frozenset(
    {"Abs", "Add", "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu"}
    | {"Max", "Min", "Mish", "Mul", "Neg", "Pow", "Relu", "Sigmoid", "Softplus", "Sqrt", "Sub"}
    | {"Sum", "Tanh"}
)
_WITH_NUMBERS = ("Clip", "DequantizeLinear", "QuantizeLinear")
# Each thread computes the rows at the edge of its share again.
_FEWEST_ROWS_A_THREAD = 7


@dataclass(frozen=True)
class Chain:
    images: int
    stages: tuple[Stage, ...]
    # The shape and the type of its input, its other tensors, its constants and its output.
    tensors: tuple[tuple[tuple[int, ...], str], ...]

    @property
    def kinds(self) -> str:
        return "_".join(stage.kind for stage in self.stages if stage.kind != "patches")

    @property
    def name(self) -> str:
        return symbol(self.kinds, self)


def symbol(prefix: str, *parts: object) -> str:
    """A function's name. It follows from what the code depends on, so like layers share one."""
    return f"{prefix}_{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}"


def cut_out_chains(model: ir.Model, machine: Machine, threads: int) -> list[Chain]:
    """Leaves the rest of the model.

    For each chain in turn, what it reads becomes outputs of the graph, and its result an input.
    """
    chains, editor, layouts = list[Chain](), Editor(model), _Layouts()
    groups = _grouped([*find_layers(model.graph, machine)], threads)
    ends = {layers[-1].nodes[-1]: layers for layers in groups}
    inner = {node for layers in groups for layer in layers for node in layer.nodes}
    for node in list(model.graph):
        if node in ends:
            chains.append(_cut_out(editor, ends[node], machine, layouts))
        elif node not in inner and any(value in layouts.images for value in given(node.inputs)):
            draft = editor.draft(node)
            with suppress(Declined):
                layouts.replace(draft, _with_channels_last(draft, layouts), is_image=True)
            draft.discard()
    for old, new in layouts.replaced.items():
        new.name, old.name = old.name, new.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    drop_unused(model)
    return chains


def _grouped(layers: Sequence[Layer], threads: int) -> list[list[Layer]]:
    """A depthwise layer goes with the one before it and the one after it."""
    groups: dict[ir.Value, list[Layer]] = {}
    for layer in layers:
        joins = layer.input in groups and _joins(groups[layer.input], layer, threads)
        groups[layer.output] = [*groups.pop(layer.input), layer] if joins else [layer]
    return [*groups.values()]


def _joins(before: Sequence[Layer], layer: Layer, threads: int) -> bool:
    value, first = layer.input, layer.nodes[0]
    uses = [*value.uses()]
    if value is not first.inputs[0] and len(uses) == 1:  # through a DequantizeLinear
        uses = [*given(first.inputs)[0].uses()] * (not given(first.inputs)[0].is_graph_output())
    images, height, *_ = layer.sizes(layer.output)
    return (
        len(uses) == 1
        and not value.is_graph_output()
        and layer.is_image == before[-1].is_image
        and layer.is_depthwise != before[-1].is_depthwise
        and sum(member.is_depthwise for member in (*before, layer)) == 1
        and (threads == 1 or images * height >= threads * _FEWEST_ROWS_A_THREAD)
    )


class _Layouts:
    def __init__(self) -> None:
        # Of an image, the same with its channels last.
        self.images: dict[ir.Value, ir.Value] = {}
        self.replaced: dict[ir.Value, ir.Value] = {}

    def of(self, draft: Draft, value: ir.Value) -> ir.Value:
        if (array := constant(value)) is not None:
            image = array.reshape((1,) * (4 - array.ndim) + array.shape)
            return draft.constant(np.ascontiguousarray(image.transpose(_LAST)))
        need(len(need_shape(value)) == 4, "it is no image")
        return self.images.get(value) or draft.op("Transpose", value, perm=_LAST)

    def replace(self, draft: Draft, result: ir.Value, *, is_image: bool) -> None:
        """What still reads the node's output gets it with the channels first."""
        old = draft.node.outputs[0]
        if is_image:
            self.images[old] = result
        self.replaced[old] = draft.op("Transpose", result, perm=_FIRST) if is_image else result
        draft.keep_node()


def _cut_out(editor: Editor, layers: Sequence[Layer], machine: Machine, layouts: _Layouts) -> Chain:
    last, (images, stages) = layers[-1], stages_of(layers, machine)
    graph, draft = editor.model.graph, editor.draft(last.nodes[-1])
    inputs = [layers[0].input, *(other for layer in layers for other in layer.epilogue.others)]
    if last.is_image:
        inputs = [layouts.of(draft, value) for value in inputs]
    shape = last.sizes(last.output) if last.is_image else need_shape(last.output)
    result = ir.val(editor.names.fresh("chain"), last.output.dtype, shape)
    graph.outputs.extend(inputs)
    graph.inputs.append(result)
    layouts.replace(draft, result, is_image=last.is_image)
    tensors = [(need_shape(value), dtype_of(value)) for value in inputs]
    constants = (sum(len(stage.constants) for stage in stages),), "int32"
    return Chain(images, tuple(stages), (*tensors, constants, (shape, dtype_of(result))))


def _with_channels_last(draft: Draft, layouts: _Layouts) -> ir.Value:
    node, operator = draft.node, operator_of(draft.node)
    need(len(need_shape(node.outputs[0])) == 4, "it gives no image")
    inputs, attributes = given(node.inputs), dict[str, object](node.attributes)
    if operator in _ELEMENTWISE:
        return draft.op(operator, *(layouts.of(draft, value) for value in inputs), **attributes)
    if operator == "Concat":
        axis = _LAST.index(attribute(node, "axis") % 4)
        return draft.op(operator, *(layouts.of(draft, value) for value in inputs), axis=axis)
    if operator in _WITH_NUMBERS:
        need(all(need_constant(value).size == 1 for value in inputs[1:]), "it has several scales")
        return draft.op(operator, layouts.of(draft, inputs[0]), *node.inputs[1:], **attributes)
    need(operator in ("GlobalAveragePool", "ReduceMean"), "it depends on the layout")
    axes = attribute(node, "axes", (2, 3) if operator != "ReduceMean" else None)
    axes = [_LAST.index(axis % 4) for axis in axes or need_constant(input_at(node, 1))]
    need(axes, "it names no axes")
    if draft.opset < 18:
        return draft.op("ReduceMean", layouts.of(draft, inputs[0]), axes=axes)
    return draft.op("ReduceMean", layouts.of(draft, inputs[0]), axes)
