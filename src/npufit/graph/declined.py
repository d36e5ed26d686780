"""How a conversion step or a rule says that a node has no equal form of its kind."""

from typing import TypeVar

import numpy as np
import onnx_ir as ir

from npufit.graph.queries import constant, input_at, static_shape
from npufit.tensors.spec import Array

_T = TypeVar("_T")


class Declined(Exception):
    """The message says why."""


def need(found: _T | None, otherwise: str) -> _T:
    """Hands back what is true, so that a result can be checked where it is taken."""
    if not found:
        raise Declined(otherwise)
    return found


def need_shape(value: ir.Value | None) -> tuple[int, ...]:
    shape = static_shape(value)
    if shape is None:
        raise Declined("its equivalent form needs fixed shapes; pin them with --shape")
    return shape


def need_constant(value: ir.Value | None) -> Array:
    array = constant(value)
    if array is None:
        raise Declined(f"its equivalent form needs a constant for {value and value.name!r}")
    return array


def need_rank(value: ir.Value | None) -> int:
    if value is None or value.shape is None:
        raise Declined("its equivalent form needs a known rank; pin the shapes with --shape")
    return len(value.shape)


def need_pads(node: ir.Node) -> Array:
    """What a Pad adds before and after each axis, as two rows."""
    pads = np.zeros((2, need_rank(node.inputs[0])), np.int64)
    axes = need_constant(listed) if (listed := input_at(node, 3)) else slice(None)
    pads[:, axes] = need_constant(node.inputs[1]).reshape(2, -1)
    return pads
