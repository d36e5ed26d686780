"""What a bundle needs of its inputs' values. Each call checks it, here and in exporting/c/run.c."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Dict

import numpy as np

from npufit.bounds import Bounds, show_number
from npufit.errors import NpufitError
from npufit.tensors.spec import Array

# By input name.
Domain = Dict[str, Bounds]


def intersection(*domains: Mapping[str, Bounds]) -> Domain:
    """What all of them allow. It keeps the reasons of the limits that remain."""
    names = dict.fromkeys(name for domain in domains for name in domain)
    return {name: _tightest([own[name] for own in domains if name in own]) for name in names}


def _tightest(all_bounds: list[Bounds]) -> Bounds:
    limits, reasons = {}, []
    for key, choose in (("min", max), ("max", min), ("least_peak", max)):
        if limited := [bounds for bounds in all_bounds if getattr(bounds, key) is not None]:
            values = [getattr(bounds, key) for bounds in limited]
            limits[key] = choose(values)
            reasons += limited[values.index(limits[key])].reason.split("; ")
    zeros = [bounds.or_zeros for bounds in all_bounds if bounds.least_peak is not None]
    reason = "; ".join(dict.fromkeys(filter(None, reasons)))
    return Bounds(**limits, reason=reason, or_zeros=bool(zeros) and all(zeros))


def breach(bounds: Bounds, array: Array) -> str | None:
    """What lies outside, such as "holds -1". A NaN is within any bounds."""
    if not array.size:
        return None
    low, high = (bound.reduce(array, axis=None).item() + 0 for bound in (np.fmin, np.fmax))
    if bounds.min is not None and low < bounds.min:
        return f"holds {show_number(low)}"
    if bounds.max is not None and high > bounds.max:
        return f"holds {show_number(high)}"
    is_exempt = bounds.or_zeros and low == high == 0
    if bounds.least_peak is not None and max(-low, high) < bounds.least_peak and not is_exempt:
        return f"has a largest magnitude of {show_number(max(abs(low), abs(high)))}"
    return None


def contains(domain: Mapping[str, Bounds], sample: Mapping[str, Array]) -> bool:
    return not any(breach(bounds, sample[name]) for name, bounds in domain.items())


def require_within(
    domain: Mapping[str, Bounds], sample: Mapping[str, Array], kind: str = "input"
) -> None:
    for name, bounds in domain.items():
        if found := breach(bounds, sample[name]):
            raise NpufitError(f"{kind} {name!r} {found}, {bounds.refusal}")
