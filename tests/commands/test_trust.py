"""A stranger's file runs no code, and no command uses the network."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import npufit
from npufit.files import sha256

from graphs import small_net

pytestmark = pytest.mark.slow
# The hook notes each attempt and stops it, so nothing is sent even if the test fails.
OFFLINE = """
import sys
def hook(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        print(event, file=open("attempts", "a"))
        raise OSError("offline")
sys.addaudithook(hook)
"""
JOBS = """
import npufit
npufit.check("model.onnx", "rk3588")
for engine in ("onnxruntime", "openvino"):
    assert npufit.build("model.onnx", "cpu", "bundle", engine=engine).ok
    assert npufit.verify("bundle").ok
assert sys.modules["openvino_telemetry"] is None
import os
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(cli, save, tmp_path):
    path, trap = save(small_net()), MakesFolder(tmp_path / "ran")
    (tmp_path / "dump").mkdir()
    np.save(tmp_path / "dump" / "y.npy", np.array([trap]))
    np.savez(tmp_path / "in.npz", x=np.array([trap]))
    for name in ("model.pt", "model.pt2", "in.npy"):
        (tmp_path / name).write_bytes(pickle.dumps(trap))
    for words in (
        ["check", tmp_path / "model.pt", "--target", "cpu"],
        ["check", tmp_path / "model.pt2", "--target", "cpu"],
        ["diff", path, path, "--inputs", tmp_path / "in.npy"],
        ["diff", path, path, "--inputs", tmp_path / "in.npz"],
        ["diff", path, tmp_path / "dump", "--inputs", tmp_path / "dump" / "y.npy"],
    ):
        assert cli(*words).status == 2
    assert not (tmp_path / "ran").exists()


def test_a_part_cannot_hide_from_its_hash_among_the_simulators_files(save, tmp_path):
    bundle = npufit.build(save(small_net()), "cpu", tmp_path / "b").bundle
    (bundle / "sim").mkdir()
    (bundle / "model.onnx").rename(bundle / "sim" / "model.onnx")
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["parts"][0]["file"] = "sim/model.onnx"
    manifest["files"]["sim/model.onnx"] = manifest["files"].pop("model.onnx")[::-1]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(npufit.NpufitError, match="not part of the bundle"):
        npufit.load(bundle)


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("name", ["model.onnx", "answer.npz"])
def test_a_bundle_cannot_link_to_a_file_outside(save, tmp_path, name, listed):
    bundle = npufit.build(save(small_net()), "cpu", tmp_path / "b").bundle
    (bundle / name).symlink_to(outside := (bundle / name).rename(tmp_path / name))
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert manifest["files"][name] == sha256(outside)
    if not listed:
        del manifest["files"][name]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    says = (
        "not a file of the bundle" if listed or name == "answer.npz" else "not part of the bundle"
    )
    with pytest.raises(npufit.NpufitError, match=says):
        npufit.verify(bundle)


def test_no_engine_calls_home(save, tmp_path):
    pytest.importorskip("openvino")
    save(small_net(), "model.onnx")
    # OpenVINO is silent by itself in CI.
    kept = {key: os.environ[key] for key in ("PATH", "NPUFIT_CACHE")} | {"HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", OFFLINE + JOBS], cwd=tmp_path, env=kept, check=True)
    assert not (tmp_path / "attempts").exists()
