"""In int8: which samples calibrate the model, and which verify it."""

from npufit.tensors.selection import Selection
from npufit.tensors.spec import Sample

# In int8, one sample in five is kept out of calibration.
_HELD_OUT_OF, _MOST_HELD_OUT, FEWEST_TO_PART, _FEW_HELD_OUT = 5, 32, 8, 10


def held_out(given: Selection) -> tuple[list[Sample], Selection, list[str]]:
    """The samples to verify on, those to calibrate on, and what to say of that."""
    if len(given) < FEWEST_TO_PART:
        notice = (
            f"with under {FEWEST_TO_PART} samples, too few to keep some out, int8 is verified on "
            "those that it was calibrated on, so it may look more accurate than it is; give "
            "about 100"
        )
        return list(given), given, [notice]
    held = given.spread(min(max(len(given) // _HELD_OUT_OF, 2), _MOST_HELD_OUT))
    notice = f"{len(held)} of the {len(given):,} samples were kept out of calibration, to verify on"
    few = "; that is too few to show a small loss, so give about 100" * (len(held) < _FEW_HELD_OUT)
    return list(held), given.without(held), [notice + few]
