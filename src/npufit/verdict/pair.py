"""One output of the original and of another model, on all samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from npufit.precisions import PRECISIONS, Precision
from npufit.tensors.spec import Array
from npufit.verdict.meaning import Meaning
from npufit.verdict.scale import Group


@dataclass(frozen=True)
class Pair:
    """The first axis counts samples, and every value is finite."""

    wanted: Array
    got: Array
    meaning: Meaning
    groups: Sequence[Group]
    precision: str
    seeded: bool
    varied: bool
    # `got` before its near-ties were settled.
    unsettled: Array | None = None

    @property
    def traits(self) -> Precision:
        return PRECISIONS[self.precision]

    def limit(self, limits: tuple[float, float]) -> float:
        return limits[self.traits.is_coarse]
