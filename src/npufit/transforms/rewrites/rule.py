"""What a rule is. A file in `rules/` that defines one is all the registration there is."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from npufit import codes
from npufit.transforms.rewrites.attempt import Attempt

# Returns what stands for the node's output, or for any tensors by a mapping; or raises Declined.
Write = Callable[[Attempt], ir.Value | Mapping[ir.Value, ir.Value]]


@dataclass(frozen=True)
class Rule:
    code: str
    operators: tuple[str, ...]
    # Completes "npufit fix ...".
    description: str
    write: Write
    exact: bool = True
    # The findings that it is for. Without any: any but those about an edge or a range.
    asked_by: tuple[str, ...] = ()


def rule(
    code: str,
    operators: str,
    description: str,
    *,
    exact: bool = True,
    asked_by: tuple[str, ...] = (),
) -> Callable[[Write], Rule]:
    """The function's docstring is what `npufit explain` says."""

    def define(write: Write) -> Rule:
        summary = f"{', '.join(operators.split()) or 'any operator'}: {description}"
        text = " ".join((inspect.getdoc(write) or "").split())
        codes.register(code, summary, text, "exact rule" if exact else "approximate rule")
        return Rule(code, tuple(operators.split()), description, write, exact, asked_by)

    return define
