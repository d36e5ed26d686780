"""Files that commit 9d7565f wrote still open and verify. make_9d7565f.py made them."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import npufit
from npufit.files import sha256

from c_projects import exported
from graphs import make, normal_inputs, run

pytestmark = pytest.mark.filterwarnings("ignore:this bundle is not compiled")
RELEASED = Path(__file__).parent / "9d7565f"
# Each bundle's parts, by engine.
BUNDLES = {
    "onnxruntime-fp32": ["onnxruntime"],
    "onnxruntime-int8": ["onnxruntime"],
    "openvino-fp32": ["openvino"],
    "openvino-int8": ["openvino"],
    "strided-copy": ["copy"],
    "near-ties": ["onnxruntime"],
    "not-compiled": ["onnxruntime"],
    "several-parts": ["onnxruntime"] * 3,
}


def manifest_of(bundle):
    return json.loads((bundle / "manifest.json").read_text())


def original_of(bundle):
    return RELEASED / "models" / manifest_of(bundle)["source"]["file"]


def swap_part(bundle, model):
    """As if the engine computed something else."""
    manifest = manifest_of(bundle)
    name = manifest["parts"][0]["file"]
    onnx.save(model, bundle / name)
    manifest["files"][name] = sha256(bundle / name)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture
def copy(tmp_path):
    def copy(name):
        if "openvino" in BUNDLES[name]:
            pytest.importorskip("openvino")
        return shutil.copytree(RELEASED / name, tmp_path / name)

    return copy


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_verifies_and_is_left_as_it_is(cli, copy, name):
    manifest = manifest_of(bundle := copy(name))
    assert [part["engine"] for part in manifest["parts"]] == BUNDLES[name]
    outcome = cli("verify", bundle, "--json")
    assert (outcome.status, outcome.json["ok"]) == (0, True)
    assert (manifest["format_version"], manifest_of(bundle)) == (1, manifest)


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_gives_the_originals_answers_on_new_inputs(copy, name):
    original = original_of(bundle := copy(name))
    feeds = normal_inputs(original)
    with npufit.load(bundle) as model:
        got, wanted = model.run(feeds)["y"], run(original, feeds)["y"]
    tolerance = 0.05 if "int8" in name else 1e-5
    assert got.dtype == wanted.dtype
    np.testing.assert_allclose(got, wanted, atol=tolerance * np.abs(wanted).max())


@pytest.mark.parametrize("name", ["onnxruntime-fp32", "onnxruntime-int8", "not-compiled"])
def test_a_wrong_part_still_fails(copy, name):
    swap_part(bundle := copy(name), onnx.load(RELEASED / "models" / "other.onnx"))
    assert not npufit.verify(bundle).ok


@pytest.mark.parametrize(
    ("bias", "best", "agrees"), [([0, 0.001, 0], 1, True), ([0, 0, 9.0], 2, False)]
)
def test_the_stored_near_ties_are_still_read(copy, bias, best, agrees):
    body = "a = Add(x, k) y = ArgMax<axis = 1>(a)"
    bundle = copy("near-ties")
    swap_part(bundle, make("(float[1,3] x) => (int64[1,1] y)", body, k=bias))
    assert npufit.run(bundle, bundle / "sample.npz").outputs["y"] == best
    assert npufit.verify(bundle).ok == agrees


@pytest.mark.parametrize("name", ["onnxruntime-int8", "several-parts"])
def test_diff_takes_a_bundle(copy, name):
    bundle = copy(name)
    assert npufit.diff(original_of(bundle), bundle, inputs=RELEASED / "x.npy").ok


@pytest.mark.board("cmake")
@pytest.mark.parametrize("name", ["onnxruntime-int8", "openvino-fp32", "near-ties"])
def test_a_bundle_exports_and_verifies_in_c(copy, name):
    exported(copy(name)).assert_verifies()


def test_a_new_build_replaces_a_bundle(copy):
    bundle = copy("several-parts")
    assert npufit.build(original_of(bundle), "cpu", bundle).ok
    assert manifest_of(bundle)["format_version"] == 2


def test_a_probed_profile_still_corrects_its_parent():
    model = RELEASED / "models" / "softplus.onnx"
    assert not npufit.check(model, RELEASED / "base.toml").ok
    assert npufit.check(model, RELEASED / "profile.toml").ok


def test_a_probed_profile_builds(tmp_path):
    model, profile = RELEASED / "models" / "softplus.onnx", RELEASED / "profile.toml"
    assert npufit.build(model, profile, tmp_path / "b", compiler=False).ok
    assert npufit.verify(tmp_path / "b").ok


def test_strip_still_writes_all_that_its_scales_file_held(tmp_path):
    result = npufit.strip(RELEASED / "models" / "qdq.onnx", tmp_path / "integers.onnx")
    old = json.loads((RELEASED / "strip" / "integers.json").read_text())
    new = json.loads(result.scales.read_text())
    assert new["format_version"] == old["format_version"]
    for side in ("inputs", "outputs"):
        assert list(new[side]) == list(old[side])
        assert all(fields.items() <= new[side][name].items() for name, fields in old[side].items())
