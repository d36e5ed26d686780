"""The names of boards, and the other names of chips, that stand for a target.

A vendor lists them in `boards.toml` beside its profiles: a table for each target, and in it the
boards of each chip. A maker's name in brackets may be left out.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

FILE = "boards.toml"


@dataclass(frozen=True)
class Alias:
    name: str
    chip: str
    target: str

    def __str__(self) -> str:
        return repr(self.name) + f" ({self.chip})" * (self.name != self.chip)

    @property
    def notice(self) -> str:
        what = self.chip if self.name == self.chip else f"{self.name} has the {self.chip}, which"
        return f"the {what} is the target {self.target}"


def plain_spelling(name: str) -> str:
    """The same for "Orange Pi 5+", "orangepi5-plus" and "ORANGE_PI_5_PLUS"."""
    return re.sub(r"[\s_-]", "", name.lower().replace("+", "plus"))


def meant_by(spelling: str, known: Mapping[str, Alias]) -> list[Alias]:
    """For a name that lacks its end: one board of each target that it may stand for."""
    longer = sorted((own for own in known if own.startswith(spelling)), key=len)
    by_target: dict[str, Alias] = {}
    for alias in (known[own] for own in longer):
        by_target.setdefault(alias.target, alias)
    return [*by_target.values()]


def aliases_in(table: Mapping[str, Mapping[str, Sequence[str]]]) -> Iterator[tuple[str, Alias]]:
    """Each with a plain spelling."""
    for target, chips in table.items():
        for chip, boards in chips.items():
            for name in (chip, *boards):
                alias = Alias(re.sub(r"[()]", "", name), chip, target)
                yield plain_spelling(alias.name), alias
                yield plain_spelling(name.rpartition(")")[2]), alias
