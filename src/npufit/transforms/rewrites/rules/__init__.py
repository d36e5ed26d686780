"""One file a rule family. A rule knows no vendor."""

import pkgutil
from functools import cache
from importlib import import_module

from npufit.transforms.rewrites.rule import Rule


@cache
def all_rules() -> tuple[Rule, ...]:
    """In the order of their codes, which is the order in which they are tried."""
    modules = [import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    found = {item for module in modules for item in vars(module).values() if isinstance(item, Rule)}
    return tuple(sorted(found, key=lambda rule: rule.code))
