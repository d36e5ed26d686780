"""Reading the judge's comparisons: how bad one is, and why."""

from __future__ import annotations

import math
from dataclasses import replace

from npufit.results import Comparison, OutputComparison
from npufit.verdict.sameness import MOST_OVER_FLOOR


def severity(comparison: Comparison) -> float:
    """How far the worst output is from what it is held to. Up to 1, it agrees."""
    return max((_severity(o, comparison.tolerance) for o in comparison.outputs), default=0.0)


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
    return max(math.inf if output.error is None else output.error for output in comparison.outputs)


def is_another_function(comparison: Comparison) -> bool:
    return any(output.same_function is False for output in comparison.outputs)


def is_only_imprecise(comparison: Comparison) -> bool:
    return not comparison.agrees and not is_another_function(comparison)


def with_screened(held_out: Comparison, widened: Comparison | None) -> Comparison:
    """`widened` has the calibrated samples too. They flatter a model, so each must agree."""
    if widened is None:
        return held_out
    outputs = {output.name: output for output in held_out.outputs}
    for wide in widened.outputs:
        own = outputs.get(wide.name, wide)
        worse = max(own, wide, key=lambda o: (not o.agrees, _severity(o, held_out.tolerance)))
        outputs[wide.name] = replace(
            own if own.same_function is False else worse,
            over_floor=own.over_floor,
            top1_agreement=wide.top1_agreement,
            top1_samples=wide.top1_samples,
            top1_at_least=wide.top1_at_least,
        )
    agrees, screened = held_out.agrees and widened.agrees, widened.samples - held_out.samples
    return replace(held_out, agrees=agrees, outputs=tuple(outputs.values()), screened=screened)
