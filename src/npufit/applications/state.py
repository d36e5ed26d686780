"""`--state`: a model that runs step by step, and gets some of its outputs back as inputs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from npufit.applications.application import Application
from npufit.applications.long_streams import wide_nodes
from npufit.job.job import Job
from npufit.reference.reference import Reference
from npufit.reference.streams import stream_references
from npufit.runtime.manifest import Manifest
from npufit.runtime.program import State
from npufit.tensors.archive import write_npz

_FIRST_STATE = "state.npz"


class StateApplication(Application):
    """`calls` is the application of its single steps, in one shape or several."""

    def __init__(self, calls: Application, state: Mapping[str, str]) -> None:
        super().__init__(calls.jobs)
        self._calls, self._state = calls, state
        self._streams: dict[Job, Reference] = {}

    def run_original(self) -> None:
        for job in self.jobs:
            job.reference, stream = stream_references(
                job.source, self._state, job.options.reference
            )
            job.wide_nodes = wide_nodes(job.source, stream, job.precision)
            self._streams[job] = stream

    def references(self) -> dict[str, Reference]:
        return {name: self._streams[job] for name, job in zip(self.names(), self.jobs, strict=True)}

    def around(self, job: Job) -> Application:
        alone = StateApplication(Application([job]), self._state)
        alone._streams = self._streams
        return alone

    def notices(self) -> list[str]:
        return self._calls.notices()

    def program(self, manifest: Manifest, folder: Path) -> Manifest:
        first = self._streams[self.jobs[0]].samples[0]
        initial = {name: first[name] for name in self._state if first[name].any()}
        if initial:
            write_npz(folder / _FIRST_STATE, initial)
        state = tuple(
            State(name, result, _FIRST_STATE if name in initial else None)
            for name, result in self._state.items()
        )
        return replace(self._calls.program(manifest, folder), state=state)
