"""With the real onnxruntime-qnn, whose simulator executes the shipped context binary."""

import numpy as np
import pytest

import npufit

from graphs import any_width, cell, make, of, run, small_net, uniform_inputs
from regions import guarded_by_input

pytestmark = [pytest.mark.qualcomm, pytest.mark.filterwarnings("ignore:this ran")]
PICTURES = {"x": np.random.default_rng(0).uniform(0, 1, (12, 1, 3, 8, 8))}
SHAPE = (1, 16, 8, 8)


@pytest.mark.parametrize(
    ("target", "precision"),
    [("sm8450", "fp16"), ("sm8550", "int8"), ("sm8750", "fp16"), ("sa8255", "int8")],
)
def test_each_chip_executes_its_binary(save, tmp_path, target, precision):
    built = npufit.build(
        save(small_net()), target, tmp_path / "b", precision=precision, inputs=PICTURES
    )
    assert built.ok, built.findings
    assert built.comparisons[-1].ran == "binary"
    assert built.layers.cpu == 0


def test_a_cpu_layer_has_the_compilers_reason_and_a_fix(save, tmp_path):
    path = save(of("c = Conv(x, w) [soft] y = Softsign(c)", SHAPE, w=(16, 16, 1, 1)))
    (unaware := tmp_path / "unaware.toml").write_text(
        'format = 1\ninherits = "sm8650"\n[operators]\nSoftsign = "npu"'
    )
    (finding,) = npufit.check(path, unaware, compiler=True).findings
    assert (finding.verdict, finding.nodes, finding.source) == ("cpu", ("soft",), "compiler")
    assert 'as "' in finding.message
    assert npufit.build(path, "sm8650", tmp_path / "b").layers.cpu == 0


def test_sensitive_layers_get_16_bits(save, tmp_path):
    """One large channel leaves the others no steps in 8 bits."""
    gains = np.float32([300, *[1] * 15]).reshape(16, 1, 1)
    body = "c = Conv(x, w) [large] a = Mul(c, g) t = Abs(a) b = Mul(t, h) y = Conv(b, w)"
    path = save(of(body, SHAPE, w=(16, 16, 1, 1), g=gains, h=1 / gains))
    inputs = {"x": np.random.default_rng(0).uniform(-1, 1, (40, *SHAPE))}
    built = npufit.build(path, "sm8650", tmp_path / "b", precision="int8", inputs=inputs)
    assert built.ok, built.findings
    assert {kept.precision for kept in built.int8.kept} == {"int16"}
    assert built.layers.cpu == 0


def test_state_and_several_shapes(save, tmp_path):
    steps = {"x": np.random.default_rng(0).standard_normal((8, 1, 16), np.float32)}
    built = npufit.build(save(cell()), "sm8650", tmp_path / "a", state={"h": "h_out"}, inputs=steps)
    assert npufit.verify(built.bundle).ok

    path, shapes = save(any_width()), {"x": [(1, 3, 8, 8), (1, 3, 8, 16)]}
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 3, 8, 16), np.float32)}
    with npufit.load(npufit.build(path, "sm8650", tmp_path / "b", shapes=shapes).bundle) as model:
        np.testing.assert_allclose(model.run(feeds)["y"], run(path, feeds)["y"], atol=0.02)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"vtcm": 8}, "vtcm_mb"),
        ({"vtcm_mb": "four"}, "vtcm_mb"),
        ({"enable_htp_weight_sharing": 1}, "cannot set"),
        ({"htp_performance_mode": "brust"}, "burst"),
    ],
)
def test_an_option_that_the_provider_would_ignore(save, tmp_path, options, says):
    with pytest.raises(npufit.NpufitError, match=says):
        npufit.build(save(small_net()), "sm8650", tmp_path / "b", vendor_options=options)


def between_convs(body):
    return of(
        f"c = Conv(x, w) {body} y = Conv(a, w)", SHAPE, w=(16, 16, 1, 1), r=2**0.5, o=1.0, h=0.5
    )


GELU = "d = Div(c, r) e = Erf(d) p = Add(e, o) m = Mul(c, p) a = Mul(m, h)"


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_its_own_gelu_is_good_enough(save, tmp_path, precision):
    inputs = {"x": np.random.default_rng(0).standard_normal((20, *SHAPE))}
    path = save(between_convs(GELU))
    built = npufit.build(path, "sm8650", tmp_path / "b", precision=precision, inputs=inputs)
    assert (built.ok, built.rewrites, built.layers.cpu) == (True, (), 0)


def test_its_own_softplus_is_not(save, tmp_path):
    path = save(between_convs("a = Softplus(c)"))
    assert not npufit.check(path, "sm8650", compiler=True).ok
    built = npufit.build(path, "sm8650", tmp_path / "b")
    assert (built.ok, [rewrite.code for rewrite in built.rewrites]) == (True, ["NF521"])


