"""Whether a `.bin` is one for this part, in all that its answers would not show."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from npufit.runtime.manifest import Manifest, Part
from npufit.tensors.spec import TensorSpec, show_shape
from npufit.vendors.horizon.contents import Contents, Tensor
from npufit.vendors.horizon.names import edge_names


def in_part_order(contents: Contents, part: Part) -> Contents:
    """The compiler changes the order of the inputs, so tensors pair up by name where they can."""
    names = edge_names(spec.name for spec in (*part.inputs, *part.outputs))
    inputs, outputs = names[: len(part.inputs)], names[len(part.inputs) :]
    return replace(
        contents,
        inputs=inputs if set(inputs) == set(contents.inputs) else contents.inputs,
        outputs=outputs if set(outputs) == set(contents.outputs) else contents.outputs,
    )


def differences(contents: Contents, manifest: Manifest, part: Part) -> Iterator[str]:
    """`contents` is in the part's order."""
    if contents.chip != manifest.settings.chip:
        yield f"it is for the BPU {contents.chip}, not {manifest.settings.chip}"
    counts = len(contents.inputs), len(contents.outputs)
    if counts != (len(part.inputs), len(part.outputs)):
        yield "its inputs and outputs number {} and {}, not {} and {}".format(
            *counts, len(part.inputs), len(part.outputs)
        )
        return
    yield from _of_inputs(contents, manifest, part)
    for spec, name in zip(part.outputs, contents.outputs, strict=True):
        tensor, shape = contents.tensors[name], spec.static_shape or ()
        # An integer output has lost its last Reshape.
        raw = spec.name in manifest.raw_outputs
        fits = math.prod(shape) == math.prod(tensor.shape) if raw else shape == tensor.shape
        if not fits or tensor.dtype != spec.dtype:
            yield _other("output", spec, tensor)
    if not _same_scales(contents, manifest, part):
        yield "its integer outputs have other scales than those in the manifest"


def _of_inputs(contents: Contents, manifest: Manifest, part: Part) -> Iterator[str]:
    camera, frames = manifest.settings.compiled_camera, manifest.settings.frame_places(part)
    is_video = bool(camera and camera.format == "nv12-video")
    for place, (spec, name) in enumerate(zip(part.inputs, contents.inputs, strict=True)):
        tensor, wanted = contents.tensors[name], "featuremap"
        order = (0, 2, 3, 1) if name in contents.transposed else range(len(tensor.shape))
        fits = (tensor.dtype, tuple(tensor.shape[i] for i in order)) == (spec.dtype, spec.shape)
        if camera and place in frames:
            wanted = "nv12" if camera.takes_nv12 else camera.compiled_order
            batch = camera.shape[0]
            fits = tensor.shape in ((batch, *camera.size, 3), (batch, 3, *camera.size))
        if contents.formats[name] != wanted:
            yield f"it takes {spec.name!r} as {contents.formats[name]}, not as {wanted}"
        elif wanted == "nv12" and (name in contents.in_video_range) != is_video:
            yield f"it takes {spec.name!r} in the other range of NV12"
        elif not fits:
            yield _other("input", spec, tensor)


def _same_scales(contents: Contents, manifest: Manifest, part: Part) -> bool:
    """A program on a board may read them from either."""
    raw = [
        manifest.raw_outputs[spec.name]
        for spec in part.outputs
        if spec.name in manifest.raw_outputs
    ]
    listed = {scale for output in raw for scale in np.array(output.scale, np.float32).flat}
    return listed == {s for name in contents.raw_scales for s in contents.constants[name].flat}


def _other(side: str, spec: TensorSpec, tensor: Tensor) -> str:
    return (
        f"its {side} {spec.name!r} is {tensor.dtype} {show_shape(tensor.shape)}, "
        f"not {spec.dtype} {show_shape(spec.shape)}"
    )
