import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import npufit
from npufit.files import sha256

from graphs import make, normal_inputs, run, small_net


@pytest.fixture
def bundle(save, tmp_path):
    return npufit.build(save(small_net()), "cpu", tmp_path / "bundle").bundle


def edit_manifest(bundle, **changes):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def swap_part(bundle, model):
    """As if the engine computed something else."""
    onnx.save(model, bundle / "model.onnx")
    files = json.loads((bundle / "manifest.json").read_text())["files"]
    edit_manifest(bundle, files=files | {"model.onnx": sha256(bundle / "model.onnx")})


def test_a_changed_part_is_refused(bundle):
    (bundle / "model.onnx").write_bytes(b"other")
    with pytest.raises(npufit.NpufitError, match="has changed since the build"):
        npufit.load(bundle)


def test_a_newer_format_asks_for_an_upgrade(bundle):
    edit_manifest(bundle, format_version=99)
    with pytest.raises(npufit.NpufitError, match="Upgrade npufit"):
        npufit.load(bundle)


def test_a_manifest_cannot_name_a_file_outside(bundle):
    outside = bundle.parent / "model0.onnx"
    edit_manifest(bundle, files={"../model0.onnx": sha256(outside)})
    with pytest.raises(npufit.NpufitError, match="not a file of the bundle"):
        npufit.load(bundle)


def test_a_huge_output_is_stored_in_part_and_still_verified(save, tmp_path):
    def scaled(factor):
        signature = "(float[1,1500,1] x) => (float[1,1500,2000] y)"
        return make(signature, "a = Mul(x, k) y = Mul(a, f)", k=(2000,), f=factor)

    bundle = npufit.build(save(scaled(1.0)), "cpu", tmp_path / "b").bundle
    assert (bundle / "answer.npz").stat().st_size < 5e6
    assert npufit.verify(bundle).ok
    swap_part(bundle, scaled(1.01))
    assert not npufit.verify(bundle).ok


def test_verify_knows_near_ties_from_the_stored_sample(save, tmp_path):
    def best(bias):
        body = "a = Add(x, k) y = ArgMax<axis = 1>(a)"
        return make("(float[1,3] x) => (int64[1,1] y)", body, k=bias)

    inputs = {"x": [[0, 5, 4.99999]]}
    bundle = npufit.build(save(best([0.0, 0, 0])), "cpu", tmp_path / "b", inputs=inputs).bundle
    swap_part(bundle, best([0.0, 0, 2e-5]))
    assert "near-ties" in npufit.verify(bundle).comparisons[0].outputs[0].detail
    swap_part(bundle, best([9.0, 0, 0]))
    assert not npufit.verify(bundle).ok


def test_a_cpu_bundle_keeps_symbolic_sizes_and_its_threads(save, tmp_path):
    path = save(small_net("batch"))
    bundle = npufit.build(path, "cpu", tmp_path / "b", threads=1).bundle
    model, feeds = npufit.load(bundle), {"x": np.ones((5, 3, 8, 8), np.float32)}
    np.testing.assert_allclose(model.run(feeds)["y"], run(path, feeds)["y"], atol=1e-5)
    assert model._parts[0].executor._session.get_session_options().intra_op_num_threads == 1


def test_run_stacks_several_samples(cli, bundle, tmp_path):
    samples = [normal_inputs(bundle / "model.onnx", seed) for seed in range(3)]
    np.save(tmp_path / "in.npy", np.concatenate([sample["x"] for sample in samples]))
    outcome = cli(
        "run", bundle, "--inputs", tmp_path / "in.npy", "-o", tmp_path / "o.npz", "--json"
    )
    assert outcome.json["outputs"] == {"y": {"dtype": "float32", "shape": [3, 1, 8, 8, 8]}}
    wanted = [run(tmp_path / "model0.onnx", sample)["y"] for sample in samples]
    np.testing.assert_allclose(np.load(tmp_path / "o.npz")["y"], wanted, atol=1e-5)


def test_loading_imports_neither_onnx_nor_the_command_line(bundle):
    program = f"import sys, npufit; npufit.verify({str(bundle)!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "onnxruntime" in modules
    assert not {"onnx", "onnx_ir", "npufit.cli", "rich", "pydantic"} & set(modules)


def test_a_bundle_of_format_1_still_opens(save):
    bundle = Path(__file__).parents[1] / "released" / "9d7565f" / "bundle-1"
    assert npufit.verify(bundle).ok
    assert npufit.diff(save(small_net()), bundle).ok


@pytest.mark.slow
def test_a_board_needs_numpy_and_the_engine_alone(bundle, tmp_path):
    (site := tmp_path / "site").mkdir()
    (bundle / "report.html").unlink()

    def run_with(packages, *words):
        for name in packages:
            folder = Path(importlib.util.find_spec(name).origin).parent
            (site / name).symlink_to(folder)
        alone = {"cwd": site, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, "-S", *words], **alone)

    program = f"import npufit; print(npufit.verify({str(bundle)!r}).ok)"
    assert run_with(["npufit", "numpy", "onnxruntime"], "-c", program).stdout == "True\n"
    assert run_with(["rich", "pygments"], "-m", "npufit", "verify", bundle).returncode == 0
    refusal = run_with([], "-m", "npufit", "check", bundle / "model.onnx", "--target", "cpu")
    assert (refusal.returncode, "with its dependencies" in refusal.stderr) == (2, True)
