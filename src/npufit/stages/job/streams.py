"""`--state`: the original over many steps, feeding on its own state."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from npufit import progress
from npufit.arguments import Tasks
from npufit.errors import NpufitError
from npufit.model.graph import specs_of
from npufit.model.shapes import size_in_bytes
from npufit.model.state import require_state
from npufit.stages.job.original import Original
from npufit.stages.job.reference import MOST_SAMPLES, Reference, answers_of, reference_to
from npufit.stages.job.samples import completed, sample_specs, seeded
from npufit.stages.job.source import Source
from npufit.tensors.compare import Answer
from npufit.tensors.samples import Inputs, read_samples, sample_notices
from npufit.tensors.selection import Selection
from npufit.tensors.spec import Sample, optional

# The floor runs each node of each step several times, and all the steps are held in memory.
_FEWEST_STEPS, _SEEDED_STEPS, _MOST_STEPS = 32, 128, 1000
_MOST_NODE_RUNS, _MOST_BYTES = 60_000, 1 << 29
# In twice the steps, a counter doubles.
_GROWTH = 1.8


def stream_references(
    source: Source, state: Mapping[str, str], inputs: Inputs | None, task: Tasks | None
) -> tuple[Reference, Reference]:
    """For single calls on the states that really occur, and for the whole stream."""
    graph = source.simplified.graph
    require_state(graph, state)
    size = sum(size_in_bytes(each) or 0 for each in (*graph.inputs, *graph.outputs))
    affordable = min(_MOST_NODE_RUNS // max(len(graph), 1), _MOST_BYTES // max(size, 1))
    most = min(max(affordable, _FEWEST_STEPS), _SEEDED_STEPS if inputs is None else _MOST_STEPS)
    given = list(islice(_steps(source, state, inputs, most), most + 1))
    notices = [f"only the first {most:,} steps of --inputs are used"] * (len(given) > most)
    notices += sample_notices(inputs, source.camera)
    if inputs is None:
        notices.append("the steps are random values; to verify on real ones, give --inputs")
    elif len(given) < _FEWEST_STEPS:
        notices.append(
            f"--inputs holds too few steps to show drift, so they are repeated to {_FEWEST_STEPS}"
        )
        given = [given[step % len(given)] for step in range(_FEWEST_STEPS)]
    progress.step(f"running the original for {min(len(given), most):,} steps")
    original, samples, answers = Original(source), list[Sample](), list[Answer]()
    carried = {name: given[0][name] for name in state}
    for step in given[:most]:
        samples.append(step | carried)
        answers += answers_of(original, samples[-1:], seeded=inputs is None)
        carried = {name: answers[-1].outputs[result] for name, result in state.items()}
        for name, array in carried.items():
            if array.shape != given[0][name].shape:
                raise NpufitError(
                    f"--state: {state[name]!r} comes out as {list(array.shape)}, and {name!r} "
                    f"takes {list(given[0][name].shape)}. If it grows, give --max-length."
                )
    notices += [*original.basis(), *_of_growth(samples, state)]
    whole = reference_to(
        source, samples, answers, notices, task, seeded=inputs is None, state=state
    )
    steps = Selection.of_all(samples.__iter__)
    few = steps.spread(MOST_SAMPLES)
    calls = reference_to(
        source,
        list(few),
        [answers[each] for each in few.indices],
        notices,
        task,
        seeded=inputs is None,
    )
    return replace(calls, calibration=steps, varied=False), whole


def _of_growth(samples: Sequence[Sample], state: Iterable[str]) -> Iterator[str]:
    """A counter or a sum outgrows any precision, after more steps than a build can run."""
    count = len(samples)
    for name in state:
        early, middle, late = (
            np.abs(samples[count // part - 1][name].astype(float)).max(initial=0)
            for part in (4, 2, 1)
        )
        if late >= _GROWTH * middle and middle >= _GROWTH * early > 0:
            yield (
                f"the state {name!r} keeps growing, and only {count:,} steps were compared. A "
                "longer stream can go wrong: fp16 stops counting at 2,048, and int8 ends at the "
                "values that it has seen. Reset the stream in time"
            )


def _steps(
    source: Source, state: Mapping[str, str], inputs: Inputs | None, count: int
) -> Iterator[Sample]:
    """Each has a state, of which only the first step's counts."""
    own = [each for each in specs_of(source.simplified.graph.inputs) if each.name in state]
    zeros = {each.name: np.zeros(each.static_shape or (), each.dtype) for each in own}
    if inputs is None:
        return (each | zeros for each in seeded(source, count))
    specs = optional(sample_specs(source), state)
    return completed(source, (zeros | each for each in read_samples(inputs, specs, source.camera)))
