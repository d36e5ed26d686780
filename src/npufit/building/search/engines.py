"""A model for one engine of this machine, compiled once: it is timed first, and compared later."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from npufit.backends.copy.backend import copied_nodes
from npufit.backends.protocol import Compilation, Request, get_backend
from npufit.backends.simulating import simulate
from npufit.building.compiler.parts import compile_parts
from npufit.building.search.integers import exact_integers
from npufit.errors import NpufitError
from npufit.files import file_hashes
from npufit.graph.queries import is_quantized, specs_of
from npufit.job.job import Job
from npufit.job.target import ENGINES, Target
from npufit.results import Rewrite
from npufit.runtime.domain import Domain
from npufit.runtime.loaded import LoadedModel
from npufit.runtime.manifest import MANIFEST, Manifest
from npufit.tensors.spec import Sample
from npufit.transforms.placement.constraints import COPY, ONNXRUNTIME
from npufit.transforms.quantization.qdq import fold_batch_norms
from npufit.transforms.rewrites.alternatives import force
from npufit.transforms.rewrites.rules import all_rules
from npufit.transforms.rewrites.speed import prelu_by_convolutions
from npufit.version import __version__

UNTOUCHED, COPIED = "untouched", "patches as a strided copy"


@dataclass(frozen=True)
class EngineChoice:
    name: str
    # For the user. UNTOUCHED and COPIED also decide what the engine gets.
    form: str
    # Codes of rules that are applied for speed, wherever they can be.
    rules: tuple[str, ...] = ()
    options: Mapping[str, object] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.name}, {self.form}"

    def target(self, target: Target) -> Target:
        own = target.settings.vendor_options if self.name == target.profile.backend else {}
        settings = replace(target.settings, vendor_options={**self.options, **own})
        backend = get_backend(self.name)
        installed = backend.installed_version(None)
        return replace(target, backend=backend, installed=installed, settings=settings)


@dataclass(eq=False)
class EngineBuild:
    model: ir.Model
    target: Target
    folder: Path
    rewrites: Sequence[Rewrite] = ()
    # What its engine needs to keep the integers exact.
    domain: Domain = field(default_factory=dict)
    compilation: Compilation | None = None

    def compile(self, seconds: float | None = None, tune: float = 0) -> Compilation:
        """With no samples."""
        target = self.target
        request = Request(self.model, target.settings, [], self.folder, (), seconds)
        request = replace(request, tune_seconds=tune)
        made = compile_parts(target, request) if target.devices else target.backend.compile(request)
        self.compilation = made
        return made

    @contextmanager
    def as_bundle(self) -> Iterator[Path]:
        """In here, its folder has enough of a manifest to be loaded."""
        built, graph = self.compilation, self.model.graph
        assert built and built.part
        edges, parts = (specs_of(graph.inputs), specs_of(graph.outputs)), tuple(built.parts)
        settings, files = self.target.settings, file_hashes(self.folder)
        manifest = Manifest(
            __version__, {}, "cpu", None, True, settings, *edges, parts, 0, [], files
        )
        manifest.write(self.folder)
        try:
            yield self.folder
        finally:
            (self.folder / MANIFEST).unlink()

    def run(self, samples: Sequence[Sample]) -> Compilation:
        if not (built := self.compilation or self.compile()).part:
            return built
        try:
            with self.as_bundle() as folder, LoadedModel(folder, simulate, None, None) as model:
                return replace(built, outputs=[*map(model.run, samples)], engine=model.engine)
        except NpufitError:
            return Compilation([])


def installed_engines(target: Target) -> list[str]:
    if target.engine or target.settings.precision == "bf16":
        return [target.profile.backend]
    return [name for name in ENGINES if get_backend(name).installed_version(None)]


def with_rules(
    model: ir.Model, codes: Sequence[str], target: Target
) -> tuple[ir.Model, list[Rewrite]]:
    model, made = model.clone() if codes else model, list[Rewrite]()
    if prelu_by_convolutions.code in codes and not is_quantized(model.graph):
        fold_batch_norms(model)
    rules = {rule.code: rule for rule in (*all_rules(), prelu_by_convolutions)}
    for rule in map(rules.__getitem__, codes):
        nodes = {node for node in model.graph if node.op_type in rule.operators}
        made += force(model, rule, nodes.__contains__, target.profile.cost, "cpu")
    return model, made


def engine_build(
    job: Job, choice: EngineChoice, fitted: ir.Model, earlier: Sequence[Rewrite], folder: Path
) -> EngineBuild | None:
    """None: the untouched model cannot stay whole, and it lacks the shapes to be split."""
    source, target = job.source, choice.target(job.target)
    model, rewrites = with_rules(fitted, choice.rules, target)
    copies = dict.fromkeys(copied_nodes(model.graph) if choice.form == COPIED else (), COPY)
    alone = replace(target, engine=None, devices=copies)
    integers = exact_integers(job, alone, model, source.indices.domain())
    target = replace(target, devices=copies | dict.fromkeys(integers.moved, ONNXRUNTIME))
    if choice.form != UNTOUCHED:
        return EngineBuild(model, target, folder, [*earlier, *rewrites], integers.domain)
    whole = EngineBuild(source.as_given, target, folder, [] if source.original else earlier)
    return None if integers.moved else replace(whole, domain=integers.domain)
