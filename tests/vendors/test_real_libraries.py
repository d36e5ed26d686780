"""Qualcomm's and Sophgo's board libraries also run on a PC, where they simulate the chip."""

import os
import subprocess
import sys

import pytest

import npufit
from npufit.backends import sdk
from npufit.vendors.qualcomm.recipe import RECIPE as QUALCOMM
from npufit.vendors.sophgo.recipe import RECIPE as SOPHGO

from c_projects import ON_BOARD, exported
from chips import STAND_INS
from graphs import two_heads

pytestmark = [pytest.mark.board("cmake"), pytest.mark.filterwarnings("ignore:this ran")]

# In a process of its own, as the libraries stay loaded.
AS_A_BOARD = """
import sys
import npufit
from npufit.vendors.{vendor} import board

board.on_board = lambda *chip: True
result = npufit.verify(sys.argv[1])
print(result.ok, *{{c.engine for c in result.comparisons}})
"""


def package(recipe, name):
    return next(sdk.require(recipe, None).python.parents[1].glob(f"lib/*/site-packages/{name}"))


def bundle_of(save, target, precision):
    model, samples = two_heads()
    path = save(model, "net.onnx")
    options = {"precision": precision, "inputs": samples, "raw_outputs": precision == "int8"}
    result = npufit.build(path, target, path.with_suffix(""), **options)
    assert result.ok, result.findings
    return result.bundle


def assert_verifies_as_a_board(python, vendor, bundle):
    runtime = npufit.pack_runtime(bundle.with_name("npufit.pyz")).output
    done = subprocess.run(
        [python, "-c", AS_A_BOARD.format(vendor=vendor), bundle],
        env=os.environ | {"PYTHONPATH": str(runtime)},
        capture_output=True,
        text=True,
    )
    assert "True board" in done.stdout, done.stdout + done.stderr


@pytest.mark.sophgo
@pytest.mark.parametrize(
    ("target", "precision"), [("bm1684x", "fp16"), ("bm1684x", "int8"), ("cv181x", "int8")]
)
def test_sophgo(save, tmp_path, monkeypatch, target, precision):
    bundle, folder = bundle_of(save, target, precision), tmp_path / "sdk"
    folder.mkdir()
    (folder / "include").symlink_to(STAND_INS / "c" / "include")
    (folder / "lib").symlink_to(package(SOPHGO, "tpu_mlir/lib"))
    project = exported(bundle, SOPHGO_ROOT=folder, sanitize=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder / "lib"))
    project.assert_verifies()
    assert_verifies_as_a_board(sys.executable, "sophgo", bundle)


@pytest.mark.qualcomm
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_qualcomm(save, monkeypatch, precision):
    bundle = bundle_of(save, "sm8650", precision)
    assert_verifies_as_a_board(sdk.require(QUALCOMM, None).python, "qualcomm", bundle)

    project = exported(bundle, sanitize=False)
    done = project.verify()
    assert (done.returncode, "LD_LIBRARY_PATH" in done.stdout + done.stderr) == (1, True)
    folders = ON_BOARD / "lib", package(QUALCOMM, "onnxruntime_qnn")
    monkeypatch.setenv("LD_LIBRARY_PATH", os.pathsep.join(map(str, folders)))
    project.assert_verifies()
