"""A model with heavy layers behind a size that depends on the data. docs/windows.md explains it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from npufit import progress
from npufit.applications.application import Application
from npufit.applications.windows.lengths import Lengths
from npufit.applications.windows.stages import Stage, split_into_stages
from npufit.codes import OWN_PART, PLACE_NOT_MET
from npufit.files import StrPath
from npufit.graph.declined import need
from npufit.graph.io import save_model
from npufit.graph.lineage import origins, set_origins
from npufit.graph.queries import name_of
from npufit.graph.section import live_nodes
from npufit.importing.source import Source
from npufit.job.constraints import read_constraints
from npufit.job.job import Job
from npufit.job.target import Target
from npufit.options import DecodeOptions, ModelOptions, Options
from npufit.reference.reference import Reference, scale_notices
from npufit.results import Finding
from npufit.runtime.manifest import Manifest
from npufit.runtime.windows import Link
from npufit.tensors.camera import PictureOptions
from npufit.tensors.samples import sample_files
from npufit.tensors.spec import Sample, show_shape
from npufit.transforms.placement.constraints import CPU, NPU, Constraint, Constraints

# The search compiles and runs so many windows. The last comparison runs all.
_FOR_THE_SEARCH, _MOST_TO_CALIBRATE = 3, 128
# With a smaller share of the operations, the layers before the size matter more.
_WORTH_IT = 0.25


class Windowed(Application):
    """One job for each stage. Raises Declined."""

    def __init__(
        self,
        source: Source,
        lengths: Lengths,
        target: tuple[StrPath, Target],
        options: Options,
        scratch: Path,
        *,
        optional: bool,
    ) -> None:
        """`optional`: there is another way to build the model."""
        chosen, reference = target[1], lengths.reference
        calibrates = chosen.settings.traits.needs_calibration
        if calibrates:
            scale_notices(source, options.reference.inputs)
        constraints = read_constraints(source, chosen, options.placement)
        self._constraints = constraints or Constraints(NPU)
        progress.step("cutting the layers behind an open size into windows")
        stages, seen = split_into_stages(
            source.simplified,
            reference.samples,
            lengths.more(),
            chosen.profile.longest_row,
            lengths.resized,
        )
        self._stages = stages
        share = sum(s.operations for s in stages if s.window) / sum(s.operations for s in stages)
        need(share > _WORTH_IT or not optional, "the layers before that size do more work")
        self._reference, self._inputs = reference, lengths.inputs(seen)
        # The main job is the heaviest window.
        main = max(stages, key=lambda stage: (bool(stage.window), stage.operations))
        self._order = sorted(range(len(stages)), key=lambda place: stages[place] is not main)
        given = (
            reference.calibration.spread(_MOST_TO_CALIBRATE) if calibrates else reference.samples
        )
        samples, jobs = _samples_of(stages, given), []
        for index in self._order:
            file = save_model(stages[index].model, scratch / f"stage{index + 1}.onnx")[-1]
            most = (
                _MOST_TO_CALIBRATE if calibrates and stages[index].for_the_npu else _FOR_THE_SEARCH
            )
            own = options.updated(inputs=_spread(samples[index], most))
            jobs.append(self._job(stages[index], file, target[0], own))
        super().__init__(jobs, source)
        self.files += sample_files(options.reference.inputs)
        self.files += sample_files(options.reference.expected)

    def run_original(self) -> None:
        """It has run already, as only its answers show whether windows work."""

    def _job(self, stage: Stage, file: Path, target: StrPath, options: Options) -> Job:
        # The other options speak of the user's file.
        if stage.for_the_npu:
            own = replace(options, model=ModelOptions(), pictures=PictureOptions())
            own = replace(own, decoding=DecodeOptions("none"))
            own = own.updated(expected=None, metric=None, place=None, colocate=())
        else:
            kept = ("compiler", "inputs", "threads")
            own = Options.of({name: options.keywords()[name] for name in kept})
        # Only the model's own outputs mean something, and a window holds no whole list of boxes.
        tasks = {n: m.task for n, m in self._reference.meanings.items() if m.task != "detections"}
        task = {name: tasks.get(name, "values") for name in map(name_of, stage.model.graph.outputs)}
        job = Job(file, target if stage.for_the_npu else CPU, own.updated(task=task), bundles=True)
        _restore_origins(job.source, stage.model)
        if stage.for_the_npu:
            names = {*origins(*stage.model.graph)}
            devices = {n: device for n, device in self._constraints.devices.items() if n in names}
            devices |= dict.fromkeys(stage.deciding, Constraint(CPU, "the size that it decides"))
            groups = [[name for name in g if name in names] for g in self._constraints.groups]
            job.constraints = replace(
                self._constraints, devices=devices, groups=[*filter(None, groups)]
            )
        job.run_original()
        # What there is to say of the samples, the whole model's reference says.
        job.reference = replace(job.reference, notices=[])
        return job

    def names(self) -> list[str]:
        kinds = ["in windows" if stage.window else "at its true sizes" for stage in self._stages]
        return [f"stage {index + 1} of {len(kinds)}, {kinds[index]}" for index in self._order]

    def references(self) -> dict[str, Reference]:
        return {"": self._reference}

    def calls(self) -> list[float]:
        return [self._stages[index].calls for index in self._order]

    def findings(self) -> list[Finding]:
        stages = [stage for stage in self._stages if not stage.for_the_npu]
        names = origins(*(node for stage in stages for node in live_nodes(stage.model.graph)))
        wishes, inside = self._constraints, {*names}
        unmet = [n for n, device in wishes.devices.items() if n in inside and device.device != CPU]
        parted = [group for group in wishes.groups if not inside.issuperset(group)]
        unmet += [name for group in parted for name in group if name in inside]
        reason = "these nodes decide a size, or work along an open one; so they run in CPU parts"
        return [
            Finding(code, "cpu", tuple(nodes), message, fix)
            for code, nodes, message, fix in (
                (OWN_PART, names, reason, None),
                (PLACE_NOT_MET, unmet, f"{reason}, not as wished", "put them on cpu with --place"),
            )
            if nodes
        ]

    def notices(self) -> list[str]:
        notices = list(self.source.notices)
        for strip in (stage.window.cuts.inputs[0] for stage in self._stages if stage.window):
            notices.append(
                f"the layers after {strip.name!r} run in windows of {strip.size:,} positions, "
                f"{strip.hop:,} apart, so they take any length"
            )
        declared = (value.shape for value in self.source.as_given.graph.inputs)
        return notices + [
            f"the bundle takes {spec.name!r} as {show_shape(spec.shape)}; for other sizes, give "
            "such samples among --inputs"
            for spec, own in zip(self._inputs, declared, strict=True)
            if own is not None and _fixed(spec.shape or ()) > _fixed(own)
        ]

    def program(self, manifest: Manifest, folder: Path) -> Manifest:
        chain = tuple(
            Link(self._order.index(index), stage.window.cuts if stage.window else None)
            for index, stage in enumerate(self._stages)
        )
        return replace(manifest, inputs=self._inputs, chain=chain)


def _fixed(shape: Iterable[object]) -> int:
    return sum(isinstance(size, int) for size in shape)


def _samples_of(stages: Sequence[Stage], samples: Iterable[Sample]) -> list[list[Sample]]:
    """For each stage, what it gets in each call."""
    found: list[list[Sample]] = [[] for _ in stages]
    for tensors in samples:
        for stage, own in zip(stages, found, strict=True):
            if stage.window:
                own += stage.window.samples(tensors)
            else:
                own.append({name: tensors[name] for name in map(name_of, stage.model.graph.inputs)})
            if stage is not stages[-1]:
                tensors = tensors | stage.run(tensors)
    return found


def _spread(samples: list[Sample], most: int) -> list[Sample]:
    count = min(len(samples), most)
    return [samples[index * (len(samples) - 1) // max(count - 1, 1)] for index in range(count)]


def _restore_origins(source: Source, model: ir.Model) -> None:
    """A file does not hold the user's nodes that each of its own came from."""
    known = {name_of(node): origins(node) for node in model.graph.all_nodes()}
    for node in (*source.as_given.graph.all_nodes(), *source.simplified.graph.all_nodes()):
        names = (name for own in origins(node) for name in known.get(own) or [own])
        set_origins(node, tuple(dict.fromkeys(names)))
