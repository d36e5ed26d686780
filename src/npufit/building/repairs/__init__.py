"""One file for each way to improve a trial. docs/development.md says how to add one."""

from importlib import import_module
from pkgutil import iter_modules

from npufit.building.search.search import Repair


def all_repairs() -> list[Repair]:
    """Each file here defines one, and nothing else registers it."""
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return sorted((module.REPAIR for module in modules), key=lambda repair: repair.order)
