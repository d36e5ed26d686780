"""A backend's compilation of a model, with the edges that the settings ask for."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from npufit.backends.protocol import Compilation, Int8Plan, Request
from npufit.building.compiler.camera_input import for_camera
from npufit.building.compiler.parts import compile_parts
from npufit.graph.given_ranges import given_ranges
from npufit.graph.queries import specs_of
from npufit.job.target import Target
from npufit.reference.reference import Reference
from npufit.tensors.camera import framed
from npufit.tensors.raw import restore
from npufit.transforms.stripping.tail import cut_tail

# A vendor's quantizer holds its samples in memory, and a bundle keeps them for the simulator.
MOST_FOR_A_VENDOR = 100
# They then serve only the tensors that the compiler makes itself.
_BESIDE_GIVEN_RANGES = 16


def compile_for(
    target: Target,
    model: ir.Model,
    reference: Reference,
    folder: Path,
    requested: Sequence[str],
    plan: Int8Plan,
) -> Compilation:
    """Its outputs are in the original's names and types, whatever the part's are."""
    settings, outputs = target.settings, specs_of(model.graph.outputs)
    model, tail = cut_tail(model) if settings.raw_outputs else (model, {})
    camera = settings.compiled_camera
    if camera and not target.devices:  # else each part that reads the picture is changed
        model = for_camera(model, camera)
    samples = [framed(sample, camera) for sample in reference.samples]
    most = _BESIDE_GIVEN_RANGES if given_ranges(model.graph) else MOST_FOR_A_VENDOR
    chosen = reference.calibration.with_ends(most)
    calibration = replace(chosen, read=lambda: (framed(sample, camera) for sample in chosen.read()))
    request = Request(model, settings, samples, folder, calibration, requested=requested, plan=plan)
    built = compile_parts(target, request) if target.devices else target.compile(request)
    restored = [restore(result, built.raw_outputs, tail, outputs) for result in built.outputs]
    return replace(built, outputs=restored, tail=tail)
