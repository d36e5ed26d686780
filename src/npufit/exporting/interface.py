"""The members of the structures in the model's header."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npufit.exporting import text
from npufit.exporting.program import Program, Tensor
from npufit.runtime.cache import TOTAL, axis_of
from npufit.tensors.spec import show_shape

_TYPES = {"float16": "npufit_half", "float32": "float", "float64": "double", "bool": "bool"}
_FRAMES = {
    "rgb8": "A picture's bytes, row by row, with R, G and B for each pixel.",
    "bgr8": "A picture's bytes, row by row, with B, G and R for each pixel.",
    "nv12": "An NV12 frame without padding: BT.601, over the full range from 0 to 255.",
    "nv12-video": "An NV12 frame without padding: BT.601, with Y from 16 to 235.",
}


@dataclass(frozen=True)
class Member:
    identifier: str
    c_type: str
    rank: int
    # Whether its shape can differ from call to call.
    varies: bool
    # The lines of its comment.
    notes: list[str]
    # Whether a stream's first call must give it.
    is_needed: bool = True


def input_members(program: Program) -> list[Member]:
    calls = [*program.calls, *filter(None, [program.start])]
    forms = {n: [call.inputs[n] for call in calls if n in call.inputs] for n in program.inputs}
    optional = {state.name for state in program.state if state.output or not state.starts_empty}
    members = zip(forms, _members(forms, _input_notes(program), "input"), strict=True)
    return [replace(member, is_needed=name not in optional) for name, member in members]


def output_members(program: Program) -> list[Member]:
    forms = {n: [call.outputs[n] for call in program.calls] for n in program.calls[0].outputs}
    return _members(forms, {}, "output")


def raw_members(program: Program) -> list[Member]:
    calls, notes = program.calls, {}
    for name, scale in calls[0].entry.raw_outputs.items():
        plain = all(call.entry.raw_outputs[name].scale == scale.scale for call in calls)
        if plain and np.ndim(scale.scale) == np.ndim(scale.zero_point) == 0:
            notes[name] = f"real = (raw - ({scale.zero_point})) x {scale.scale:.9g}"
        else:
            notes[name] = "Its scales and zero points are in the header that ends in _scales.h."
    forms = {n: [call.raw_outputs[n] for call in calls] for n in calls[0].raw_outputs}
    return _members(forms, notes, "output")


def _members(
    forms: Mapping[str, Sequence[Tensor]], notes: Mapping[str, str], kind: str
) -> list[Member]:
    members = []
    for identifier, (name, own) in zip(text.identifiers(forms, kind), forms.items(), strict=True):
        spec, shapes = own[0].spec, dict.fromkeys(tensor.spec.shape for tensor in own)
        lines = [f'"{name}": {" or ".join(map(show_shape, shapes))}'.replace("?", "any")]
        lines += [notes[name]] if name in notes else []
        c_type, varies = _TYPES.get(spec.dtype, f"{spec.dtype}_t"), spec.static_shape is None
        rank, comments = len(spec.shape or ()), [*map(text.comment, lines)]
        members.append(Member(identifier, c_type, rank, varies or len(shapes) > 1, comments))
    return members


def _input_notes(program: Program) -> dict[str, str]:
    manifest = program.manifest
    notes = {noise.input: f"Give {noise.described}." for noise in manifest.noise}
    if camera := manifest.settings.compiled_camera:
        notes[camera.input] = _FRAMES[str(camera.format)]
    for spec in manifest.cache.inputs if manifest.cache else ():
        if axis_of(spec, TOTAL) is not None:
            notes[spec.name] = "For all tokens so far and this one, and then zeros."
    for name in set(program.inputs) - set(program.calls[0].inputs):
        notes[name] = "Give it in a stream's first call. Later it may be null."
    for state in program.state:
        notes[state.name] = (
            "Give it in a stream's first call. Null keeps its values."
            if state.starts_empty and not state.output
            else "The model keeps this from call to call: leave it null, unless you want to set it."
        )
    return notes
