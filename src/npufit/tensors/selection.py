"""Some of the user's samples, read again for each pass so that memory does not grow with them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from npufit.tensors.repeats import digest_of
from npufit.tensors.spec import Sample

# So many may be read before their turn.
_MOST_WAITING = 128


@dataclass(frozen=True)
class Selection:
    read: Callable[[], Iterator[Sample]]
    # Their places among all that `read` gives, in the order in which they are used.
    indices: Sequence[int]

    @classmethod
    def of_all(cls, read: Callable[[], Iterator[Sample]]) -> "Selection":
        return cls(read, range(sum(1 for _ in read())))

    @classmethod
    def by_content(cls, read: Callable[[], Iterator[Sample]]) -> "Selection":
        """From the quietest to the loudest, whatever their files are called."""
        keys = [(_loudness(sample), digest_of(sample)) for sample in read()]
        return cls(read, sorted(range(len(keys)), key=keys.__getitem__))

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Sample]:
        in_order = list(self.indices) == sorted(self.indices)
        size = max(len(self), 1) if in_order else _MOST_WAITING
        for start in range(0, len(self), size):
            yield from self._one_pass(self.indices[start : start + size])

    def _one_pass(self, indices: Sequence[int]) -> Iterator[Sample]:
        wanted, waiting, turn = set(indices), {}, 0
        for index, sample in enumerate(islice(self.read(), max(indices) + 1)):
            if index in wanted:
                waiting[index] = sample
            while turn < len(indices) and indices[turn] in waiting:
                yield waiting.pop(indices[turn])
                turn += 1

    def as_read(self) -> "Selection":
        """One pass and no memory, for work on which the order has no effect."""
        return replace(self, indices=sorted(self.indices))

    def spread(self, most: int) -> "Selection":
        """Evenly, as neighbours are often alike."""
        count = min(most, len(self))
        places = ((2 * step + 1) * len(self) // (2 * count) for step in range(count))
        return replace(self, indices=[self.indices[place] for place in places])

    def with_ends(self, most: int) -> "Selection":
        """As `spread`, but half of them are the very first and the very last."""
        if most >= len(self):
            return self
        count = (most + 2) // 4
        ends = [*self.indices[:count], *self.indices[len(self) - count :]]
        rest = self.without(replace(self, indices=ends)).spread(most - len(ends))
        return replace(self, indices=[*ends[:count], *rest.indices, *ends[count:]])

    def without(self, other: "Selection") -> "Selection":
        others = set(other.indices)
        return replace(self, indices=[index for index in self.indices if index not in others])


def _loudness(sample: Sample) -> float:
    floats = (array for array in sample.values() if array.dtype.kind == "f")
    return max((float(np.abs(array).max(initial=0)) for array in floats), default=0.0)
