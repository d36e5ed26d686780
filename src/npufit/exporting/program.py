"""A manifest as the tables of c/program.h. Each change of a tensor's form is a step of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from npufit.bounds import Bounds
from npufit.errors import NpufitError
from npufit.runtime.cache import NEW, PAST, axis_of, shape_at
from npufit.runtime.manifest import Manifest, Part
from npufit.runtime.program import Entry
from npufit.runtime.stream import shown_outputs
from npufit.tensors.archive import read_npz
from npufit.tensors.raw import Quantization, View
from npufit.tensors.spec import Array, Size, TensorSpec, show_shape

MOST_AXES = 8
_COUNTER = "tokens so far"


@dataclass(eq=False)
class Tensor:
    spec: TensorSpec
    borrowed: bool
    # Its first values. None: zeros.
    values: Array | None = None


@dataclass(frozen=True)
class Step:
    """`RUN` has a part, a check has a source, and the others have a source and a target."""

    action: str
    part: int | None = None
    source: Tensor | None = None
    target: Tensor | None = None
    scales: Quantization | None = None
    view: View | None = None
    bounds: Bounds | None = None


@dataclass(frozen=True)
class State:
    name: str
    # What gives its next value, if anything does.
    output: str | None = None
    axis: int | None = None
    starts_empty: bool = False


@dataclass
class Call:
    """One entry. Its tensors go by the model's names."""

    entry: Entry
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    raw_outputs: dict[str, Tensor] = field(default_factory=dict)
    next_state: dict[str, Tensor] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    raw_step_count: int = 0
    # All that is made so far, and the floats of those that are raw.
    known: dict[str, Tensor] = field(default_factory=dict)
    reals: dict[str, Tensor] = field(default_factory=dict)


