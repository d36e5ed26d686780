"""A model as stages that run in turn: windows, and plain models with open shapes between them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from npufit.applications.windows.regions import Region, Survey
from npufit.applications.windows.runs import Runs
from npufit.applications.windows.sizes import HEAVY, behind_open_sizes, deciding_sizes
from npufit.applications.windows.window import Window, make_window, runner
from npufit.errors import NpufitError
from npufit.graph.declined import Declined, need
from npufit.graph.lineage import origins
from npufit.graph.queries import given, name_of, reads, specs_of, static_shape
from npufit.graph.section import extract, live_nodes
from npufit.graph.work import count_operations
from npufit.tensors.spec import Sample

# Each region is a build of its own, so the light ones stay on the CPU.
_MOST_REGIONS, _LEAST_SHARE, _ENOUGH = 8, 0.01, 0.92
_WORTH_A_PART = 0.05
# So many different lengths tell what follows the length from what only happens to.
_LENGTHS_WANTED = 4


@dataclass(frozen=True)
class Stage:
    model: ir.Model
    # On the given samples together, without the overlap.
    operations: int
    # That work in calls of `model`. Without windows, a call is the first sample's.
    calls: float
    # None: it runs once, at the true sizes.
    window: Window | None = None
    # Without windows: whether the NPU takes a part of it, and the user's nodes that it must not.
    has_fixed_work: bool = False
    deciding: tuple[str, ...] = ()

    @property
    def for_the_npu(self) -> bool:
        return self.window is not None or self.has_fixed_work

    @cached_property
    def _run(self) -> Callable[[Sample], Sample]:
        return runner(self.model)

    def run(self, tensors: Sample) -> Sample:
        if self.window is None:
            return self._run(tensors)
        return self.window.cuts.run(tensors, specs_of(self.model.graph.inputs), self._run)


def run_stages(stages: Sequence[Stage], sample: Sample) -> Sample:
    """All tensors that there are after them."""
    for stage in stages:
        sample = sample | stage.run(sample)
    return sample


def split_into_stages(
    model: ir.Model,
    samples: Sequence[Sample],
    more: Iterable[Sample],
    widest: int | None = None,
    shown: Sequence[Sample] = (),
) -> tuple[list[Stage], list[Sample]]:
    """And all samples on which the model has run. Raises Declined.

    `shown` only serve to show other lengths, as do `more` if need be.
    """
    runs, behind = Runs(model), behind_open_sizes(model.graph)
    for sample in (*samples, *shown):
        runs.add(sample)
    heavy = [node.outputs[0] for node in behind if node.op_type in HEAVY]
    for sample in more:
        if len({*zip(*map(runs.shapes, heavy), strict=True)}) >= _LENGTHS_WANTED:
            break
        try:
            runs.add(sample)
        except NpufitError:
            continue
    need(
        any(map(runs.open_axes, heavy)),
        "that size is the same on every sample; give --inputs samples for which it differs",
    )
    groups = _in_order(model.graph, _heaviest(model, runs, behind, len(samples)))
    stages, deciding = list[Stage](), deciding_sizes(model.graph)
    total = runs.total_work(live_nodes(model.graph), len(samples))
    for nodes, region, inputs, outputs in groups:
        work = runs.total_work(nodes, len(samples))
        if region is None:
            calls = work / max(runs.work(nodes, 0), 1)
            stage = Stage(_plain(model, inputs, outputs, runs), work, calls)
            fixed = [node for node in nodes if node not in deciding and _is_fixed(node)]
            if all(static_shape(value) is not None for value in inputs) and (
                runs.total_work(fixed, len(samples)) > _WORTH_A_PART * total
            ):
                pinned = origins(*(node for node in nodes if node in deciding))
                stage = replace(stage, has_fixed_work=True, deciding=pinned)
            stages.append(stage)
            continue
        window = make_window(model, region, outputs, runs, widest)
        lengths = runs.lengths(next(iter(region.values())).cut[0])
        window.prove(run_stages(stages, runs.samples[lengths.index(max(lengths))]))
        calls = work / count_operations(window.model.graph)
        stages.append(Stage(window.model, work, calls, window))
    return stages, runs.samples


def _is_fixed(node: ir.Node) -> bool:
    values = given([*node.inputs, *node.outputs])
    return node.op_type in HEAVY and all(static_shape(value) is not None for value in values)


def _heaviest(model: ir.Model, runs: Runs, behind: Sequence[ir.Node], count: int) -> list[Region]:
    survey = Survey(model, runs)
    regions = survey.regions()
    work = [runs.total_work(region, count) for region in regions]
    total, chosen = runs.total_work(live_nodes(model.graph), count), list[int]()
    for index in sorted(range(len(regions)), key=lambda place: -work[place])[:_MOST_REGIONS]:
        if sum(work[place] for place in chosen) < _ENOUGH * total:
            chosen += [index] if work[index] > _LEAST_SHARE * total else []
    inside = {node for index in chosen for node in regions[index]}
    heavy = [node for node in behind if node.op_type in HEAVY]
    if 2 * runs.total_work(inside.intersection(heavy), count) > runs.total_work(heavy, count):
        return [regions[index] for index in sorted(chosen)]
    after_work = False
    blamed = [other for other in heavy if other in survey.obstacles]
    for node in behind:
        after_work = after_work or node.op_type in HEAVY
        blamed += [node] if after_work and node in survey.obstacles else []
    need(blamed, "the layers there do too little work")
    raise Declined(
        f"node {origins(blamed[0])[0]!r} ({blamed[0].op_type}) is in the way: "
        f"{survey.obstacles[blamed[0]]}"
    )


_Group = tuple[list[ir.Node], Region | None, list[ir.Value], list[ir.Value]]


def _in_order(graph: ir.Graph, regions: Sequence[Region]) -> Iterator[_Group]:
    """Each stage's nodes, region, inputs and outputs. A plain node runs as late as it can."""
    live, done = live_nodes(graph), {node for region in regions for node in region}
    groups: list[tuple[list[ir.Node], Region | None, list[ir.Value]]] = []
    made = {*graph.inputs, *(value for node in live for value in node.outputs)}
    for region in (*regions, None):
        wanted = [v for local in region.values() for v in local.inputs] if region else graph.outputs
        needed, plain = set(wanted), []
        for node in reversed(live):
            if node not in done and needed.intersection(node.outputs):
                needed.update(reads(node))
                plain.append(node)
        done.update(plain)
        groups.append((plain[::-1], None, [value for node in plain for value in reads(node)]))
        if region:
            groups.append((list(region), region, list(wanted)))
    for index, (nodes, region, read) in enumerate(groups):
        own = [value for node in nodes for value in given(node.outputs)]
        later = {*graph.outputs, *(value for group in groups[index + 1 :] for value in group[2])}
        outside = made.difference(own)
        inputs = [value for value in dict.fromkeys(read) if value in outside]
        outputs = [value for value in own if value in later]
        if index == len(groups) - 1:  # outputs that are constants
            outputs += [value for value in graph.outputs if value not in made]
        if outputs:
            yield nodes, region, inputs, outputs


def _plain(
    model: ir.Model, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], runs: Runs
) -> ir.Model:
    plain = extract(model, inputs, outputs)
    for copy, value in zip(
        [*plain.graph.inputs, *plain.graph.outputs], [*inputs, *outputs], strict=True
    ):
        need(isinstance(value.type, ir.TensorType), f"{name_of(value)!r} is no tensor")
        # Exporters declare sizes that hold only for their example, and reuse symbols.
        declared, varied = value.shape or [None] * len(runs.shape(value)), runs.open_axes(value)
        copy.shape = ir.Shape(
            size if isinstance(size, int) and axis not in varied else None
            for axis, size in enumerate(declared)
        )
    return plain
