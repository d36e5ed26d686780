import json
import shutil

import numpy as np
import pytest

import npufit
from npufit.backends.worker import Worker

from graphs import assert_same, last_state, make, of, operators, shuffled, small_net, unfold
from random_graphs import random_graph

pytestmark = pytest.mark.rknn
IMAGE = "(float[1,8,8,8] x) => (float[?,?,?,?] y)"


def test_the_miscompile_is_fixed_and_caught_without_its_fix(cli, save, tmp_path):
    build = ("build", save(shuffled()), "--target", "rk3588", "--json", "-o")
    fixed = cli(*build, tmp_path / "cured")
    assert fixed.status == 0
    assert (tmp_path / "cured" / "model.rknn").read_bytes().startswith(b"RKNN")

    caught = cli(*build, tmp_path / "caught", "--disable-rule", fixed.json["rewrites"][0]["code"])
    assert caught.status == 1
    assert [path.name for path in tmp_path.glob("*caught*")] == ["caught.report.html"]
    assert not list(tmp_path.glob(".npufit*"))
    assert caught.json["findings"][0]["nodes"] == ["swap", "grouped"]
    assert caught.json["comparisons"][-1]["outputs"][0]["error"] > 0.1


@pytest.mark.parametrize(
    ("seed", "rule"), [(5094, "fuse_transformer_FFN_reshape"), (5104, "fuse_rs_conv")]
)
def test_a_rewrite_that_the_compiler_repeats_forever_is_turned_off(
    save, tmp_path, monkeypatch, seed, rule
):
    monkeypatch.setenv("NPUFIT_TIMEOUT", "15")
    result = npufit.build(save(random_graph(seed)), "rk3588", tmp_path / "bundle")
    assert (result.ok, result.parts) == (True, ())
    assert any(f"disable_rules=['{rule}']" in notice for notice in result.notices)


def test_a_vendor_option_reaches_the_compiler_and_later_runs(cli, save, tmp_path):
    option = "disable_rules=['merge_conv_channel_inner_perm', 'fuse_conv_gather']"
    build = ("build", save(shuffled()), "--target", "rk3588", "-o", tmp_path / "b")
    assert cli(*build, "--disable-rule", "NF501", "--vendor-option", option).status == 0
    assert cli("verify", tmp_path / "b").status == 0
    misspelt = cli(*build, "--vendor-option", "optimisation_level=1")
    assert misspelt.status == 2
    assert "Did you mean 'optimization_level'" in misspelt.err
    normalising = cli(*build, "--vendor-option", "mean_values=[[1]]")
    assert normalising.status == 2
    assert "Use --input-format" in normalising.err


def test_cpu_layers_are_listed_under_the_users_names_and_fail_strict(save, tmp_path):
    model = make(IMAGE, "a = Relu(x) b = Atan(a) y = Sigmoid(b)")
    model.graph.node[1].name = "层 1/it's:Atan"
    path = save(model)
    result = npufit.build(path, "rk3588", tmp_path / "b")
    assert result.ok
    assert [(finding.verdict, finding.nodes, finding.source) for finding in result.findings] == [
        ("cpu", ("层 1/it's:Atan",), "compiler")
    ]
    assert (result.layers.npu, result.layers.cpu) == (2, 1)
    assert not npufit.build(path, "rk3588", tmp_path / "strict", strict=True).ok
    assert not (tmp_path / "strict").exists()


def test_a_refusal_names_its_node(save, tmp_path):
    model = make("(float[1,8] x) => (int64[2,?] y)", "a = Relu(x) [where] y = NonZero(a)")
    result = npufit.build(save(model), "rk3588", tmp_path / "b")
    assert (result.ok, result.bundle) == (False, None)
    assert [(f.verdict, f.nodes) for f in result.findings] == [("refused", ("where",))]


def test_an_error_line_is_a_refusal_though_the_build_succeeds(save):
    model = make(IMAGE, "y = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x)")
    result = npufit.check(save(model), "rk3588", compiler=True)
    assert result.comparisons[0].agrees
    assert any(f.code == "NF203" and "dilations" in f.message for f in result.findings)


