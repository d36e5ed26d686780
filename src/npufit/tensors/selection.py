"""Some of the user's samples, read again for each pass so that memory does not grow with them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from npufit.tensors.spec import Sample


@dataclass(frozen=True)
class Selection:
    read: Callable[[], Iterator[Sample]]
    indices: Sequence[int]

    @classmethod
    def of_all(cls, read: Callable[[], Iterator[Sample]]) -> "Selection":
        return cls(read, range(sum(1 for _ in read())))

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Sample]:
        wanted = set(self.indices)
        chosen = (sample for index, sample in enumerate(self.read()) if index in wanted)
        return islice(chosen, len(wanted))

    def spread(self, most: int) -> "Selection":
        """Evenly, as a folder is often sorted by class."""
        count = min(most, len(self))
        places = ((2 * each + 1) * len(self) // (2 * count) for each in range(count))
        return replace(self, indices=[self.indices[place] for place in places])

    def without(self, other: "Selection") -> "Selection":
        return replace(self, indices=sorted({*self.indices} - {*other.indices}))
