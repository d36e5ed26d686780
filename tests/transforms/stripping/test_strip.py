import json

import numpy as np
import onnx
import pytest

import npufit
from npufit.graph.io import load_model
from npufit.transforms.stripping.edges import steered_by_data

from firmware import through_c
from graphs import make, normal_inputs, run

WEIGHTS = {
    "steps": np.linspace(0.01, 0.06, 6).astype("f"),
    "zeros": np.array([0, 3, -5, 9, 1, 2], np.int8),
    "step": 0.02,
    "zero": np.array(-4, np.int8),
    "unsigned": np.array(128, np.uint8),
    "one": [1],
    "five": [5],
    "two": [2],
    "first": [0],
    "flat": [2, -1],
    "order": [4, 0, 0, 2],
    "w": (6, 6, 1, 1),
}
BY_CHANNEL = (
    "c = Conv(x, w) q = QuantizeLinear(c, steps, zeros) d = DequantizeLinear(q, steps, zeros)"
)
TAILS = [
    "y = Identity(d)",
    "y = Slice(d, one, five, one, two)",
    "a, y = Split<axis = 1, num_outputs = 2>(d)",
    "y = Reshape(d, flat)",
    "y = Transpose<perm = [3, 1, 0, 2]>(d)",
    "a = Squeeze(d, first) y = Unsqueeze(a, two)",
    "y = Flatten<axis = 2>(d)",
    "y = Gather<axis = 1>(d, order)",
    "p = QuantizeLinear(c, step, zero) e = DequantizeLinear(p, step, zero) "
    "y = Concat<axis = 2>(d, e)",
]


@pytest.fixture
def strip(save):
    def strip(body, inputs="float[1,6,3,4] x", outputs="float[] y"):
        model = make(f"({inputs}) => ({outputs})", body, **WEIGHTS)
        path = save(onnx.shape_inference.infer_shapes(model))
        return path, npufit.strip(path, path.with_name("raw.onnx"))

    return strip


def real(raw, entry):
    return (raw - np.array(entry["zero_point"])).astype("f") * np.array(entry["scale"], "f")


@pytest.mark.parametrize("tail", TAILS)
def test_the_scales_restore_the_floats_exactly(strip, tail):
    path, result = strip(f"{BY_CHANNEL} {tail}")
    onnx.checker.check_model(result.output, full_check=True)
    feeds, scales = normal_inputs(path), json.loads(result.scales.read_text())
    raw, wanted = run(result.output, feeds)["y"], run(path, feeds)["y"]
    assert (result.ok, raw.dtype, scales["format_version"]) == (True, np.int8, 1)
    np.testing.assert_array_equal(real(raw, scales["outputs"]["y"]), wanted)

    loop = f"for (size_t i = 0; i < {raw.size}; i++) made[i] = raw_y_real(given, i);"
    np.testing.assert_array_equal(through_c(result.header, loop, raw, "f", raw.size), wanted.flat)


def test_quantize_moves_to_the_input(strip):
    path, result = strip(
        """t = Transpose<perm = [0, 3, 1, 2]>(x) q = QuantizeLinear(t, steps, zeros)
           d = DequantizeLinear(q, steps, zeros) c = Conv(d, w)
           p = QuantizeLinear(c, step, unsigned) y = DequantizeLinear(p, step, unsigned)""",
        "float[1,3,4,6] x",
    )
    x, scales = normal_inputs(path)["x"], json.loads(result.scales.read_text())
    assert np.shape(scales["inputs"]["x"]["scale"]) == (1, 1, 1, 6)
    loop = f"for (size_t i = 0; i < {x.size}; i++) made[i] = raw_x_raw(given[i], i);"
    raw = through_c(result.header, loop, x, np.int8, x.size).reshape(x.shape)
    got = real(run(result.output, {"x": raw})["y"], scales["outputs"]["y"])
    np.testing.assert_array_equal(got, run(path, {"x": x})["y"])


def test_the_node_that_blocks_is_named_and_the_other_outputs_are_stripped(strip):
    body = f"{BY_CHANNEL} y = Flatten(d) [squash] s = Sigmoid(d) z = Flatten(s)"
    path, result = strip(body, outputs="float[] y, float[] z")
    assert [(f.code, f.nodes) for f in result.findings] == [("NF006", ("squash",))]
    assert (result.ok, list(result.outputs)) == (False, ["y"])
    feeds = normal_inputs(path)
    np.testing.assert_array_equal(run(result.output, feeds)["z"], run(path, feeds)["z"])


def test_scales_that_the_data_picks_block_it(strip):
    _, result = strip(
        f"{BY_CHANNEL} [pick] y = Gather<axis = 1>(d, i)", "float[1,6,3,4] x, int64[2] i"
    )
    assert (result.output, result.findings[0].nodes) == (None, ("pick",))


def test_a_symbolic_batch_stays_symbolic(strip):
    path, result = strip(f"{BY_CHANNEL} y = Flatten(d)", "float[n,6,3,4] x")
    feeds = {"x": np.random.default_rng(0).standard_normal((5, 6, 3, 4), "f")}
    got = real(run(result.output, feeds)["y"], vars(result.outputs["y"]))
    np.testing.assert_array_equal(got, run(path, feeds)["y"])


def test_a_float_model_is_a_mistake(strip):
    with pytest.raises(npufit.NpufitError, match="Quantize it first"):
        strip("y = Relu(x)")


@pytest.mark.parametrize("name", ["raw.json", "raw.h"])
def test_it_replaces_its_own_files_and_never_the_users(strip, tmp_path, name):
    body = "q = QuantizeLinear(x, step, zero) y = DequantizeLinear(q, step, zero)"
    assert strip(body)[1].output == strip(body)[1].output
    (tmp_path / name).write_text("my own")
    with pytest.raises(npufit.NpufitError, match="which npufit did not write"):
        strip(body)
    assert (tmp_path / name).read_text() == "my own"


@pytest.mark.parametrize(("source", "steered"), [("x", True), ("w", False)])
def test_indices_that_a_branch_makes_from_the_data_are_not_fixed(save, source, steered):
    branch = f"g () => (int64[1] i) {{ i = ArgMax({source}) }}"
    body = f"""s = Size(x) c = Cast<to = 9>(s)
               k = If<then_branch = {branch}, else_branch = {branch}>(c) y = Gather(x, k)"""
    model = load_model(save(make("(float[n] x) => (float[1] y)", body, w=(4,)))).model
    assert steered_by_data(model.graph[-1]) == steered
