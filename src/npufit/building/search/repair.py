"""What a repair is. Each file in `repairs/` defines one, and nothing else registers it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING

from npufit.building import repairs
from npufit.building.search.plan import Plan, Trial

if TYPE_CHECKING:
    from npufit.building.search.search import Search

# Words that complete "trying ...", and the plan.
Proposals = Iterator[tuple[str, Plan]]


def no_worse(old: Trial, new: Trial) -> bool:
    return new.score <= old.score


def always(old: Trial, new: Trial) -> bool:
    """For a step on the way, after which the next failure shows."""
    return True


@dataclass(frozen=True)
class Repair:
    # Repairs with lower numbers are asked first.
    order: int
    propose: Callable[["Search", Trial], Proposals]
    # Whether the search goes on from the new trial, and not from the old one.
    keeps: Callable[[Trial, Trial], bool] = no_worse
    # Called once on the final trial, to say what could not be repaired.
    conclude: Callable[["Search", Trial], None] | None = None


@cache
def all_repairs() -> list[Repair]:
    modules = (
        import_module(f"{repairs.__name__}.{each.name}") for each in iter_modules(repairs.__path__)
    )
    return sorted((each.REPAIR for each in modules), key=lambda each: each.order)
