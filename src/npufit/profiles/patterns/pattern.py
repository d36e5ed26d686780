"""What a pattern is."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class Match:
    seen: str
    # Other nodes that the finding names, after the one that it is about.
    others: tuple[ir.Node, ...] = ()


@dataclass(frozen=True)
class Pattern:
    code: str
    summary: str
    match: Callable[[ir.Node], Match | None]
    advice: str | None = None
