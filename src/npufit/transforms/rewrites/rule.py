"""What a rule is. A file in `rules/` that defines one is all the registration there is."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from npufit import codes
from npufit.transforms.rewrites.attempt import Attempt

# Returns what stands for the node's output, or for any tensors by a mapping; or raises Declined.
Write = Callable[[Attempt], ir.Value | Mapping[ir.Value, ir.Value]]
# No finding has this code. Such a rule comes first, as the rule after it needs its tensors' ranges.
BEFORE_THE_RANGES = "before the ranges"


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
    # An approximation that an int8 build takes unasked, where the chip would refuse the node.
    finer_than_int8: bool = False


def rule(
    code: str,
    operators: str,
    description: str,
    *,
    exact: bool = True,
    asked_by: tuple[str, ...] = (),
    finer_than_int8: bool = False,
) -> Callable[[Write], Rule]:
    """The function's docstring is what `npufit explain` says."""

    def define(write: Write) -> Rule:
        summary = f"{', '.join(operators.split()) or 'any operator'}: {description}"
        text = " ".join((inspect.getdoc(write) or "").split())
        codes.register(code, summary, text, "exact rule" if exact else "approximate rule")
        names = tuple(operators.split())
        return Rule(code, names, description, write, exact, asked_by, finer_than_int8)

    return define
