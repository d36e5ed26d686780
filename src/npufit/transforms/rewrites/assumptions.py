"""What a rule may take an integer to hold: what the graph proves, or what a bundle will enforce."""

from collections.abc import Mapping
from functools import partial

import onnx_ir as ir

from npufit.analysis.indices import Span
from npufit.analysis.integer_bounds import IntegerBounds, overlap, type_span
from npufit.analysis.wide_integers import ANY_BYTE
from npufit.graph.cut import input_sources
from npufit.graph.queries import name_of


class Assumptions:
    """`known` holds for each input that the original takes, or is enforced already.

    `masks` are the inputs that may get bounds, with what their samples hold. `fix` has none,
    and nothing `checks_indices` for it.
    """

    def __init__(
        self,
        known: Mapping[str, Span] | None = None,
        masks: Mapping[str, Span] | None = None,
        *,
        checks_indices: bool = False,
    ) -> None:
        self._known, self._masks = dict(known or {}), masks or {}
        # The bounds that this rule needs beyond the known ones.
        self.made: dict[str, Span] = {}
        self._bounds_for = partial(IntegerBounds, trusts_indices=checks_indices)
        self.bounds = self._bounds_for(self._known)

    @property
    def spans(self) -> dict[str, Span]:
        return self._known | self.made

    def keep_within(self, value: ir.Value, largest: float) -> bool:
        """Whether its magnitude is at most this. It takes the widest bounds that make it so."""
        if self._holds(self.bounds, value, largest):
            return True
        masks = [source for source in input_sources(value) if name_of(source) in self._masks]
        known = self.spans
        for span in (ANY_BYTE, (0, 1)) if masks else ():
            made = {}
            for mask in masks:
                seen, own = self._masks[name := name_of(mask)], overlap(span, type_span(mask))
                if overlap(own, seen) == seen:
                    # In int8, a scale ends at the largest value of the samples.
                    own = (0, seen[1]) if largest == 1 and not own[0] else own
                    made[name] = overlap(own, known.get(name, own))
            if self._holds(bounds := self._bounds_for(known | made), value, largest):
                self.made, self.bounds = self.made | made, bounds
                return True
        return False

    @staticmethod
    def _holds(bounds: IntegerBounds, value: ir.Value, largest: float) -> bool:
        return bounds.largest(value) <= largest and not bounds.wraps(value)