def test_a_crash_is_a_finding_and_the_next_build_works(save):
    crashing = make("(uint8[1,3,8,8] x) => (float[1,3,8,8] y)", "a = Add(x, x) y = Cast<to = 1>(a)")
    findings = npufit.check(save(crashing), "rk3588", compiler=True).findings
    assert any(f.code == "NF204" and "crashed with SIG" in f.message for f in findings)
    assert npufit.check(save(small_net()), "rk3588", compiler=True).ok


def test_a_hang_is_a_finding(save, monkeypatch):
    call = Worker.call

    def impatient(job, method, **arguments):
        job._timeout = 0.001 if method == "build" else 60
        call(job, method, **arguments)

    monkeypatch.setattr(Worker, "call", impatient)
    (finding,) = npufit.check(save(small_net()), "rk3588", compiler=True).findings
    assert finding.verdict == "refused"
    assert "gave no answer" in finding.message


def test_check_compiles_the_file_as_given(save):
    result = npufit.check(save(make(IMAGE, "y = Gelu(x)", opset=20)), "rk3588", compiler=True)
    assert [finding.code for finding in result.findings] == ["NF001", "NF202"]


def test_a_compile_is_cached_by_content(save, tmp_path, monkeypatch):
    first = npufit.build(save(small_net()), "rk3588", tmp_path / "a")
    monkeypatch.setattr(Worker, "__init__", None)
    again = npufit.build(save(small_net()), "rk3588", tmp_path / "b")
    assert (again.comparisons, again.layers) == (first.comparisons, first.layers)
    with pytest.raises(TypeError, match="NoneType"):  # other samples are other content
        npufit.build(save(small_net()), "rk3588", tmp_path / "c", inputs=np.ones((1, 3, 8, 8)))


@pytest.mark.parametrize(("width", "compiles"), [(64, 2), (2100, 1)])
def test_only_a_small_model_is_compiled_again_for_the_plot(
    save, tmp_path, monkeypatch, width, compiles
):
    call, copies = Worker.call, []

    def watched(job, method, **arguments):
        call(job, method, **arguments)
        if method == "build":
            copies.append([*job.folder.glob("*.onnx")])

    monkeypatch.setattr(Worker, "call", watched)
    model = of("a = Conv(x, w) y = Relu(a)", (1, width, 2, 2), w=(width, width, 1, 1))
    result = npufit.build(save(model), "rk3588", tmp_path / "b")
    assert result.verified
    assert copies == [[]] * compiles
    assert "npufit diff MODEL" in result.report.read_text()


def test_on_a_pc_it_says_simulator_and_needs_the_sim_folder(save, tmp_path):
    bundle = npufit.build(save(small_net()), "rk3588", tmp_path / "b").bundle
    assert json.loads((bundle / "manifest.json").read_text())["toolkit"]
    with pytest.warns(UserWarning, match="simulator.*not executed"), npufit.load(bundle) as model:
        assert model.engine == "simulator"
    shutil.rmtree(bundle / "sim")
    with pytest.raises(npufit.NpufitError, match="is missing"):
        npufit.load(bundle)


@pytest.mark.parametrize("target", ["rk3588", "rv1106"])
def test_int8_is_calibrated_on_the_inputs_and_runs_from_anywhere(cli, save, tmp_path, target):
    samples = np.random.default_rng(0).uniform(-50, 50, (4, 3, 8, 8)).astype(np.float32)
    np.save(tmp_path / "samples.npy", samples)
    build = ("build", save(small_net()), "--target", target, "--precision", "int8", "--json")
    assert "with --inputs" in cli(*build, "-o", tmp_path / "b").json["error"]
    built = cli(*build, "-o", tmp_path / "b", "--inputs", tmp_path / "samples.npy")
    assert built.status == 0
    assert 0.001 < built.json["comparisons"][-1]["outputs"][0]["error"] < 0.03  # 8 bits, not 16
    moved = (tmp_path / "b").rename(tmp_path / "模型 one")
    assert cli("verify", moved).status == 0


