"""`--constant`, loops of a known count, lists of tensors, and slices at a run-time offset."""

import numpy as np
import onnx
import pytest

import npufit

from graphs import assert_same, make, operators, run

TARGETS = ["cpu", pytest.param("rk3588", marks=pytest.mark.rknn)]
LISTS_AND_LOOPS = {"Loop", "Scan", "If", "SequenceInsert", "SequenceAt", "ConcatFromSequence"}


def two_rates():
    return make(
        "(float[1,8,16,16] x, int64 sr) => (float[1,8,16,16] y)",
        """is = Equal(sr, high)
           [choice] y = If<then_branch = a() => (float[1,8,16,16] p) { [fast] p = Conv(x, w) },
                  else_branch = b() => (float[1,8,16,16] q) { [slow] q = Conv(x, v) }>(is)""",
        high=16000,
        w=(8, 8, 1, 1),
        v=(8, 8, 1, 1),
    )


def loop(count="five", start="yes", condition="on = Identity(go)", inputs="", **more):
    return make(
        f"(float[1,16] x{inputs}) => (float[1,16] y, int64 m, float[T,1,16] all)",
        f"""[turns] y, m, all = Loop<body = g(int64 i, bool go, float[1,16] h, int64 n)
              => (bool on, float[1,16] next, int64 more, float[1,16] row) {{
            more = Add(n, two) {condition} f = Cast<to = 1>(i) [mix] a = MatMul(h, w)
            next = Tanh(a) row = Add(next, f) }}>({count}, {start}, x, zero)""",
        **{"five": 5, "yes": True, "zero": 0, "two": 2, "w": (16, 16)} | more,
    )


def window(end="end = Add(at, four)", rows=20, **more):
    return make(
        "(float[4,16] x, int64[1] at) => (float[N,16] y)",
        f"{end} [cut] s = Slice(table, at, end, first) a = Add(s, x) [dense] y = MatMul(a, w)",
        **{"table": (rows, 16), "four": [4], "first": [0], "w": (16, 16)} | more,
    )


def test_the_finding_on_an_if_suggests_the_constant(save):
    findings = npufit.check(save(two_rates()), "rk3588").findings
    assert all("--constant sr=16000" in f.fix for f in findings if f.operator == "If")
    assert "If" in {finding.operator for finding in findings}
    counted = npufit.check(save(loop("steps", inputs=", int64 steps")), "rk3588").findings
    assert any("--constant steps=N" in (finding.fix or "") for finding in counted)


@pytest.mark.rknn
def test_the_compilers_refusal_suggests_it_too(save):
    findings = npufit.check(save(two_rates()), "rk3588", compiler=True).findings
    assert ["--constant sr=16000" in f.fix for f in findings if f.verdict == "refused"] == [True]


@pytest.mark.parametrize("target", TARGETS)
def test_a_constant_decides_the_if_and_leaves_the_inputs(cli, save, tmp_path, target):
    path, bundle = save(two_rates()), tmp_path / "b"
    built = cli("build", path, "--target", target, "--constant", "sr=8000", "-o", bundle, "--json")
    assert (built.json["verified"], built.json["findings"]) == (True, [])
    x = np.random.default_rng(3).standard_normal((1, 8, 16, 16), np.float32)
    wanted = run(path, {"x": x, "sr": np.array(8000)})["y"]
    for sample in ({"x": x}, {"x": x, "sr": np.array(8000)}):
        np.testing.assert_allclose(npufit.run(bundle, sample).outputs["y"], wanted, atol=0.02)
    with pytest.raises(npufit.NpufitError, match="'sr' is 16000 here, and --constant pins it"):
        npufit.run(bundle, {"x": x, "sr": np.array(16000)})


@pytest.mark.parametrize(
    ("option", "says"),
    [
        ("rate=1", "no input 'rate'"),
        ("sr=fast", "neither a value nor a file"),
        ("sr=[1,2]", "--constant sr"),
        ("sr=0.5", "--constant sr"),
    ],
)
def test_a_bad_constant(cli, save, option, says):
    outcome = cli("check", save(two_rates()), "--target", "rk3588", "--constant", option)
    assert (outcome.status, says in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("model", "turns"),
    [
        (loop(), 5),
        (loop(start='""'), 5),
        (loop('""', condition="on = Less(more, five)"), 3),
        (loop("many", condition="on = Less(i, two)", many=2**62), 3),
    ],
)
def test_a_loop_of_a_known_count_is_unrolled(fix, model, turns):
    path, result = fix(model)
    assert operators(result.output).count("Tanh") == turns
    assert_same(path, result.output)


