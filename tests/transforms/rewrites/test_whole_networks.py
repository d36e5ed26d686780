"""What a build does beyond single rules: edges, layers that fp16 spoils, and the estimate."""

import re

import numpy as np
import pytest

import npufit

from graphs import make, of, run, uniform_inputs
from regions import cosine_attention, embedding, positions


def classifier():
    body = "c = Conv(x, k) p = GlobalAveragePool(c) f = Flatten(p) y = Gemm(f, w, b)"
    return of(body, k=(32, 16, 3, 3), w=(32, 2), b=(2,))


@pytest.fixture
def build(save, tmp_path):
    def build(model, target="rk3588", within=(-2.0, 2.0), **options):
        options.setdefault("inputs", [uniform_inputs(model, *within, seed) for seed in range(4)])
        path = save(model)
        return path, npufit.build(path, target, tmp_path / "bundle", **options)

    return build


@pytest.mark.rknn
@pytest.mark.parametrize(
    ("model", "within"),
    [(classifier(), (-2, 2)), (embedding(100), (0, 100)), (positions(16), (1, 4))],
)
def test_the_runtime_adapts_the_edges(build, model, within):
    path, result = build(model, within=within)
    assert (result.verified, result.layers.cpu) == (True, 0)
    feeds = uniform_inputs(model, *within)
    with npufit.load(result.bundle) as loaded:
        got, wanted = loaded.run(feeds)["y"], run(path, feeds)["y"]
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, atol=0.01 * np.abs(wanted).max())


@pytest.mark.rknn
def test_the_edges_can_be_left_as_they_are(build):
    _, result = build(classifier(), disable_rules=["NF703"])
    assert (result.verified, result.layers.cpu > 0) == (True, True)


@pytest.mark.parametrize("model", [classifier(), embedding(100), positions(16)])
def test_check_names_the_fixes_of_a_build(save, model):
    findings = npufit.check(save(model), "rk3588").findings
    assert findings
    assert all(finding.fix.startswith("`npufit ") for finding in findings)


def test_check_names_no_fix_where_there_is_none(save):
    model = of("a = Max(x, k) y = Floor(a)", k=0.5)
    fixes = {f.operator: f.fix for f in npufit.check(save(model), "rk3588").findings}
    assert fixes["Floor"] is None


@pytest.mark.rknn
def test_layers_that_fp16_spoils_go_to_the_cpu(build):
    """fp16 cannot hold a small signal on a large offset."""
    model = make(
        "(float[1,16,16,16] x) => (float[1,16,16,16] y)",
        """[first] a = Conv<pads = [1,1,1,1]>(x, w) [up] b = Add(a, offset) [keep] c = Abs(b)
           [down] d = Sub(c, offset) [last] y = Conv<pads = [1,1,1,1]>(d, w)""",
        w=(16, 16, 3, 3),
        offset=30000.0,
    )
    assert build(model, repair=False)[1].bundle is None
    _, result = build(model)
    on_cpu = {name for part in result.parts if part.device == "cpu" for name in part.nodes}
    assert result.verified
    assert {"up", "keep", "down"} <= on_cpu
    assert not {"first", "last"} <= on_cpu
    assert result.estimate.crossing_seconds > 0


@pytest.mark.parametrize(
    "target",
    [pytest.param("rk3588", marks=pytest.mark.rknn), pytest.param("j5", marks=pytest.mark.horizon)],
)
def test_the_estimate_names_the_heavy_layer(build, target):
    body = "[light] a = Conv(x, k) r = Relu(a) [heavy] y = Conv<pads = [2,2,2,2]>(r, w)"
    _, result = build(of(body, (1, 16, 32, 32), k=(64, 16, 1, 1), w=(128, 64, 5, 5)), target)
    estimate = result.estimate
    assert "heavy" in estimate.layers[0].nodes
    assert estimate.layers[0].source == "compiler"
    assert estimate.seconds == pytest.approx(sum(layer.seconds for layer in estimate.layers))
    assert (estimate.cpu_seconds, estimate.npu_seconds) == (0, pytest.approx(estimate.seconds))


@pytest.mark.rknn
def test_the_terminal_shows_where_the_time_goes(cli, save, tmp_path):
    outcome = cli("build", save(classifier()), "--target", "rk3588", "-o", tmp_path / "b")
    assert re.search(r"time +about [\d.]+ ms .* by an estimate\n +\d+% .* npu ", outcome.out)


@pytest.mark.rknn
def test_a_cpu_layer_between_products_leaves_their_work_on_the_npu(build):
    _, result = build(cosine_attention(49, 3, 32, batch=4), "rk3568")
    assert result.layers.cpu > 0
    assert result.npu_share > 0.9


@pytest.mark.rknn
def test_a_wide_head_does_not_follow_a_cpu_layer_at_its_end(build):
    body = """[first] a = Floor(x) b = MatMul(a, v) c = Relu(b) d = MatMul(c, t) r = Tanh(d)
        [head] y = MatMul(r, w)"""
    small = np.random.default_rng(0).normal(0, 0.003, (8192, 64)).astype(np.float32)
    model = of(body, (1, 1, 64), v=(64, 8192), t=small, w=(64, 50257))
    _, result = build(model, place={"first": "cpu"})
    assert result.verified
    assert [part.device for part in result.parts if "head" in part.nodes] == ["npu"]


@pytest.mark.parametrize("compiler", [False, pytest.param(True, marks=pytest.mark.rknn)])
@pytest.mark.parametrize(("step", "verdicts"), [(1, []), (-1, ["refused"])])
def test_a_gather_that_only_reshapes_is_not_refused(save, compiler, step, verdicts):
    places = np.argwhere(np.ones((1, 32)))[::step].reshape(1, 1, 1, 32, 2)
    model = of("a = Relu(x) g = GatherND(a, i) y = Sigmoid(g)", (1, 32), i=places)
    result = npufit.check(save(model), "rk3588", compiler=compiler)
    assert [finding.verdict for finding in result.findings] == verdicts


def expanded_norm(use):
    body = f"a = Tanh(x) n = ReduceL2(a, last) e = Expand(n, s) y = {use}"
    return of(body, (1, 24, 32), last=[2], s=[1, 24, 32])


@pytest.mark.parametrize("compiler", [False, pytest.param(True, marks=pytest.mark.rknn)])
@pytest.mark.parametrize("target", ["rk3588", "rk3568"])
def test_an_expand_before_a_division_is_not_refused(save, compiler, target):
    result = npufit.check(save(expanded_norm("Div(a, e)")), target, compiler=compiler)
    assert "Expand" not in [finding.operator for finding in result.findings]


@pytest.mark.parametrize("use", ["Sigmoid(e)", "Div(n, e)"])
def test_an_expand_that_broadcasting_cannot_replace_keeps_its_limits(save, use):
    findings = npufit.check(save(expanded_norm(use)), "rk3588").findings
    assert "Expand" in [finding.operator for finding in findings]
