"""What a measure is."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

Quantity = int | float | str
# None: the node has no such quantity.
Read = Callable[[ir.Node], Quantity | None]


@dataclass(frozen=True)
class Measure:
    code: str
    label: str
    read: Read
    advice: str | None = None
    # More to say of a node that breaks a bound.
    aside: Read | None = None
