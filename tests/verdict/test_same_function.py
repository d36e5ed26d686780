"""Faults that hide behind a mask, an offset or a background, and copies that are only rounded."""

import numpy as np
import pytest

import npufit

from graphs import normal_inputs, of
from networks import in_halves

PRODUCT = "[layer] s = MatMul(x, w)"
IN_INT8 = "e = MatMul(x, w) i8 = QuantizeLinear(e, step, nil) s = DequantizeLinear(i8, step, nil)"
RANDOM = np.random.default_rng(1)


def one_of(shape, index, rest, there):
    array = np.full(shape, rest, np.float32)
    array[index] = there
    return array


MASK = RANDOM.random((1, 6, 40)) < 0.6
WEIGHTS = {
    "w": (24, 40),
    "mask": MASK,
    "added": np.where(MASK, -1e4, 0).astype(np.float32),
    "ban": one_of(40, 7, 0, -1e4),
    "low": -1e4,
    "minus": -1.0,
    "zero": 0.0,
    "offset": 300.0,
    "faint": 1e-3,
    "loud": 1.0,
    "rare": -4.0,
    "but_a_class": one_of(40, 11, 1, 0),
    "but_a_step": one_of((6, 1), 5, 1, 0),
    "but_a_value": one_of((6, 40), (2, 3), 1, 0),
    "step": 0.08,
    "nil": np.array(0, np.int8),
    "live": np.where(MASK, 1, 0.5).astype(np.float32),
    "five": [5],
    "eight": np.array([8]),
}
CLICK = "top = ReduceMax(s) click = Equal(s, top) q = Mul(s, {}) y = Where(click, loud, q)"
WHOLE = "c = {}(s) n = Cast<to = 7>(c) y = Cast<to = 1>(n)"
PLACES = "v, i = TopK(s, five) c = {}(i, eight) y = Cast<to = 1>(c)"
# The original, and a copy that its user would call broken.
KINDS = {
    "masked": ("y = Where(mask, low, s)", "n = Mul(s, minus) y = Where(mask, low, n)"),
    "mask added": ("y = Add(s, added)", "n = Mul(s, but_a_class) y = Add(n, added)"),
    "banned": (
        "b = Add(s, ban) a = ArgMax<axis = 2>(b) y = Cast<to = 1>(a)",
        "n = Mul(s, minus) b = Add(n, ban) a = ArgMax<axis = 2>(b) y = Cast<to = 1>(a)",
    ),
    "offset": ("y = Add(s, offset)", "n = Mul(s, zero) y = Add(n, offset)"),
    "click": (CLICK.format("faint"), CLICK.format("zero")),
    "dead class": (
        "b = Add(s, rare) y = Sigmoid(b)",
        "b = Add(s, rare) p = Sigmoid(b) y = Mul(p, but_a_class)",
    ),
    "dead rival": ("y = Softmax(s)", "b = Add(s, ban) y = Softmax(b)"),
    "dead step": ("y = Identity(s)", "y = Mul(s, but_a_step)"),
    "dead value": ("y = Identity(s)", "y = Mul(s, but_a_value)"),
    "background": (
        "b = Add(s, rare) g = Greater(b, zero) y = Cast<to = 1>(g)",
        "b = Add(s, rare) g = Greater(b, offset) y = Cast<to = 1>(g)",
    ),
    "rounded up": (WHOLE.format("Ceil"), WHOLE.format("Floor")),
    "long tail": ("y = Exp(s)", "g = Exp(s) y = Max(g, loud)"),
    "places": (PLACES.format("Mod"), PLACES.format("Div")),
}


@pytest.fixture
def compared(save):
    def compared(original, other, precision, **options):
        path = save(original)
        inputs = [normal_inputs(path, seed) for seed in range(16)]
        return npufit.diff(path, save(other), precision=precision, inputs=inputs, **options)

    return compared


