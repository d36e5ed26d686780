"""One entry of a bundle, with its parts open."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType

from npufit.errors import NpufitError
from npufit.runtime.buffers import Buffers
from npufit.runtime.domain import require_within
from npufit.runtime.executor import Executor, as_raw, part_inputs, with_part_outputs
from npufit.runtime.manifest import Part
from npufit.runtime.program import Entry
from npufit.tensors.raw import restore
from npufit.tensors.spec import Array, Sample, TensorSpec

_NONE: Mapping[str, Array] = MappingProxyType({})


@dataclass(frozen=True)
class OpenPart:
    part: Part
    executor: Executor
    constants: Sample

    @cached_property
    def buffers(self) -> dict[str, Buffers]:
        """Empty, where the engine must make the arrays: a size is open, or an output an input."""
        part, inputs = self.part, {spec.name for spec in self.part.inputs}
        # With an open input, exporters declare the outputs wrongly.
        if not self.executor.fills_buffers or any(s.static_shape is None for s in part.inputs):
            return {}
        if any(not s.static_shape or 0 in s.static_shape or s.name in inputs for s in part.outputs):
            return {}
        return {spec.name: Buffers(spec.static_shape or (), spec.dtype) for spec in part.outputs}


class OpenEntry:
    """It takes arrays that already have the types and shapes of `inputs`."""

    def __init__(self, entry: Entry, parts: Sequence[OpenPart]) -> None:
        self.inputs, self.outputs, self._entry = entry.inputs, entry.outputs, entry
        self.parts = [parts[step.part] for step in entry.steps]

    def run(self, tensors: Sample, out: Mapping[str, Array] = _NONE) -> Sample:
        entry = self._entry
        return restore(
            self.through_parts(tensors, out), entry.raw_outputs, entry.tail, self.outputs
        )

    def through_parts(
        self, tensors: Sample, out: Mapping[str, Array] = _NONE, skips: int = 0
    ) -> Sample:
        """Every tensor that goes into a part or comes out of one, but for the last `skips`."""
        self.require_open()
        require_within(self._entry.domain, tensors)
        for opened in self.parts[: len(self.parts) - skips]:
            part = opened.part
            into = [
                out[name] if name in out else pool.take() for name, pool in opened.buffers.items()
            ]
            outputs = opened.executor.run(part_inputs(part, self._as_read(part, tensors)), into)
            outputs = as_raw(part, outputs, self._entry.raw_outputs)
            tensors = with_part_outputs(part, tensors, outputs, opened.constants)
            if opened is self.parts[0]:
                require_within(self._entry.indices, tensors, "index")
        return tensors

    def parts_with_tensors(self, tensors: Sample) -> list[tuple[OpenPart, Sample]]:
        """Each part, with tensors that include its inputs."""
        tensors = self.through_parts(tensors)
        return [(part, self._as_read(part.part, tensors)) for part in self.parts]

    def _as_read(self, part: Part, tensors: Sample) -> Sample:
        """A part reads the real values of an earlier part's integer outputs."""
        raw = self._entry.raw_outputs
        reals = {s.name: raw[s.name].to_real(tensors[s.name]) for s in part.inputs if s.name in raw}
        return {**tensors, **reals} if reals else tensors

    @property
    def raw_specs(self) -> list[TensorSpec]:
        """The parts' own outputs from which the model's are restored."""
        tail = self._entry.tail
        names = {tail[spec.name].raw if spec.name in tail else spec.name for spec in self.outputs}
        if not names & self._entry.raw_outputs.keys():  # a part for the CPU ends the model
            names = {*self._entry.raw_outputs}
        parts = [part.part for part in self.parts]
        names.update(*([p.copies[name] for name in p.copies if name in names] for p in parts))
        return [spec for part in parts for spec in part.outputs if spec.name in names]

    def require_open(self) -> None:
        if not self.parts:
            raise NpufitError("this model is closed. Load it again.")
