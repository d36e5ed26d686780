"""What the engines that run on this machine share."""

from contextlib import closing
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from npufit.backends.protocol import Backend, Compilation, Request
from npufit.codes import REFUSAL
from npufit.errors import NpufitError
from npufit.graph.lineage import origins
from npufit.results import Finding, Symptom
from npufit.runtime.executor import Executor, open_on_host, part_inputs, with_part_outputs
from npufit.runtime.manifest import Manifest, Part


class HostBackend(Backend):
    # The package that provides it.
    distribution: str

    def installed_version(self, wanted: str | None) -> str | None:
        try:
            version = metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return None
        return version if wanted in (None, version) else None

    def simulate(self, folder: Path, manifest: Manifest, part: Part) -> Executor:
        return open_on_host(folder / part.file, part, manifest.settings)

    def run_samples(self, part: Part, request: Request) -> Compilation:
        """Of a part whose file is written."""
        try:
            with closing(
                open_on_host(request.folder / part.file, part, request.settings)
            ) as engine:
                outputs = [
                    with_part_outputs(part, {}, engine.run(part_inputs(part, sample)), {})
                    for sample in request.samples
                ]
        except NpufitError as error:
            return Compilation([self.read_failure(str(error), request)])
        return Compilation([], part, outputs)

    def read_failure(self, said: str, request: Request) -> Finding:
        nodes = origins(*(node for node in request.model.graph if f"'{node.name}'" in said))
        finding = Finding(REFUSAL, "refused", nodes, said, None, None, "compiler", Symptom.of(said))
        return replace(finding, source="onnxruntime") if self.engine == "onnxruntime" else finding
