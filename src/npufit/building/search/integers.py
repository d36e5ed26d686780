"""How a build stays right for each value of its integers: by its domain, or on the CPU."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from npufit.analysis.flags import flags_of
from npufit.analysis.indices import Span, index_at, index_of
from npufit.analysis.integer_bounds import type_span
from npufit.analysis.masks import final_uses
from npufit.analysis.whole_numbers import nodes_of_whole_numbers
from npufit.analysis.wide_integers import IntegerLimits, settle
from npufit.bounds import Bounds
from npufit.graph.lineage import origins
from npufit.graph.queries import is_quantized, name_of
from npufit.graph.section import live_nodes
from npufit.job.job import Job
from npufit.job.target import Target
from npufit.precisions import PRECISIONS
from npufit.profiles.patterns.others import NEGATIVE_INDEX, TRUNCATION
from npufit.runtime.domain import Domain
from npufit.transforms.placement.constraints import CPU, NPU, ONNXRUNTIME

WIDER_SAMPLE = "for other values, build again with such a sample among --inputs"
# Faults that only some values show, so that the samples can miss them.
_BY_VALUE = (NEGATIVE_INDEX, TRUNCATION)
_WHOLE = "its result becomes an index or holds a class number, which int8 would round"
_UNCHECKED = "the model computes its index, and only onnxruntime refuses one outside the table"


@dataclass(frozen=True)
class ExactIntegers:
    domain: Domain = field(default_factory=dict)
    # By name, the nodes that only onnxruntime computes right, each with the reason.
    moved: Mapping[str, str] = field(default_factory=dict)


def exact_integers(job: Job, target: Target, model: ir.Model, domain: Domain) -> ExactIntegers:
    """`domain` is enforced already."""
    elsewhere = job.constraints.elsewhere if job.constraints else frozenset()
    nodes = live_nodes(model.graph)
    if target.engine != "openvino":  # else that runs the CPU's parts too
        nodes = [node for node in nodes if not elsewhere.intersection(origins(node))]
    limits, name = _limits(target), target.profile.name
    who = name if target.default_device == NPU else target.backend.toolchain
    spans, inexact = (
        settle(
            model.graph, nodes, limits, spans_of(domain), job.integer_spans, job.permissions().masks
        )
        if limits
        else ({}, {})
    )
    moved = {
        name_of(node): f"its integers can pass {limit:,.0f}, the largest that {who} keeps exact"
        for node, limit in inexact.items()
    }
    for node in nodes if limits else ():
        found = [finding for finding in target.assessor.findings(node) if finding.code in _BY_VALUE]
        moved |= {name_of(node): finding.message for finding in found}
    if job.traits.needs_calibration and not (job.has_engine or is_quantized(model.graph)):
        whole = {*nodes_of_whole_numbers(model.graph)}
        moved |= {name_of(node): _WHOLE for node in nodes if node in whole}
    if target.backend.engine != "onnxruntime":
        unchecked = {*origins(*job.source.indices.unchecked(spans_of(domain)))}
        indexing = (node for node in nodes if index_of(node) and unchecked & {*origins(node)})
        moved |= dict.fromkeys(map(name_of, indexing), _UNCHECKED)
    reason = f"{who} would cut or round larger integers; {WIDER_SAMPLE}"
    return ExactIntegers(domain_of_spans(spans, reason), moved)


def calibrated_flags(job: Job) -> Domain:
    """int8's scales hold what the samples reach, and another setting of a switch may pass them."""
    graph, options = job.source.simplified.graph, job.options.model
    if not job.traits.is_integer or is_quantized(graph) or options.max_length:
        return {}  # a decoder's lone integers are its tokens and its length
    spans = {}
    for flag in (value for value in flags_of(graph) if value.name not in (options.state or {})):
        low, high = seen = job.integer_spans[name_of(flag)]
        # A few rows of a table stand for the others, as a few pictures do.
        picks_rows = low < high and all(index_at(*use) for use in final_uses(flag))
        if flag.uses() and not picks_rows and seen != type_span(flag):
            spans[name_of(flag)] = seen
    return domain_of_spans(spans, f"int8 is calibrated on these alone; {WIDER_SAMPLE}")


def exact_devices(target: Target, nodes: Iterable[str]) -> dict[str, str]:
    """The CPU's parts run in the user's engine, which may be the one at fault."""
    engine = target.cpu_backend if target.default_device == NPU else target.backend
    plain = engine is None or engine.engine == "onnxruntime"
    return dict.fromkeys(nodes, CPU if plain else ONNXRUNTIME)


def spans_of(domain: Domain) -> dict[str, Span]:
    return {
        name: (
            -math.inf if bounds.min is None else bounds.min,
            math.inf if bounds.max is None else bounds.max,
        )
        for name, bounds in domain.items()
    }


def domain_of_spans(spans: Mapping[str, Span], reason: str) -> Domain:
    return {name: Bounds(int(low), int(high), None, reason) for name, (low, high) in spans.items()}


def _limits(target: Target) -> IntegerLimits | None:
    backends = [target.backend, *filter(None, [target.cpu_backend])]
    held = min(backend.largest_integer for backend in backends)
    if held == math.inf and target.default_device != NPU:
        return None
    own = target.settings.traits
    # What narrows integers to 32 bits also sums them in float32.
    computed = PRECISIONS["fp32"].largest_integer if held < math.inf else math.inf
    if target.backend.computes_integers_in_floats:
        floats = PRECISIONS[target.higher_precision] if own.is_integer else own
        computed = floats.largest_integer
    return IntegerLimits(held, computed, own.largest_integer)
