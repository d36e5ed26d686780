"""A fitted model in int8 by a plan, and which of its tensors rounding harms most."""

from collections.abc import Sequence
from functools import cached_property

import onnx_ir as ir

from npufit import progress
from npufit.backends.protocol import Int8Plan
from npufit.errors import NpufitError
from npufit.model.graph import name_of
from npufit.model.ranges import Ranges
from npufit.model.work import count_operations
from npufit.quantization.balancing import balance_products
from npufit.quantization.calibration import METHODS, calibrate
from npufit.quantization.convolutions import correct_biases, equalize_convolutions
from npufit.quantization.layers import integer_nodes, rounded_tensors, tensors_of
from npufit.quantization.mixing import mixing_nodes
from npufit.quantization.qdq import to_qdq
from npufit.quantization.sensitivity import hardest, sensitivities
from npufit.stages.compiler.compiling import MOST_FOR_A_VENDOR
from npufit.stages.job.reference import Reference
from npufit.stages.job.target import Target
from npufit.tensors.spec import Sample

_SAMPLES_FOR_RANGES, _SAMPLES_FOR_CHANNELS = 16, 64


class Quantizer:
    """A vendor's compiler quantizes by itself, and gets the float model with the plan."""

    def __init__(self, model: ir.Model, target: Target, reference: Reference) -> None:
        self._model, self._reference, self.by_vendor = (
            model,
            reference,
            bool(target.backend.methods),
        )
        self.methods = target.backend.methods or tuple(METHODS)
        self.calibration = reference.calibration
        if self.by_vendor:
            self.calibration = self.calibration.spread(MOST_FOR_A_VENDOR)
        else:
            self._model = model.clone()
            balance_products(self._model, self.calibration.spread(_SAMPLES_FOR_RANGES))
            samples = self.calibration.spread(_SAMPLES_FOR_CHANNELS)
            self._means = equalize_convolutions(self._model, samples)
        graph = self._model.graph
        self.nodes = list(graph) if self.by_vendor else integer_nodes(graph)
        if not self.nodes:
            raise NpufitError(
                "the model has no Conv, Gemm or MatMul with float32 weights, so int8 would change "
                "nothing. Keep its precision, or export it in float32."
            )
        self._ranking: list[tuple[ir.Value, float]] | None = None
        if not self.by_vendor:
            _ = self._ranges  # now, so that it does not count as the time of one plan

    def method(self, plan: Int8Plan) -> str:
        return plan.method or self.methods[0]

    def model(self, plan: Int8Plan) -> ir.Model:
        if self.by_vendor:
            return self._model
        nodes = [each for each in self.nodes if each.name not in plan.kept]
        corrected = correct_biases(self._model, [*map(name_of, nodes)], self._means)
        return to_qdq(corrected, nodes, self._ranges[self.method(plan)])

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
        return calibrate(self._model, [*map(name_of, tensors_of(self.nodes))], self.calibration)

    @cached_property
    def mixing(self) -> list[ir.Node]:
        """The nodes at the model's end that join unlike ranges."""
        samples = list(self.calibration.spread(_SAMPLES_FOR_RANGES))
        return [each for each in mixing_nodes(self._model, samples) if each in self.nodes]

    def ranked(self, plan: Int8Plan, results: Sequence[Sample]) -> list[tuple[ir.Value, float]]:
        """It is measured once."""
        if self._ranking is None:
            samples = hardest(self._reference.samples, self._reference.answers, results)
            rounded = rounded_tensors(self.nodes, float_products=not self.by_vendor)
            tensors = {name_of(each): each for each in rounded}
            ranges = self._ranges["minmax" if self.by_vendor else self.method(plan)]
            harms = sensitivities(self._model, {name: ranges[name] for name in tensors}, samples)
            self._ranking = [(tensors[name], error) for name, error in harms.items()]
        return self._ranking
