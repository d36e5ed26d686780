"""How the lengths in a region follow its inputs', and the window that suits it."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import onnx_ir as ir

from npufit.applications.windows.regions import Region
from npufit.applications.windows.runs import Runs
from npufit.graph.declined import need
from npufit.graph.queries import given, name_of
from npufit.runtime.windows import Length, Scaling, Strip

Lengths = Mapping[str, int]
# A window is this many times its overlap: longer wastes less on long inputs, and more on short.
_OVERLAPS = 3
# With little overlap, it is long enough to be worth a call to the NPU.
_WORTH_A_CALL, _LONGEST_FOR_THAT = 2e8, 256
_ALIGNMENT, _FAR = 8, 1 << 20


class Tracks:
    """A *step* is the least move of the inputs that moves each tensor by whole positions."""

    def __init__(self, region: Region, outputs: Sequence[ir.Value], runs: Runs) -> None:
        self._region, self._runs, self.outputs = region, runs, outputs
        cut = dict.fromkeys(value for local in region.values() for value in local.cut)
        self.inputs = [value for value in cut if value.producer() not in region]
        self.lengths = {value: Length(name_of(value)) for value in self.inputs}
        for node, local in region.items():
            length = then(self.lengths[local.cut[0]], local.reach.scaling(local.reach.plus))
            self.lengths |= dict.fromkeys(given(node.outputs), length)
        self._steps = _steps(region, self.inputs[0])
        self.base = min(self.inputs, key=self._steps.__getitem__)
        self.window = self._choose_window()
        self._right = self._right_positions(self.window)
        self._hop = self._steps_apart(self._right)

    def near(self, length: int) -> dict[str, int]:
        """The inputs' lengths where the shortest has about this one."""
        seen = {value: max(self._runs.lengths(value)) for value in self.inputs}
        common = math.gcd(*(self._steps[value] for value in self.inputs))
        moves = -((seen[self.base] - length) * common // self._steps[self.base])
        return {name_of(v): n + moves * self._steps[v] // common for v, n in seen.items()}

    def _choose_window(self) -> dict[str, int]:
        """Whole steps from a length that was seen, as the original may take no other."""
        step, seen = self._steps[self.base], self._runs.lengths(self.base)
        far = max(seen) + _FAR * step
        overlap = far - step * self._steps_apart(self._right_positions(self.near(far)))
        worth = _WORTH_A_CALL * sum(seen) / self._runs.total_work(self._region)
        least = max(_OVERLAPS * overlap, overlap + step, int(min(worth, _LONGEST_FOR_THAT)))
        least += (max(seen) - least) % step
        sizes = range(least, least + _ALIGNMENT * step, step)
        aligned = [size for size in sizes if size % _ALIGNMENT == 0 and size <= 2 * least]
        return self.near(aligned[0] if aligned else least)

    def _right_positions(self, window: Lengths) -> dict[ir.Value, range]:
        """Those that are right in a window with more data on both sides."""
        right = {value: range(window[name_of(value)]) for value in self.inputs}
        for node, local in self._region.items():
            reach, ranges = local.reach, [right[value] for value in local.cut]
            first = reach.scaling(reach.first).of(max(span.start for span in ranges))
            end = reach.scaling(reach.end).of(min(span.stop for span in ranges))
            for value in given(node.outputs):
                right[value] = range(max(first, 0), min(end, self.lengths[value].of(window)))
        return right

    def _steps_apart(self, right: Mapping[ir.Value, range]) -> int:
        return min(len(right[value]) // self._steps[value] for value in self.outputs)

    def strip(self, value: ir.Value) -> Strip:
        need(self._hop > 0, "its outputs are too short for a window")
        shape, axis = list(self._runs.shape(value)), self._runs.axis(value)
        length = self.lengths[value]
        shape[axis] = length.of(self.window)
        hop, skip = self._hop * self._steps[value], self._right[value].start
        return Strip(name_of(value), tuple(shape), axis, hop, length, skip)

    def shortest(self) -> int:
        """The least length of the first input that leaves no tensor empty, or all of them."""
        for length in range(self.window[name_of(self.base)] + 1):
            inputs = self.near(length)
            lengths = {known.of(inputs) for known in self.lengths.values()}
            if min(lengths) > 0 or lengths == {0}:
                break
        return inputs[name_of(self.inputs[0])]

    def shape_at(self, value: ir.Value, lengths: Lengths) -> tuple[int, ...]:
        """Of any tensor. An axis that follows none of the region's keeps a size that was seen."""
        runs, shape = self._runs, list(self._runs.shape(value))
        for axis in runs.open_axes(value):
            seen = runs.lengths(value, axis)
            alike = (
                t for t in (value, *self.lengths) if t in self.lengths and runs.lengths(t) == seen
            )
            shape[axis] = next((self.lengths[tensor].of(lengths) for tensor in alike), shape[axis])
        return tuple(shape)


def then(length: Length, scaling: Scaling) -> Length:
    """As few scalings as will do, so that equal lengths are mostly written alike."""
    *rest, last = length.scalings or (Scaling(),)
    if last.over == 1 or scaling.times == 1:
        plus = last.plus * scaling.times + scaling.plus * last.over
        merged = [Scaling(last.times * scaling.times, plus, last.over * scaling.over)]
    else:
        merged = [last, scaling]
    return Length(length.source, tuple(step for step in (*rest, *merged) if step != Scaling()))


def _steps(region: Region, start: ir.Value) -> dict[ir.Value, int]:
    """How far each tensor moves in one step."""
    links = [
        (source, result, Fraction(local.reach.times, local.reach.over))
        for node, local in region.items()
        for source in local.cut
        for result in given(node.outputs)
    ]
    rates, known = {start: Fraction(1)}, 0
    while known < len(rates):
        known = len(rates)
        for source, result, ratio in links:
            if source in rates:
                rate = rates.setdefault(result, rates[source] * ratio)
                need(rate == rates[source] * ratio, "it joins tensors of different rates")
            elif result in rates:
                rates[source] = rates[result] / ratio
    whole = math.lcm(*(rate.denominator for rate in rates.values()))
    return {value: int(rate * whole) for value, rate in rates.items()}
