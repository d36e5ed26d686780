"""A program for one row gives what the graph gives, and its gate drops no result."""

import numpy as np
import onnx_ir as ir
import pytest

from npufit.decoding.tracing import program_of
from npufit.graph.simplifying.simplify import simplify
from npufit.tensors.raw import Quantization
from npufit.tensors.rows import run_levels

from graphs import make, run

ROWS, WIDTH = 12, 4
# Each keeps [1, 12, 4]. Those in the second list mix rows, which one row's program cannot do.
STEPS = [
    "{y} = Sigmoid({x})",
    "{y} = Relu({x})",
    "{y} = Tanh({x})",
    "{y} = Softmax<axis=2>({x})",
    "{y} = Mul({x}, by_row)",
    "{y} = Sub(by_field, {x})",
    "{y} = Clip({x}, low, high)",
    "{y} = Min({x}, by_field)",
    "{y} = MatMul({x}, matrix)",
    "{y} = Gather<axis=2>({x}, order)",
    "{y}a = Sigmoid({x}) {y}b = Slice({y}a, zero, one, two) {y} = Mul({y}a, {y}b)",
    "{y}a = ReduceMax({x}, two) {y} = Add({x}, {y}a)",
    "{y}a = ReduceSum({x}, two) {y} = Expand({y}a, whole)",
    "{y}a, {y}b = Split<axis=1, num_outputs=2>({x}) "
    "{y}c = Exp({y}a) {y} = Concat<axis=1>({y}b, {y}c)",
    "{y}a, {y}b = Split<axis=2, num_outputs=2>({x}) "
    "{y}c = Neg({y}a) {y} = Concat<axis=2>({y}b, {y}c)",
]


def tail(steps):
    body = " ".join(step.format(x=f"t{n}", y=f"t{n + 1}") for n, step in enumerate(steps))
    return make(
        "(float[1,4,3,4] maps) => (float[1,12,4] boxes, float[1,12,4] scores)",
        f"last = Transpose<perm=[0,2,3,1]>(maps) t0 = Reshape(last, whole) {body} "
        f"boxes = Identity(t0) scores = Identity(t{len(steps)})",
        whole=[1, ROWS, WIDTH],
        by_row=(ROWS, 1),
        by_field=(WIDTH,),
        matrix=(WIDTH, WIDTH),
        order=[2, 0, 0, 3],
        low=0.0,
        high=1.0,
        zero=[0],
        one=[1],
        two=[2],
    )


def traced(model):
    simplify(loaded := ir.from_proto(model))
    return program_of(loaded)


@pytest.mark.parametrize("seed", range(40))
def test_random_tails(save, seed):
    random = np.random.default_rng(seed)
    path = save(model := tail(random.choice(STEPS, random.integers(1, 4))))
    maps = {"maps": random.standard_normal((1, WIDTH, 3, 4), np.float32) - 0.5}
    wanted, levels = run(path, maps), traced(model).levels
    np.testing.assert_allclose(
        run_levels(levels, maps, {})["scores"], wanted["scores"][0], atol=1e-4
    )
    for least in (0.1, 0.5, 0.8):
        kept = run_levels(levels, maps, {}, least)["scores"]
        assert (kept.max(1) >= least).sum() == (wanted["scores"][0].max(1) >= least).sum()


def test_rows_that_depend_on_each_other_get_no_program():
    assert traced(tail(["{y} = CumSum({x}, one)"])) is None
    assert traced(tail(["{y} = Softmax<axis=1>({x})"])) is None


def test_integers_are_held_against_the_threshold_with_a_scale_for_each_channel():
    levels = traced(tail(["{y} = Sigmoid({x})"])).levels
    integers = np.random.default_rng(0).integers(-128, 30, (1, WIDTH, 3, 4), dtype=np.int8)
    scales = Quantization(np.reshape([0.1, 0.02, 0.05, 0.2], (4, 1, 1)).tolist(), 3, "int8", None)
    got = run_levels(levels, {"maps": integers}, {"maps": scales}, 0.6)["scores"]
    every = run_levels(levels, {"maps": scales.to_real(integers)}, {})["scores"]
    assert 0 < len(got) < ROWS
    np.testing.assert_array_equal(got[got.max(1) >= 0.6], every[every.max(1) >= 0.6])
