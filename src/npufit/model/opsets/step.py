"""What a conversion step is, and how it says that a node has no equal form."""

from collections.abc import Callable

import onnx_ir as ir

from npufit.model.edit import Draft
from npufit.model.graph import constant, static_shape
from npufit.tensors.spec import Array

# Either edits the node and returns None, or returns the tensor that replaces its output.
Step = Callable[[Draft], ir.Value | None]


class Declined(Exception):
    """The message says why the node has no equal form."""


def need_shape(value: ir.Value | None) -> tuple[int, ...]:
    shape = static_shape(value)
    if shape is None:
        raise Declined("its equal form needs fixed shapes; pin them with --shape")
    return shape


def need_constant(value: ir.Value | None) -> Array:
    array = constant(value)
    if array is None:
        raise Declined(f"its equal form needs a constant for {value and value.name!r}")
    return array


def drop(name: str) -> Step:
    def step(new: Draft) -> None:
        new.node.attributes.pop(name, None)

    return step