def model(tail, head=PRODUCT):
    return of(f"{head} {tail}", (1, 6, 24), **WEIGHTS)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_hidden_fault_is_another_function(compared, kind, precision):
    original, broken = KINDS[kind]
    (comparison,) = compared(model(original), model(broken), precision).comparisons
    assert not comparison.agrees
    # Beside that offset, one step of int8 is larger than all that varies.
    assert comparison.outputs[0].same_function == ((kind, precision) == ("offset", "int8"))


@pytest.mark.parametrize("kind", KINDS)
def test_rounding_to_fp16_agrees(compared, kind):
    original = model(KINDS[kind][0])
    assert compared(original, in_halves(original), "fp16").ok


@pytest.mark.parametrize("kind", KINDS)
def test_rounding_to_int8_is_the_same_function(compared, kind):
    tail = KINDS[kind][0]
    (comparison,) = compared(model(tail), model(tail, IN_INT8), "int8").comparisons
    assert comparison.outputs[0].same_function


def test_a_fault_within_the_old_tolerance_is_found_and_placed(compared):
    tail = "[gain] g = Mul(s, {}) y = Where(mask, low, g)"
    result = compared(model(tail.format("loud")), model(tail.format("but_a_class")), "fp16")
    assert "at 11 of axis 2" in result.comparisons[0].outputs[0].reason
    assert result.comparisons[0].outputs[0].error < 0.02
    assert result.first.node == "gain"


def test_a_fault_behind_a_mask_is_placed_by_the_floor(compared):
    tail = "m = Add(s, added) [gain] y = Mul(m, {})"
    assert (
        compared(model(tail.format("loud")), model(tail.format("live")), "fp16").first.node
        == "gain"
    )


def test_a_large_error_that_rounding_explains_is_only_imprecise(compared):
    original = model("big = Add(s, low) y = Sub(big, low)")
    (output,) = compared(original, in_halves(original), "fp16").comparisons[0].outputs
    assert (output.agrees, output.same_function) == (False, True)
    assert output.loss > output.limit


def test_a_given_tolerance_bounds_the_error_in_its_old_units(compared):
    original = model("y = Identity(s)")
    (loose,), (tight,) = (
        compared(original, in_halves(original), "fp16", tolerance=tolerance).comparisons
        for tolerance in (1e-2, 1e-5)
    )
    assert loose.agrees
    assert not tight.agrees
    assert 1e-5 < tight.outputs[0].error == loose.outputs[0].error < 1e-3


def test_rows_in_doubt_are_a_set_and_the_others_keep_their_order(compared):
    def best(bias, after="Identity(i)"):
        body = (
            f"t = Mul(x, faint) s = Add(t, bias) v, i = TopK(s, k) j = {after} y = Cast<to = 1>(j)"
        )
        order = np.array([1, 0, 2, 3])
        return of(body, (1, 6), bias=np.array([bias], "f"), faint=1e-6, k=[4], order=order)

    original = best([9, 7, 5, 5, 3, 1])
    assert compared(original, best([9, 7, 5, 5.001, 3, 1]), "fp16").comparisons[0].agrees
    for wrong in (best([9, 7, 5, 3, 5, 1]), best([9, 7, 5, 5, 3, 1], "Gather<axis = 1>(i, order)")):
        assert not compared(original, wrong, "fp16").comparisons[0].agrees


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_an_offset_for_each_quantity_does_not_hide_a_constant(compared, precision):
    def place(gain):
        body = "s = MatMul(x, w) g = Mul(s, gain) y = Add(g, centre)"
        return of(body, (1, 8), w=(8, 2), gain=gain, centre=[48.8, 122.3])

    assert not compared(place(0.2), place(0.0), precision).comparisons[0].agrees


def test_an_offset_does_not_hide_a_constant_on_seeded_samples(save):
    body = "s = MatMul(x, w) g = Mul(s, gain) y = Add(g, centre)"
    original, constant = (
        save(of(body, (1, 8), w=(8, 1), gain=g, centre=290.0)) for g in (2.0, 0.0)
    )
    assert not npufit.diff(original, constant, precision="fp16").comparisons[0].agrees


def test_the_values_under_a_mask_are_not_judged(compared):
    original = model("y = Add(s, ban)")
    assert compared(original, in_halves(original), "fp16").ok
