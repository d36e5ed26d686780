"""A model in stages against the model itself, in onnxruntime alone."""

import numpy as np
import pytest

from npufit.applications.windows.stages import run_stages, split_into_stages
from npufit.graph.declined import Declined
from npufit.graph.io import load_model
from npufit.graph.simplifying.simplify import simplify

from graphs import run
from old_onnxruntime import expect_its_wrong_average
from tails import behind_counts, kernel, random_tail, sample, vocoder

LINE = (1, 8, "N")


def split(path, shape=LINE, seen=(400, 517, 333, 290), widest=None):
    model = load_model(path).model
    simplify(model)
    return split_into_stages(model, [sample(length, shape) for length in seen], [], widest)[0]


def assert_equal_at(lengths, path, stages, shape=LINE):
    compared, shortest = 0, stages[1].window.cuts.shortest
    for length in lengths:
        if length < shortest:
            continue
        try:
            wanted = run(path, sample(length, shape))["y"]
        except Exception:  # too short for its kernels
            continue
        got = run_stages(stages, sample(length, shape))["y"]
        if wanted.size:
            np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5 * np.abs(wanted).max())
            compared += 1
    assert compared > len(lengths) // 3


def kinds(stages):
    return ["window" if stage.window else "plain" for stage in stages]


@pytest.mark.parametrize("widest", [None, 1])
@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 12))]
)
def test_windows_give_the_same_values_at_any_length(save, seed, widest, request):
    if (seed, widest) == (4, 1):
        expect_its_wrong_average(request)
    path = save(random_tail(2 * seed + bool(widest)))
    stages = split(path, widest=widest)
    assert kinds(stages) == ["plain", "window"]
    strip = stages[1].window.cuts.inputs[0]
    seams = [strip.size + turns * strip.hop + more for turns in (0, 2) for more in range(-3, 4)]
    assert_equal_at([1, 2, 5, 11, 30, 47, *seams], path, stages)


def test_zeros_as_long_as_the_data_leave_the_window(save):
    path = save(vocoder())
    stages = split(path)
    window = stages[1].model.graph
    assert [node.op_type for node in window].count("Add") == 1
    assert len(window.inputs) == 1 + len(stages[1].window.cuts.masks) == 3
    assert_equal_at([1, 9, 700], path, stages)


@pytest.mark.parametrize(("widest", "rank"), [(8192, 3), (512, 4)])
def test_only_long_lines_become_columns(save, widest, rank):
    window = split(save(vocoder()), widest=widest)[1].model.graph
    assert {len(node.outputs[0].shape) for node in window} == {rank}


IMAGE = "a = Conv<pads = [1, 1, 1, 1]>(t0, k) b = Relu(a) y = Conv<pads = [1, 1, 1, 1]>(b, k)"
SPEAKER = """a = Conv<pads = [1, 1]>(t0, w) size = Shape(a) voice = ReduceMean(x, axis2)
    wide = Expand(voice, size) both = Concat<axis = 1>(a, wide) y = Conv<pads = [1, 1]>(both, v)"""
BY_SHAPE = """a = Conv<pads = [1, 1]>(t0, w) n = Shape<start = 2>(t0) twice = Add(n, n)
    sizes = Concat<axis = 0>(lead, twice) b = Resize(a, , , sizes) y = Conv<pads = [1, 1]>(b, w)"""
TWO_RATES = """a = ConvTranspose<strides = [3]>(t0, w) fine = Resize(t0, , triple) b = Sin(fine)
    c = Add(a, b) y = Conv<pads = [1, 1]>(c, w)"""
WEIGHTS = {"k": kernel(8, 8, 3, 3), "w": kernel(8, 8, 3), "v": kernel(8, 16, 3), "m": (8, 8)}
WEIGHTS |= {"lead": [1, 8], "triple": [1.0, 1.0, 3.0], "three": [3]}


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        (IMAGE, (1, 8, "N", 5)),
        (IMAGE, (1, 8, 5, "N")),
        (IMAGE, ("N", 8, 4, 4)),
        ("a = MatMul(t0, m) b = Softmax(a) y = MatMul(b, m)", (1, "N", 8)),
        ("a = Gemm<transA = 1>(t0, m) y = Tanh(a)", (8, "N")),
        (SPEAKER, LINE),
        (BY_SHAPE, LINE),
        (TWO_RATES, LINE),
    ],
    ids=["height", "width", "batch", "rows", "turned", "speaker", "by shape", "two rates"],
)
def test_any_axis_and_any_spelling(save, body, shape):
    path = save(behind_counts(body, shape, **WEIGHTS))
    stages = split(path, shape)
    assert kinds(stages) == ["plain", "window"]
    assert_equal_at([1, 4, 255, 256, 257, 900], path, stages, shape)


@pytest.mark.parametrize(
    "mixing",
    [
        "b = Softmax(a)",
        "mean = ReduceMean(a, axis2) b = Sub(a, mean)",
        "b = CumSum(a, two)",
        "b = Slice(a, back, first, axis2, back)",
        'b = Pad<mode = "wrap">(a, around)',
        'b = Resize<coordinate_transformation_mode = "align_corners">(a, , triple)',
    ],
)
def test_a_node_that_works_along_the_whole_length_parts_two_windows(save, mixing):
    body = f"a = Conv<pads = [1, 1]>(t0, w) {mixing} y = Conv<pads = [1, 1]>(b, w)"
    own = {"two": 2, "back": [-1], "first": [-(2**63)], "around": [0, 0, 1] * 2}
    path = save(behind_counts(body, **own, **WEIGHTS))
    stages = split(path)
    assert kinds(stages) == ["plain", "window", "plain", "window"]
    assert_equal_at([3, 700], path, stages)


def test_padding_that_only_happens_to_be_the_same_is_found_out(save):
    body = """a = Conv<pads = [1, 1]>(t0, w) n = Shape<start = 2>(a) odd = Mod(n, three)
        pads = Concat<axis = 0>(five, odd) b = Pad(a, pads) y = Conv<pads = [1, 1]>(b, w)"""
    path = save(behind_counts(body, five=[0] * 5, **WEIGHTS))
    with pytest.raises(Declined, match="changes its size irregularly"):
        split(path, seen=(30, 60, 93))


def test_the_node_in_the_way_is_named(save):
    body = '[halve] y = Conv<auto_pad = "SAME_UPPER", strides = [2]>(t0, w)'
    with pytest.raises(Declined, match=r"'halve' \(Conv\) is in the way: its padding changes"):
        split(save(behind_counts(body, **WEIGHTS)))
