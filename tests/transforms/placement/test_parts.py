import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import npufit
from npufit.runtime import onnxruntime_executor

from graphs import make, normal_inputs, of, run, small_net

pytestmark = pytest.mark.filterwarnings("ignore:this (ran|bundle)")
SIGNATURE = "(float[1,16,24,24] x) => (float[1,16,24,24] y)"
WEIGHTS = {"w": (16, 16, 3, 3), "m": (24, 24), "one": 1.0}


def conv(name, x):
    return f"[{name}] {name}_out = Conv<pads = [1,1,1,1]>({x}, w)"


def counted(name, x):
    """Divides by a number that takes a NonZero to find."""
    return f"""[{name}] {name}_p = NonZero({x}) {name}_m = ReduceMax<keepdims = 0>({name}_p)
        {name}_f = Cast<to = 1>({name}_m) {name}_out = Div({x}, {name}_f)"""


def between_convs(middle):
    return make(
        SIGNATURE,
        f"{conv('first', 'x')} {middle} [last] y = Conv<pads = [1,1,1,1]>(mid_out, w)",
        **WEIGHTS,
    )


PRODUCT = between_convs("[product] p = MatMul(first_out, m) [squash] mid_out = Tanh(p)")


def devices(result):
    return [part.device for part in result.parts]


def device_of(result, name):
    return next(part.device for part in result.parts if name in part.nodes)


def assert_agrees(path, bundle, tolerance=2e-2):
    feeds = normal_inputs(path)
    wanted = run(path, feeds)["y"]
    got = npufit.run(bundle, feeds).outputs["y"]
    np.testing.assert_allclose(got, wanted, atol=tolerance * np.abs(wanted).max())


@pytest.mark.rknn
def test_a_nonzero_between_convs(save, tmp_path):
    path = save(between_convs(counted("mid", "first_out")))
    result = npufit.build(path, "rk3588", tmp_path / "bundle")
    parts = json.loads((result.bundle / "manifest.json").read_text())["parts"]
    assert [part["file"] for part in parts] == ["part0.rknn", "part1.onnx", "part2.rknn"]
    assert all(None not in spec["shape"] for part in parts for spec in part["outputs"])
    assert result.findings[0].nodes == ("mid",)
    assert_agrees(path, result.bundle)
    dump = npufit.run(result.bundle, normal_inputs(path), dump=tmp_path / "dump").dump
    assert npufit.diff(path, dump).ok
    assert not npufit.build(path, "rk3588", tmp_path / "strict", strict=True).ok


@pytest.mark.parametrize(
    "target",
    [pytest.param("rk3588", marks=pytest.mark.rknn), pytest.param("j5", marks=pytest.mark.horizon)],
)
def test_parts_in_int8(save, tmp_path, target):
    path = save(between_convs(counted("mid", "first_out")))
    samples = {"x": np.random.default_rng(0).standard_normal((20, 16, 24, 24))}
    result = npufit.build(path, target, tmp_path / "bundle", inputs=samples, precision="int8")
    assert devices(result) == ["npu", "cpu", "npu"]
    assert_agrees(path, result.bundle, 0.2)


@pytest.mark.rknn
def test_a_refusal_that_no_profile_knows(save, tmp_path):
    (profile := tmp_path / "unaware.toml").write_text(
        'format = 1\ninherits = "rk3588"\n[operators]\nMaxPool = "npu"'
    )
    pool = """[mid] mid_out = MaxPool<kernel_shape = [3,3], dilations = [2,2], pads = [2,2,2,2]>
        (first_out)"""
    path = save(between_convs(pool))
    fixed = npufit.build(path, profile, tmp_path / "cured")
    assert (fixed.verified, fixed.parts, fixed.layers.cpu) == (True, (), 0)
    rules = [rewrite.code for rewrite in fixed.rewrites]
    result = npufit.build(path, profile, tmp_path / "bundle", disable_rules=rules)
    assert [part.nodes for part in result.parts] == [("first",), ("mid",), ("last",)]


@pytest.mark.rknn
@pytest.mark.parametrize(
    "place", [["*=cpu", "MatMul=npu"], lambda node: "npu" if node.op_type == "MatMul" else "cpu"]
)
def test_only_matmul_on_the_npu(save, tmp_path, place):
    result = npufit.build(path := save(PRODUCT), "rk3588", tmp_path / "bundle", place=place)
    assert [(part.engine, part.nodes) for part in result.parts][1] == ("rknn", ("product",))
    assert devices(result) == ["cpu", "npu", "cpu"]
    assert_agrees(path, result.bundle)


@pytest.fixture
def plan(save, tmp_path):
    """Placement by the profile alone."""

    def plan(model, ok=True, **options):
        result = npufit.build(
            path := save(model), "rk3588", tmp_path / "b", compiler=False, **options
        )
        assert result.ok == ok, result.findings
        if ok:
            assert_agrees(path, result.bundle, 1e-5)
        return result

    return plan


def test_no_tiny_island(plan):
    middle = "[a] a = MatMul(first_out, m) [island] r = Relu(a) [b] mid_out = MatMul(r, m)"
    result = plan(between_convs(middle), place="MatMul=cpu")
    assert (devices(result), device_of(result, "island")) == (["npu", "cpu", "npu"], "cpu")


def test_branches_share_their_crossings(plan):
    middle = f"""a = MatMul(first_out, m) {conv("other", "x")} b = MatMul(other_out, m)
        {conv("left", "a")} {conv("right", "b")} mid_out = Add(left_out, right_out)"""
    assert devices(plan(between_convs(middle), place="MatMul=cpu")) == ["npu", "cpu", "npu"]