def test_a_refusal_that_no_profile_knows_gets_an_equal_form(save, tmp_path):
    body = """c = Conv<group = 16, pads = [1,1,1,1]>(x, w) r = Reshape(c, rows)
              n = InstanceNormalization(r, s, b) i = Reshape(n, image) y = Mul(i, k)"""
    weights = {"w": (16, 1, 3, 3), "s": np.ones(4, "f"), "b": np.zeros(4, "f"), "k": (16, 1, 1)}
    path = save(of(body, (1, 16, 32, 32), rows=[1, 4, -1], image=[1, 16, 32, 32], **weights))
    assert npufit.check(path, "sm8650").findings == ()
    built = npufit.build(path, "sm8650", tmp_path / "b")
    assert [(rewrite.code, rewrite.cures) for rewrite in built.rewrites] == [("NF587", "refused")]
    assert (built.ok, built.parts, built.layers.cpu) == (True, (), 0)


def test_a_model_with_no_layer_on_the_npu_says_so(save, tmp_path, cli):
    done = cli("build", save(of("y = Det(x)")), "--target", "sm8650", "-o", tmp_path / "b")
    assert "but all of it runs on the CPU" in done.out


def test_a_guard_for_masked_rows_is_predicted_and_fixed(save, tmp_path):
    """The HTP's Softmax gives no NaN, so the guard would let a masked row through."""
    model = guarded_by_input()
    samples = [uniform_inputs(model, -1.0, 1.6, seed) for seed in range(3)]
    assert "NF179" in [finding.code for finding in npufit.check(save(model), "sm8650").findings]
    built = npufit.build(save(model), "sm8650", tmp_path / "b", inputs=samples)
    assert built.ok, built.findings
    assert "NF579" in [rewrite.code for rewrite in built.rewrites]


def test_an_exported_mask_is_reshaped_and_stays_a_choice(save, tmp_path):
    """On the HTP, 1 - 1 is about 1e-7, which a product with the mask's huge value would show."""
    model = make(
        "(float[1,2,16,16] x, int64[1,16] attention_mask) => (float[1,2,16,16] y)",
        "b = Cast<to = 9>(attention_mask) g = GatherND(b, k) m = Where(g, zero, low) y = Add(x, m)",
        k=np.argwhere(np.ones((1, 16))).reshape(1, 1, 1, 16, 2),
        zero=np.float32(0),
        low=np.finfo(np.float32).min,
    )
    x = np.random.default_rng(0).uniform(-1, 1, (1, 2, 16, 16)).astype(np.float32)
    inputs = {"x": x, "attention_mask": np.ones((1, 16), np.int64)}
    built = npufit.build(save(model), "sm8650", tmp_path / "b", inputs=inputs)
    assert built.layers.cpu == 0
    with npufit.load(built.bundle) as loaded:
        np.testing.assert_allclose(loaded.run(inputs)["y"], x, atol=2e-3)


def test_the_square_of_a_negative_zero_is_predicted_and_fixed(save, tmp_path):
    """The HTP's Pow gives -4 for it."""
    path = save(of("y = Pow(x, two)", SHAPE, two=2.0))
    x = np.random.default_rng(0).uniform(-1, 1, SHAPE).astype(np.float32)
    x[0, 0, 0, 0] = -0.0
    assert [finding.code for finding in npufit.check(path, "sm8650").findings] == ["NF180"]
    assert npufit.check(path, "sm8650", precision="int8").findings == ()
    assert not npufit.check(path, "sm8650", compiler=True, inputs={"x": x}).comparisons[-1].agrees
    with npufit.load(npufit.build(path, "sm8650", tmp_path / "b").bundle) as loaded:
        np.testing.assert_allclose(loaded.run({"x": x})["y"], x * x, atol=2e-3)


def test_a_tanh_after_a_product_keeps_its_precision(save, tmp_path):
    """Merged into the Gemm, as in BERT's pooler, it is off by 0.005."""
    path = save(of("g = Gemm(x, w) y = Tanh(g)", (4, 64), w=(64, 64)))
    feeds = {"x": np.random.default_rng(0).uniform(-0.05, 0.05, (4, 64)).astype(np.float32)}
    built = npufit.build(path, "sm8650", tmp_path / "b", inputs=feeds)
    assert [rewrite.code for rewrite in built.rewrites] == ["NF592"]
    with npufit.load(built.bundle) as loaded:
        np.testing.assert_allclose(loaded.run(feeds)["y"], run(path, feeds)["y"], atol=1e-3)


@pytest.mark.parametrize(
    "body",
    [
        "c = Conv(x, w) s = Sigmoid(c) y = Mul(c, s)",
        "c = Conv(x, w) m = ReduceMean(c, last) d = Sub(c, m) y = Pow(d, two)",
    ],
)
def test_a_silu_and_a_variance_are_left_alone(save, body):
    path = save(of(body, SHAPE, opset=18, w=(16, 16, 1, 1), last=[-1], two=2.0))
    assert npufit.check(path, "sm8650").findings == ()
