"""The fewest and widest conditions that tell the cases that failed from those that did not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from npufit.profiles.measure import Quantity
from npufit.profiles.schema import Limit, Runs

_MOST_CONDITIONS = 3
Values = Mapping[str, Quantity | None]


@dataclass(frozen=True)
class Record:
    values: Values
    runs: Runs


def measured_limit(runs: Runs, **keys: Any) -> Limit:
    return Limit.model_validate({"verdict": runs, "evidence": "measured", **keys})


def explain(records: Sequence[Record], measures: Sequence[str]) -> list[Limit]:
    """Failures that no combination of `measures` sets apart from a success stay unexplained."""
    conditions: list[tuple[Runs, dict[str, list[Quantity]]]] = []
    for record in records:
        if record.runs != "npu" and not any(
            runs == record.runs and _meets(record, when) for runs, when in conditions
        ):
            when = _widest(record, records, measures)
            if when and not any(
                _absorb(condition, when) for runs, condition in conditions if runs == record.runs
            ):
                conditions.append((record.runs, when))
    return [_as_limit(runs, when, records) for runs, when in conditions]


def _meets(record: Record, when: Mapping[str, Sequence[Quantity]]) -> bool:
    return all(record.values[name] in values for name, values in when.items())


def _widest(
    failed: Record, records: Sequence[Record], measures: Sequence[str]
) -> dict[str, list[Quantity]] | None:
    known = {name: [value] for name in measures if (value := failed.values[name]) is not None}
    for count in range(1, _MOST_CONDITIONS + 1):
        for names in combinations(known, count):
            when = {name: list(known[name]) for name in names}
            met = {record.runs for record in records if _meets(record, when)}
            # To call a CPU layer wrong or refused would fail builds that are sound.
            if met == {failed.runs} or (failed.runs == "cpu" and "npu" not in met):
                return when
    return None


def _absorb(into: dict[str, list[Quantity]], when: dict[str, list[Quantity]]) -> bool:
    """Two conditions that differ in one measure are one, with both values."""
    different = [name for name in into if into[name] != when.get(name)]
    if into.keys() != when.keys() or len(different) != 1:
        return False
    into[different[0]] += when[different[0]]
    return True


def _as_limit(runs: Runs, when: dict[str, list[Quantity]], records: Sequence[Record]) -> Limit:
    """Where most values of a measure fail, values that nobody tried are taken to fail too."""
    (name, failing), *others = when.items()
    seen = dict.fromkeys(value for record in records if (value := record.values[name]) is not None)
    rest = [value for value in seen if value not in failing]
    if runs == "cpu" and not others and rest and len(failing) >= max(len(rest), 3):
        return measured_limit(runs, measure=name, one_of=rest)
    return measured_limit(runs, when=when)
