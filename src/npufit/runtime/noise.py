"""Inputs that stand for the original's random nodes. A caller may give them or leave them out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npufit.tensors.spec import Array, Sample, TensorSpec

# A uniform draw is never 0 or 1, and models take its logarithm. Rounding must not make it either.
_FP16_LEAST, _FP16_STEP = 2.0**-14, 2.0**-11


@dataclass(frozen=True)
class NoiseInput:
    """Its values are `offset + scale * draw`, for draws from the standard distribution."""

    input: str
    # The original's random node.
    node: str
    distribution: str
    offset: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.distribution not in ("normal", "uniform", "gumbel"):
            raise ValueError(f"there is no {self.distribution!r} noise")

    @property
    def described(self) -> str:
        return {
            "normal": f"normal noise of mean {self.offset:g} and deviation {self.scale:g}",
            "uniform": f"uniform noise from {self.offset:g} to {self.offset + self.scale:g}",
            "gumbel": "standard Gumbel noise",
        }[self.distribution]

    def draw(self, shape: Sequence[int], random: np.random.Generator, *, fp16: bool) -> Array:
        values = getattr(random, self.distribution)(size=shape)
        if fp16 and self.distribution == "uniform":
            values = np.clip(values, _FP16_LEAST, 1 - _FP16_STEP)
        return np.asarray(self.offset + self.scale * values, np.float32)


def missing_noise(
    noise: Iterable[NoiseInput],
    inputs: Sequence[TensorSpec],
    given: Mapping[str, Any],
    seed: int | None = None,
    *,
    fp16: bool,
) -> Sample:
    """Those of `inputs` that are noise and not given. Without a seed, each call draws anew."""
    shapes = {spec.name: spec.static_shape or () for spec in inputs}
    return {
        source.input: source.draw(
            shapes[source.input],
            np.random.default_rng(None if seed is None else [seed, place, 1]),
            fp16=fp16,
        )
        for place, source in enumerate(noise)
        if source.input in shapes and source.input not in given
    }
