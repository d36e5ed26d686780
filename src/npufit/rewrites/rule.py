"""What a rule is. A file in `rules/` that defines one is all the registration there is."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module

import onnx_ir as ir

from npufit.model.edit import Draft
from npufit.rewrites import rules

# Drafts an equal form of `draft.node` and returns its result, or None where it has none.
Write = Callable[[Draft], ir.Value | None]


@dataclass(frozen=True)
class Rule:
    code: str
    operators: tuple[str, ...]
    # Completes "npufit fix ...".
    description: str
    write: Write


def rule(code: str, operators: list[str], description: str) -> Callable[[Write], Rule]:
    return lambda write: Rule(code, tuple(operators), description, write)


@cache
def all_rules() -> tuple[Rule, ...]:
    """In the order of their codes, which is the order in which they are tried."""
    modules = [
        import_module(f"{rules.__name__}.{module.name}")
        for module in pkgutil.iter_modules(rules.__path__)
    ]
    found = {each for module in modules for each in vars(module).values() if isinstance(each, Rule)}
    return tuple(sorted(found, key=lambda each: each.code))
