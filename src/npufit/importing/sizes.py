"""Open sizes of a model's inputs, taken from the samples."""

from contextlib import suppress

import onnx_ir as ir

from npufit.arguments import Shapes
from npufit.errors import NpufitError
from npufit.graph.queries import specs_of
from npufit.graph.shapes import OpenSizes
from npufit.tensors.samples import Inputs, read_samples, sample_files
from npufit.tensors.spec import OptionalSpec, Sample, optional

# Each is a compile and a copy of the weights.
_MOST_SHAPES = 8


class SeveralSizes(OpenSizes):
    """The samples have more than one set of shapes, which only a build can take."""

    def __init__(self, sets: list[Shapes]) -> None:
        super().__init__(
            f"--inputs has samples of {len(sets)} shapes. Give samples of one; `npufit build` "
            f"takes up to {_MOST_SHAPES}, or as many as --shape names."
        )
        self.sets = sets


def shapes_of_samples(graph: ir.Graph, inputs: Inputs | None, pinned: Sample) -> Shapes:
    """Of the inputs that have open sizes. Empty: there are none, or the samples do not tell."""
    specs = list(specs_of(graph.inputs))
    names = [spec.name for spec in specs if spec.static_shape is None]
    if inputs is None or not names:
        return {}
    sample_files(inputs)  # a missing file is the first thing to say
    # A sample may lack a state, and may hold a constant.
    specs = optional(specs, [spec.name for spec in specs if specs[1:]])
    specs += [OptionalSpec(name, array.dtype.name, array.shape) for name, array in pinned.items()]
    found: dict[str, Shapes] = {}
    with suppress(NpufitError):  # pictures tell no size, and a fault is named once there is one
        for sample in read_samples(inputs, specs):
            shapes = {name: sample[name].shape for name in names if name in sample}
            found[repr(shapes)] = shapes
    found = {key: s for key, s in found.items() if len(s) == max(map(len, found.values()))}
    sets = sorted(found.values(), key=lambda shape: [*shape.values()])
    if sets[1:]:
        several = SeveralSizes(sets)
        raise OpenSizes(str(several)) if sets[_MOST_SHAPES:] else several
    return sets[0] if sets else {}
