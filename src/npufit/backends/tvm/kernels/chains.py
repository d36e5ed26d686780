"""Which layers run together, and the graph around them with its images' channels last."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from npufit.backends.tvm.kernels.layers import Layer, find_layers
from npufit.backends.tvm.kernels.source import Function, Source
from npufit.backends.tvm.machine import Machine
from npufit.graph.declined import Declined, need, need_constant, need_shape
from npufit.graph.edit import Draft, Editor
from npufit.graph.queries import attribute, constant, given, input_at, operator_of
from npufit.graph.simplifying.simplify import drop_unused

# The operator of a node that stands for a chain. Its attribute `number` says which.
CHAIN = "Chain"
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
    function: Function
    # The operators of its layers.
    name: str
    shape: tuple[int, ...]
    dtype: str


def with_chains(model: ir.Model, machine: Machine, threads: int) -> tuple[list[Chain], str]:
    """Changes the model. Returns its chains, and their C++."""
    source, chains, editor = Source(machine), list[Chain](), Editor(model)
    groups = _grouped([*find_layers(model.graph, machine)], threads)
    # Before any is replaced, as a layer holds the tensors that it reads.
    ends = {each[-1].nodes[-1]: (each, source.add(each)) for each in groups}
    inner = {node for each in groups for layer in each for node in layer.nodes}
    twins = _Twins()
    for node in list(model.graph):
        draft = editor.draft(node)
        if node in ends:
            layers, function = ends[node]
            result = _chain(draft, layers, len(chains), twins)
            name = "_".join("depthwise" if e.is_depthwise else "product" for e in layers)
            dtype = (result.dtype or ir.DataType.FLOAT).numpy().name
            chains.append(Chain(function, name, need_shape(result), dtype))
        elif node not in inner and any(each in twins.last for each in given(node.inputs)):
            with suppress(Declined):
                twins.give(draft, _with_channels_last(draft, twins), is_image=True)
            draft.discard()
    for old, new in twins.replaced.items():
        new.name, old.name = old.name, new.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    drop_unused(model)
    return chains, source.text


def _grouped(layers: Sequence[Layer], threads: int) -> list[list[Layer]]:
    """A depthwise layer goes with the one before it and the one after it."""
    groups: dict[ir.Value, list[Layer]] = {}
    for layer in layers:
        before = groups.get(layer.input, [])
        if before and _joins(before, layer, threads):
            groups[layer.output] = [*groups.pop(layer.input), layer]
        else:
            groups[layer.output] = [layer]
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
        and sum(each.is_depthwise for each in (*before, layer)) == 1
        and (threads == 1 or images * height >= threads * _FEWEST_ROWS_A_THREAD)
    )


class _Twins:
    def __init__(self) -> None:
        # Of an image, the same with its channels last.
        self.last: dict[ir.Value, ir.Value] = {}
        self.replaced: dict[ir.Value, ir.Value] = {}

    def of(self, draft: Draft, value: ir.Value) -> ir.Value:
        if (array := constant(value)) is not None:
            image = array.reshape((1,) * (4 - array.ndim) + array.shape)
            return draft.constant(np.ascontiguousarray(image.transpose(_LAST)))
        need(len(need_shape(value)) == 4, "it is no image")
        return self.last.get(value) or draft.op("Transpose", value, perm=_LAST)

    def give(self, draft: Draft, result: ir.Value, *, is_image: bool) -> None:
        """What still reads the node's output gets it with the channels first."""
        old = draft.node.outputs[0]
        if is_image:
            self.last[old] = result
        self.replaced[old] = draft.op("Transpose", result, perm=_FIRST) if is_image else result
        draft.keep_node()


def _chain(draft: Draft, layers: Sequence[Layer], number: int, twins: _Twins) -> ir.Value:
    last = layers[-1]
    inputs = [layers[0].input, *(each for layer in layers for each in layer.epilogue.others)]
    if last.is_image:
        inputs = [twins.of(draft, each) for each in inputs]
    result = draft.op("Identity", inputs[0])
    node = draft.nodes[-1]
    node.op_type, node.attributes["number"] = CHAIN, ir.AttrInt64("number", number)
    node.resize_inputs(len(inputs))
    for place, value in enumerate(inputs):
        node.replace_input_with(place, value)
    shape = last.sizes(last.output) if last.is_image else need_shape(last.output)
    result.type, result.shape = last.output.type, ir.Shape(shape)
    twins.give(draft, result, is_image=last.is_image)
    return result


def _with_channels_last(draft: Draft, twins: _Twins) -> ir.Value:
    node, operator = draft.node, operator_of(draft.node)
    need(len(need_shape(node.outputs[0])) == 4, "it gives no image")
    inputs, own = given(node.inputs), dict[str, object](node.attributes)
    if operator in _ELEMENTWISE:
        return draft.op(operator, *(twins.of(draft, each) for each in inputs), **own)
    if operator == "Concat":
        axis = _LAST.index(attribute(node, "axis") % 4)
        return draft.op(operator, *(twins.of(draft, each) for each in inputs), axis=axis)
    if operator in _WITH_NUMBERS:
        need(all(need_constant(each).size == 1 for each in inputs[1:]), "it has several scales")
        return draft.op(operator, twins.of(draft, inputs[0]), *node.inputs[1:], **own)
    need(operator in ("GlobalAveragePool", "ReduceMean"), "it depends on the layout")
    axes = attribute(node, "axes", (2, 3) if operator != "ReduceMean" else None)
    axes = [_LAST.index(each % 4) for each in axes or need_constant(input_at(node, 1))]
    need(axes, "it names no axes")
    if draft.opset < 18:
        return draft.op("ReduceMean", twins.of(draft, inputs[0]), axes=axes)
    return draft.op("ReduceMean", twins.of(draft, inputs[0]), axes)
