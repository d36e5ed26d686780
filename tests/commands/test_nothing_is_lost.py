import numpy as np
import pytest

import npufit

from graphs import make, small_net
from watching import contents


@pytest.mark.parametrize("name", ["model0.onnx", "weights.data", "in.npy", "link.onnx"])
def test_fix_never_writes_over_an_input(save, tmp_path, name):
    path = save(small_net(), save_as_external_data=True, location="weights.data", size_threshold=0)
    np.save(tmp_path / "in.npy", np.ones((1, 3, 8, 8)))
    (tmp_path / "link.onnx").symlink_to(path)
    before = contents(tmp_path)
    with pytest.raises(npufit.NpufitError, match="is an input"):
        npufit.fix(path, "cpu", tmp_path / name, inputs=tmp_path / "in.npy")
    assert contents(tmp_path) == before


def test_build_replaces_a_bundle_and_nothing_else(save, tmp_path):
    path, bundle = save(small_net()), tmp_path / "b"
    assert npufit.build(path, "cpu", bundle).ok
    assert npufit.build(path, "cpu", bundle).ok
    with pytest.raises(npufit.NpufitError, match="lies in"):
        npufit.build(bundle / "model.onnx", "cpu", bundle)
    (bundle / "notes.txt").write_text("mine")
    with pytest.raises(npufit.NpufitError, match=r"holds notes\.txt"):
        npufit.build(path, "cpu", bundle)
    (bundle / "manifest.json").unlink()
    with pytest.raises(npufit.NpufitError, match="not a bundle"):
        npufit.build(path, "cpu", bundle)
    assert (bundle / "notes.txt").read_text() == "mine"


def test_a_failed_build_keeps_the_earlier_bundle(save, tmp_path):
    path = save(make("(float[64] x) => (float[64] y)", "y = Gelu(x)", opset=20))
    bundle = npufit.build(path, "cpu", tmp_path / "b").bundle
    before = contents(bundle)
    failed = npufit.build(path, "rk3588", bundle, compiler=False, tolerance=0)
    assert (failed.ok, failed.report.name) == (False, "b.report.html")
    assert contents(bundle) == before
    assert npufit.build(path, "cpu", bundle).ok
    assert not failed.report.exists()


def test_an_interrupted_build_leaves_nothing(cli, save, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("npufit.building.bundle.publishing.publish", interrupt)
    path = save(small_net())
    assert cli("build", path, "--target", "cpu", "-o", tmp_path / "b").status == 130
    assert list(tmp_path.iterdir()) == [path]
