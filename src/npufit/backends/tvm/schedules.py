"""Loop schedules for a CPU. TVM has no default ones, and without any it is ten times too slow."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from tvm.s_tir import Schedule

from npufit.backends.tvm.machine import Machine

_REDUCES = 2  # TVM's number for that kind of iteration variable
_MOST_ROWS, _MOST_UNROLLED = 14, 3


@dataclass(frozen=True)
class Tile:
    """The block of results that stays in registers while their sums run."""

    rows: int
    columns: int
    # Whether one panel of weights serves all rows before the next is read.
    columns_outside: bool
    # Where a padded copy of the input is made: "whole", for each "row", or "never".
    padding: str


def _blocks(schedule: Schedule) -> list[Any]:
    return list(schedule.get_child_blocks(schedule.get_sblock("root")))


def _extents(schedule: Schedule, block: Any, *, reducing: bool) -> list[int]:
    axes = schedule.get(block).iter_vars
    return [int(axis.dom.extent) for axis in axes if (axis.iter_type == _REDUCES) == reducing]


def _sum_block(schedule: Schedule) -> Any:
    sums = [block for block in _blocks(schedule) if _extents(schedule, block, reducing=True)]
    return (
        sums[0] if len(sums) == 1 and len(_extents(schedule, sums[0], reducing=False)) > 1 else None
    )


def _is_padding(schedule: Schedule, block: Any) -> bool:
    return "if_then_else" in str(schedule.get(block).body)


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if number % divisor == 0]


def tiles(function: Any, machine: Machine) -> list[Tile]:
    """The likeliest first. Empty: it is no single product, convolution or pool."""
    schedule = Schedule(function)
    if (block := _sum_block(schedule)) is None:
        return []
    *_, height, width = _extents(schedule, block, reducing=False)
    widths = _divisors(width, 4 * machine.lanes)
    widths = [columns for columns in widths if columns % machine.lanes == 0] or widths[-1:]
    pads = any(_is_padding(schedule, producer) for producer in schedule.get_producers(block))

    def loads_per_product(tile: Tile) -> tuple[float, bool]:
        vectors = -(-tile.columns // machine.lanes)
        spills = vectors * (tile.rows + 1) + 1 > machine.registers
        return (vectors + tile.rows) / (vectors * tile.rows) + 0.3 * spills, tile.columns_outside

    choices = (
        _divisors(height, _MOST_ROWS),
        widths,
        (False, True),
        ("row", "never", "whole")[: 1 + 2 * pads],
    )
    candidates = (Tile(*choice) for choice in product(*choices))
    room = machine.registers * machine.lanes
    return sorted(
        (tile for tile in candidates if tile.rows * tile.columns <= room), key=loads_per_product
    )


def scheduled(function: Any, machine: Machine, tile: Tile | None) -> Schedule:
    schedule = Schedule(function)
    if tile:
        _tile(schedule, machine, tile)
    elif not any(_extents(schedule, block, reducing=True) for block in _blocks(schedule)):
        for block in filter(schedule.get_consumers, _blocks(schedule)):
            schedule.compute_inline(block)
        for block in _blocks(schedule):
            _vectorize(schedule, block, machine, parallel=machine.parallel)
    return schedule


def _vectorize(schedule: Schedule, block: Any, machine: Machine, *, parallel: bool) -> None:
    if loops := schedule.get_loops(block):
        lanes = _divisors(int(schedule.get(loops[-1]).extent), machine.lanes)[-1]
        outer, inner = schedule.split(loops[-1], [None, lanes])
        schedule.vectorize(inner)
        if parallel:
            schedule.parallel(schedule.fuse(*loops[:-1]) if loops[:-1] else outer)


def _tile(schedule: Schedule, machine: Machine, tile: Tile) -> None:
    block, blocks = _sum_block(schedule), _blocks(schedule)
    place = [schedule.get(other) for other in blocks].index(schedule.get(block))
    before, after, padded = blocks[:place], blocks[place + 1 :], []
    for producer in before:
        if tile.padding != "never" and _is_padding(schedule, producer):
            padded.append(producer)
        else:
            schedule.compute_inline(producer)
    for consumer in after[:-1]:
        schedule.compute_inline(consumer)
    last = after[-1] if after else schedule.cache_write(block, 0, "global")
    sums, loops = _extents(schedule, block, reducing=True), schedule.get_loops(block)
    *batch, height, width = loops[: -len(sums)]
    reductions: Sequence[Any] = loops[-len(sums) :]
    down, rows = schedule.split(height, [None, tile.rows])
    across, columns = schedule.split(width, [None, tile.columns])
    outer = [across, *batch, down] if tile.columns_outside else [*batch, down, across]
    schedule.reorder(*outer, *reductions, rows, columns)
    schedule.reverse_compute_at(last, outer[-1], preserve_unit_loops=True)
    lead = schedule.fuse(*outer[:-2]) if outer[:-2] else outer[0]
    for copy in padded:
        if tile.padding == "row":
            schedule.compute_at(copy, lead, preserve_unit_loops=True)
        _vectorize(schedule, copy, machine, parallel=machine.parallel and tile.padding == "whole")
    if machine.parallel:
        schedule.parallel(lead)
    for tiled in (block, last):
        *_, first, second = schedule.get_loops(tiled)
        schedule.unroll(first)
        schedule.vectorize(second)
    if sums[-1] <= _MOST_UNROLLED:  # a depthwise window, or one of an image's colours
        for loop, size in zip(reductions[-3:], sums[-3:], strict=True):
            if size <= _MOST_UNROLLED and (sums[-1] == 1 or loop is reductions[-1]):
                schedule.unroll(loop)
    schedule.decompose_reduction(block, reductions[0])
