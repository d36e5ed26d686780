"""In int8, the samples that calibrate the model are compared too, as far as that is cheap."""

from dataclasses import replace
from functools import cache

from npufit.graph.work import count_operations
from npufit.importing.source import Source
from npufit.reference.original import Original
from npufit.reference.reference import Calibrated, Reference, answers_of
from npufit.reference.rounding.runs import MeasuredFloor

# For all of them together: in a CPU's engine, and in a vendor's simulator.
_MOST_OPERATIONS = {False: 2e12, True: 5e9}
_MOST_SAMPLES = {False: 2000, True: 128}
# They stay in memory. Only small ones may be more than the usual number.
_FEWEST, _USUAL, _FEW_BYTES, _MOST_BYTES = 2, 128, 1 << 22, 1 << 27


def with_calibrated(reference: Reference, source: Source, *, simulated: bool) -> Reference:
    """If not all of them fit, the quietest and the loudest are among those that do."""
    first = (*reference.samples[0].values(), *reference.answers[0].outputs.values())
    size = max(sum(a.nbytes for a in first), 1)
    by_size = min(max(_FEW_BYTES // size, _USUAL), _MOST_BYTES // size)
    by_work = int(_MOST_OPERATIONS[simulated] / max(count_operations(source.simplified.graph), 1))
    most = max(min(by_size, by_work, _MOST_SAMPLES[simulated]), _FEWEST)
    samples = list(reference.calibration.with_ends(most))
    answers = answers_of(Original(source), samples, seeded=False)
    every = [*reference.samples, *samples]
    floor = cache(lambda precision: MeasuredFloor(source.simplified, every, precision))
    return replace(reference, calibrated=Calibrated(samples, answers, floor))
