"""What a rule is. A file in `rules/` that defines one is all the registration there is."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module

import onnx_ir as ir

from npufit.transforms.rewrites import rules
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

    @property
    def explanation(self) -> str:
        return " ".join((inspect.getdoc(self.write) or "").split())


def rule(
    code: str,
    operators: str,
    description: str,
    *,
    exact: bool = True,
    asked_by: tuple[str, ...] = (),
) -> Callable[[Write], Rule]:
    """The function's docstring is what `npufit explain` says."""
    return lambda write: Rule(code, tuple(operators.split()), description, write, exact, asked_by)


@cache
def all_rules() -> tuple[Rule, ...]:
    """In the order of their codes, which is the order in which they are tried."""
    modules = [
        import_module(f"{rules.__name__}.{module.name}")
        for module in pkgutil.iter_modules(rules.__path__)
    ]
    found = {each for module in modules for each in vars(module).values() if isinstance(each, Rule)}
    return tuple(sorted(found, key=lambda each: each.code))
