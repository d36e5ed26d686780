"""Classes: their numbers, and top-1."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from npufit.errors import NpufitError, choices
from npufit.reference.labels.class_list import read_class_list
from npufit.reference.labels.metric import Metric, Row, library
from npufit.reference.labels.paths import CLASS_LIST
from npufit.results import TaskMetric
from npufit.tensors.spec import Sample
from npufit.verdict.meaning import Meaning
from npufit.verdict.reading import chosen

# Whole numbers turn into floats in a table's column that once had a gap, and in np.savetxt.
_NUMBER = re.compile(r"-?\d{1,9}(?:[.,]0+)?|\d\.\d+e\+0\d")


class Top1(Metric):
    """`names` are all that the labels use, and `folder` may hold the list of classes."""

    def __init__(
        self,
        output: str,
        meanings: Mapping[str, Meaning],
        notices: list[str],
        names: Iterable[str],
        folder: Path,
    ) -> None:
        super().__init__(output, meanings, notices)
        self._metrics = library("sklearn.metrics")
        self._list, self._by_alphabet, self._listed = folder / CLASS_LIST, False, 0
        self._numbers = self._numbered(sorted({name.strip() for name in names}))

    def _numbered(self, names: Sequence[str]) -> dict[str, int]:
        if "" in names:
            raise NpufitError("--labels has a line without a class. Fill it in, or remove it.")
        lines = read_class_list(self._list, names) if self._list.is_file() else []
        listed = {line: number for number, line in reversed([*enumerate(lines)])}
        numbers = {
            name: round(float(name.replace(",", "."))) for name in names if _NUMBER.fullmatch(name)
        }
        if lines and listed.keys() >= {*names}:
            self._listed = len(lines)
            return {name: listed[name] for name in names}
        if len(numbers) == len(names):
            return numbers
        if lines:
            name = next(name for name in names if name not in listed)
            raise NpufitError(f"{self._list} lacks the class {name!r}. {choices(name, lines)}")
        self._by_alphabet = True
        self.notices.append(
            f"the {len(names):,} classes were numbered in the order of their names, with "
            f"{names[0]!r} as 0; for another order, list them in {self._list}"
        )
        return {name: number for number, name in enumerate(names)}

    def answers(self, outputs: Sample) -> list[int]:
        self._require_classes(self.class_count(outputs[self.output]))
        return list(chosen(self.meaning, outputs[self.output]).ravel().tolist())

    def _require_classes(self, count: int | None) -> None:
        if count is None:
            return
        if self._listed not in (0, count):  # one line more or less may move every class
            raise NpufitError(
                f"{self._list} lists {self._listed:,} classes and {self.output!r} has {count:,}, "
                "so their numbers are not known. Give each of the model's classes one line, the "
                "background too, and remove other lines."
            )
        if self._by_alphabet and len(self._numbers) != count:
            raise NpufitError(
                f"--labels names {len(self._numbers):,} classes and {self.output!r} has {count:,}, "
                f"so their numbers are not known. List all of the model's classes in {self._list}, "
                "one a line, or use class numbers as the names."
            )
        for number in (min(self._numbers.values()), max(self._numbers.values())):
            if not 0 <= number < count:
                raise NpufitError(
                    f"--labels has the class {number}, and those of {self.output!r} go from 0 to "
                    f"{count - 1}. Number the classes as the model does, from 0."
                )

    def score(self, rows: Iterable[Row]) -> TaskMetric:
        names, before, after, *_ = zip(*rows, strict=True)
        truths = [self._numbers[name.strip()] for name in names]
        first, second = (float(self._metrics.accuracy_score(truths, p)) for p in (before, after))
        return TaskMetric(self.output, "top-1", first, second, len(truths))