def test_a_constant_gives_a_loop_its_count(fix):
    _, result = fix(loop("steps", inputs=", int64 steps"), constants={"steps": 7})
    assert (result.comparisons[0].agrees, operators(result.output).count("Tanh")) == (True, 7)


@pytest.mark.parametrize(
    "model",
    [
        loop(condition="s = ReduceMax<keepdims = 0>(h) on = Greater(s, half)", half=0.5),
        loop("steps", inputs=", int64 steps"),
        loop(five=5000),
        loop(five=0),
    ],
)
def test_any_other_loop_stays(fix, model):
    assert "Loop" in operators(fix(model, "cpu")[1].output)


def test_nested_loops_with_weights_of_their_own(fix):
    body = """y = Loop<body = g(int64 i, bool go, float[1,16] h) => (bool on, float[1,16] out) {
        on = Identity(go) n = Add(i, two) k = Constant<value = float {0.9}>()
        out = Loop<body = f(int64 j, bool more, float[1,16] a) => (bool still, float[1,16] c) {
            still = Identity(more) b = MatMul(a, w) t = Tanh(b) c = Mul(t, k) }>(n, yes, h)
    }>(two, yes, x)"""
    path, result = fix(
        make("(float[1,16] x) => (float[1,16] y)", body, two=2, yes=True, w=(16, 16))
    )
    assert operators(result.output).count("Tanh") == 2 + 3
    assert_same(path, result.output)


@pytest.mark.parametrize("seed", range(8))
def test_a_scan_is_unrolled_along_any_axis_in_any_direction(fix, seed):
    random = np.random.default_rng(seed)
    axis_in, axis_out = random.integers(-2, 2, 2)
    back_in, back_out = random.integers(0, 2, 2)
    body = f"""y, all = Scan<num_scan_inputs = 1, scan_input_axes = [{axis_in}],
        scan_input_directions = [{back_in}], scan_output_axes = [{axis_out}],
        scan_output_directions = [{back_out}],
        body = g(float[4] h, float[4] row) => (float[4] next, float[4] out) {{
            a = Add(h, row) next = Tanh(a) out = Mul(next, row) }}>(first, x)"""
    signature = "(float[4,4] x) => (float[4] y, float[4,4] all)"
    path, result = fix(make(signature, body, [11, 19][seed % 2], first=(4,)), "cpu")
    assert "Scan" not in operators(result.output)
    assert_same(path, result.output)


def appending():
    return make(
        "(float[3,1,16] x) => (float[3,1,16] y)",
        """rows = SplitToSequence<keepdims = 0>(x) n = SequenceLength(rows) none = SequenceEmpty()
           [turns] last, made = Loop<body = g(int64 i, bool go, float[1,16] h, seq(float) s)
               => (bool on, float[1,16] next, seq(float) longer) {
             on = Identity(go) r = SequenceAt(rows, i) a = Add(r, h) [mix] b = MatMul(a, w)
             next = Tanh(b) longer = SequenceInsert(s, next) }>(n, yes, start, none)
           y = ConcatFromSequence<axis = 0, new_axis = 1>(made)""",
        yes=True,
        start=(1, 16),
        w=(16, 16),
    )


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_that_appends_to_a_list_builds_in_one_part(save, tmp_path, target):
    result = npufit.build(save(appending()), target, tmp_path / "b")
    assert (result.verified, result.parts) == (True, ())
    assert not LISTS_AND_LOOPS & {finding.operator for finding in result.findings}


