"""What the user asked for. It is made once, and every later step reads it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from npufit.analysis.indices import Span
from npufit.analysis.integer_bounds import ANY, is_integer, type_span
from npufit.analysis.masks import is_mask
from npufit.arguments import Constants, Model, Place, Shapes, Tasks
from npufit.budget import Budget, current
from npufit.errors import NpufitError
from npufit.files import StrPath
from npufit.graph.queries import name_of
from npufit.graph.shapes import weight_bytes
from npufit.importing.source import open_source
from npufit.job.constraints import read_constraints
from npufit.job.long_streams import wide_nodes
from npufit.job.target import choose_target
from npufit.precisions import PRECISIONS, Precision
from npufit.reference.calibrated import with_calibrated
from npufit.reference.edge_answers import Edges
from npufit.reference.edge_samples import is_token
from npufit.reference.reference import Reference, make_reference, scale_notices
from npufit.reference.samples import passes_an_end, real_samples
from npufit.reference.streams import stream_references
from npufit.reference.truth import GroundTruth, labelled_inputs, read_truth
from npufit.runtime.domain import Domain
from npufit.tensors.camera import Numbers, PictureOptions
from npufit.tensors.samples import Inputs, sample_files
from npufit.transforms.placement.constraints import CPU, NPU, Constraints
from npufit.transforms.rewrites.driver import AT_EDGES, Permissions, permissions
from npufit.verdict.judge import Metric

# Of a given budget, calibration may take this share. It runs each sample about this many times.
_FOR_CALIBRATION, _RUNS_TO_CALIBRATE, _FEWEST_TO_CALIBRATE = 0.25, 4, 8


@dataclass(frozen=True)
class Options:
    """The keywords of the commands. docs/commands.md explains each."""

    compiler: bool | None = True
    strict: bool = False
    approximate: bool = False
    place: Place | None = None
    colocate: Sequence[Sequence[str]] = ()
    strict_placement: bool = False
    engine: str | None = None
    tune: float | None = None
    inputs: Inputs | None = None
    expected: Inputs | None = None
    shapes: Shapes | None = None
    constants: Constants | None = None
    state: Mapping[str, str] | None = None
    max_length: int | None = None
    outputs: Sequence[str] | None = None
    precision: str | None = None
    toolkit: str | None = None
    tolerance: float | None = None
    disable_rules: Iterable[str] = ()
    opset: int | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    channel_order: str | None = None
    input_format: str | None = None
    raw_outputs: bool = False
    repair: bool = False
    metric: Metric | None = None
    task: Tasks | None = None
    labels: StrPath | None = None
    threads: int | None = None
    vendor_options: Mapping[str, Any] | None = None
    budget: float | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        return cls(
            **{each.name: arguments[each.name] for each in fields(cls) if each.name in arguments}
        )


class Job:
    """`bundles` is for a build: it may be split, and the compiler may be given settings."""

    def __init__(
        self,
        model: Model,
        target: StrPath,
        options: Options,
        *,
        bundles: bool = False,
        plain_file: bool = False,
    ) -> None:
        # The pieces of one build share its time.
        self.budget = current() if bundles else Budget(options.budget)
        self.options = o = replace(options, inputs=labelled_inputs(options.inputs, options.labels))
        chosen = choose_target(
            target,
            o.toolkit,
            o.precision,
            o.threads,
            o.vendor_options,
            opset=o.opset,
            engine=o.engine,
        )
        allowed = permissions(o.disable_rules, approximate=o.approximate)
        if o.compiler:
            chosen.require_compiler()
        available = chosen.installed is not None and not chosen.takes_qdq
        self.compiles = available if o.compiler is None else o.compiler
        builds = bundles and self.compiles
        if builds:
            chosen.backend.prepare(chosen.settings.toolkit)
        edges = builds and chosen.default_device == NPU and AT_EDGES not in allowed.disabled
        self.allowed: Permissions = replace(allowed, requests=builds, edges=edges)
        chosen = replace(chosen, plain_edges=edges)
        pictures = PictureOptions(o.mean, o.std, o.channel_order, o.input_format)
        given = model, chosen.profile, o.shapes, o.outputs, pictures, o.inputs, o.constants
        self.source = open_source(*given, o.state)
        # No runtime checks the offsets of a plain file.
        unchecked = plain_file and self.source.indices.may_pass_an_end()
        if unchecked or (
            o.inputs is not None and not o.state and passes_an_end(self.source, o.inputs)
        ):
            self.source = open_source(*given, o.state, fixed_slices=False)
        if plain_file and self.source.fused and self.source.indices.unproved_fused():
            raise NpufitError(
                "GroupQueryAttention is written out for a full cache and no padding, and an ONNX "
                "file cannot check that. Use `npufit build`, or pin seqlens_k with --constant."
            )
        self.target = chosen
        # Whether the engine that will run it is known, so that int8 may take a form for that.
        self.has_engine = bundles and chosen.default_device == CPU
        # None: the model must stay in one piece.
        self.constraints: Constraints | None = None
        if bundles:
            self.target = chosen.with_edges(
                self.source.camera, raw_outputs=o.raw_outputs, compiler=self.compiles
            )
            self.constraints = read_constraints(self.source, self.target, o.place, o.colocate)
        # Of the inputs that the runtime makes itself.
        self.made_inputs: Domain = {}
        self.notices = [*chosen.notices, *self.source.notices]
        # No output may replace one of these.
        self.files = [*self.source.files, *sample_files(o.inputs), *sample_files(o.expected)]
        self.files += [Path(each) for each in (target, o.labels) if each and Path(each).exists()]
        graph = self.source.simplified.graph
        weights = weight_bytes(graph)
        self.budget.expect(len(graph), weights)

    @property
    def precision(self) -> str:
        return self.target.settings.precision

    @property
    def traits(self) -> Precision:
        return PRECISIONS[self.precision]

    @property
    def rounds_weights_only(self) -> bool:
        """One token of a decoder on a CPU waits for its weights alone."""
        return self.traits.is_integer and self.has_engine and self.options.max_length is not None

    def require_scales(self) -> None:
        """For a command whose result is compiled."""
        if self.traits.needs_calibration:
            self.notices += scale_notices(self.source, self.options.inputs)

    @cached_property
    def reference(self) -> Reference:
        o, start = self.options, self.budget.spent
        if self._streams:
            return self._streams[0]
        precision = "fp32" if self.rounds_weights_only else self.precision  # it keeps none out
        made = make_reference(
            self.source, o.inputs, o.tolerance, precision, o.metric, o.expected, o.task
        )
        if o.budget and PRECISIONS[precision].needs_calibration:
            made = _within(o.budget, made, self.budget.spent - start)
        if not made.holds_out:
            return made
        return with_calibrated(made, self.source, simulated=bool(self.target.backend.recipe))

    @cached_property
    def _streams(self) -> tuple[Reference, Reference] | None:
        o = self.options
        if not o.state:
            return None
        pair = stream_references(self.source, o.state, o.inputs, o.task)
        return replace(pair[0], tolerance=o.tolerance), replace(
            pair[1], tolerance=o.tolerance, metric=o.metric
        )

    @property
    def whole_reference(self) -> Reference:
        """What the user's program sees: with state, a stream and not its single calls."""
        return self._streams[1] if self._streams else self.reference

    @cached_property
    def edges(self) -> Edges:
        """In a decoder's step the runtime makes all inputs but the tokens."""
        fixed = [each.input for each in self.source.noise]
        if self.options.max_length is not None:
            fixed += [name_of(v) for v in self.source.simplified.graph.inputs if not is_token(v)]
        return Edges(self.source, self.reference, self.options.state or {}, fixed)

    @cached_property
    def wide_nodes(self) -> dict[str, str]:
        """The nodes of a state that this precision cannot carry, each with the reason."""
        return wide_nodes(self.source, self._streams[1], self.precision) if self._streams else {}

    @cached_property
    def integer_spans(self) -> dict[str, Span]:
        """The least and the greatest value of each input of integers or flags, in all samples."""
        inputs, o = self.source.simplified.graph.inputs, self.options
        spans: dict[str, Span] = {
            name_of(v): (math.inf, -math.inf) for v in inputs if type_span(v) != ANY
        }
        given = () if o.inputs is None or o.state else real_samples(self.source, o.inputs)
        known = chain(self.whole_reference.samples, self.reference.calibration, given)
        for sample in known if spans else ():
            for name, (low, high) in spans.items():
                if (array := sample[name]).size:
                    spans[name] = min(low, int(array.min())), max(high, int(array.max()))
        return spans

    def permissions(self) -> Permissions:
        """With what the rules may assume of the inputs."""
        if self.constraints is None:
            return self.allowed
        inputs, known = self.source.simplified.graph.inputs, self.source.indices.spans()
        masks = [name_of(value) for value in inputs if is_integer(value) and is_mask(value)]
        seen = {name: self.integer_spans[name] for name in masks}
        return replace(self.allowed, checks_indices=True, known=known, masks=seen)

    def with_inputs(self, inputs: Inputs | None) -> "Job":
        """Before any sample has been read."""
        job = copy(self)
        job.options = replace(self.options, inputs=inputs)
        return job

    @cached_property
    def truth(self) -> GroundTruth | None:
        return read_truth(self.options.labels, self.options.inputs, self.source, self.reference)


def _within(budget: float, made: Reference, seconds: float) -> Reference:
    """With as many samples to calibrate on as there is time for. `made` took `seconds`."""
    a_sample = _RUNS_TO_CALIBRATE * seconds / len(made.samples)
    most = max(int(_FOR_CALIBRATION * budget / a_sample), _FEWEST_TO_CALIBRATE)
    if most >= len(made.calibration):
        return made
    notice = f"to fit --budget, calibration uses {most} of {len(made.calibration):,} samples"
    fewer = made.calibration.with_ends(most)
    return replace(made, calibration=fewer, notices=[*made.notices, notice])
