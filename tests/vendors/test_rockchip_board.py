"""We have no board, so a stand-in for rknn-toolkit-lite2 computes with Rockchip's simulator."""

import logging
import os
import threading

import numpy as np
import pytest

import npufit
from npufit.vendors.rockchip.board import RknnExecutor

from graphs import make, normal_inputs, run, small_net

pytestmark = [pytest.mark.rknn, pytest.mark.filterwarnings("ignore:npufit's board support")]


@pytest.fixture
def board(save, tmp_path, install):
    """Builds on a PC, which then becomes the board."""

    def board(model=None, target="rk3588", **options):
        path = save(model or small_net())
        result = npufit.build(path, target, tmp_path / "bundle", **options)
        install("rockchip")
        return path, result.bundle

    return board


def test_verify_runs_on_the_board_with_its_core_mask(board, chip):
    result = npufit.verify(board()[1], core_mask="0_1")
    assert (result.ok, result.comparisons[0].ran, chip.calls[0]["core_mask"]) == (True, "board", 3)
    assert result.notices == ("npufit's board support is untested on hardware",)


def test_logging_keeps_its_levels(board):
    npufit.verify(board()[1])
    for name in ("INFO", "W"):  # the second is the library's own
        logging.getLogger("an application").setLevel(name)
    assert logging.getLevelName(logging.WARNING) == "WARNING"


@pytest.mark.parametrize(
    ("target", "taken", "refused"), [("rk3576", "0_1", "2"), ("rk3568", "0", "0_1")]
)
def test_a_core_mask_must_fit_the_chip(board, target, taken, refused):
    _, bundle = board(target=target)
    assert all(npufit.verify(bundle, core_mask=mask).ok for mask in (taken, "all"))
    with pytest.raises(npufit.NpufitError, match=f"not a core mask of {target}, which has fewer"):
        npufit.verify(bundle, core_mask=refused)


def test_right_on_the_pc_and_wrong_on_an_old_board(board, chip, cli):
    chip.facts = {"version": "1.5.2", "gain": 1.1}
    outcome = cli("verify", board()[1])
    assert outcome.status == 1
    assert "runtime (1.5.2) is older than the toolkit" in outcome.out


def test_a_chip_without_a_python_runtime_is_sent_to_the_c_export(tmp_path):
    with pytest.raises(npufit.NpufitError, match="npufit export"):
        RknnExecutor(tmp_path / "model.rknn", "rv1106", None, None, ())


def test_a_board_without_the_runtime_does_not_simulate(save, tmp_path, monkeypatch):
    bundle = npufit.build(save(small_net()), "rk3588", tmp_path / "bundle").bundle
    (tmp_path / "compatible").write_bytes(b"radxa,rock-5b\0rockchip,rk3588\0")
    monkeypatch.setattr("npufit.vendors.rockchip.board._DEVICE_TREE", tmp_path / "compatible")
    with pytest.raises(npufit.NpufitError, match="pip install rknn-toolkit-lite2"):
        npufit.load(bundle)


def test_integers_and_flags_of_rank_4_keep_their_layout(board, chip):
    model = make(
        "(float[1,4,6,8] x, int64[1,4,6,8] k, bool[1,4,6,8] keep) => (float[1,4,6,8] y)",
        "c = Cast<to = 1>(k) s = Add(c, x) y = Where(keep, s, x)",
    )
    random = np.random.default_rng(0)
    feeds = {"x": random.standard_normal((1, 4, 6, 8), "f")}
    feeds |= {"k": random.integers(0, 9, (1, 4, 6, 8)), "keep": random.random((1, 4, 6, 8)) > 0.5}
    path, bundle = board(model, inputs=feeds)
    for chip.facts["tells_formats"] in (True, False):
        got = npufit.run(bundle, feeds).outputs["y"]
        np.testing.assert_allclose(got, run(path, feeds)["y"], atol=2e-2)


def test_a_dump_after_the_library_has_read_its_variables(board, tmp_path):
    path, bundle = board()
    result = npufit.run(bundle, normal_inputs(path), dump=tmp_path / "not" / "there")
    assert not {"RKNN_LOG_LEVEL", "RKNN_DUMP_DIR"} & {*os.environ}
    assert not any("slow" in notice for notice in result.notices)
    layers = npufit.diff(path, result.dump).layers
    assert [(layer.node, layer.status) for layer in layers] == [
        ("conv", "agrees"),
        ("relu", "agrees"),
    ]


def test_dump_variables_that_were_left_on(board, tmp_path, monkeypatch):
    monkeypatch.setenv("RKNN_DUMP_DIR", str(tmp_path))
    assert "RKNN_DUMP_DIR" in npufit.verify(board()[1]).notices[-1]


def test_a_pool_keeps_all_three_cores_busy(board):
    path, bundle = board()
    samples = [normal_inputs(path, seed) for seed in range(6)]
    with npufit.load_pool(bundle) as pool:
        from rknnlite.api import RKNNLite

        together, masks = threading.Barrier(3, timeout=60), set()
        # No run ends until three are under way.
        RKNNLite.during_a_run = lambda npu: (masks.add(npu.core_mask), together.wait())
        results = list(pool.map(samples))
    assert masks == {1, 2, 4}
    for sample, result in zip(samples, results, strict=True):
        np.testing.assert_allclose(result["y"], run(path, sample)["y"], atol=2e-2)