def test_a_build_goes_around_a_rule_in_which_the_compiler_crashes(save, tmp_path):
    body = "g = Gemm(x, w, b) r = Reshape(g, s) p = Gather<axis = 2>(r, order) y = Relu(p)"
    order = np.random.default_rng(0).permutation(48)
    path = save(of(body, (8, 16), w=(16, 48), b=(48,), s=[1, 8, 48], order=order))
    assert npufit.check(path, "rk3588", compiler=True).layers is None
    result = npufit.build(path, "rk3588", tmp_path / "bundle", disable_rules=["NF509"])
    assert any("disable_rules" in notice for notice in result.notices)
    assert npufit.verify(result.bundle).ok


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("a = Flatten(x) y = Gemm(a, w)", (32, 16)),
        ("y = MatMul(w, x)", (16, 32)),
        ("a = DFT(x) y = Mul(a, w)", (1, 32, 2)),
        ("a = Div(x, k) y = Conv(a, w)", (16, 32, 1)),
        ("a = Relu(x) b = Unsqueeze(a, last) y = Conv(b, w)", (16, 32, 1, 1)),
    ],
)
def test_a_product_of_a_column_builds(save, tmp_path, monkeypatch, body, shape):
    monkeypatch.setenv("NPUFIT_TIMEOUT", "60")
    path = save(of(body, (1, 32, 1), w=shape, k=2.0, last=[3]))
    result = npufit.build(path, "rk3588", tmp_path / "bundle")
    assert result.ok
    assert "NF528" in [rewrite.code for rewrite in result.rewrites]


def phase():
    body = """re = MatMul(x, cosines) im = MatMul(x, sines) a = Mul(re, re) b = Mul(im, im)
        power = Add(a, b) floored = Add(power, small) size = Sqrt(floored) y = Div(re, size)"""
    return of(body, (1, 8, 32), cosines=(32, 17), sines=(32, 17), small=1e-1)


@pytest.mark.parametrize(
    "model", [phase(), of("m = MatMul(x, z) y = Add(m, m)", (8, 16), (16, 8))], ids=["Mul", "Add"]
)
def test_a_product_with_itself_builds(save, tmp_path, monkeypatch, model):
    monkeypatch.setenv("NPUFIT_TIMEOUT", "60")
    result = npufit.build(save(model), "rk3588", tmp_path / "bundle")
    assert (result.ok, result.parts) == (True, ())
    assert [rewrite.code for rewrite in result.rewrites] == ["NF568"]
    assert not any("disable_rules" in notice for notice in result.notices)


def test_a_rewrite_after_which_the_compiler_is_silent_is_turned_off(save, tmp_path, monkeypatch):
    monkeypatch.setenv("NPUFIT_TIMEOUT", "8")
    result = npufit.build(save(phase()), "rk3588", tmp_path / "bundle", disable_rules=["NF568"])
    assert (result.ok, result.parts) == (True, ())
    assert any("disable_rules=['fuse_exmatmul_mul']" in notice for notice in result.notices)


@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_recurrent_layer_builds_with_its_last_state_alone(save, tmp_path, operator, gates):
    assert npufit.build(save(last_state(operator, gates)), "rk3588", tmp_path / "bundle").ok


def test_an_empty_piece_of_a_concat_does_not_reach_the_compiler(save, tmp_path):
    body = "a, rest = Split<axis = 3>(x, s) b = Tanh(a) c = Concat<axis = 3>(b, rest) y = Relu(c)"
    result = npufit.build(save(of(body, s=[8, 0])), "rk3588", tmp_path / "bundle")
    assert (result.ok, result.findings) == (True, ())


def test_a_large_window_reaches_the_npu_in_tiles(fix):
    path, result = fix(
        unfold((1, 1, 32, 32), (17, 17), (4, 4), image=True), "rk3568", compiler=True
    )
    assert [rewrite.code for rewrite in result.rewrites] == ["NF552"]
    assert (result.layers.cpu, operators(result.output).count("Conv")) == (0, 6)
    assert_same(path, result.output, tolerance=0)


@pytest.mark.rknn
def test_a_lookup_is_not_charged_for_its_whole_table(save, tmp_path):
    body = "g = Gather(table, ids) y = MatMul(g, w)"
    model = make("(int64[1,8] ids) => (float[1,8,32] y)", body, table=(30000, 32), w=(32, 32))
    samples = [{"ids": np.arange(8)[None] * step} for step in (1, 500, 4000)]
    options = {"precision": "int8", "inputs": samples}
    estimate = npufit.build(save(model), "rk3588", tmp_path / "b", **options).estimate
    assert 0 < estimate.cpu_seconds < 1e-3
