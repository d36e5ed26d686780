"""The fewest nodes on which a compiler fails in the same way, found by cutting the graph."""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npufit import budget, codes, progress
from npufit.backends.protocol import Request
from npufit.backends.worker import time_limit
from npufit.graph.cut import upstream
from npufit.graph.lineage import origins
from npufit.graph.queries import name_of
from npufit.graph.section import declare, edges_of, extract, live_nodes
from npufit.graph.stepwise import compute, feed
from npufit.job.target import Target
from npufit.reference.inner_tensors import Noise
from npufit.results import SEVERITY, Comparison, Finding
from npufit.tensors.spec import Sample
from npufit.verdict.comparisons import is_another_function

_MOST_COMPILES = 120
# A part of a model that takes this many times as long as the whole has hung.
_TIMES_THE_FIRST, _LEAST_SECONDS = 5.0, 60.0


@dataclass(frozen=True)
class Section:
    """Some nodes as a model, with the values that the whole model gives its inputs."""

    nodes: list[ir.Node]
    model: ir.Model
    sample: Sample = field(repr=False)


@dataclass(frozen=True)
class Failure:
    section: Section
    finding: Finding
    # Where the answers are wrong: the worst output, and its error.
    tensor: str | None = None
    error: float = 0.0
    # Whether the judge takes that error for rounding.
    is_rounding: bool = False

    def is_like(self, other: "Failure") -> bool:
        ours, theirs = self.finding, other.finding
        if ours.verdict == "cpu" and ours.nodes and not {*ours.nodes} & {*theirs.nodes}:
            return False
        return (ours.code, ours.symptom) == (theirs.code, theirs.symptom)


def cut(model: ir.Model, nodes: Sequence[ir.Node], sample: Sample) -> Section | None:
    """None: something that is no array would cross the cut."""
    inputs, outputs = edges_of(model.graph, nodes)
    tensors = compute(model, [*inputs, *outputs], feed(model.graph, sample))
    arrays = {name_of(value): array for value, array in tensors.items()}
    if not outputs or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        return None
    part = extract(model, inputs, outputs)
    declare([*part.graph.inputs, *part.graph.outputs], arrays)
    return Section(list(nodes), part, {name: arrays[name] for name in map(name_of, inputs)})


