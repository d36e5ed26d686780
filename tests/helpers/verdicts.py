"""The judge, asked about arrays alone."""

from npufit.verdict.floor import KnownFloor
from npufit.verdict.judge import Criteria, judge


def by_tolerance(answers, results, precision, tolerance):
    """As with `--tolerance`, and no other floor than that gives."""
    criteria = Criteria(answers, {}, KnownFloor(precision), precision, tolerance)
    return judge(criteria.within(tolerance), results)
