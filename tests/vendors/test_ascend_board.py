"""We have no device, so a stand-in for pyACL computes the fitted model with onnxruntime."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npufit

from graphs import make, normal_inputs, run

pytestmark = pytest.mark.filterwarnings("ignore:(npufit's board support|this ran)")
MODEL = make(
    "(float[1,3,8,8] x, float[1,4,6,6] z) => (float[1,4,6,6] y, float[1,4,6,6] u)",
    "y = Conv(x, w) u = Sub(y, z)",
    w=(4, 3, 3, 3),
)


@pytest.fixture
def device(save, tmp_path, atc, install, monkeypatch):
    def device(target, soc):
        bundle = npufit.build(path := save(MODEL), target, tmp_path / "bundle").bundle
        monkeypatch.setattr("npufit.vendors.ascend.board._DRIVER", tmp_path)
        if soc:
            monkeypatch.setenv("STAND_IN_SOC", soc)
            install("ascend")
        return path, bundle

    return device


def test_two_models_from_another_thread_and_nothing_is_left(device):
    path, bundle = device("ascend310b4", "Ascend310B4")
    result = npufit.verify(bundle)
    assert (result.verified, result.comparisons[0].ran) == (True, "board")
    feeds = normal_inputs(path)
    with npufit.load(bundle) as one, npufit.load(bundle) as other, ThreadPoolExecutor() as threads:
        for got in threads.map(lambda model: model.run(feeds), (one, other)):
            for name, wanted in run(path, feeds).items():
                np.testing.assert_allclose(got[name], wanted, atol=1e-5)
    assert sys.modules["acl"].alive == {}


def test_the_other_310b_is_named(device):
    _, bundle = device("ascend310b", "Ascend310B4")
    with pytest.raises(npufit.NpufitError, match="soc_version=Ascend310B4"):
        npufit.verify(bundle)
    assert sys.modules["acl"].alive == {}


def test_plain_910b_is_of_the_first_generation(device):
    with pytest.raises(npufit.NpufitError, match=r"soc_version=Ascend910B\."):
        npufit.verify(device("ascend910", "Ascend910B")[1])


@pytest.mark.parametrize(
    ("target", "soc"),
    [("ascend310b", "Ascend910B4"), ("ascend910b", "Ascend910B"), ("ascend910", "Ascend910_9391")],
)
def test_a_server_with_another_chip_is_a_pc(device, target, soc):
    result = npufit.verify(device(target, soc)[1])
    assert (result.ok, result.verified, result.comparisons[0].ran) == (True, False, "stand-in")


def test_a_device_without_pyacl_does_not_simulate(device):
    with pytest.raises(npufit.NpufitError, match=r"source its set_env\.sh.*NPUFIT_BOARD_SETUP"):
        npufit.verify(device("ascend310p", None)[1])
