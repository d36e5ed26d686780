"""Running an entry of fixed size over tensors of any length. docs/windows.md explains it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Optional

import numpy as np

from npufit.errors import NpufitError
from npufit.tensors.spec import Array, Sample, TensorSpec, show_shape

_BUILD_AGAIN = "Build the bundle again with such samples among --inputs."


@dataclass(frozen=True)
class Scaling:
    """Takes a length n to (n * times + plus) // over."""

    times: int = 1
    plus: int = 0
    over: int = 1

    def of(self, length: int) -> int:
        return (length * self.times + self.plus) // self.over


@dataclass(frozen=True)
class Length:
    """A tensor's true length: that of the input `source`, through each scaling in turn."""

    source: str
    scalings: tuple[Scaling, ...] = ()

    def of(self, lengths: Mapping[str, int]) -> int:
        length = lengths[self.source]
        for scaling in self.scalings:
            length = scaling.of(length)
        return length


@dataclass(frozen=True)
class Strip:
    """A tensor that is cut along one axis."""

    name: str
    # Of one window. The entry may hold the same values in another shape.
    shape: tuple[int, ...]
    axis: int
    # How far it moves from one window to the next.
    hop: int
    length: Length
    # Of an output: how many of its first positions are wrong, in each window but the first.
    skip: int = 0

    @property
    def size(self) -> int:
        return self.shape[self.axis]

    def with_length(self, length: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], length, *self.shape[self.axis + 1 :])


@dataclass(frozen=True)
class Windows:
    """How an entry's tensors are cut. Its other inputs go whole into each window."""

    inputs: tuple[Strip, ...]
    # Inputs that are 1 up to a tensor's true end, and 0 past it.
    masks: tuple[Strip, ...]
    outputs: tuple[Strip, ...]
    # Of the first input. Below this length, a layer would be left with nothing.
    shortest: int = 0

    def check(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
        """Raises a ValueError if it does not suit the entry that has these tensors."""
        sources = {strip.name for strip in self.inputs}
        if not sources or {strip.name for strip in self.outputs} != {spec.name for spec in outputs}:
            raise ValueError("its windows do not match their entry")
        for strips, specs in ((self.inputs + self.masks, inputs), (self.outputs, outputs)):
            sizes = {spec.name: math.prod(spec.static_shape or ()) for spec in specs}
            for strip in strips:
                if (
                    sizes.get(strip.name) != math.prod(strip.shape)
                    or not 0 <= strip.axis < len(strip.shape)
                    or min(strip.hop, strip.skip + 1, *(s.over for s in strip.length.scalings)) < 1
                    or strip.length.source not in sources
                ):
                    raise ValueError(f"the windows of {strip.name!r} do not match their entry")
        if any(strip.skip + strip.hop > strip.size for strip in self.outputs):
            raise ValueError("its windows leave gaps")

    def cut(self, tensors: Sample, specs: Sequence[TensorSpec]) -> Iterator[Sample]:
        """The entry's inputs for each window. `specs` are the entry's."""
        lengths = self._lengths(tensors)
        cut = {strip.name for strip in (*self.inputs, *self.masks)}
        for spec in specs:
            if spec.name not in cut and not spec.takes(shape := tensors[spec.name].shape):
                raise NpufitError(
                    f"with these inputs, {spec.name!r} is {show_shape(shape)}, and the windows "
                    f"take it as {show_shape(spec.shape)}. {_BUILD_AGAIN}"
                )
        count = 1 + max(0, *(-((s.size - lengths[s.name]) // s.hop) for s in self.inputs))
        for index in range(count):
            window = {s.name: _window(tensors[s.name], s, index) for s in self.inputs}
            for mask in self.masks:
                window[mask.name] = (
                    np.arange(mask.size) < mask.length.of(lengths) - index * mask.hop
                )
            yield {
                spec.name: np.asarray(window[spec.name], spec.dtype).reshape(spec.static_shape)
                if spec.name in window
                else tensors[spec.name]
                for spec in specs
            }

    def run(
        self, tensors: Sample, specs: Sequence[TensorSpec], entry: Callable[[Sample], Sample]
    ) -> Sample:
        """The outputs at their true lengths."""
        lengths = self._lengths(tensors)
        results: Sample = {}
        for index, window in enumerate(self.cut(tensors, specs)):
            made = entry(window)
            for strip in self.outputs:
                part = made[strip.name].reshape(strip.shape)
                if not index:
                    shape = strip.with_length(max(strip.length.of(lengths), 0))
                    results[strip.name] = np.empty(shape, part.dtype)
                # The next window writes over the wrong end of this one.
                skip = strip.skip if index else 0
                rest = results[strip.name].swapaxes(0, strip.axis)[index * strip.hop + skip :]
                kept = part.swapaxes(0, strip.axis)[skip : skip + len(rest)]
                rest[: len(kept)] = kept
        return results

    def _lengths(self, tensors: Sample) -> dict[str, int]:
        lengths = {}
        for strip in self.inputs:
            shape = tensors[strip.name].shape
            if len(shape) != len(strip.shape) or shape != strip.with_length(shape[strip.axis]):
                raise NpufitError(
                    f"with these inputs, {strip.name!r} is {show_shape(shape)}. The bundle cuts it "
                    f"into windows of {show_shape(strip.shape)}, so only axis {strip.axis} may "
                    f"change. {_BUILD_AGAIN}"
                )
            lengths[strip.name] = shape[strip.axis]
        if (length := lengths[self.inputs[0].name]) < self.shortest:
            raise NpufitError(
                f"with these inputs, {self.inputs[0].name!r} has a length of {length}, and the "
                f"layers after it need {self.shortest} at least. Give a longer input."
            )
        return lengths


@dataclass(frozen=True)
class Link:
    """One of the entries that run in turn as one call. Tensors pass between them by name."""

    entry: int
    # None: it runs once, at the true sizes.
    windows: Optional[Windows] = None


def _window(array: Array, strip: Strip, index: int) -> Array:
    """Past the end the values repeat: zeros could give a NaN, which no mask takes away."""
    if not array.size:
        return np.ones(strip.shape, array.dtype)
    places = np.arange(strip.size) + index * strip.hop
    return array.take(places, strip.axis, mode="wrap")
