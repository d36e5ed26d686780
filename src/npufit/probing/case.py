"""One operator as a small model, alone or between Convs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from npufit.graph.lineage import record_origins
from npufit.graph.opsets.convert import WORKING_OPSET, convert
from npufit.graph.queries import given, name_of, static_shape
from npufit.graph.simplifying.simplify import simplify
from npufit.profiles.patterns import PATTERNS
from npufit.tensors.spec import Array, Sample

PROBED = "probed"
IMAGE = (1, 16, 16, 16)
_TEXT_HEADER = f'<ir_version: 9, opset_import: ["": {WORKING_OPSET}]>'


@dataclass(frozen=True)
class Data:
    """An operand that arrives at run time. With `within`, its values are uniform in that range."""

    shape: tuple[int, ...] = IMAGE
    dtype: str = "float32"
    within: tuple[float, float] | None = None

    def draw(self, random: np.random.Generator) -> Array:
        if self.within is None and self.dtype == "float32":
            return random.standard_normal(self.shape, np.float32)
        low, high = self.within or (0, 2)
        values = random.uniform(low, high, self.shape)
        return np.asarray(values if self.dtype == "float32" else np.floor(values), self.dtype)


# A float is a float32 scalar, a list is int64, and a case stands for its output.
Operand: TypeAlias = "Data | Array | float | list[int] | Case | None"


@dataclass(frozen=True)
class Case:
    operator: str
    operands: Sequence[Operand]
    attributes: dict[str, Any] = field(default_factory=dict)
    between: bool = True
    outputs: int = 1
    # Gelu and its like are probed in the spelling that `fix` gives them.
    opset: int = WORKING_OPSET
    # Of the Conv before it.
    groups: int = 1
    # An operator that reads its output; the operands listed there come after that.
    then: "Case | None" = None
    # A longer tail in ONNX's text syntax, and its constants. `x` is the last output.
    tail: "tuple[str, dict[str, Array | list[int]]] | None" = None


def case(operator: str, *operands: Operand, **attributes: Any) -> Case:
    return Case(operator, operands, attributes)


def weights(*shape: int) -> Array:
    values = np.random.default_rng(shape).standard_normal(shape)
    return np.asarray(values / math.sqrt(math.prod(shape[1:])), np.float32)


def make_model(probed: Case, *, neutral_end: bool = False) -> tuple[ir.Model, Sample]:
    """With `neutral_end`, an activation that changes nothing follows a last node that moves."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": probed.opset}, name="probe")
    sample: Sample = {}

    def constant(values: Any) -> ir.Value:
        array = np.asarray(values, np.float32 if isinstance(values, float) else None)
        value = ir.val(f"c{len(graph.initializers)}", const_value=ir.tensor(array))
        value.type, value.shape = ir.TensorType(ir.tensor(array).dtype), ir.Shape(array.shape)
        graph.register_initializer(value)
        return value

    def add(name: str, operator: str, inputs: list[Any], count: int = 1, **own: Any) -> ir.Node:
        node = ir.node(operator, inputs, own, num_outputs=count, name=name)
        for index, output in enumerate(node.outputs):
            output.name = f"{name}_out{index}"
        graph.append(node)
        return node

    def through_conv(value: ir.Value, gain: float, groups: int = 1) -> ir.Value:
        shape = static_shape(value) or ()
        fits = len(shape) in (3, 4) and shape[1] <= 1024 and value.dtype == ir.DataType.FLOAT
        if not probed.between or not fits:
            return value
        if neutral_end and len(shape) == 3:  # such a chip has Convs for images only
            return add(f"around{len(graph)}", "LeakyRelu", [value], alpha=1.0).outputs[0]
        # Near the identity and positive, so that values stay in the operator's domain.
        width = shape[1] // groups
        mix = np.tile(gain * np.eye(width) + 0.05 / width, (groups, 1)).astype(np.float32)
        kernel = constant(mix.reshape(*mix.shape, *[1] * (len(shape) - 2)))
        return add(f"around{len(graph)}", "Conv", [value, kernel], group=groups).outputs[0]

    def operand(data: Operand) -> ir.Value | None:
        if isinstance(data, Case):
            inputs = [*map(operand, data.operands)]
            return add(f"before{len(graph)}", data.operator, inputs, **data.attributes).outputs[0]
        if not isinstance(data, Data):
            return None if data is None else constant(data)
        name = f"x{len(sample)}"
        sample[name] = data.draw(np.random.default_rng(len(sample)))
        graph.inputs.append(ir.val(name, ir.tensor(sample[name]).dtype, data.shape))
        return through_conv(graph.inputs[-1], 0.9, probed.groups)

    inputs = [operand(data) for data in probed.operands]
    node = add(PROBED, probed.operator, inputs, probed.outputs, **probed.attributes)
    if then := probed.then:
        inputs = [node.outputs[0], *map(operand, then.operands)]
        node = add("then", then.operator, inputs, **then.attributes)
    if probed.tail:
        text, constants = probed.tail
        known = {"x": node.outputs[-1], **{name: constant(a) for name, a in constants.items()}}
        reads = ", ".join(f"float {name}" for name in known)
        for step in ir.from_onnx_text(f"{_TEXT_HEADER} tail ({reads}) => () {{{text}}}").graph:
            inputs = [known[name_of(value)] for value in given(step.inputs)]
            node = add(
                f"tail{len(graph)}", step.op_type, inputs, len(step.outputs), **step.attributes
            )
            known.update(zip(map(name_of, step.outputs), node.outputs, strict=True))
    graph.outputs.extend(node.outputs)
    model = ir.Model(graph, ir_version=9)
    simplify(model)
    last = graph.outputs[0].producer()
    ends_in_move = last and PATTERNS["moves_at_output"].match(last)
    for index, output in enumerate(graph.outputs):
        graph.outputs[index] = through_conv(output, 0.8)
        if neutral_end and ends_in_move and graph.outputs[index] is output:
            graph.outputs[index] = add(f"end{index}", "LeakyRelu", [output], alpha=1.0).outputs[0]
    record_origins(model)
    simplify(model)
    return convert(model, WORKING_OPSET)[0], sample


@dataclass(frozen=True)
class Sweep:
    """A size to bisect: `make` gives a case whose `measure` grows with its argument."""

    measure: str
    make: Callable[[int], Case]
    low: int
    high: int
    # Measures whose values in these cases the limit is confined to.
    when: tuple[str, ...] = ()


@dataclass(frozen=True)
class Family:
    """All that is tried for one operator. `more` only if one of `first` runs on the NPU."""

    first: Sequence[Case]
    more: Sequence[Case] = ()
    # The measures that may explain a verdict, likeliest first.
    measures: tuple[str, ...] = ()
    sweeps: Sequence[Sweep] = ()
    patterns: dict[str, Case] = field(default_factory=dict)

    @property
    def operator(self) -> str:
        return self.first[0].operator


def alone(probed: Case) -> Case:
    return replace(probed, between=False)


def both(probed: Case) -> list[Case]:
    return [probed, alone(probed)]
