"""The ways to run a model on this machine that `--tune` tries: engines, forms and settings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import onnx_ir as ir

from npufit.backends.copy.backend import copied_nodes
from npufit.backends.protocol import Compilation, Int8Plan, Request, get_backend
from npufit.building.bundle.bundling import file_hashes
from npufit.building.bundle.simulating import simulate
from npufit.building.compiler.parts import compile_parts
from npufit.building.search.integers import ExactIntegers
from npufit.building.search.quantizer import Quantizer
from npufit.graph.queries import is_quantized, specs_of
from npufit.job.target import ENGINES, Target
from npufit.results import Int8Form, Rewrite
from npufit.runtime.loaded import LoadedModel
from npufit.runtime.manifest import Manifest
from npufit.transforms.placement.constraints import COPY, ONNXRUNTIME
from npufit.transforms.quantization.forms import STANDARD, WEIGHTS
from npufit.transforms.quantization.layers import PRODUCTS
from npufit.transforms.quantization.qdq import fold_batch_norms
from npufit.transforms.rewrites.alternatives import force
from npufit.transforms.rewrites.driver import AT_EDGES
from npufit.transforms.rewrites.rules.attention import drop_nan_guard, mask_in_place_of_guard
from npufit.transforms.rewrites.speed import prelu_by_convolutions
from npufit.version import __version__

UNTOUCHED = "untouched"
# int8 weights alone speed up products, and no Conv. They race where those do this much of the work.
_MOSTLY = 0.5
# onnxruntime's blocked layout helps most networks, and costs some more in reordering than it saves.
_PLAIN_LAYOUT = {"optimization.disable_specified_optimizers": "NchwcTransformer"}
# Its kernel for a sum with a LayerNormalization can be slower than the two apart.
_SEPARATE_NORMALISATION = {"optimization.disable_specified_optimizers": "SkipLayerNormFusion"}


@dataclass(frozen=True)
class Entry:
    engine: str
    form: str
    model: ir.Model
    options: Mapping[str, object] = field(default_factory=dict)
    rewrites: Sequence[Rewrite] = ()
    # Nodes that run as a strided copy.
    copied: Sequence[str] = ()
    # Where it is another int8 model than the search's.
    int8: Int8Plan | None = None
    # What its engine needs to keep the integers exact.
    integers: ExactIntegers = field(default_factory=ExactIntegers)

    @property
    def label(self) -> str:
        return f"{self.engine}, {self.form}"

    def target(self, target: Target) -> Target:
        own = target.settings.vendor_options if self.engine == target.profile.backend else {}
        settings = replace(target.settings, vendor_options={**self.options, **own})
        backend = get_backend(self.engine)
        return replace(
            target,
            backend=backend,
            installed=backend.installed_version(None),
            settings=settings,
            devices=dict.fromkeys(self.copied, COPY)
            | dict.fromkeys(self.integers.moved, ONNXRUNTIME),
        )

    def build(
        self, target: Target, folder: Path, seconds: float | None = None, tune: float = 0
    ) -> Compilation:
        """With no samples."""
        own = self.target(target)
        folder.mkdir(parents=True)
        request = Request(self.model, own.settings, [], folder, (), seconds, tune_seconds=tune)
        return compile_parts(own, request) if own.devices else own.backend.compile(request)

    def manifest(self, target: Target, folder: Path, built: Compilation) -> Manifest:
        """Enough of one to run it."""
        assert built.part is not None
        graph, settings = self.model.graph, self.target(target).settings
        edges = specs_of(graph.inputs), specs_of(graph.outputs)
        parts = (*built.earlier, built.part)
        return Manifest(
            __version__, {}, "cpu", None, True, settings, *edges, parts, 0, [], file_hashes(folder)
        )

    def load(self, target: Target, folder: Path, built: Compilation) -> LoadedModel:
        self.manifest(target, folder, built).write(folder)
        return LoadedModel(folder, simulate, None, None)


def installed_engines(target: Target) -> list[str]:
    if target.engine or target.settings.precision == "bf16":
        return [target.profile.backend]
    return [each for each in ENGINES if get_backend(each).installed_version(None)]


def by_copy(engine: str, model: ir.Model) -> Entry | None:
    nodes = copied_nodes(model.graph)
    return Entry(engine, "patches as a strided copy", model, copied=nodes) if nodes else None


def entries(
    target: Target, untouched: ir.Model | None, fitted: ir.Model, disabled: frozenset[str]
) -> Iterator[Entry]:
    """The untouched model first, and TVM last, as it takes what is left of the time."""
    engines = installed_engines(target)
    quick = [each for each in engines if each != "tvm"]
    if untouched is not None:
        yield from (Entry(each, UNTOUCHED, untouched) for each in quick)
    yield from filter(None, (by_copy(each, fitted) for each in quick))
    if untouched is None or _operators(untouched) != _operators(fitted):
        yield from (Entry(each, "fitted", fitted) for each in quick)
    # The manual once gave this rule the code AT_EDGES, which turns nothing else off on a CPU.
    is_allowed = disabled.isdisjoint({prelu_by_convolutions.code, AT_EDGES})
    if quick and is_allowed and "PRelu" in _operators(fitted):
        model = fitted.clone()
        if not is_quantized(model.graph):
            fold_batch_norms(model)
        cost = target.profile.cost
        if made := force(model, prelu_by_convolutions, lambda n: n.op_type == "PRelu", cost, "cpu"):
            yield from (Entry(each, "PRelu rewritten", model, rewrites=made) for each in quick)
    yield from _of_a_transformer(target, quick, fitted, disabled)
    if "onnxruntime" in quick and "Conv" in _operators(fitted):
        yield Entry("onnxruntime", "plain layout", fitted, _PLAIN_LAYOUT)
    if "tvm" in engines:
        yield Entry("tvm", "channels last, tuned", fitted)


def _of_a_transformer(
    target: Target, engines: Sequence[str], fitted: ir.Model, disabled: frozenset[str]
) -> Iterator[Entry]:
    """An exporter's check for NaN behind a Softmax keeps an engine from fusing the attention."""
    model, made = fitted.clone(), list[Rewrite]()
    for rule in (drop_nan_guard, mask_in_place_of_guard):
        if rule.code not in disabled:
            made += force(model, rule, lambda n: n.op_type == "IsNaN", target.profile.cost, "cpu")
    if made:
        yield from (Entry(each, "plain attention", model, rewrites=made) for each in engines)
    if "onnxruntime" in engines and "Softmax" in _operators(model):
        form = "plain attention, " * bool(made) + "separate normalisation"
        yield Entry("onnxruntime", form, model, _SEPARATE_NORMALISATION, made)


