"""What a family of fast forms is."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from npufit import codes
from npufit.profiles.cost import CostModel
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import Rule

# The numbers that tell one form of a family from the others.
Variant = tuple[int, ...]
# The variants for a node, each with a guess of its seconds, in the order in which to try them.
Guess = Callable[[ir.Node, CostModel], Iterable[tuple[Variant, float]]]
# It sees the model at the target's opset, so it writes only what all opsets spell alike.
Write = Callable[[Attempt, Variant], ir.Value]


@dataclass(frozen=True)
class Family:
    """`guess` and `write` may raise Declined."""

    code: str
    operator: str
    # Completes "npufit fix ...".
    description: str
    guess: Guess
    write: Write

    def rule(self, variant: Variant) -> Rule:
        return Rule(
            self.code, (self.operator,), self.description, lambda new: self.write(new, variant)
        )


def family(code: str, operator: str, description: str, guess: Guess) -> Callable[[Write], Family]:
    """The function's docstring is what `npufit explain` says."""

    def define(write: Write) -> Family:
        text = " ".join((inspect.getdoc(write) or "").split())
        codes.register(code, f"{operator}: {description}", text, "exact rule")
        return Family(code, operator, description, guess, write)

    return define
