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
from npufit.tensors.sizes import labels, merged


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

    def run_original(self) -> None:
        for job in self.jobs:
            job.run_original()

    def references(self) -> dict[str, Reference]:
        """What the written bundle is compared with, in the original's names and shapes."""
        return {name: job.reference for name, job in zip(self.names(), self.jobs, strict=True)}

    def around(self, job: Job) -> "Application | None":
        """This application with that job alone, if single calls cannot show how precise it is."""
        return None

    def calls(self) -> list[float]:
        """How often each job's entry runs beside the others, for the share of the operations."""
        return [1.0] * len(self.jobs)

    def findings(self) -> list[Finding]:
        """Those that no job knows of."""
        return []

    def notices(self) -> list[str]:
        if hint := max_length_hint(self.source.simplified.graph):
            return [f"input {hint}"]
        given = self.jobs[0].options.model.state
        options = "" if given else state_options(self.source.simplified.graph)
        hint = f"if this model runs step by step, {options} verifies it over many steps"
        return [hint] if options else []

    def program(self, manifest: Manifest, folder: Path) -> Manifest:
        """`manifest` has an entry for each job. This adds how they are called, and its files."""
        inputs = merged([entry.inputs for entry in manifest.entries])
        outputs = merged([entry.outputs for entry in manifest.entries])
        return replace(manifest, inputs=inputs, outputs=outputs)
