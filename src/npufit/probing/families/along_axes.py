"""Reductions, Softmax and normalisation."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from npufit.probing.case import (
    IMAGE,
    Case,
    Data,
    Family,
    Operand,
    Sweep,
    alone,
    both,
    case,
    weights,
)

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_MEASURES = ("axes", "rank", "batch", "place")
_ELSEWHERE = [((1, 32, 16), 1), ((1, 32, 16), 2), ((16, 32), 1), ((16, 32), 0), (IMAGE, 2)]
_ELSEWHERE += [((3, 16, 8, 8), 1), ((3, 16, 8, 8), 0), ((1, 4, 4, 8, 16), 2)]
Make = Callable[[tuple[int, ...], int], Case]


def families() -> Iterator[Family]:
    for name in _REDUCTIONS.split():
        reduce = partial(_reduce, f"Reduce{name}")
        family = _along(reduce, sweep=name in ("Max", "Mean", "Sum"))
        several = [reduce(IMAGE, 2, 3), reduce(IMAGE, 1, 2, 3), reduce(IMAGE, 1, 3)]
        yield Family(
            [*family.first, several[0]],
            [*family.more, *several[1:]],
            ("axis_count", *_MEASURES),
            family.sweeps,
        )
    for name in ("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "LpNormalization"):
        yield _along(partial(_on_axis, name))
    attentions = {
        "constant_queries": _attention(weights(*IMAGE)),
        "bare_attention_at_output": alone(_attention(Data())),
        "softmax_of_one": alone(_on_axis("Softmax", (1, 16, 16, 1), 3)),
    }
    yield replace(_along(partial(_on_axis, "Softmax"), sweep=True), patterns=attentions)
    yield _along(lambda shape, axis: case("CumSum", Data(shape), np.array(axis)))
    yield _along(lambda shape, axis: Case("TopK", [Data(shape), [2]], {"axis": axis}, outputs=2))
    norm = _along(_layer_norm)
    bare = case("LayerNormalization", Data(), weights(16))
    yield Family(norm.first, norm.more, _MEASURES, patterns={"omitted_norm_attributes": bare})
    scale = np.ones(16, np.float32)
    for name, constants in (("InstanceNormalization", 2), ("BatchNormalization", 4)):
        shapes = (IMAGE, (1, 16, 64), (3, 16, 8, 8))
        cases = [case(name, Data(shape), *[scale] * constants) for shape in shapes]
        yield Family(both(cases[0]), cases[1:], ("rank", "batch", "place"))
    yield Family(both(case("LRN", Data(), size=3)))
    yield Family(both(case("MeanVarianceNormalization", Data(), axes=[0, 2, 3])))


def _reduce(operator: str, shape: tuple[int, ...], *axes: int) -> Case:
    near_one = operator in ("ReduceProd", "ReduceLogSum")
    return case(operator, Data(shape, within=(0.8, 1.2) if near_one else None), list(axes))


def _on_axis(operator: str, shape: tuple[int, ...], axis: int) -> Case:
    return case(operator, Data(shape), axis=axis)


def _attention(queries: Operand) -> Case:
    keys = case("Transpose", Data(), perm=[0, 1, 3, 2])
    return replace(case("Softmax", case("MatMul", queries, keys)), then=case("MatMul", Data()))


def _layer_norm(shape: tuple[int, ...], axis: int) -> Case:
    scale = np.ones(shape[axis:], np.float32)
    return case("LayerNormalization", Data(shape), scale, scale, axis=axis, epsilon=1e-5)


def _along(make: Make, *, sweep: bool = False) -> Family:
    sizes: list[Callable[[int], Case]] = [
        lambda n: alone(make((1, 2, 16 * n), 2)),
        lambda n: alone(make((1, 2, 2, 16 * n), 3)),
        lambda n: alone(make((1, 16 * n, 2, 2), 1)),
    ]
    sweeps = [Sweep("axis_length", size, 2, 1280, ("rank", "axes")) for size in sizes]
    sweeps.append(Sweep("across", lambda n: make((1, 16 * n, 2), 2), 2, 1280))
    return Family(
        [*both(make(IMAGE, 1)), make(IMAGE, 3)],
        [make(shape, axis) for shape, axis in _ELSEWHERE],
        _MEASURES,
        sweeps if sweep else [],
    )
