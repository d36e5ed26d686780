"""How far a proposal is from what it replaces, on that subgraph alone."""

from dataclasses import replace
from itertools import product

import numpy as np
import onnx_ir as ir

from npufit.analysis.integer_bounds import is_integer
from npufit.analysis.random_samples import seeded_samples
from npufit.graph.cut import copy_as_model
from npufit.graph.io import plain_session
from npufit.graph.lineage import origins, set_origins
from npufit.graph.queries import name_of
from npufit.tensors.compare import Answer
from npufit.tensors.spec import Sample
from npufit.transforms.rewrites.proposal import Proposal
from npufit.verdict.floor import KnownFloor
from npufit.verdict.judge import Criteria, judge
from npufit.verdict.sameness import Allowance
from npufit.verdict.scale import LEAST_MASK

_FLOAT32_ROUNDING, _FLOAT16_ROUNDING, _APPROXIMATION = 2e-5, 4e-3, 5e-3
# The floor, as a share of those.
_RESIDUE = 0.1


def apply_if_equal(
    proposal: Proposal, opsets: dict[str, int], most_values: int | None = None
) -> float | None:
    """Puts it into the graph and returns its error, unless that is too large.

    Of an output with over `most_values`, that many are judged, and the one that differs most.
    """
    error = _error_if_equal(proposal, opsets, most_values)
    if error is not None:
        lineage = origins(proposal.attempt.node, *proposal.removed_nodes)
        for new in proposal.attempt.nodes:
            old = proposal.attempt.stands_for.get(new)
            set_origins(new, origins(old) if old else lineage)
        proposal.attempt.replace(proposal.results)
    return error


def _error_if_equal(
    proposal: Proposal, opsets: dict[str, int], most_values: int | None
) -> float | None:
    """The largest error as a share of the output's range, or None if that is too large."""
    olds, news = list(proposal.results), list(proposal.results.values())
    old = copy_as_model(proposal.old_nodes, proposal.inputs, olds, opsets)
    new = copy_as_model(proposal.attempt.nodes, proposal.inputs, news, opsets)
    samples = seeded_samples(old.graph, 2, varied=True)
    random = np.random.default_rng(0)
    for value, (low, high) in proposal.attempt.covered.items():
        for sample in samples:
            seeded = sample[name_of(value)]
            sample[name_of(value)] = random.uniform(low, high, seeded.shape).astype(seeded.dtype)
    for value in {*filter(is_integer, proposal.inputs), *proposal.attempt.bounded}:
        least, most = proposal.attempt.integers.bounds.of(value)
        for sample in samples:
            seeded = sample[name_of(value)]
            sample[name_of(value)] = np.asarray(np.clip(seeded, least, most), seeded.dtype)
    for name, sample in product(map(name_of, proposal.attempt.flags), samples):
        sample[name] = np.asarray(sample[name] > 0, sample[name].dtype)
    try:
        wanted, got = _run(old, samples), _run(new, samples)
    except Exception:  # what onnxruntime cannot run cannot be shown equal
        return None
    if most_values:
        _thin_out(wanted, got, most_values)
    halves = any(value.dtype == ir.DataType.FLOAT16 for value in olds)
    rounding = _FLOAT16_ROUNDING if halves else _FLOAT32_ROUNDING
    tolerance = rounding if proposal.rule.exact else _APPROXIMATION
    precision = "fp16" if halves else "fp32"
    # With no near-ties in it, as an equal form takes the same decisions at a tie too.
    floor = KnownFloor(precision, [[_residues(s, tolerance) for s in wanted]])
    criteria = Criteria([*map(Answer, wanted)], {}, floor, precision, tolerance).within(tolerance)
    if not proposal.rule.exact:
        criteria = replace(criteria, allowance=Allowance(tolerance, tolerance))
    outputs = judge(criteria, got)
    agrees = all(output.agrees for output in outputs)
    return max(output.error or 0.0 for output in outputs) if agrees else None


def _thin_out(wanted: list[Sample], got: list[Sample], most: int) -> None:
    for old, new in zip(wanted, got, strict=True):
        for name, array in old.items():
            if array.size > most and array.shape == new[name].shape:
                places = np.random.default_rng(0).integers(array.size, size=most)
                places[:2] = np.abs(array - new[name]).argmax(), np.abs(array).argmax()
                old[name], new[name] = array.take(places), new[name].take(places)


def _residues(outputs: Sample, tolerance: float) -> Sample:
    """Where terms cancel, another order of the same sum leaves another share of the largest."""
    floats = {name: array for name, array in outputs.items() if array.dtype.kind == "f"}
    peaks = {
        name: np.abs(array[np.isfinite(array) & (array > -LEAST_MASK)]).max(initial=0)
        for name, array in floats.items()
    }
    share = _RESIDUE * tolerance
    return {name: np.full(floats[name].shape, share * peaks[name], np.float32) for name in peaks}


def _run(model: ir.Model, samples: list[Sample]) -> list[Sample]:
    session = plain_session(model)
    runs = (session.run(None, sample) for sample in samples)
    return [{str(index): array for index, array in enumerate(run)} for run in runs]
