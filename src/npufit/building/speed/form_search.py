"""For the slow layers of a compiled model, the forms that the compiler's figures favour."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from npufit import progress
from npufit.building.search.plan import Trial
from npufit.building.speed.layer_clock import outline, read_clock
from npufit.graph.lineage import origins
from npufit.graph.queries import given, name_of
from npufit.graph.section import extract
from npufit.job.job import Job
from npufit.transforms.rewrites.fast_forms.applying import FastForm, apply_fast_forms
from npufit.transforms.rewrites.fast_forms.slow_layers import (
    SlowLayer,
    guessed_seconds,
    slow_layers,
)


@dataclass(frozen=True)
class Effort:
    # A form must take less than this share of its layer's time.
    ratio: float
    # Layers of one shape are looked at if they promise to save this share of the model's time.
    share: float
    # The most forms that are compiled for one shape.
    forms: int


USUAL, TUNED = Effort(0.8, 0.02, 3), Effort(0.95, 0.005, 16)
# Of the budget that is left, the rest is for the whole model and for the other repairs.
_SHARE_OF_THE_BUDGET = 0.25


class FormSearch:
    def __init__(self, job: Job, trial: Trial) -> None:
        self._job, self._trial, self._model = job, trial, trial.fitted.model
        self._cost, tune = job.target.profile.cost, job.options.search.tune
        self.effort = TUNED if tune else USUAL
        self._end = job.budget.spent + min(
            tune or _SHARE_OF_THE_BUDGET * job.budget.left, job.budget.left
        )

    def forms(self) -> list[FastForm]:
        """Empty: all together they would not repay one more compile of the whole model."""
        forms = [form for layers in self._slowest_first() for form in self._fastest(layers)]
        saved = sum(form.seconds[0] - form.seconds[1] for form in forms)
        return forms if forms and saved >= self.effort.share * self._trial.cost else []

    def _slowest_first(self) -> list[list[SlowLayer]]:
        """Those of one shape together."""
        own = {*self._trial.target.own_nodes(self._model)}
        found = slow_layers(
            self._model.graph, self._cost, self._job.allowed.disabled, self.effort.ratio
        )
        by_shape = defaultdict(list)
        for layer in (layer for layer in found if layer.node in own):
            by_shape[layer.family.code, outline(self._alone(layer.node))].append(layer)
        shares = self._shares() if by_shape else {}
        gains = [
            (sum(shares[layer.node] * (1 - layer.ratio) for layer in layers), layers)
            for layers in by_shape.values()
        ]
        gains.sort(key=lambda pair: -pair[0])
        return [layers for gain, layers in gains if gain >= self.effort.share]

    def _shares(self) -> dict[ir.Node, float]:
        """Of the model's time. They are guessed where the compiler gives one figure for all."""
        made, estimate, graph = self._trial.judgement, self._trial.estimate, self._model.graph
        if made and estimate and made.compilation.compiled_layers:
            times = defaultdict[str, float](float)
            for layer in estimate.layers:
                for name in layer.nodes:
                    times[name] += layer.seconds / estimate.seconds
            return {n: max((times[name] for name in origins(n)), default=0.0) for n in graph}
        guesses = {node: guessed_seconds(node, self._cost) for node in graph}
        total = sum(guesses.values())
        return {node: seconds / total for node, seconds in guesses.items()}

    def _fastest(self, layers: Sequence[SlowLayer]) -> Iterator[FastForm]:
        layer, target = layers[0], self._job.target
        if self._job.budget.spent >= self._end:
            return
        progress.step(f"timing forms of {origins(layer.node)[0]} with the compiler")
        if (plain := read_clock(self._alone(layer.node), target)) is None:
            return
        best, fastest = None, self.effort.ratio * plain.seconds
        for variant in layer.variants[: self.effort.forms]:
            form = FastForm(layer.family.code, name_of(layer.node), variant)
            model = self._alone(layer.node)
            if self._job.budget.spent < self._end and apply_fast_forms(model, [form], self._cost):
                own = read_clock(model, target)
                fits = own and not own.complains and own.cpu_layers <= plain.cpu_layers
                if own and fits and own.seconds < fastest:
                    best, fastest = form, own.seconds
        for alike in layers if best else ():
            assert best is not None
            yield replace(best, node=name_of(alike.node), seconds=(plain.seconds, fastest))

    def _alone(self, node: ir.Node) -> ir.Model:
        return extract(self._model, given(node.inputs)[:1], node.outputs)