class Shrinker:
    """An int8 section is calibrated on its own sample, so that it fails with nothing else."""

    def __init__(self, target: Target, noise: Noise, requested: Sequence[str] = ()) -> None:
        self._target, self._requested, self.noise = target, requested, noise
        self._settings = replace(target.settings, camera=None, raw_outputs=False)
        self._timeout = time_limit()
        self.compiles = 0

    def failures(self, section: Section, ends: Sequence[str] = ()) -> list[Failure]:
        """The worst first. Outputs named in `ends` are also measured as a model's outputs are."""
        self.compiles += 1
        left = budget.current().left
        time_left = f" ({max(left, 0):.0f} s left)" if left < math.inf else ""
        progress.step(f"compile {self.compiles}: {len(section.nodes):,} of the nodes{time_left}")
        samples, start = [section.sample], time.monotonic()
        with tempfile.TemporaryDirectory(prefix="npufit-") as scratch, progress.muted():
            request = Request(
                section.model, self._settings, samples, Path(scratch), samples, self._timeout
            )
            built = self._target.backend.compile(replace(request, requested=self._requested))
        taken = time.monotonic() - start
        if not built.part and not budget.current().until_cut:  # it was stopped, and did not fail
            return []
        if self.compiles == 1 and built.part:
            self._timeout = min(self._timeout, max(_TIMES_THE_FIRST * taken, _LEAST_SECONDS))
        if built.part and len(built.part.inputs) > len(section.sample):
            return []  # the backend had to add to it, so it would not fail alike by itself
        found = [
            Failure(section, finding) for finding in built.findings if finding.verdict != "unknown"
        ]
        if built.outputs:
            found += self._wrong(section, built.outputs[0], ends)
        return sorted(found, key=lambda failure: -SEVERITY[failure.finding.verdict])

    def _wrong(self, section: Section, got: Sample, ends: Sequence[str]) -> list[Failure]:
        graph, noise = section.model.graph, self.noise
        errors, exact = {}, compute(section.model, graph.outputs, feed(graph, section.sample))
        for value, wanted in exact.items():
            array = got[name_of(value)]
            distance = noise.distance_as_output if value.name in ends else noise.distance
            errors[value] = distance(wanted, array) if wanted.shape == array.shape else math.inf
        worst = max(errors, key=lambda value: errors[value])
        known = feed(graph, section.sample)
        suspects = [output for output in errors if noise.suspects(errors[output])]
        faults = (
            output
            for output in sorted(suspects, key=lambda value: -errors[value])
            if not noise.explains(got[name_of(output)], section.model, output, known)
        )
        fault = next(faults, None)
        if fault is None and errors[worst] <= noise.tolerance:
            return []
        worst = fault or worst
        node, engine = worst.producer(), self._target.backend.engine
        assert node is not None
        size = f"by {errors[worst]:.2g} of its range" if errors[worst] < math.inf else "wholly"
        finding = Finding(
            codes.COMPILED_DIFFERS,
            "wrong",
            origins(*section.nodes),
            f"the build's {name_of(worst)!r} is wrong {size} ({engine}, {noise.precision})",
            operator=node.op_type,
            source="simulator" if engine == "simulator" else "onnxruntime",
        )
        return [Failure(section, finding, name_of(worst), errors[worst], fault is None)]

    def whole(
        self, model: ir.Model, sample: Sample, nodes: Sequence[ir.Node] = ()
    ) -> list[Failure]:
        """Of the model, or of those of its `nodes` that the target gets."""
        section = cut(model, nodes or live_nodes(model.graph), sample)
        return self.failures(section, [*map(name_of, model.graph.outputs)]) if section else []

    def wrong_whole(
        self, model: ir.Model, sample: Sample, nodes: Sequence[ir.Node], built: Comparison
    ) -> Failure | None:
        """`built` has differed. A fault that is small beside the peak needs the stricter look."""
        found = next(
            (failure for failure in self.whole(model, sample, nodes) if failure.tensor), None
        )
        if found or self.noise.strict or not is_another_function(built):
            return found
        self.noise = replace(self.noise, strict=True)
        return self.wrong_whole(model, sample, nodes, built)

    def shrink(self, model: ir.Model, sample: Sample, failure: Failure) -> Failure:
        """`failure` is one of `whole(model, sample)`."""
        best, ends = failure, [*map(name_of, model.graph.outputs)]
        tried: set[frozenset[ir.Node]] = set()
        # Rounding also moves an inner tensor past the tolerance, and is another failure.
        is_fault = not failure.is_rounding

        def fails(nodes: Sequence[ir.Node]) -> bool:
            nonlocal best
            if frozenset(nodes) == frozenset(best.section.nodes):
                return True
            spent = self.compiles >= _MOST_COMPILES or budget.current().left <= 0
            if not nodes or frozenset(nodes) in tried or spent:
                return False
            tried.add(frozenset(nodes))
            section = cut(model, nodes, sample)
            for candidate in self.failures(section, ends) if section else ():
                if candidate.is_like(failure) and not (is_fault and candidate.is_rounding):
                    best = candidate
                    return True
            return False

        fails([node for node in best.section.nodes if {*origins(node)} & {*failure.finding.nodes}])
        _bisect(best.section.nodes, fails)
        needed = set(upstream(best.section.nodes[-1].outputs))
        fails([node for node in best.section.nodes if node in needed])
        _bisect(best.section.nodes[::-1], lambda nodes: fails(nodes[::-1]))
        size = len(best.section.nodes) // 2
        while size:
            before = best.section.nodes
            for start in range(0, len(before), size):
                left_out = before[start : start + size]
                fails([node for node in best.section.nodes if node not in left_out])
            size = 1 if size == 1 and best.section.nodes is not before else size // 2
        return best


def _bisect(nodes: list[ir.Node], fails: Callable[[list[ir.Node]], bool]) -> None:
    """Tries ever shorter beginnings of `nodes`, all of which together fail."""
    sound, failing = 0, len(nodes)
    while failing - sound > 1:
        middle = (sound + failing) // 2
        sound, failing = (sound, middle) if fails(nodes[:middle]) else (middle, failing)
