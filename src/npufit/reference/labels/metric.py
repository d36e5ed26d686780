"""What the metrics share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from npufit.errors import NpufitError
from npufit.results import TaskMetric
from npufit.tensors.resizing import Placement
from npufit.tensors.spec import Array, Sample
from npufit.verdict.meaning import Meaning


class Row(NamedTuple):
    """One label, with what the original and the other model answer."""

    truth: Any
    before: Any
    after: Any
    # Height and width of the model's input, if that is a picture.
    size: tuple[int, ...] | None
    # Where the picture lies in that input. None: it fills it.
    place: Placement | None = None


class Metric(ABC):
    def __init__(self, output: str, meanings: Mapping[str, Meaning], notices: list[str]) -> None:
        self.output, self.meaning, self.notices = output, meanings[output], notices

    @abstractmethod
    def answers(self, outputs: Sample) -> Sequence[Any]:
        """One for each row of the batch."""

    @abstractmethod
    def score(self, rows: Iterable[Row]) -> TaskMetric: ...

    def class_count(self, array: Array) -> int | None:
        """None: the model gives its choice and no scores."""
        if self.meaning.form == "choices":
            return None
        return 2 if self.meaning.axis is None else max(int(array.shape[self.meaning.axis]), 2)


def library(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise NpufitError(
            f"--labels needs {error.name or module}, which is not installed. Install the extra "
            "npufit[labels]: in npufit's clone, pip install '.[labels]'"
        ) from error
