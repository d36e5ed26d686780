"""`--state`: the original over many steps, feeding on its own state."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from npufit import progress
from npufit.analysis.state import require_state
from npufit.errors import NpufitError
from npufit.graph.queries import specs_of
from npufit.graph.shapes import size_in_bytes
from npufit.importing.source import Source
from npufit.options import ReferenceOptions
from npufit.reference.original import Original
from npufit.reference.reference import MOST_SAMPLES, Reference, answers_of, reference_to
from npufit.reference.samples import completed, sample_specs, seeded
from npufit.reference.screening import most_informative
from npufit.tensors.compare import Answer
from npufit.tensors.samples import Inputs, read_samples, sample_notices
from npufit.tensors.selection import Selection
from npufit.tensors.spec import Sample, optional
from npufit.verdict.meaning import Meaning

# The floor runs each node of each step several times, and all the steps are held in memory.
_FEWEST_STEPS, _SEEDED_STEPS, _MOST_STEPS = 32, 128, 1000
_MOST_NODE_RUNS, _MOST_BYTES = 60_000, 1 << 29


def stream_references(
    source: Source, state: Mapping[str, str], options: ReferenceOptions
) -> tuple[Reference, Reference]:
    """For single calls on the states that really occur, and for the whole stream."""
    graph, inputs, task = source.simplified.graph, options.inputs, options.task
    require_state(graph, state)
    size = sum(size_in_bytes(value) or 0 for value in (*graph.inputs, *graph.outputs))
    affordable = min(_MOST_NODE_RUNS // max(len(graph), 1), _MOST_BYTES // max(size, 1))
    most = min(max(affordable, _FEWEST_STEPS), _SEEDED_STEPS if inputs is None else _MOST_STEPS)
    given = list(islice(_steps(source, state, inputs, most), most + 1))
    is_longer = inputs is not None and len(given) > most
    notices = [
        f"the first {most:,} steps of --inputs are compared as a stream, and the most unusual "
        "of all steps one by one"
    ] * is_longer
    notices += sample_notices(inputs, source.camera)
    if inputs is None:
        notices.append("the steps are random values; to verify on real ones, give --inputs")
    elif len(given) < _FEWEST_STEPS:
        notices.append(
            f"--inputs holds too few steps to show drift, so they are repeated to {_FEWEST_STEPS}"
        )
        given = [given[step % len(given)] for step in range(_FEWEST_STEPS)]
    progress.step(f"running the original for {min(len(given), most):,} steps")
    original, is_seeded = Original(source), inputs is None
    run = list(_run_steps(original, given[:most], state, seeded=is_seeded))
    samples, answers = [sample for sample, _ in run], [answer for _, answer in run]
    notices += original.basis()
    whole = reference_to(source, samples, answers, notices, task, seeded=is_seeded, state=state)
    steps = Selection.of_all(samples.__iter__)
    few = steps.spread(MOST_SAMPLES)
    if is_longer:

        def read() -> Iterator[Sample]:
            every = _run_steps(original, _steps(source, state, inputs, 0), state, seeded=False)
            return (sample for sample, _ in every)

        few = Selection(read, sorted(most_informative(source.simplified, read, MOST_SAMPLES)))
    chosen = list(few)
    own = answers_of(original, chosen, seeded=is_seeded)
    calls = reference_to(source, chosen, own, notices, task, seeded=is_seeded)
    # Nobody takes a class from a state, however much it looks like scores.
    meanings = {**calls.meanings, **dict.fromkeys({*state.values()} - {*whole.meanings}, Meaning())}
    calls = replace(calls, meanings=meanings, calibration=steps, varied=False)
    calls = replace(calls, tolerance=options.tolerance)
    return calls, replace(whole, tolerance=options.tolerance, metric=options.metric)


def _run_steps(
    original: Original, steps: Iterable[Sample], state: Mapping[str, str], *, seeded: bool
) -> Iterator[tuple[Sample, Answer]]:
    """Each step with the state that the original has there, and its answer."""
    carried: Sample = {}
    for step in steps:
        sample = step | carried
        (answer,) = answers_of(original, [sample], seeded=seeded)
        carried = {name: answer.outputs[result] for name, result in state.items()}
        for name, array in carried.items():
            if array.shape != sample[name].shape:
                raise NpufitError(
                    f"--state: {state[name]!r} comes out as {list(array.shape)}, and {name!r} "
                    f"takes {list(sample[name].shape)}. If it grows, give --max-length."
                )
        yield sample, answer


def _steps(
    source: Source, state: Mapping[str, str], inputs: Inputs | None, count: int
) -> Iterator[Sample]:
    """Each has a state, of which only the first step's counts."""
    own = [spec for spec in specs_of(source.simplified.graph.inputs) if spec.name in state]
    zeros = {spec.name: np.zeros(spec.static_shape or (), spec.dtype) for spec in own}
    if inputs is None:
        return (sample | zeros for sample in seeded(source, count))
    specs = optional(sample_specs(source), state)
    return completed(source, (zeros | s for s in read_samples(inputs, specs, source.camera)))
