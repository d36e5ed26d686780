"""A written bundle, loaded as its user will load it, for a build's last comparison."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from npufit.backends.protocol import Recording, get_backend
from npufit.backends.simulating import execute
from npufit.runtime.executor import Executor, LateExecutor
from npufit.runtime.loaded import LoadedModel
from npufit.runtime.manifest import Manifest, Part
from npufit.tensors.spec import Array


def open_shipped(folder: Path, recordings: Sequence[Recording]) -> LoadedModel:
    """A simulator that would have to compile the same files again gives its recorded answers."""

    def open_part(folder: Path, manifest: Manifest, part: Part) -> Executor:
        hashes = {*manifest.files.values()}
        for recording in recordings:
            if manifest.files[part.file] == recording.hashes[0] and hashes.issuperset(
                recording.hashes
            ):
                stand_in = get_backend(part.engine).stand_in(manifest.settings)
                return _Replay(recording, stand_in, partial(execute, folder, manifest, part))
        return execute(folder, manifest, part)

    return LoadedModel(folder, open_part, None, None)


class _Replay(LateExecutor):
    def __init__(
        self, recording: Recording, stand_in: str | None, start: Callable[[], Executor]
    ) -> None:
        super().__init__(start, "simulator")
        self._recording, self.ran = recording, "stand-in" if stand_in else recording.ran

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        for feeds, outputs in self._recording.runs:
            if all(map(np.array_equal, feeds, inputs)):
                return list(outputs)
        return super().run(inputs)
