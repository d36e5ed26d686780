"""The recorded arrays that may stand for a tensor of the original: by name, or by their values."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from npufit.graph.lineage import origins
from npufit.graph.queries import name_of
from npufit.reference.inner_tensors import Noise, masked
from npufit.tensors.dump import Recorded, loose
from npufit.tensors.layouts import arrangements, as_reals
from npufit.tensors.spec import Array

# Fewer values, or a constant, can be alike by chance.
_FEWEST_TO_RECOGNISE = 4


@dataclass(frozen=True, eq=False)
class Pair:
    record: Recorded
    layout: str | None
    # In the shape and type of the original's tensor.
    array: Array = field(repr=False)
    error: float


class Candidates:
    """`verbatim` arrays come from a model, in which one of the right shape has the right layout."""

    def __init__(self, records: Sequence[Recorded], noise: Noise, *, verbatim: bool) -> None:
        self._noise, self._verbatim, self._records = noise, verbatim, records
        self._norms = {record: _norm(record.array) for record in records}
        self._by_name: dict[tuple[object, ...], list[Recorded]] = defaultdict(list)
        self._by_shape: dict[tuple[int, ...], list[Recorded]] = {}
        for record in records:
            for name in record.tensors:
                self._by_name[name,].append(record)
                self._by_name["loose", loose(name)].append(record)
            for name in record.nodes:
                self._by_name["node", loose(name), record.output].append(record)

    def named(self, value: ir.Value) -> list[Recorded]:
        name, node = name_of(value), value.producer()
        keys: list[tuple[object, ...]] = [(name,)]
        if not self._verbatim:
            nodes = origins(node) if node else (name,)
            keys += [
                ("loose", loose(name)),
                *(("node", loose(n), value.index() or 0) for n in nodes),
            ]
        return list(dict.fromkeys(record for key in keys for record in self._by_name.get(key, ())))

    def shaped(self, wanted: Array, taken: Container[Recorded]) -> list[Recorded]:
        """In the order in which they were recorded."""
        if wanted.shape not in self._by_shape:
            shapes = {record.array.shape for record in self._records}
            fitting = {shape for shape in shapes if _can_hold(shape, wanted.shape)}
            self._by_shape[wanted.shape] = [r for r in self._records if r.array.shape in fitting]
        return [record for record in self._by_shape[wanted.shape] if record not in taken]

    def agreeing(
        self, value: ir.Value, wanted: Sequence[Array], taken: Container[Recorded]
    ) -> Pair | None:
        """An array that is one of the `wanted` ones within the tolerance."""
        for records in (self.named(value), self._alike(wanted[0], taken)):
            pairs = (pair for array in wanted for pair in self.pairs(records, array))
            best = min(pairs, key=lambda pair: pair.error, default=None)
            if best and best.error <= self._noise.tolerance:
                return best
        return None

    def _alike(self, wanted: Array, taken: Container[Recorded]) -> Iterator[Recorded]:
        if wanted.size < _FEWEST_TO_RECOGNISE or wanted.min() == wanted.max():
            return
        norm = _norm(wanted)  # no layout and no padding changes it
        for record in self.shaped(wanted, taken):
            if wanted.dtype.kind == "f" and record.array.dtype.kind in "iu":
                likely = self._noise.traits.is_integer  # its scale is not known yet
            else:
                likely = abs(self._norms[record] - norm) <= self._noise.tolerance * norm
            if likely:
                yield record

    def pairs(
        self, records: Iterable[Recorded], wanted: Array, *, every: bool = False
    ) -> Iterator[Pair]:
        """Each record in the layout that suits it best, or in `every` one that it can have."""
        for record in records:
            forms = list(arrangements(record.array, wanted.shape))
            if self._verbatim and record.array.shape == wanted.shape:
                del forms[1:]
            arrays = [(layout, _typed(array, wanted)) for layout, array in forms]
            pairs = [Pair(record, *a, self._noise.distance(wanted, a[1])) for a in arrays]
            yield from pairs if every else sorted(pairs, key=lambda pair: pair.error)[:1]


def _can_hold(own: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    if math.prod(own) == math.prod(shape):
        return True
    return len(own) > 1 and any(arrangements(np.broadcast_to(False, own), shape))


def _norm(array: Array) -> float:
    values = array[~masked(array)].astype(np.float64)
    return float(np.linalg.norm(values))


def _typed(array: Array, wanted: Array) -> Array:
    if wanted.dtype.kind == "f" and array.dtype.kind in "iu" and array.size:
        array = as_reals(array, wanted)
    elif wanted.dtype.kind != "f" and array.dtype.kind == "f":
        array = np.rint(np.nan_to_num(array))
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(wanted.dtype, copy=False)
