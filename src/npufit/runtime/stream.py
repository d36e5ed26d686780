"""A run of steps, in which some outputs of each step are inputs of the next."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from npufit.errors import NpufitError
from npufit.runtime.program import State
from npufit.tensors.spec import Arrays, Sample, TensorSpec


class Stream(Protocol):
    """It has its own state, so one model can serve many."""

    def run(self, inputs: Arrays) -> Sample:
        """One step: from the original's inputs to its outputs, both without the state."""

    def reset(self) -> None:
        """Starts again from the first state."""


class StateStream:
    """A state that is given among the inputs replaces its own."""

    def __init__(
        self, call: Callable[[Arrays], Sample], state: Sequence[State], first: Sample
    ) -> None:
        self._call, self._pairs, self._first = call, state, first
        self._state = first

    def run(self, inputs: Arrays) -> Sample:
        outputs = self._call({**self._state, **inputs} if isinstance(inputs, Mapping) else inputs)
        self._state = {pair.input: outputs[pair.output] for pair in self._pairs}
        shown = shown_outputs(outputs, [pair.output for pair in self._pairs])
        return {name: outputs[name].copy() if self._pairs else outputs[name] for name in shown}

    def reset(self) -> None:
        self._state = self._first


def shown_outputs(outputs: Collection[str], state: Collection[str]) -> list[str]:
    """Those that are no state; or all, as a cell's only output is also its answer."""
    return [name for name in outputs if name not in state] or [*outputs]


def require_by_name(inputs: object, specs: Sequence[TensorSpec]) -> None:
    if not isinstance(inputs, Mapping):
        example = ", ".join(f"{spec.name!r}: array" for spec in specs)
        raise NpufitError(f"run takes arrays by input name, as in run({{{example}}}).")
