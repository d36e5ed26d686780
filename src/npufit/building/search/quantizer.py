"""A fitted model in int8 by a plan, and which of its tensors rounding harms most."""

from collections.abc import Sequence
from functools import cache, cached_property

import onnx_ir as ir

from npufit import progress
from npufit.analysis.ranges import Ranges
from npufit.backends.protocol import Int8Plan
from npufit.building.compiler.compiling import MOST_FOR_A_VENDOR
from npufit.errors import NpufitError
from npufit.graph.lineage import origins
from npufit.graph.queries import name_of
from npufit.graph.work import count_operations
from npufit.job.job import Job
from npufit.results import Int8Form
from npufit.tensors.spec import Sample
from npufit.transforms.quantization.balancing import balance_products
from npufit.transforms.quantization.calibration import METHODS, calibrate
from npufit.transforms.quantization.convolutions import (
    correct_biases,
    equalize_convolutions,
    offsets_of,
)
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
from npufit.transforms.quantization.sensitivity import hardest, sensitivities
from npufit.transforms.quantization.weights import with_int8_weights

_SAMPLES_FOR_RANGES, _SAMPLES_FOR_CHANNELS = 16, 64


class Quantizer:
    """A vendor's compiler quantizes by itself, and gets the float model with the plan."""

    def __init__(self, model: ir.Model, job: Job) -> None:
        self._fitted = self._model = model
        self._reference, backend = job.reference, job.target.backend
        self.by_vendor, self._engine = bool(backend.methods), job.target.profile.backend
        # They need a recent opset, and TVM does not read them.
        self._blocks = job.target.opset is None and self._engine != "tvm"
        self.methods = backend.methods or tuple(METHODS)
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
        self.model = cache(self._model_for)
        self._rankings: dict[Int8Form, list[tuple[ir.Value, float]]] = {}
        if calibrates:
            _ = self._ranges  # now, so that it does not count as the time of one plan

    def method(self, plan: Int8Plan) -> str:
        return "none" if self.form(plan) == WEIGHTS else plan.method or self.methods[0]

    def form(self, plan: Int8Plan) -> Int8Form:
        return plan.form or self.fastest_form(self._engine)

    def fastest_form(self, engine: str) -> Int8Form:
        return fastest_form(engine, self.nodes) if self.forms[1:] else self.forms[0]

    def forms_after(self, plan: Int8Plan) -> list[Int8Form]:
        return self.forms[self.forms.index(self.form(plan)) + 1 :]

    def nodes_of(self, plan: Int8Plan) -> list[ir.Node]:
        """Those that its form rounds, unless the plan keeps them."""
        return in_form(self.nodes, self.form(plan))

    def _model_for(self, plan: Int8Plan) -> ir.Model:
        if self.by_vendor:
            return self._model
        form = self.form(plan)
        nodes = in_form([node for node in self.nodes if node.name not in plan.kept], form)
        if form == WEIGHTS:
            names = {*map(name_of, nodes)}
            # As a repair it has samples. A decoder starts from it, and has none.
            model = self._with_loud_channels_eased(names) if self.forms[1:] else self._fitted
            return with_int8_weights(model, names, blocks=self._blocks)
        corrected = correct_biases(self._model, [*map(name_of, nodes)], self._means)
        ranges = self._ranges[self.method(plan)]
        return to_qdq(corrected, nodes, ranges, inputs_only=form != STANDARD)

    def _with_loud_channels_eased(self, names: set[str]) -> ir.Model:
        """A loud input channel multiplies the rounding of its weights."""
        model, samples = self._fitted.clone(), self.calibration.spread(_SAMPLES_FOR_RANGES)
        balance_products(model, samples, fewest_rows=1)  # no activation is cut off in this form
        return correct_biases(model, names, offsets_of(model, samples), by_pairs=False)

    def all_in_higher_precision(self, plan: Int8Plan) -> Int8Plan:
        names = (name for name in map(name_of, self.nodes) if name not in plan.mixing)
        return Int8Plan(None, tuple(names), plan.mixing)

    def share(self, nodes: Sequence[ir.Node]) -> float:
        """Of the model's operations."""
        return count_operations(nodes) / self._operations

    @cached_property
    def _operations(self) -> int:
        return max(count_operations(self._model.graph), 1)

    @cached_property
    def _ranges(self) -> dict[str, Ranges]:
        progress.step(f"calibrating on {len(self.calibration):,} samples")
        names = [*map(name_of, tensors_of(self.nodes))]
        return calibrate(self._model, names, self.calibration.as_read())

    @cached_property
    def mixing(self) -> list[ir.Node]:
        """The nodes at the model's end that join unlike ranges."""
        samples = list(self.calibration.spread(_SAMPLES_FOR_RANGES))
        return [node for node in mixing_nodes(self._model, samples) if node in self.nodes]

    def ranked(self, plan: Int8Plan, results: Sequence[Sample]) -> list[tuple[ir.Value, float]]:
        """It is measured once for each form."""
        if (form := self.form(plan)) not in self._rankings:
            wide = self._reference.widened()
            samples = hardest(wide.samples, wide.answers, results, wide.sole_reader)
            if form == STANDARD:
                rounded = rounded_tensors(self.nodes, float_products=not self.by_vendor)
            else:
                rounded = [value for node in self.nodes_of(plan) for value in float_inputs(node)]
            tensors = {name_of(value): value for value in rounded}
            ranges = self._ranges["minmax" if self.by_vendor else self.method(plan)]
            own = {name: ranges[name] for name in tensors}
            harms = sensitivities(self._model, own, samples, reader=wide.sole_reader)
            self._rankings[form] = [(tensors[name], error) for name, error in harms.items()]
        return self._rankings[form]

    def around(self, value: ir.Value, plan: Int8Plan) -> list[ir.Node]:
        """The nodes to keep, so that this tensor is not rounded."""
        near = around(value) if self.form(plan) == STANDARD else value.consumers()
        rounded = {*self.nodes_of(plan)}
        return [node for node in dict.fromkeys(near) if node in rounded]