class Program:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self.manifest = folder, manifest
        self.tensors: list[Tensor] = []
        # For each part, the tensors of its inputs and then of its outputs.
        self.ports: dict[int, list[Tensor]] = {}
        cache = manifest.cache
        self.counter = (cache.length or _COUNTER) if cache else None
        self.state = _state_of(manifest, self.counter)
        self._held = {state.name: self._state_tensor(state) for state in self.state}
        entries = manifest.entries[:1] if cache else manifest.entries
        self.calls = [self._call(entry, starts=False) for entry in entries]
        starts = cache and manifest.entries[1:]
        self.start = self._call(manifest.entries[1], starts=True) if starts else None
        self.inputs = [*{**self.calls[0].inputs, **(self.start.inputs if self.start else {})}]

    def add_tensor(
        self, spec: TensorSpec, *, borrowed: bool = False, values: Array | None = None
    ) -> Tensor:
        if np.dtype(spec.dtype).kind not in "biuf" or len(spec.shape or ()) > MOST_AXES:
            raise NpufitError(
                f"{spec.name!r} is {spec.dtype} {show_shape(spec.shape)}, and the C code takes "
                f"plain numbers with up to {MOST_AXES} axes. Use this bundle from Python."
            )
        self.tensors.append(Tensor(spec, borrowed or spec.static_shape is None, values))
        return self.tensors[-1]

    def add_part(self, call: Call, part: Part) -> None:
        """One that the manifest does not list. It runs at the end of this call."""
        self.manifest = replace(self.manifest, parts=(*self.manifest.parts, part))
        self._run(call, len(self.manifest.parts) - 1)

    def _state_tensor(self, state: State) -> Tensor:
        entries = self.manifest.entries[: 1 if self.manifest.cache else None]
        specs = {spec for entry in entries for spec in entry.inputs if spec.name == state.name}
        specs = specs or {TensorSpec(state.name, "int64", (1,))}  # a counter that no part reads
        if len(specs) > 1 or (spec := specs.pop()).static_shape is None:
            raise NpufitError(
                f"the state {state.name!r} changes its shape, and in C it has one. Build the "
                "bundle with one --shape for it."
            )
        files = [s.initial for s in self.manifest.state if s.input == state.name and s.initial]
        first = [read_npz(self.manifest.checked_file(self._folder, file)) for file in files]
        return self.add_tensor(spec, values=spec.accept(first[0][state.name]) if first else None)

    def _call(self, entry: Entry, *, starts: bool) -> Call:
        call, camera = Call(entry), self.manifest.settings.compiled_camera
        for spec in entry.inputs:
            if spec.shape is None:
                raise NpufitError(
                    f"input {spec.name!r} has an unknown rank, and C needs that. Build the bundle "
                    "with a --shape for it."
                )
            form = camera.frame if camera and spec.name == camera.input else spec
            call.inputs[spec.name] = self._held.get(spec.name) or self.add_tensor(
                form, borrowed=True
            )
        call.inputs |= {} if starts else self._held
        call.known |= call.inputs
        for name, bounds in entry.domain.items():
            call.steps.append(Step("CHECK_BOUNDS", source=call.inputs[name], bounds=bounds))
        for step in entry.steps:
            self._run(call, step.part)
            for name, bounds in entry.indices.items() if step is entry.steps[0] else ():
                call.steps.append(Step("CHECK_INDEX", source=call.known[name], bounds=bounds))
        outputs = {spec.name for spec in entry.outputs}
        for state in self.state:
            if state.output in outputs and state.starts_empty == starts:
                held = self._held[state.name].spec
                shape = [1 if n == state.axis else size for n, size in enumerate(held.shape or ())]
                wanted = replace(held, name=state.output, shape=tuple(shape))
                call.next_state[state.name] = self._as(call, self._output(call, wanted), wanted)
                self._check_finite(call, state.output, call.next_state[state.name])
        call.raw_step_count = len(call.steps)
        for spec in () if starts else self._shown(entry):
            call.outputs[spec.name] = self._output(call, spec)
            self._check_finite(call, spec.name, call.outputs[spec.name])
            source = entry.tail[spec.name].raw if spec.name in entry.tail else spec.name
            call.raw_outputs |= {source: call.known[source]} if entry.raw_outputs else {}
        return call

    def _check_finite(self, call: Call, name: str, output: Tensor) -> None:
        if name in self.manifest.finite:
            call.steps.append(Step("CHECK_FINITE", source=output))

    def _shown(self, entry: Entry) -> list[TensorSpec]:
        own = {spec.name: spec for spec in entry.outputs}
        if not (cache := self.manifest.cache):
            return [own[n] for n in shown_outputs(own, [s.output for s in self.manifest.state])]
        # The step may give them as images.
        return [
            replace(spec, shape=shape_at(spec, 0, 1))
            if spec.shape is not None and all(isinstance(s, int) or s == NEW for s in spec.shape)
            else own[spec.name]
            for spec in cache.outputs
        ]

    def _run(self, call: Call, index: int) -> None:
        part = self.manifest.parts[index]
        inputs = [self._as(call, self.real(call, spec.name), spec) for spec in part.inputs]
        # With an open input, exporters declare the outputs wrongly.
        known = all(tensor.spec.static_shape is not None for tensor in inputs)
        made = [s if known else replace(s, shape=_opened(s.shape)) for s in part.outputs]
        outputs = [*map(self.add_tensor, made)]
        self.ports[index] = [*inputs, *outputs]
        call.steps.append(Step("RUN", index))
        if part.constants:
            file = self.manifest.checked_file(self._folder, part.constants)
            for name, array in read_npz(file).items():
                spec = TensorSpec(name, array.dtype.name, array.shape)
                call.known[name] = self.add_tensor(spec, values=array)
        call.known |= {tensor.spec.name: tensor for tensor in outputs}
        call.known |= {name: call.known[source] for name, source in part.copies.items()}

    def real(self, call: Call, name: str) -> Tensor:
        """The floats that an integer output stands for."""
        if name not in call.entry.raw_outputs:
            return call.known[name]
        if name not in call.reals:
            raw, scales = call.known[name], call.entry.raw_outputs[name]
            call.reals[name] = self.add_tensor(replace(raw.spec, dtype="float32"))
            call.steps.append(Step("DEQUANTIZE", None, raw, call.reals[name], scales))
        return call.reals[name]

    def _output(self, call: Call, spec: TensorSpec) -> Tensor:
        if view := call.entry.tail.get(spec.name):
            source, target = self.real(call, view.raw), self.add_tensor(spec)
            call.steps.append(Step("PICK", None, source, target, view=view))
            return target
        source = call.known[spec.name]
        if source in self._held.values():  # a state changes before the caller reads the outputs
            return self._cast(call, source, replace(source.spec, name=spec.name))
        return source if source.spec.static_shape is None else self._as(call, source, spec)

    def _as(self, call: Call, source: Tensor, spec: TensorSpec) -> Tensor:
        """The same values in this type and shape."""
        if spec.static_shape is None:
            spec = replace(spec, shape=source.spec.shape)
        same = (source.spec.dtype, source.spec.shape) == (spec.dtype, spec.shape)
        return source if same else self._cast(call, source, spec)

    def _cast(self, call: Call, source: Tensor, spec: TensorSpec) -> Tensor:
        if spec.static_shape is None:
            raise NpufitError(
                f"{spec.name!r} changes its type, and in C that needs a fixed size. Build the "
                "bundle with --shape."
            )
        call.steps.append(Step("CAST", None, source, target := self.add_tensor(spec)))
        return target


def _opened(shape: Sequence[Size] | None) -> tuple[Size, ...] | None:
    return tuple(None if isinstance(size, int) else size for size in shape or ()) or None


def _state_of(manifest: Manifest, counter: str | None) -> list[State]:
    cache = manifest.cache
    if not cache or not counter:
        return [State(state.input, state.output) for state in manifest.state]
    axes = {spec.name: axis_of(spec, PAST) for spec in cache.inputs}
    read = {spec.name for spec in manifest.entries[0].inputs}
    return [
        *(State(name, output, axes[name]) for name, output in cache.pairs.items() if name in read),
        *(State(name, output, None, True) for name, output in cache.kept.items() if name in read),
        State(counter),
    ]
