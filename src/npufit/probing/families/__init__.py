"""What is tried for each operator."""

from npufit.probing.case import Family
from npufit.probing.families import along_axes, elementwise, movement, others, windows


def all_families() -> list[Family]:
    modules = (elementwise, along_axes, windows, movement, others)
    return [family for module in modules for family in module.families()]
