"""A fitted model in int8 by a plan, and which of its tensors rounding harms most."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from pathlib import Path

import onnx_ir as ir

from npufit import progress
from npufit.backends.cache import key_of
from npufit.backends.protocol import Int8Plan
from npufit.building.compiler.compiling import MOST_FOR_A_VENDOR
from npufit.building.search.fitting import Fitted
from npufit.building.search.stored_model import fetch_model, store_model
from npufit.errors import NpufitError
from npufit.graph.lineage import origins
from npufit.graph.queries import name_of
from npufit.graph.work import count_operations
from npufit.job.job import Job
from npufit.job.target import Target
from npufit.profiles.schema import Arithmetic
from npufit.results import Int8Form
from npufit.tensors.spec import Sample
from npufit.transforms.quantization.balancing import balance_products
from npufit.transforms.quantization.by_effect import ByEffect, Quantized
from npufit.transforms.quantization.calibration import ends_of
from npufit.transforms.quantization.convolutions import (
    correct_biases,
    equalize_convolutions,
    offsets_of,
)
from npufit.transforms.quantization.effects import affordable, histograms_of
from npufit.transforms.quantization.forms import STANDARD, WEIGHTS, fastest_form, forms_of, in_form
from npufit.transforms.quantization.layers import (
    around,
    float_inputs,
    integer_nodes,
    rounded_tensors,
    tensors_of,
)
from npufit.transforms.quantization.mixing import mixing_nodes
from npufit.transforms.quantization.qdq import to_qdq, with_plain_biases
from npufit.transforms.quantization.ranges import Choice, Ends, Histogram
from npufit.transforms.quantization.seeds import Seeds
from npufit.transforms.quantization.spending import Harm, Spender
from npufit.transforms.quantization.weights import with_int8_weights

_SAMPLES_FOR_RANGES, _SAMPLES_FOR_CHANNELS = 16, 64
MINMAX, BY_EFFECT = "minmax", "by effect"
# The samples that show the layers to blame; and those that it is worth even past the budget.
_FOR_BLAME, _LEAST_FOR_BLAME = 8, 2
# On a CPU, times as long as int8.
_FLOATS_TAKE = 3.0
# Each has its own weights.
_MODELS_KEPT = 3


class Quantizer:
    """A vendor's compiler gets a float model: plain at first, and then with npufit's ranges."""

    def __init__(self, fitted: Fitted, files: Sequence[Path], job: Job) -> None:
        """`files` hold the model."""
        self._files, self._for_rounding = files, fitted.for_rounding
        self._fitted = self._model = model = fitted.model
        self._reference, backend = job.reference, job.target.backend
        self.by_vendor, self._engine = bool(backend.method), job.target.profile.backend
        # They need a recent opset, and TVM does not read them.
        self._blocks = job.target.opset is None and self._engine != "tvm"
        self._plain_method, self._job = backend.method or MINMAX, job
        self.calibration = job.reference.calibration
        # Each rounds less than the one before.
        self.forms = forms_of(integer_nodes(model.graph)) if job.has_engine else [STANDARD]
        if job.rounds_weights_only:
            self.forms = [WEIGHTS]
        floats: list[ir.Node] = []
        calibrates = not self.by_vendor and self.forms != [WEIGHTS]
        if self.by_vendor:
            self.calibration = self.calibration.with_ends(MOST_FOR_A_VENDOR)
        elif calibrates:
            self._model = model.clone()
            with_plain_biases(self._model)
            floats = balance_products(self._model, self.calibration.spread(_SAMPLES_FOR_RANGES))
            samples = self.calibration.spread(_SAMPLES_FOR_CHANNELS)
            self._means = equalize_convolutions(self._model, samples)
        graph = self._model.graph
        nodes = graph if self.by_vendor else integer_nodes(graph)
        floats += [node for node in nodes if job.wide_nodes.keys() & {*origins(node)}]
        self.nodes = [node for node in nodes if node not in floats]
        if not self.nodes:
            raise NpufitError(
                "the model has no Conv, Gemm or MatMul with float32 weights (a MatMul's must be "
                "2-D), so int8 would change nothing. Keep its precision, or export it in float32."
            )
        self._qdq, self._by_effect = cache(self._as_qdq), cache(self._study)
        self._quantized = lru_cache(_MODELS_KEPT)(self._refit)
        if calibrates:
            _ = self._ends  # now, so that it does not count as the time of one plan

    def method(self, plan: Int8Plan) -> str:
        return "none" if self.form(plan) == WEIGHTS else plan.method or self._plain_method

    def form(self, plan: Int8Plan) -> Int8Form:
        return plan.form or self.fastest_form(self._engine)

    def fastest_form(self, engine: str) -> Int8Form:
        return fastest_form(engine, self.nodes) if self.forms[1:] else self.forms[0]

    def forms_after(self, plan: Int8Plan) -> list[Int8Form]:
        return self.forms[self.forms.index(self.form(plan)) + 1 :]

    def nodes_of(self, plan: Int8Plan) -> list[ir.Node]:
        """Those that its form rounds, unless the plan keeps them."""
        return in_form(self.nodes, self.form(plan))

    def model(self, plan: Int8Plan, target: Target) -> ir.Model:
        """What the compiler gets."""
        if not self.by_vendor:
            return self._qdq(plan)
        if plan.method != BY_EFFECT:
            return self._model
        key = self._key(plan, target)
        return fetch_model(key) or store_model(key, self.quantized(plan, target).model)

    def _key(self, plan: Int8Plan, target: Target) -> str:
        choices = sorted(plan.kept), sorted(elsewhere_in(target)), self.affordable
        return key_of([], [], self._source_key, target.profile, choices)

    @cached_property
    def _source_key(self) -> str:
        """It reads the model and all samples, so plans share it."""
        arrays = (sample.values() for sample in self._reference.calibration)
        return key_of(self._files, arrays, self._reference.meanings, self._reference.decoder)

    def quantized(self, plan: Int8Plan, target: Target) -> Quantized:
        return self._quantized(frozenset(plan.kept), elsewhere_in(target))

    def by_effect(self, plan: Int8Plan, target: Target) -> ByEffect:
        return self._by_effect(elsewhere_in(target), plan.method != BY_EFFECT)

    @cached_property
    def affordable(self) -> int:
        """The number of samples on which there is time to measure effects. 0: too few."""
        return affordable(self._model.graph, self._job.budget.left)

    def _study(self, elsewhere: frozenset[str], plain: bool) -> ByEffect:
        profile, calibration = self._job.target.profile, self._reference.calibration
        samples = (
            [*calibration.with_ends(min(len(self._samples), _FOR_BLAME))]
            if plain
            else self._samples
        )
        chip, every = profile.int8 or Arithmetic(), calibration.as_read()
        given = chip, profile.cost, elsewhere, samples, every, self._seeds
        return ByEffect(self._model, *given, plain=plain, spent=self._for_rounding)

    def _refit(self, kept: frozenset[str], elsewhere: frozenset[str]) -> Quantized:
        return self._by_effect(elsewhere, False).quantized(kept)

    @cached_property
    def _samples(self) -> list[Sample]:
        return list(self._reference.calibration.with_ends(self.affordable or _LEAST_FOR_BLAME))

    @cached_property
    def _seeds(self) -> Seeds:
        wide = self._reference.widened()
        answers = [answer.outputs for answer in wide.answers]
        detects = wide.reader and wide.reader.is_sure_of_any(answers)
        return Seeds(answers, wide.meanings, wide.decoder if detects else None)

    def _as_qdq(self, plan: Int8Plan) -> ir.Model:
        form = self.form(plan)
        nodes = in_form([node for node in self.nodes if node.name not in plan.kept], form)
        if form == WEIGHTS:
            names = {*map(name_of, nodes)}
            # As a repair it has samples. A decoder starts from it, and has none.
            model = self._with_loud_channels_eased(names) if self.forms[1:] else self._fitted
            return with_int8_weights(model, names, blocks=self._blocks)
        corrected = correct_biases(self._model, [*map(name_of, nodes)], self._means)
        ranges = {name: ends.seen for name, ends in self._ends.items()}
        if plan.method == BY_EFFECT:
            ranges = {name_of(v): (own.low, own.high) for v, own in self._choices(plan).items()}
        return to_qdq(corrected, nodes, ranges, inputs_only=form != STANDARD)

    def _with_loud_channels_eased(self, names: set[str]) -> ir.Model:
        """A loud input channel multiplies the rounding of its weights."""
        model, samples = self._fitted.clone(), self.calibration.spread(_SAMPLES_FOR_RANGES)
        balance_products(model, samples, fewest_rows=1)  # no activation is cut off in this form
        return correct_biases(model, names, offsets_of(model, samples), by_pairs=False)

    def all_in_higher_precision(self, plan: Int8Plan, target: Target) -> Int8Plan:
        nodes = self.nodes
        if plan.method == BY_EFFECT:
            layout = self.by_effect(plan, target).layout
            nodes = [node for node in layout.nodes if node not in layout.always_int8]
        names = (name for name in map(name_of, nodes) if name not in plan.mixing)
        return replace(plan, sensitive=tuple(names))

    def share(self, nodes: Sequence[ir.Node]) -> float:
        """Of the model's operations."""
        return count_operations(nodes) / self._operations

    @cached_property
    def _operations(self) -> int:
        return max(count_operations(self._model.graph), 1)

    @cached_property
    def _ends(self) -> dict[str, Ends]:
        progress.step(f"calibrating on {len(self.calibration):,} samples")
        names = [*map(name_of, tensors_of(self.nodes))]
        return ends_of(self._model, names, self.calibration.as_read())

    @cached_property
    def _histograms(self) -> dict[ir.Value, Histogram]:
        return histograms_of(self._model, tensors_of(self.nodes), self._samples, self._seeds)

    def _choices(self, plan: Int8Plan) -> dict[ir.Value, Choice]:
        clips = plan.method == BY_EFFECT
        return {
            value: histogram.best(
                self._ends[name_of(value)],
                symmetric=False,
                clips=clips and not value.is_graph_input(),
            )
            for value, histogram in self._histograms.items()
        }

    @cached_property
    def mixing(self) -> list[ir.Node]:
        """The nodes at the model's end that join unlike ranges."""
        samples = list(self.calibration.spread(_SAMPLES_FOR_RANGES))
        return [node for node in mixing_nodes(self._model, samples) if node in self.nodes]

    def spender(self, plan: Int8Plan, target: Target) -> Spender:
        """With the harm of each rounding in this plan's form."""
        if self.by_vendor:
            return self.by_effect(plan, target).spender
        nodes, choices = dict.fromkeys(self.nodes_of(plan)), self._choices(plan)
        if standard := self.form(plan) == STANDARD:
            rounded = rounded_tensors(nodes)
        else:
            rounded = [*dict.fromkeys(value for node in nodes for value in float_inputs(node))]
        harms = []
        for value in rounded:
            near = [n for n in (around(value) if standard else value.consumers()) if n in nodes]
            harms += [Harm(choices[value].harm, near, near[0])] if near else []
        return Spender({node: [node] for node in nodes}, harms, target.profile.cost, _FLOATS_TAKE)


def elsewhere_in(target: Target) -> frozenset[str]:
    return frozenset(name for name, own in target.devices.items() if own != target.default_device)
