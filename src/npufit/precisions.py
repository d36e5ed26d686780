"""What each precision implies. Options, profiles and manifests hold only its name."""

from __future__ import annotations

from typing import NamedTuple


class Precision(NamedTuple):
    # The default of --tolerance. It also ranks the precisions: a larger one is coarser.
    tolerance: float
    # Each integer up to here is exact. A calibrated scale keeps only the ends of a range exact.
    largest_integer: int
    # No rounding floor is below these: a share of each value, and of the spread.
    least_floor: tuple[float, float]
    # What is exact in the imitation is this uncertain: a share of itself, or of an integer's span.
    least_uncertainty: float
    # A lone probability that is nearer to 0 or 1 than this is like any other such.
    faint_probability: float
    # Of a float: the bits after the point that the imitation keeps.
    bits: int = 0
    # Of an integer: the steps between the two ends of a tensor's range.
    steps: int = 0
    # A state that keeps this share of a change for many steps moves by less than its own rounding.
    drifts_from: float = 1e-3
    # It computes as the original does, but for the order of sums.
    is_full: bool = False
    # Values end at 65,504, and small ones become zero.
    has_fp16_range: bool = False
    # A build chooses scales from real samples.
    needs_calibration: bool = False
    # Rounding shows in the answers, so they are held to their typical error and to wider limits.
    is_coarse: bool = False

    @property
    def is_integer(self) -> bool:
        """Its rounding is a share of a tensor's range, and not of each value."""
        return self.steps > 0


# A target's default is the first of these that it has.
PRECISIONS = {
    # Fewer bits than float32 has, as engines sum in another order and have functions of their own.
    "fp32": Precision(1e-3, 1 << 24, (2**-21, 2.5e-5), 2**-21, 1e-3, bits=17, is_full=True),
    "fp16": Precision(
        2e-2, 2048, (2**-12, 1e-3), 2**-12, 1e-2, bits=10, drifts_from=0.25, has_fp16_range=True
    ),
    "bf16": Precision(2e-2, 256, (2**-9, 5e-3), 2**-9, 2e-2, bits=7),
    "int8": Precision(
        tolerance=1e-1,
        largest_integer=1,
        least_floor=(0.0, 5e-3),
        least_uncertainty=2**-10,
        faint_probability=3e-2,
        steps=255,
        needs_calibration=True,
        is_coarse=True,
    ),
}


# An int8 build that keeps all of its layers in 16 bits. It has int8's profile and limits.
W8A16 = "w8a16"
PRECISION_OPTIONS = (*PRECISIONS, W8A16)


def coarser(first: str, second: str) -> str:
    return max(first, second, key=lambda name: PRECISIONS[name].tolerance)
