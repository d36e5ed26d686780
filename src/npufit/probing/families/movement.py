"""Operators that only move values."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations, product

import numpy as np
import onnx_ir as ir

from npufit.probing.case import IMAGE, Case, Data, Family, Sweep, alone, both, case, weights

_SEQUENCE, _BATCH = (1, 32, 16), (4, 16, 8, 8)
_PLACES = [(IMAGE, 1), (IMAGE, 2), (IMAGE, 3), (_BATCH, 0), (_SEQUENCE, 1), (_SEQUENCE, 2)]
_MEASURES = ("axes", "rank", "batch", "place")


def families() -> Iterator[Family]:
    shapes = ([1, 16, 256], [1, 4096], [1, 4, 4, 16, 16], [16, 16, 16, 1])
    reshapes = [case("Reshape", Data(), shape) for shape in shapes]
    yield Family(both(case("Reshape", Data(), [1, 64, 4, 16])), reshapes, ("columns", "place"))
    yield Family(both(case("Flatten", Data())))
    yield Family(both(case("Squeeze", Data((1, 16, 1, 32)), [2])))
    yield Family(both(case("Unsqueeze", Data(_SEQUENCE), [2])))
    yield _transposes()
    on_two_axes = {
        "Tile": [case("Tile", Data(), repeats) for repeats in ([1, 1, 2, 2], [1, 2, 1, 2])],
        "Expand": [case("Expand", Data((1, 16, 1, 1)), list(IMAGE))],
    }
    for make in (_concat, _split, _tile, _expand):
        cases = [make(shape, axis) for shape, axis in _PLACES]
        more = [cases[1], *cases[3:], *on_two_axes.get(cases[0].operator, ())]
        yield Family([*both(cases[0]), cases[2]], more, ("axis_count", *_MEASURES))
    slices = [_slice(*place, step) for place, step in product(_PLACES[:5], (1, 2, -1))]
    yield Family(both(slices[0]), slices[1:], ("step", *_MEASURES))
    yield _pads()
    yield _gathers()
    for name in ("DepthToSpace", "SpaceToDepth"):
        more = [case(name, Data(), blocksize=4), case(name, Data(_BATCH), blocksize=2)]
        more += [case(name, Data(), blocksize=2, mode="CRD")] if name == "DepthToSpace" else []
        yield Family(both(case(name, Data(), blocksize=2)), more, ("mode", "batch", "columns"))
    yield Family(both(case("Trilu", Data())))
    picks = Data(IMAGE, "int64", (0, 16))
    yield Family(both(case("GatherElements", Data(), picks, axis=1)))
    floats = case("GatherND", Data((16, 16, 16)), Data((8, 1), "int64", (0, 16)))
    # As exporters write an attention's mask.
    flags = case("Cast", Data((1, 16), "int32"), to=ir.DataType.BOOL)
    mask = case("GatherND", flags, np.argwhere(np.ones((1, 16))))
    yield Family(both(floats), [replace(mask, then=case("Where", 1.0, 0.0))], ("type",))
    rows = np.arange(4).reshape(1, 4, 1, 1) * np.ones((1, 4, 16, 16), np.int64)
    yield Family(both(case("ScatterElements", Data(), rows, Data((1, 4, 16, 16)), axis=1)))
    places = np.array([[[0, channel] for channel in range(4)]])
    yield Family(both(case("ScatterND", Data(), places, Data((1, 4, 16, 16)))))


def _transposes() -> Family:
    orders = [[0, *rest] for rest in permutations((1, 2, 3))][1:]
    cases = [case("Transpose", Data(), perm=perm) for perm in orders]
    more = [case("Transpose", Data(_BATCH), perm=perm) for perm in ([1, 0, 2, 3], [2, 3, 0, 1])]
    more += [case("Transpose", Data(_SEQUENCE), perm=perm) for perm in ([0, 2, 1], [1, 0, 2])]
    more.append(case("Transpose", Data((32, 16)), perm=[1, 0]))
    more.append(case("Transpose", Data((1, 4, 8, 16, 16)), perm=[0, 1, 3, 4, 2]))

    def large(perm: list[int], n: int) -> Case:
        return case("Transpose", Data((1, 16, 16 * n, 16 * 4)), perm=perm)

    sweeps = [Sweep("area", partial(large, perm), 1, 20, ("perm",)) for perm in orders]
    return Family([*cases, alone(cases[0])], more, ("perm", "place"), sweeps)


def _concat(shape: tuple[int, ...], axis: int) -> Case:
    return case("Concat", Data(shape), Data(shape), axis=axis)


def _split(shape: tuple[int, ...], axis: int) -> Case:
    wider = (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])
    return replace(case("Split", Data(wider), axis=axis, num_outputs=2), outputs=2)


def _tile(shape: tuple[int, ...], axis: int) -> Case:
    return case("Tile", Data(shape), [1 + (place == axis) for place in range(len(shape))])


def _expand(shape: tuple[int, ...], axis: int) -> Case:
    return case("Expand", Data((*shape[:axis], 1, *shape[axis + 1 :])), list(shape))


def _slice(shape: tuple[int, ...], axis: int, step: int) -> Case:
    start, end = (1, shape[axis]) if step > 0 else (-1, -shape[axis] - 1)
    return case("Slice", Data(shape), [start], [end], [axis], [step])


def _pads() -> Family:
    def pad(axes: tuple[int, ...], mode: str = "constant", data: Data | None = None) -> Case:
        return case("Pad", data or Data(), [int(axis in axes) for axis in range(4)] * 2, mode=mode)

    places = ((2, 3), (1,), (3,))
    zeros = [replace(pad(axes), then=case("Tanh")) for axes in places]
    copies = [pad(*where) for where in product(places, ("reflect", "edge"))]
    negative = pad((2, 3), data=Data((1, 16, 4, 4), within=(-3, -1)))
    patterns = {
        "pad_before_window": pad((2, 3)),
        "pad_before_max_pool": replace(negative, then=case("MaxPool", kernel_shape=[2, 2])),
        "negative_pads": case("Pad", Data(), [0, 0, -1, 2, 0, 0, 2, -1], mode="reflect"),
    }
    more = [*zeros[1:], *copies, pad((2, 3), "wrap")]
    return Family(both(zeros[0]), more, ("mode", "axes"), patterns=patterns)


def _gathers() -> Family:
    order = [int(index) for index in np.random.default_rng(0).permutation(16)]
    cases = [
        case("Gather", Data(shape), indices, axis=axis)
        for shape, axis in (*_PLACES[:3], (_SEQUENCE, 1))
        for indices in (order, [4, 5, 6, 7], np.array(3))
    ]
    ids = Data((1, 32), "int64", (0, 100))
    more = [*cases[1:], *both(case("Gather", weights(100, 32), ids))]
    more.append(case("Gather", Data(), np.reshape(order, (4, 4)), axis=2))
    patterns = {
        "grouped_conv_reorder": replace(cases[0], groups=4),
        "conv_gather_changes_rank": cases[2],
    }
    return Family([*both(cases[0]), *more], (), ("indices", *_MEASURES), patterns=patterns)
