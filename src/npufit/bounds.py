"""The values that a bundle takes in one input. It is part of a result, so it needs no NumPy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Union

# An integer stays one in JSON.
Limit = Union[int, float, None]


@dataclass(frozen=True)
class Bounds:
    """For one input. Each limit is itself allowed, and None is no limit."""

    min: Limit = None
    max: Limit = None
    # The input's largest magnitude must be at least this.
    least_peak: Limit = None
    # Why, as a clause that follows a colon: "it is an index into 'table'".
    reason: str = ""
    # Whether an input of only zeros is allowed in spite of `least_peak`.
    or_zeros: bool = False

    def __str__(self) -> str:
        low, high, peak = map(show_number, (self.min, self.max, self.least_peak))
        span = f"from {low} to {high}" if low and high else f"of at least {low}" if low else ""
        span = span or (high and f"of at most {high}")
        size = (
            peak
            and f"of which at least one is as large as {peak}" + ", or all are zero" * self.or_zeros
        )
        needs = ", ".join(filter(None, [f"values {span}".strip(), size]))
        return needs + f": {self.reason}" * bool(self.reason)

    @property
    def refusal(self) -> str:
        """The end of the error, after the input and its value."""
        return f"but this bundle takes only {self}. Give an input within these bounds."


def show_number(number: Limit) -> str:
    return "" if number is None else f"{number:,}" if isinstance(number, int) else f"{number:.7g}"
