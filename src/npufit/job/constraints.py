"""Where the user wants nodes to run."""

from npufit.backends.protocol import get_backend
from npufit.importing.source import Source
from npufit.job.target import Target
from npufit.options import PlacementOptions
from npufit.transforms.placement.constraints import CUDA, ConstraintReader, Constraints


def read_constraints(source: Source, target: Target, options: PlacementOptions) -> Constraints:
    reader = ConstraintReader(source.as_given.graph, target.profile.name, target.default_device)
    own = source.framework
    devices = reader.devices(options.place, own.pins if own else {})
    absent = {}
    if any(device.device == CUDA for device in devices.values()) and target.default_device != CUDA:
        if get_backend("cuda").installed_version(None) is None:
            absent[CUDA] = "onnxruntime has no CUDA provider here"
        elif not options.place:
            absent[CUDA] = f"the target is {target.profile.name}"
    groups = reader.groups(options.colocate, own.groups if own else ())
    return Constraints(target.default_device, devices, groups, absent)
