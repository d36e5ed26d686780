"""One model in several shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from npufit.applications.application import Application
from npufit.applications.padding import harmless_padding
from npufit.arguments import Model, SeveralShapes, Shapes
from npufit.errors import NpufitError
from npufit.files import StrPath
from npufit.graph.queries import specs_of
from npufit.job.job import Job
from npufit.options import Options
from npufit.reference.samples import sample_specs
from npufit.runtime.manifest import Manifest
from npufit.tensors.samples import has_pictures, read_samples
from npufit.tensors.sizes import choose_entry, merged
from npufit.tensors.spec import Sample, optional


def sets_of(shapes: SeveralShapes) -> list[Shapes]:
    """The first shapes of all names belong together, then the second. A lone one is for all."""
    if not isinstance(shapes, Mapping):
        return [shapes]
    lists: dict[str, Sequence[Any]] = {
        name: sizes if isinstance(sizes, Sequence) and sizes and np.ndim(sizes[0]) else [sizes]
        for name, sizes in shapes.items()
    }
    count = max(map(len, lists.values()), default=1)
    if any(len(sizes) not in (1, count) for sizes in lists.values()):
        given = ", ".join(f"{len(sizes)} for {name!r}" for name, sizes in lists.items())
        raise NpufitError(f"--shape is given {given}. Give each input one shape, or {count}.")
    sets = [{name: sizes[n % len(sizes)] for name, sizes in lists.items()} for n in range(count)]
    return list({repr(sizes): sizes for sizes in sets}.values())


class ShapesApplication(Application):
    def __init__(
        self, model: Model, target: StrPath, options: Options, sets: Sequence[Shapes]
    ) -> None:
        jobs = [Job(model, target, options.updated(shapes=own), bundles=True) for own in sets]
        super().__init__(jobs)
        inputs, state = jobs[0].options.reference.inputs, options.model.state or {}
        entries = [specs_of(job.source.simplified.graph.inputs) for job in jobs]
        for spec in merged(entries):
            if spec.name in state and spec.static_shape is None:
                raise NpufitError(
                    f"the state {spec.name!r} needs one shape for all entries. Give one."
                )
        self._padding = padding = harmless_padding([job.source for job in jobs])
        if inputs is None or has_pictures(inputs):  # pictures are resized for each
            return
        specs = optional(merged([sample_specs(job.source) for job in jobs]), state)
        samples: list[list[Sample]] = [[] for _ in jobs]
        for sample in read_samples(inputs, specs):
            length = padding and padding.length_of(sample)
            whole = padding.padded(sample, length) if padding and length else sample
            samples[choose_entry(entries, whole)].append(whole)
        for job, name, own in zip(jobs, self.names(), samples, strict=True):
            job.options = job.options.updated(inputs=own or None)
            if not own and jobs[0].traits.needs_calibration:
                raise NpufitError(
                    f"int8 needs samples of each shape. Add some of {name} to --inputs."
                )

    def notices(self) -> list[str]:
        if not (padding := self._padding):
            own = "an input must have one of these shapes, as padding it may change the answers"
        else:
            own = (
                f"any length from {padding.shortest} to {padding.lengths[-1]} works: the runtime "
                "pads it, which did not change the original's answers on the samples"
            )
        return [*super().notices(), own]

    def program(self, manifest: Manifest, folder: Path) -> Manifest:
        return replace(super().program(manifest, folder), padding=self._padding)
