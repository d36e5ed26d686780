"""Entries that run in turn as one call, some of them in windows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from npufit.runtime.entry import OpenEntry, OpenPart
from npufit.runtime.manifest import Manifest
from npufit.runtime.program import Entry
from npufit.tensors.spec import Array, Sample


class OpenChain(OpenEntry):
    """The whole model as one entry, in the original's names and shapes."""

    def __init__(self, manifest: Manifest, parts: Sequence[OpenPart]) -> None:
        own = [(manifest.entries[link.entry], link.windows) for link in manifest.chain]
        steps = tuple(step for entry, _ in own for step in entry.steps)
        super().__init__(Entry(manifest.inputs, manifest.outputs, steps), parts)
        self._links = [(OpenEntry(entry, parts), windows) for entry, windows in own]

    def through_parts(
        self, tensors: Sample, out: Mapping[str, Array] | None = None, skips: int = 0
    ) -> Sample:
        self.require_open()
        for entry, windows in self._links:
            made = windows.run(tensors, entry.inputs, entry.run) if windows else entry.run(tensors)
            tensors = {**tensors, **made}
        return tensors

    def parts_with_tensors(self, tensors: Sample) -> list[tuple[OpenPart, Sample]]:
        """Of an entry that runs in windows, the first window's."""
        tensors = self.through_parts(tensors)
        return [
            pair
            for entry, windows in self._links
            for pair in entry.parts_with_tensors(
                next(windows.cut(tensors, entry.inputs)) if windows else tensors
            )
        ]
