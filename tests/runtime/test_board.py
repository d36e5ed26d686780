"""We have no board, so a stand-in for rknn-toolkit-lite2 runs a real bundle's fitted ONNX."""

import importlib.machinery
import shutil
import sys
import types

import pytest

import npufit

from graphs import run, small_net

pytestmark = pytest.mark.rknn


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
    monkeypatch.setattr("npufit.runtime.rknn_executor._DEVICE_TREE", tmp_path / "compatible")
    with pytest.raises(npufit.NpufitError, match="pip install rknn-toolkit-lite2"):
        npufit.load(board[0])