def test_placing_a_loop_places_its_turns(save, tmp_path):
    model = appending()
    model.graph.node.append(onnx.helper.make_node("Relu", ["y"], ["z"], "after"))
    model.graph.output[0].name = "z"
    result = npufit.build(save(model), "rk3588", tmp_path / "b", place="turns=cpu", compiler=False)
    assert [part.device for part in result.parts if "mix" in part.nodes] == ["cpu"]


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence<axis = 1>(x, two) y = SequenceAt(s, last)",
        "s = SplitToSequence<axis = -1>(x, sizes) t = SequenceErase(s) y = ConcatFromSequence<axis = 1>(t)",  # noqa: E501
        "r = Relu(x) s = SequenceConstruct(x, x) t = SequenceInsert(s, r, last) y = ConcatFromSequence<axis = 0>(t)",  # noqa: E501
    ],
)
def test_lists_of_known_tensors_go_away(fix, body):
    path, result = fix(
        make("(float[2,5] x) => (float[A,B] y)", body, two=2, last=-1, sizes=[1, 3, 1]), "cpu"
    )
    assert not any("Sequence" in operator for operator in operators(result.output))
    assert_same(path, result.output)


@pytest.mark.parametrize("seed", range(8))
def test_a_slice_at_an_offset_has_a_fixed_shape(fix, seed):
    random = np.random.default_rng(seed)
    length, step, times = map(int, random.integers(1, 4, 3))
    body = """near = Clip(at, zero, nine) a = Mul(near, times)
        b = Add(near, one) c = Mul(b, times) d = Add(c, rest)
        starts = Concat<axis = 0>(one, a) ends = Concat<axis = 0>(far, d)
        y = Slice(x, starts, ends, axes, steps)"""
    weights = {
        "one": [1],
        "far": [99],
        "zero": 0,
        "nine": 9,
        "times": [times],
        "rest": [length - times],
    }
    signature = "(float[3,2,31] x, int64[1] at) => (float[A,B,C] y)"
    model = make(signature, body, axes=[0, -1], steps=[1, step], **weights)
    x = random.standard_normal((3, 2, 31), np.float32)
    path, result = fix(model, inputs={"x": x, "at": np.array([2])})
    sizes = onnx.load(result.output).graph.output[0].type.tensor_type.shape.dim
    assert [size.dim_value for size in sizes] == [2, 2, -(-length // step)]
    for at in (0, 3, 9):
        assert_same(path, result.output, {"x": x, "at": np.array([at])})


@pytest.mark.rknn
def test_the_layers_behind_such_a_slice_are_on_the_npu(save, tmp_path):
    result = npufit.build(save(window()), "rk3588", tmp_path / "b")
    assert (result.verified, result.npu_share > 0.9) == (True, True)
    assert (result.domain["at"].min, result.domain["at"].max) == (0, 16)
    with pytest.raises(npufit.NpufitError, match="input 'at' holds 17"):
        npufit.run(result.bundle, {"x": np.ones((4, 16), np.float32), "at": np.array([17])})


def test_a_sample_past_the_end_keeps_the_slice(save, tmp_path):
    samples = [{"x": np.ones((4, 16), np.float32), "at": np.array([at])} for at in (0, -7)]
    result = npufit.build(save(window()), "rk3588", tmp_path / "b", inputs=samples, compiler=False)
    assert result.ok and "at" not in result.domain


def test_a_slice_stays_where_its_length_can_change(fix):
    x = np.ones((4, 16), np.float32)
    for model, target, at in [
        (window(), "cpu", 0),
        (window("end = Mul(at, four)", four=[5]), "rk3588", 1),
        (window(), "rk3588", 0),  # no runtime checks the offset of a plain file
    ]:
        _, result = fix(model, target, inputs={"x": x, "at": np.array([at])})
        assert "Slice" in operators(result.output) and result.comparisons[0].agrees


def test_a_range_from_an_offset_has_a_fixed_shape(fix):
    body = "end = Add(at, seven) y = Range(at, end, two)"
    path, result = fix(make("(int64 at) => (int64[N] y)", body, seven=7, two=2))
    assert "Range" not in operators(result.output)
    assert_same(path, result.output, {"at": np.array(-5)})


@pytest.mark.rknn
@pytest.mark.parametrize(("kind", "zero"), [("int64", 0), ("float", 0.0)])
def test_a_scalar_input_times_zero_builds(save, tmp_path, kind, zero):
    body = "z = Mul(s, zero) f = Cast<to = 1>(z) c = Conv(x, w) y = Add(c, f)"
    signature = f"(float[1,8,16,16] x, {kind} s) => (float[1,8,16,16] y)"
    model = make(signature, body, zero=zero, w=(8, 8, 1, 1))
    assert npufit.build(save(model), "rk3588", tmp_path / "b").verified
