"""The rounding floor: what rounding alone does to the original's answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from npufit.tensors.spec import Array, Sample


@dataclass(frozen=True)
class Selected:
    """Outputs whose rows one selection chose, such as a TopK or a non-maximum suppression."""

    # Each output's axis of rows.
    axes: Mapping[str, int]
    # How many selections are made side by side, along the axes before that.
    lanes: int = 1


@dataclass(frozen=True)
class TieTolerance:
    """What the outputs of one sample become when its near-ties fall the other way."""

    # For a selected output, its value in each try. For another, its lowest and highest values.
    seen: Mapping[str, Sequence[Array]] = field(default_factory=dict)
    selections: Sequence[Selected] = ()


class Floor(Protocol):
    """It costs runs of the original, so it is measured only as far as a verdict asks."""

    @property
    def precision(self) -> str: ...

    def noise(self, draw: int, sample: int) -> Sample | None:
        """How far one way of rounding moves the float outputs. None: there are no more ways."""

    def ties(self, sample: int) -> TieTolerance: ...


@dataclass(frozen=True)
class KnownFloor:
    """One that was measured earlier. With nothing in it, only the least floor holds."""

    precision: str
    draws: Sequence[Sequence[Sample]] = ()
    all_ties: Sequence[TieTolerance] = ()

    def noise(self, draw: int, sample: int) -> Sample | None:
        return self.draws[draw][sample] if draw < len(self.draws) else None

    def ties(self, sample: int) -> TieTolerance:
        return self.all_ties[sample] if self.all_ties else TieTolerance()
