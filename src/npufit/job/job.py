"""What the user asked for. It is made once, and every later step reads it."""

import math
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

from npufit.analysis.indices import Span
from npufit.analysis.integer_bounds import ANY, is_integer, type_span
from npufit.analysis.masks import is_mask
from npufit.arguments import Model
from npufit.budget import Budget, current
from npufit.errors import NpufitError
from npufit.files import StrPath
from npufit.graph.queries import name_of
from npufit.graph.shapes import weight_bytes
from npufit.importing.source import Source, open_source
from npufit.job.constraints import read_constraints
from npufit.job.target import choose_target
from npufit.options import Options
from npufit.precisions import PRECISIONS, Precision
from npufit.profiles.schema import Profile
from npufit.reference.calibrated import with_calibrated
from npufit.reference.edge_answers import Edges
from npufit.reference.edge_samples import is_token
from npufit.reference.reference import Reference, make_reference, scale_notices
from npufit.reference.samples import passes_an_end, real_samples
from npufit.reference.truth import GroundTruth, labelled_inputs
from npufit.runtime.domain import Domain
from npufit.tensors.samples import sample_files
from npufit.transforms.placement.constraints import CPU, NPU, Constraints
from npufit.transforms.rewrites.driver import AT_EDGES, Permissions, permissions

# Of a given budget, calibration may take this share. It runs each sample about this many times.
_FOR_CALIBRATION, _RUNS_TO_CALIBRATE, _FEWEST_TO_CALIBRATE = 0.25, 4, 8


class Job:
    """Making one imports the model.

    `bundles` is for a build: it may be split, and the compiler may be given settings.
    """

    # `run_original` sets this, or an application that has samples of its own.
    reference: Reference
    truth: GroundTruth | None = None

    def __init__(
        self,
        model: Model,
        target: StrPath,
        options: Options,
        *,
        bundles: bool = False,
        plain_file: bool = False,
    ) -> None:
        self.bundles = bundles
        # The pieces of one build share its time.
        self.budget = current() if bundles else Budget(options.search.budget)
        labels, compiler = options.reference.labels, options.target.compiler
        inputs = labelled_inputs(options.reference.inputs, labels)
        self.options = options = options.updated(inputs=inputs)
        chosen = choose_target(target, options.target)
        allowed = permissions(options.search.disable_rules, approximate=options.search.approximate)
        if compiler:
            chosen.require_compiler()
        available = chosen.installed is not None and not chosen.takes_qdq
        self.compiles = available if compiler is None else compiler
        builds = bundles and self.compiles
        if builds:
            chosen.backend.prepare(chosen.settings.toolkit)
        edges = builds and chosen.default_device == NPU and AT_EDGES not in allowed.disabled
        self.allowed: Permissions = replace(allowed, requests=builds, edges=edges)
        self.target = replace(chosen, plain_edges=edges)
        self.source = _imported(model, chosen.profile, options, plain_file=plain_file)
        # Whether the engine that will run it is known, so that int8 may take a form for that.
        self.has_engine = bundles and chosen.default_device == CPU
        # None: the model must stay in one piece.
        self.constraints: Constraints | None = None
        if bundles:
            self.target = self.target.with_edges(
                self.source.camera, raw_outputs=options.target.raw_outputs, compiler=self.compiles
            )
            self.constraints = read_constraints(self.source, self.target, options.placement)
        # Of the inputs that the runtime makes itself.
        self.made_inputs: Domain = {}
        # The nodes of a state that this precision cannot carry, each with the reason.
        self.wide_nodes: dict[str, str] = {}
        self.notices = [*chosen.notices, *self.source.notices]
        # No output may replace one of these.
        self.files = [*self.source.files, *self.source.tail.files, *sample_files(inputs)]
        self.files += sample_files(options.reference.expected)
        self.files += [Path(path) for path in (target, labels) if path and Path(path).exists()]
        graph = self.source.simplified.graph
        self.budget.expect(len(graph), weight_bytes(graph))

    @property
    def precision(self) -> str:
        return self.target.settings.precision

    @property
    def traits(self) -> Precision:
        return self.target.settings.traits

    @property
    def may_move_to_cpu(self) -> bool:
        """Whether a repair may take a layer that the chip builds off the chip."""
        return self.options.search.repair and self.bundles and self.target.default_device == NPU

    @property
    def rounds_weights_only(self) -> bool:
        """One token of a decoder on a CPU waits for its weights alone."""
        is_decoder = self.options.model.max_length is not None
        return is_decoder and self.traits.is_integer and self.has_engine

    def require_scales(self) -> None:
        """For a command whose result is compiled."""
        if self.traits.needs_calibration:
            self.notices += scale_notices(self.source, self.options.reference.inputs)

    def run_original(self) -> None:
        """On the samples. Every later comparison is against these answers."""
        options, start = self.options.reference, self.budget.spent
        precision = "fp32" if self.rounds_weights_only else self.precision  # it keeps none out
        made = make_reference(self.source, options, precision)
        if self.budget.given and PRECISIONS[precision].needs_calibration:
            made = _within(self.budget.given, made, self.budget.spent - start)
        if made.holds_out:
            made = with_calibrated(made, self.source, simulated=bool(self.target.backend.recipe))
        self.reference = made
        if options.labels is not None and options.inputs is not None:
            self.truth = GroundTruth(Path(options.labels), options.inputs, self.source, made)

    @cached_property
    def edges(self) -> Edges:
        """In a decoder's step the runtime makes all inputs but the tokens."""
        fixed = [noise.input for noise in self.source.noise]
        if self.options.model.max_length is not None:
            fixed += [name_of(v) for v in self.source.simplified.graph.inputs if not is_token(v)]
        return Edges(self.source, self.reference, self.options.model.state or {}, fixed)

    @cached_property
    def integer_spans(self) -> dict[str, Span]:
        """The least and the greatest value of each input of integers or flags, in all samples."""
        inputs, own = self.source.simplified.graph.inputs, self.options.reference.inputs
        spans: dict[str, Span] = {
            name_of(v): (math.inf, -math.inf) for v in inputs if type_span(v) != ANY
        }
        given = () if own is None or self.options.model.state else real_samples(self.source, own)
        known = chain(self.reference.samples, self.reference.calibration, given)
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


def _imported(model: Model, profile: Profile, options: Options, *, plain_file: bool) -> Source:
    source, inputs = open_source(model, profile, options), options.reference.inputs
    # No runtime checks the offsets of a plain file.
    unchecked = plain_file and source.indices.may_pass_an_end()
    if unchecked or (
        inputs is not None and not options.model.state and passes_an_end(source, inputs)
    ):
        source = open_source(model, profile, options, fixed_slices=False)
    if plain_file and source.fused and source.indices.unproved_fused():
        raise NpufitError(
            "GroupQueryAttention is written out for a full cache and no padding, and an ONNX "
            "file cannot check that. Use `npufit build`, or pin seqlens_k with --constant."
        )
    return source


def _within(budget: float, made: Reference, seconds: float) -> Reference:
    """With as many samples to calibrate on as there is time for. `made` took `seconds`."""
    a_sample = _RUNS_TO_CALIBRATE * seconds / len(made.samples)
    most = max(int(_FOR_CALIBRATION * budget / a_sample), _FEWEST_TO_CALIBRATE)
    if most >= len(made.calibration):
        return made
    notice = f"to fit --budget, calibration uses {most} of {len(made.calibration):,} samples"
    fewer = made.calibration.with_ends(most)
    return replace(made, calibration=fewer, notices=[*made.notices, notice])
