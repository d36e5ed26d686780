"""What a build makes a bundle of. Each static piece is a job, and becomes one entry."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from npufit.analysis.decoder import max_length_hint
from npufit.analysis.state import state_options
from npufit.graph.queries import specs_of
from npufit.importing.source import Source
from npufit.job.job import Job
from npufit.reference.reference import Reference
from npufit.results import Finding
from npufit.runtime.manifest import Manifest
from npufit.runtime.program import State
from npufit.tensors.archive import write_npz
from npufit.tensors.sizes import labels, merged

_FIRST_STATE = "state.npz"


class Application:
    """As it stands, one job for each set of shapes. A kind with other pieces overrides the rest.

    The jobs of derived models take `bundles=True`, and no `state`. The main job comes first.
    """

    def __init__(self, jobs: Sequence[Job], source: Source | None = None) -> None:
        self.jobs = jobs
        # The user's model, for the report and the manifest.
        self.source = source or jobs[0].source
        # No output may replace one of these.
        self.files = [*self.source.files, *(file for job in jobs for file in job.files)]

    def names(self) -> list[str]:
        """Of the jobs, for the user. They complete "for ...", and a lone job needs none."""
        return labels([specs_of(job.source.as_given.graph.inputs) for job in self.jobs])

    def references(self) -> dict[str, Reference]:
        """What the written bundle is compared with, in the original's names and shapes."""
        return {
            name: job.whole_reference for name, job in zip(self.names(), self.jobs, strict=True)
        }

    def calls(self) -> list[float]:
        """How often each job's entry runs beside the others, for the share of the operations."""
        return [1.0] * len(self.jobs)

    def findings(self) -> list[Finding]:
        """Those that no job knows of."""
        return []

    def notices(self) -> list[str]:
        if hint := max_length_hint(self.source.simplified.graph):
            return [f"input {hint}"]
        options = "" if self.jobs[0].options.state else state_options(self.source.simplified.graph)
        hint = f"if this model runs step by step, {options} verifies it over many steps"
        return [hint] if options else []

    def program(self, manifest: Manifest, folder: Path) -> Manifest:
        """`manifest` has an entry for each job. This adds how they are called, and its files."""
        entries, state = manifest.entries, self.jobs[0].options.state or {}
        first = self.jobs[0].whole_reference.samples[0]
        initial = {name: first[name] for name in state if first[name].any()}
        if initial:
            write_npz(folder / _FIRST_STATE, initial)
        return replace(
            manifest,
            inputs=merged([each.inputs for each in entries]),
            outputs=merged([each.outputs for each in entries]),
            state=tuple(
                State(name, result, _FIRST_STATE if name in initial else None)
                for name, result in state.items()
            ),
        )