def in_other_forms(found: Sequence[Entry], quantizer: Quantizer, plan: Int8Plan) -> Iterator[Entry]:
    """The entries of the search's int8 model, and its other forms where an engine fuses them."""
    own = quantizer.form(plan)
    # A repair has shown that the forms before its own lose too much.
    others = quantizer.forms_after(plan) if plan.form else [e for e in quantizer.forms if e != own]
    if quantizer.share([each for each in quantizer.nodes if each.op_type in PRODUCTS]) < _MOSTLY:
        others = [each for each in others if each != WEIGHTS]
    model = cache(quantizer.model)

    def entry(engine: str, name: str, form: Int8Form) -> Entry:
        return Entry(engine, name, model(changed := replace(plan, form=form)), int8=changed)

    yield from (each for each in found if each.engine != "tvm")
    for engine in dict.fromkeys(each.engine for each in found if each.engine != "tvm"):
        fused = [e for e in others if engine != "onnxruntime" or e in (STANDARD, WEIGHTS)]
        yield from (entry(engine, f"int8 {form}", form) for form in fused)
    for last in (each for each in found if each.engine == "tvm"):
        form = quantizer.fastest_form("tvm")
        yield entry("tvm", last.form, form) if form in others else last


def _operators(model: ir.Model) -> list[str]:
    return [node.op_type for node in model.graph if node.op_type != "Constant"]
