"""Reading the judge's comparisons: how bad one is, and why."""

from __future__ import annotations

import math
from dataclasses import replace

from npufit.results import Comparison, OutputComparison
from npufit.verdict.sameness import MOST_OVER_FLOOR


def severity(comparison: Comparison) -> float:
    """How far the worst output is from what it is held to. Up to 1, it agrees."""
    return max((_severity(each, comparison.tolerance) for each in comparison.outputs), default=0.0)


def _severity(output: OutputComparison, tolerance: float) -> float:
    if output.error is None:
        return math.inf
    if output.loss is not None and output.limit:
        share = output.loss / output.limit
    else:
        share = output.error / (tolerance or 1e-12)
    if output.agrees:
        return min(share, 1.0)
    return max(share, (output.over_floor or 0) / MOST_OVER_FLOOR, 1.0)


def worst_error(comparison: Comparison) -> float:
    return max(math.inf if each.error is None else each.error for each in comparison.outputs)


def is_another_function(comparison: Comparison) -> bool:
    return any(each.same_function is False for each in comparison.outputs)


def is_only_imprecise(comparison: Comparison) -> bool:
    return not comparison.agrees and not is_another_function(comparison)


def with_screened(held_out: Comparison, widened: Comparison | None) -> Comparison:
    """`widened` has the calibrated samples too. They flatter a model, so each must agree."""
    if widened is None:
        return held_out
    outputs = {each.name: each for each in held_out.outputs}
    for wide in widened.outputs:
        own = outputs.get(wide.name, wide)
        worse = max(own, wide, key=lambda e: (not e.agrees, _severity(e, held_out.tolerance)))
        outputs[wide.name] = replace(
            own if own.same_function is False else worse,
            over_floor=own.over_floor,
            top1_agreement=wide.top1_agreement,
            top1_samples=wide.top1_samples,
            top1_at_least=wide.top1_at_least,
        )
    agrees, screened = held_out.agrees and widened.agrees, widened.samples - held_out.samples
    return replace(held_out, agrees=agrees, outputs=tuple(outputs.values()), screened=screened)
