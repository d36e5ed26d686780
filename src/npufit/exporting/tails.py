"""A bundle's tail as the tables of c/predicting/tail.h."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from npufit.exporting.program import Program, Tensor
from npufit.tensors.raw import Quantization, View
from npufit.tensors.rows import Level, Operation
from npufit.tensors.spec import Array, TensorSpec

_BATCH = 32
Span = tuple[int, int]
# The tensor of this name, and its scales if it holds quantized values.
Source = Callable[[Operation], tuple[Tensor, Quantization | None]]


@dataclass(frozen=True)
class COperation:
    kind: str
    output: Span
    inputs: Sequence[Span] = ()
    group: int = 0
    tensor: Tensor | None = None
    rows: View | None = None
    places: Sequence[int] = ()
    step: int = 0
    scales: Sequence[float] = ()
    zero_points: Sequence[int] = ()


@dataclass(frozen=True)
class CLevel:
    level: Level
    operations: list[COperation]

    @property
    def outputs(self) -> dict[str, Span]:
        spans = {name: self.operations[n].output for name, n in self.level.outputs.items()}
        return spans if "scores" in spans else {"scores": next(iter(spans.values()))}

    @property
    def batch_values(self) -> int:
        return sum(self.operations[-1].output) * min(self.level.rows, _BATCH)


def c_levels(program: Program, levels: Sequence[Level], source: Source) -> list[CLevel]:
    """Their constants become one more tensor of the program, which is read like any other."""
    values = [v for level in levels for step in level.operations for v in step.values]
    spec = TensorSpec("the tail's constants", "float32", (len(values),))
    constants = program.add_tensor(spec, values=np.array(values, np.float32)) if values else None
    made, used = [], 0
    for level in levels:
        widths = [step.width for step in level.operations]
        spans = [*zip(accumulate([0, *widths]), widths, strict=False)]
        made.append(CLevel(level, []))
        for step, span in zip(level.operations, spans, strict=True):
            own = COperation(step.op.upper(), span, [spans[n] for n in step.inputs], step.group)
            if step.op == "Constant":
                rows = View("", used, [level.rows], [step.width * (len(step.values) > step.width)])
                own = COperation("READ", span, tensor=constants, rows=rows, step=1)
                used += len(step.values)
            elif step.op == "Pick":
                joined = [first + n for first, width in own.inputs for n in range(width)]
                own = COperation("PICK", span, places=[joined[place] for place in step.places])
            elif step.rows:
                own = _read(step, span, *source(step))
            made[-1].operations.append(own)
    return made


def scales_by_place(read: Operation, tensor: Tensor, raw: Quantization) -> list[Array] | None:
    """Its scales and its zero points. None: they differ from row to row."""
    places, found = read.places_of(np.arange(len(read.starts))), []
    for numbers in (raw.scale, raw.zero_point):
        own = np.broadcast_to(numbers, tensor.spec.static_shape or ()).take(places)
        if (own != own[0]).any():
            return None
        found.append(own[0])
    return found


def _read(read: Operation, span: Span, tensor: Tensor, raw: Quantization | None) -> COperation:
    assert read.rows is not None
    rows = read.rows if read.rows.shape else replace(read.rows, shape=[1], strides=[0])
    own = COperation("READ", span, tensor=tensor, rows=rows, places=read.places)
    if len(steps := np.unique(np.diff(read.places))) <= 1:
        rows = replace(rows, offset=rows.offset + read.places[0])
        own = replace(own, rows=rows, places=(), step=int(steps.sum()))
    if raw and (by_place := scales_by_place(read, tensor, raw)):
        own = replace(own, scales=by_place[0].tolist(), zero_points=by_place[1].tolist())
    return own


def reading_levels(shapes: Mapping[str, tuple[str, Array]]) -> list[Level]:
    """They only read a graph's outputs. Each role has a tensor's name, and its places as rows."""
    reads = []
    for name, places in shapes.values():
        stride = int(places[-1, 0]) // max(len(places) - 1, 1)
        rows = View(name, 0, [len(places)], [stride])
        reads.append(Operation("Read", places.shape[1], rows=rows, places=places[0].tolist()))
    count = len(next(iter(shapes.values()))[1]) if shapes else 0
    return [Level(count, reads, {role: n for n, role in enumerate(shapes)})] if shapes else []
