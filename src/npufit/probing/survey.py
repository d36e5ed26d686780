"""From trials to what a profile says of one operator."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from npufit.probing.case import Case, Data, Family, Sweep, alone, case, weights
from npufit.probing.explain import Record, explain, measured_limit
from npufit.probing.trials import Trial, Trials
from npufit.profiles.assess import within
from npufit.profiles.measures import MEASURES
from npufit.profiles.patterns import PATTERNS
from npufit.profiles.patterns.others import OMITTED
from npufit.profiles.schema import Limit, Runs

# The other spellings of a pattern that is probed in one.
ALSO_AT = {
    "grouped_conv_reorder": ("Concat", "Transpose"),
    "product_of_column": ("Gemm", "MatMul"),
    "rows_of_one_pixel": ("Gemm",),
    "scaled_outer_product": ("Gemm",),
}


@dataclass(frozen=True)
class Entry:
    runs: Runs
    limits: list[Limit]


def survey_boundary(trials: Trials) -> Entry:
    """What the model's inputs and outputs must be like to need no CPU layer."""

    def trial(width: int) -> Runs:
        return trials.run(alone(case("Conv", Data((1, 16, width)), weights(16, 16, 1)))).runs

    reshaped = alone(case("Reshape", case("Conv", Data(), weights(16, 16, 1, 1)), [1, 16, 256]))
    runs = trials.run(reshaped).runs
    if runs != "npu" and replace(trials, neutral_end=True).run(reshaped).runs == "npu":
        return Entry("npu", [measured_limit(runs, pattern="moves_at_output")])
    if (runs := trial(64)) != "npu":
        forms = ["rank 4", "a vector"]
        return Entry("npu", [measured_limit(runs, measure="edge_layout", one_of=forms)])
    for multiple in (16, 8, 4, 2):
        if (runs := trial(3 * multiple // 2)) != "npu":
            return Entry("npu", [measured_limit(runs, measure="edge_width", multiple_of=multiple)])
    return Entry("npu", [])


def survey(family: Family, trials: Trials, boundary: Entry, hints: Sequence[Limit]) -> Entry:
    """`hints` are the limits known so far, which a sweep tries before it bisects."""
    trials = replace(trials, neutral_end=any(limit.pattern for limit in boundary.limits))
    spelling = _needs_defaults(family, trials)
    trials = replace(trials, explicit=bool(spelling))
    shown = {name: trials.run(case).runs for name, case in family.patterns.items()} | spelling
    # Where the plain form fails in the same way, a pattern that it lacks is not the cause.
    plain = trials.run(family.first[0])
    faults: dict[str, Runs] = {
        name: runs
        for name, runs in shown.items()
        if runs in ("refused", "wrong") and (runs != plain.runs or PATTERNS[name].match(plain.node))
    }

    def own(cases: Sequence[Case]) -> list[Trial]:
        """Without the failures that a pattern or the boundary accounts for."""
        done = [trials.run(case) for case in cases]
        return [trial for trial in done if not _accounted_for(trial, boundary, faults)]

    done = own(family.first) or [trials.run(case) for case in family.first]
    outcomes = Counter(trial.runs for trial in done)
    # To call an operator refused where some of its forms build would fail sound models.
    best: Runs = "npu" if "npu" in outcomes else "cpu"
    if "npu" not in outcomes and ("cpu" not in outcomes or len(outcomes) == 1):
        runs = outcomes.most_common(1)[0][0]
        faults = {name: fault for name, fault in faults.items() if fault != runs}
        return Entry(runs, [measured_limit(fault, pattern=name) for name, fault in faults.items()])
    records = [
        Record(
            {name: MEASURES[name].read(trial.node) for name in family.measures},
            "npu" if trial.runs == best else trial.runs,
        )
        for trial in (*done, *own(family.more))
    ]
    limits = [measured_limit(runs, pattern=name) for name, runs in faults.items()]
    limits += explain(records, family.measures)
    limits += [limit for sweep in family.sweeps if (limit := _bisect(sweep, trials, hints))]
    return Entry(best, limits)


def _needs_defaults(family: Family, trials: Trials) -> dict[str, Runs]:
    """The pattern's verdict, if the operator works only with its default attributes written out."""
    bare = trials.run(family.first[0])
    if bare.runs not in ("refused", "wrong") or not PATTERNS[OMITTED].match(bare.node):
        return {}
    works = replace(trials, explicit=True).run(family.first[0]).runs in ("npu", "cpu")
    return {OMITTED: bare.runs} if works else {}


def _accounted_for(trial: Trial, boundary: Entry, faults: dict[str, Runs]) -> bool:
    if any(
        runs == trial.runs and PATTERNS[name].match(trial.node) for name, runs in faults.items()
    ):
        return True
    return any(
        (seen := MEASURES[limit.measure].read(node)) is not None and not within(seen, limit)
        for limit in boundary.limits
        if limit.measure and limit.verdict == trial.runs
        for node in trial.node.graph or ()
    )


def _bisect(sweep: Sweep, trials: Trials, hints: Sequence[Limit]) -> Limit | None:
    failing = trials.run(sweep.make(sweep.high))
    if failing.runs == "npu" or (passing := trials.run(sweep.make(sweep.low))).runs != "npu":
        return None

    def size(trial: Trial) -> int:
        return int(MEASURES[sweep.measure].read(trial.node) or 0)

    low, high = sweep.low, sweep.high
    unit = size(passing) // low
    known = [hint.max // unit for hint in hints if hint.measure == sweep.measure and hint.max]
    guesses = [guess + step for guess in known for step in (0, 1)]
    while high - low > 1:
        middle = next((guess for guess in guesses if low < guess < high), (low + high) // 2)
        trial = trials.run(sweep.make(middle))
        if trial.runs == "npu":
            low, passing = middle, trial
        else:
            high, failing = middle, trial
    when = {name: [MEASURES[name].read(passing.node)] for name in sweep.when}
    return measured_limit(failing.runs, when=when, measure=sweep.measure, max=size(passing))
