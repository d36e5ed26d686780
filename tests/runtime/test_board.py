"""We have no board, so a stand-in for rknn-toolkit-lite2 runs a real bundle's fitted ONNX."""

import importlib.machinery
import importlib.util
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import npufit

from graphs import normal_inputs, run, small_net
from networks import tensors_of

pytestmark = pytest.mark.rknn
RUNTIME_OF_ONES = """
import numpy as np

class RKNNLite:
    NPU_CORE_AUTO = 0
    load_rknn = init_runtime = release = lambda *_, **__: 0
    inference = lambda *_, **__: [np.ones((1, 8, 8, 8), "f")]
"""


@pytest.fixture
def board(save, tmp_path, monkeypatch):
    path = save(small_net())
    bundle = npufit.build(path, "rk3588", tmp_path / "bundle").bundle
    shutil.rmtree(bundle / "sim")

    class RKNNLite:
        NPU_CORE_AUTO, NPU_CORE_0_1 = 0, 3
        version, gain, masks = "9.0.0", 1, []

        def load_rknn(self, file):
            return 0 if file == str(bundle / "model.rknn") else -1

        def init_runtime(self, core_mask):
            self.masks.append(core_mask)
            return 0

        def get_sdk_version(self):
            return f"RKNN VERSION:\n    API: {self.version} (abc@2024-03-24)\n    DRV: 0.9.8"

        def inference(self, inputs):
            if os.environ.get("RKNN_LOG_LEVEL") == "5":
                features = tensors_of(small_net(), {"x": inputs[0].transpose(0, 3, 1, 2)})[
                    "features"
                ]
                name = "001_Conv_features_shape_1_8_8_8_float.npy"
                np.save(f"{os.environ['RKNN_DUMP_DIR']}/{name}", features.transpose(0, 2, 3, 1))
            return [run(path, {"x": inputs[0].transpose(0, 3, 1, 2)})["y"] * self.gain]

        def release(self):
            pass

    for name in ("rknnlite", "rknnlite.api"):
        module = types.ModuleType(name)
        module.__spec__, module.RKNNLite = importlib.machinery.ModuleSpec(name, None), RKNNLite
        monkeypatch.setitem(sys.modules, name, module)
    return bundle, RKNNLite


def test_verify_runs_on_the_board_with_its_core_mask(board):
    bundle, runtime = board
    result = npufit.verify(bundle, core_mask="0_1")
    assert (result.ok, result.comparisons[0].engine, runtime.masks) == (True, "board", [3])
    assert result.notices == ("npufit's board support is untested on hardware",)


def test_right_on_the_pc_and_wrong_on_an_old_board(board, cli):
    bundle, runtime = board
    runtime.version, runtime.gain = "1.5.2", 1.1
    outcome = cli("verify", bundle)
    assert outcome.status == 1
    assert "runtime (1.5.2) is older than the toolkit" in outcome.out


def test_a_board_without_the_runtime_does_not_simulate(board, tmp_path, monkeypatch):
    for name in ("rknnlite", "rknnlite.api"):
        monkeypatch.delitem(sys.modules, name)
    (tmp_path / "compatible").write_bytes(b"radxa,rock-5b\0rockchip,rk3588\0")
    monkeypatch.setattr("npufit.vendors.rockchip.board._DEVICE_TREE", tmp_path / "compatible")
    with pytest.raises(npufit.NpufitError, match="pip install rknn-toolkit-lite2"):
        npufit.load(board[0])


def test_the_dump_variables_are_set_for_one_run(board, save, tmp_path):
    bundle, runtime = board
    path, runtime.gain = save(small_net()), 1.1
    result = npufit.run(bundle, normal_inputs(path), dump=tmp_path / "not" / "there")
    assert not {"RKNN_LOG_LEVEL", "RKNN_DUMP_DIR"} & {*os.environ}
    assert not any("slow" in notice for notice in result.notices)
    layers = npufit.diff(path, result.dump).layers
    assert [(each.node, each.status) for each in layers] == [("conv", "agrees"), ("relu", "fault")]


def test_dump_variables_that_were_left_on(board, tmp_path, monkeypatch):
    monkeypatch.setenv("RKNN_DUMP_DIR", str(tmp_path))
    assert "RKNN_DUMP_DIR" in npufit.verify(board[0]).notices[-1]


def test_a_board_needs_numpy_and_the_vendors_runtime_alone(board, tmp_path):
    (tmp_path / "rknnlite").mkdir()
    (tmp_path / "rknnlite" / "api.py").write_text(RUNTIME_OF_ONES)
    for name in ("npufit", "numpy"):
        (tmp_path / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    program = (
        "import npufit, numpy; result = npufit.run('bundle', {'x': numpy.ones((1, 3, 8, 8))}); "
        "print(result.engine, result.outputs['y'].sum())"
    )
    said = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=tmp_path, text=True)
    assert said == "board 512.0\n"