def test_the_cut_lies_where_the_fewest_bytes_pass(plan):
    middle = """[shrink] s = GlobalAveragePool(first_out) [chosen] t = Tanh(s)
        [grow] mid_out = Mul(first_out, t)"""
    result = plan(between_convs(middle), place="chosen=cpu")
    assert result.parts[1].nodes == ("chosen",)


def test_the_more_particular_rule_wins(plan):
    result = plan(PRODUCT, place=["first=npu", "Conv=cpu"])
    assert [device_of(result, name) for name in ("first", "last")] == ["npu", "cpu"]


CONFLICTS = [
    (between_convs(counted("mid", "first_out")), ["first=npu"], "mid"),
    (PRODUCT, ["first=npu", "product=cpu"], "product"),
]


@pytest.mark.parametrize(("model", "place", "forcing"), CONFLICTS, ids=["refused", "wished"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_colocation_conflict_names_its_node(plan, model, place, forcing, strict):
    result = plan(
        model, not strict, place=place, colocate=[["first", forcing]], strict_placement=strict
    )
    assert result.findings[0].nodes == (forcing, "first")
    assert device_of(result, "first") == "cpu"


@pytest.mark.parametrize(
    ("rule", "words"),
    [("Matmul=cpu", "Did you mean 'MatMul'"), ("MatMul=tpu", "no device"), ("MatMul", "form")],
)
def test_bad_rules(save, cli, tmp_path, rule, words):
    outcome = cli("build", save(PRODUCT), "--target", "cpu", "--place", rule, "-o", tmp_path / "b")
    assert outcome.status == 2
    assert words in outcome.err


no_gpu = pytest.mark.skipif(onnxruntime_executor.has_cuda(), reason="this machine has CUDA")


@no_gpu
def test_cuda_never_runs_on_the_cpu(save, cli, tmp_path):
    path = save(PRODUCT)
    outcome = cli("build", path, "--target", "cuda", "-o", tmp_path / "b")
    assert outcome.status == 2
    assert "onnxruntime-gpu" in outcome.err
    result = npufit.build(path, "cpu", tmp_path / "b", place="MatMul=cuda")
    assert (result.ok, result.findings[0].nodes, result.parts) == (True, ("product",), ())
    manifest = result.bundle / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"engine": "onnxruntime"', '"engine": "cuda"'))
    with pytest.raises(npufit.NpufitError, match="CUDA provider is absent"):
        npufit.load(result.bundle)


@pytest.mark.filterwarnings("ignore:Duplicate provider")
def test_placement_is_read_back_from_a_run(save, tmp_path, monkeypatch):
    """We have no GPU. A provider that has no kernels stands in, so that every node falls back."""
    monkeypatch.setattr(onnxruntime_executor, "CUDA", "AzureExecutionProvider")
    result = npufit.build(save(small_net()), "cuda", tmp_path / "bundle")
    assert [finding.nodes for finding in result.findings] == [("conv",), ("relu",)]
    assert (result.layers.npu, result.layers.cpu) == (0, 2)


@pytest.mark.parametrize("target", ["cpu", pytest.param("rk3588", marks=pytest.mark.rknn)])
def test_two_bundles_with_the_same_names_from_four_threads(save, target):
    paths = [save(of("a = Mul(x, k) y = Relu(a)", (1, 4, 4, 4), k=k)) for k in (2.0, 3.0)]
    bundles = [npufit.build(path, target, path.with_suffix("")).bundle for path in paths]
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(npufit.load, bundles))
        got = list(
            pool.map(
                lambda n: models[n % 2].run({"x": np.full((1, 4, 4, 4), n)})["y"].max(), range(80)
            )
        )
    assert got == [n * (2 + n % 2) for n in range(80)]
    for model in models:
        model.close()


def test_the_two_model_example(tmp_path):
    script = Path(__file__).parents[3] / "examples" / "two_models.py"
    done = subprocess.run(
        [sys.executable, script, tmp_path], capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines() == [
        "red at (32, 32)",
        "blue at (160, 96)",
        "green at (64, 160)",
    ]


def test_a_branch_that_reads_an_earlier_part(plan):
    middle = """top = ReduceMax<keepdims = 0>(x) c = Greater(top, one)
        [choice] mid_out = If(c) <then_branch = t () => (float[1,16,24,24] p) {p = Tanh(first_out)},
            else_branch = e () => (float[1,16,24,24] q) {q = Neg(first_out)}>"""
    assert devices(plan(between_convs(middle), place="If=cpu")) == ["npu", "cpu", "npu"]


@pytest.mark.parametrize(
    "colocate", ["first,product", ["first", "product"], [["first", "product"]]]
)
def test_each_spelling_of_a_group(plan, colocate):
    assert device_of(plan(PRODUCT, place="product=cpu", colocate=colocate), "first") == "cpu"


@pytest.mark.rknn
def test_it_says_when_nothing_is_on_the_chip(cli, save, tmp_path):
    path = save(of(f"{counted('mid', 'x')} y = Neg(mid_out)"))
    words = ["build", path, "--target", "rk3588", "-o", tmp_path / "bundle"]
    failed, placed = cli(*words), cli(*words, "--place", "*=cpu")
    assert (failed.status, "--target cpu builds the model" in failed.out) == (1, True)
    assert (placed.status, "all of it runs on the CPU" in placed.out) == (0, True)
