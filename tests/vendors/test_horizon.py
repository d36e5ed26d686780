import json

import numpy as np
import pytest

import npufit
from npufit.graph.io import load_model, save_model
from npufit.vendors.horizon.bpu import Bpu
from npufit.vendors.horizon.prepare import slice_in_place_of_gather

from graphs import assert_same, make, normal_inputs, of, operators, run, small_net

pytestmark = [pytest.mark.horizon, pytest.mark.filterwarnings("ignore:this ran")]


@pytest.fixture
def build(save, tmp_path):
    def build(model, target="j5", **options):
        path = save(model)
        options.setdefault("inputs", [normal_inputs(path, seed) for seed in range(4)])
        return path, npufit.build(path, target, tmp_path / "bundle", **options)

    return build


@pytest.mark.parametrize(
    ("target", "march"), [("j5", "bayes"), ("x5", "bayes-e"), ("x3", "bernoulli2")]
)
def test_a_bundle_gives_the_originals_answers(build, target, march):
    model = of("a = Conv(x, w) r = Relu(a) y = Conv(r, w)", w=(16, 16, 1, 1))
    path, result = build(model, target)
    assert (result.ok, result.layers.cpu) == (True, 0)
    assert result.layers.estimated_npu_seconds > 0
    (part,) = json.loads((result.bundle / "manifest.json").read_text())["parts"]
    assert (part["file"], part["engine"]) == ("model.bin", "horizon")
    assert f'march: "{march}"' in (result.bundle / "hb_mapper.yaml").read_text()

    feeds = normal_inputs(path, 0)
    ran, wanted = npufit.run(result.bundle, feeds), run(path, feeds)["y"]
    np.testing.assert_allclose(ran.outputs["y"], wanted, atol=0.05 * np.abs(wanted).max())
    assert "the .bin file itself was not executed" in ran.notices[0]
    assert npufit.verify(result.bundle).ok


def test_a_cpu_layer_goes_by_the_users_name(build):
    body = "a = Conv(x, w) r = Mod<fmod = 1>(a, k) y = Add(a, r)"
    model = of(body, w=(16, 16, 1, 1), k=100.0)
    model.graph.node[1].name = name = "/a very long/名字: that hb_mapper would cut short/" * 2
    _, result = build(model)
    assert result.ok
    assert [(finding.verdict, finding.nodes) for finding in result.findings] == [("cpu", (name,))]


def test_a_setting_moves_softmax_to_the_bpu(build):
    model = of("a = Conv(x, w) [soft] y = Softmax(a)", w=np.eye(16, dtype="f")[..., None, None])
    _, result = build(model)
    assert [(rewrite.code, rewrite.nodes) for rewrite in result.rewrites] == [("NF700", ("soft",))]
    assert (result.ok, result.layers.cpu) == (True, 0)


def test_check_predicts_the_opset_and_the_compiler_confirms_it(save):
    result = npufit.check(save(small_net()), "j5", compiler=True)
    assert [(finding.verdict, finding.source) for finding in result.findings] == [
        ("refused", "profile"),
        ("refused", "compiler"),
    ]


def test_several_inputs_with_token_ids(build):
    model = make(
        "(float[2] unused, int64[1,4,8] ids, float[1,4,8,8] x) => (float[1,4,8,8] y)",
        "e = Gather(table, ids) s = Add(e, x) y = Conv(s, w)",
        table=(300, 8),
        w=(4, 4, 1, 1),
    )
    random = np.random.default_rng(0)
    feeds = {"unused": np.ones(2, "f"), "ids": random.integers(0, 300, (1, 4, 8))}
    feeds["x"] = random.standard_normal((1, 4, 8, 8), "f")
    path, result = build(model, inputs=feeds)
    wanted = run(path, feeds)["y"]
    got = npufit.run(result.bundle, feeds).outputs["y"]
    np.testing.assert_allclose(got, wanted, atol=0.05 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": None}, "with --inputs"),
        ({"vendor_options": {"optimise_level": "O2"}}, "Did you mean 'optimize_level'"),
        ({"vendor_options": {"compile_mode": "quick"}}, "Correct --vendor-option"),
    ],
)
def test_mistakes(build, options, message):
    with pytest.raises(npufit.NpufitError, match=message):
        build(small_net(), **options)


def test_the_shipped_binary_is_compiled_at_o3(save, tmp_path):
    """This model is large enough for the search to use O1."""
    model = of("y = Conv<pads = [1,1,1,1]>(x, w)", (1, 32, 32, 32), w=(32, 32, 3, 3))
    inputs = {"x": np.random.default_rng(0).standard_normal((4, 1, 32, 32, 32))}
    result = npufit.build(save(model), "x5", tmp_path / "b", inputs=inputs)
    assert result.verified
    assert 'optimize_level: "O3"' in (result.bundle / "hb_mapper.yaml").read_text()


def test_the_search_goes_on_from_a_binary_that_does_not_run(save, tmp_path, monkeypatch):
    """No small model is known to make hbdk-sim abort, so the code from O3 is damaged for it."""
    opened = Bpu.__init__

    def damage(self, mapper, contents):
        opened(self, mapper, contents)
        if any("--O3" in options for options in self._options.values()):
            (mapper.folder / "model.hbm").write_bytes(bytes(4096))

    monkeypatch.setattr(Bpu, "__init__", damage)
    model = of("y = Conv<pads = [1,1,1,1]>(x, w)", (1, 32, 32, 32), w=(32, 32, 3, 3))
    inputs = {"x": np.random.default_rng(1).standard_normal((4, 1, 32, 32, 32))}
    result = npufit.build(save(model), "x5", tmp_path / "b", inputs=inputs)
    assert (result.verified, result.comparisons[-1].ran) == (True, "binary")
    assert 'optimize_level: "O1"' in (result.bundle / "hb_mapper.yaml").read_text()


@pytest.mark.parametrize(
    ("rows", "left"),
    [
        (-1, ["Slice", "Reshape"]),
        ([2, 3, 4], ["Slice", "Reshape"]),
        ([[0, 1, 2, 3], [4, 5, 6, 7]], ["Reshape"]),
        ([2, 4], ["Gather"]),
        ([-1, 0], ["Gather"]),
    ],
)
def test_a_gather_of_a_run_of_rows_is_sliced(save, tmp_path, rows, left):
    path = save(of("y = Gather<axis = 2>(x, rows)", (1, 4, 8, 2), rows=np.array(rows)))
    slice_in_place_of_gather(model := load_model(path).model)
    save_model(model, changed := tmp_path / "changed.onnx")
    assert operators(changed) == left
    assert_same(path, changed)
