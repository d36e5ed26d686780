"""Qualcomm's and Sophgo's board libraries also run on a PC, where they simulate the chip."""

import os
import re
import subprocess
import sys

import pytest

import npufit
from npufit.backends import sdk
from npufit.vendors.qualcomm.recipe import RECIPE as QUALCOMM
from npufit.vendors.sophgo.recipe import RECIPE as SOPHGO

from c_projects import ON_BOARD, Project, cmake, exported, installed, open_with
from chips import STAND_INS
from graphs import of, two_heads

pytestmark = [pytest.mark.board("cmake"), pytest.mark.filterwarnings("ignore:this ran")]

# In a process of its own, as the libraries stay loaded.
AS_A_BOARD = """
import sys
import npufit
from npufit.vendors.{vendor} import board

board.on_board = lambda *chip: True
board._FATAL_ONLY = 0  # Qualcomm's provider then says what it is given
result = npufit.verify(sys.argv[1])
print(result.ok, *{{c.engine for c in result.comparisons}})
"""


def package(recipe, name):
    return next(sdk.require(recipe, None).python.parents[1].glob(f"lib/*/site-packages/{name}"))


def bundle_of(save, target, precision, **vendor_options):
    model, samples = two_heads()
    path = save(model, "net.onnx")
    options = {"precision": precision, "inputs": samples, "raw_outputs": precision == "int8"}
    result = npufit.build(
        path, target, path.with_suffix(""), vendor_options=vendor_options, **options
    )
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
    return done.stderr


@pytest.fixture
def libsophon(tmp_path):
    (folder := tmp_path / "sdk").mkdir()
    (folder / "include").symlink_to(STAND_INS / "c" / "include")
    (folder / "lib").symlink_to(package(SOPHGO, "tpu_mlir/lib"))
    return folder


@pytest.mark.sophgo
@pytest.mark.parametrize(
    ("target", "precision"), [("bm1684x", "fp16"), ("bm1684x", "int8"), ("cv181x", "int8")]
)
def test_sophgo(save, libsophon, monkeypatch, target, precision):
    bundle = bundle_of(save, target, precision)
    project = exported(bundle, SOPHGO_ROOT=libsophon, sanitize=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libsophon / "lib"))
    project.assert_verifies()
    assert_verifies_as_a_board(sys.executable, "sophgo", bundle)


# It comes before the real library's call, and says who waits for which core.
WATCH_CORES = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int bm_thread_sync_from_core(void *device, int core) {
    void *library = dlopen("libbmlib.so.0", RTLD_LAZY);
    int (*real)(void *, int) = dlsym(library, "bm_thread_sync_from_core");
    Dl_info caller;
    dladdr(__builtin_return_address(0), &caller);
    fprintf(stderr, "%s waits for core %d\n", caller.dli_fname, core);
    return real(device, core);
}
"""


@pytest.mark.sophgo
@pytest.mark.parametrize("cores", [1, 2])
def test_the_cores_and_the_card_of_a_bm1688(save, libsophon, tmp_path, monkeypatch, cores):
    """The compiler leaves a model with less to share on one core."""
    path = save(of("c = Conv(x, w) y = Sigmoid(c)", (2, 16, 16, 16), w=(16, 16, 1, 1)), "net.onnx")
    bundle = npufit.build(path, "bm1688", tmp_path / "b", vendor_options={"num_core": cores}).bundle
    variables = {"SOPHGO_ROOT": libsophon, "sanitize": False}
    project = exported(bundle, **variables)
    watch = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "watch.so", "-ldl"]
    subprocess.run(watch, input=WATCH_CORES, text=True, check=True)
    # The library looks for its simulator under this name.
    (tmp_path / "libcmodel.so").symlink_to(libsophon / "lib" / "libcmodel_bm1688.so")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{libsophon / 'lib'}")
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "watch.so"))

    done = project.verify()
    assert (done.returncode, "on core 1" in done.stdout) == (0, True), done.stdout + done.stderr
    waits = "".join(re.findall(r"verify waits for core (\d)", done.stderr))
    assert re.fullmatch({1: "0+1+0+", 2: "(01)+"}[cores], waits)
    if cores == 1:
        options = "{.device = 99}", "{.cores = 4}"
        card, core = open_with(project, tmp_path / "app", *options, **variables)
        assert ("device is 99" in card, "this NPU has 2" in core) == (True, True)


@pytest.mark.qualcomm
@pytest.mark.parametrize(
    ("precision", "options", "mode"),
    [
        ("fp16", {}, "sustained_high_performance"),
        ("int8", {"htp_performance_mode": "burst"}, "burst"),
    ],
)
def test_qualcomm(save, monkeypatch, precision, options, mode):
    bundle = bundle_of(save, "sm8650", precision, **options)
    said = assert_verifies_as_a_board(sdk.require(QUALCOMM, None).python, "qualcomm", bundle)
    assert f"Htp performance mode: {mode}" in said

    folder = npufit.export(bundle, bundle.with_name("c")).output
    source = folder / "runtime" / "onnxruntime.c"
    source.write_text(source.read_text().replace("LEVEL_FATAL", "LEVEL_VERBOSE"))
    project = cmake(folder, sanitize=False)
    done = project.verify()
    assert (done.returncode, "LD_LIBRARY_PATH" in done.stdout + done.stderr) == (1, True)
    (folder / "qnn").symlink_to(package(QUALCOMM, "onnxruntime_qnn"))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{ON_BOARD / 'lib'}:qnn")  # a relative path
    done = project.verify()
    assert (done.returncode, "agrees (" in done.stdout) == (0, True), done.stdout
    assert f"Htp performance mode: {mode}" in done.stderr


@pytest.mark.qualcomm
@pytest.mark.board("x86_64-w64-mingw32-gcc")
def test_qualcomms_libraries_are_installed_on_linux_and_on_windows(save, tmp_path):
    """Nothing here runs Windows, so that program is only linked, for x86-64 and to empty files."""
    (profile := tmp_path / "laptop.toml").write_text('format = 1\ninherits = "sm8650"\nchip = "60"')
    result = npufit.export(bundle_of(save, profile, "fp16"), tmp_path / "c")
    assert result.variables == ("ONNXRUNTIME_ROOT", "QNN_ROOT")
    with pytest.raises(AssertionError, match="-DQNN_ROOT=FOLDER"):
        installed(result.output, "native", ONNXRUNTIME_ROOT=ON_BOARD)
    folder = installed(result.output, "native", QNN_ROOT=package(QUALCOMM, "onnxruntime_qnn"))
    for program in ("../verify", "./verify"):  # as built, and as installed
        done = Project(folder, "host").run("model", 0, program=program)
        assert done.returncode == 0, done.stdout + done.stderr

    (libraries := tmp_path / "windows" / "lib").mkdir(parents=True)
    (libraries.parent / "include").symlink_to(ON_BOARD / "include")
    compiler, stem = "x86_64-w64-mingw32-gcc", libraries / "onnxruntime"
    words = ["-shared", "-x", "c", "-", "-o", f"{stem}.dll", f"-Wl,--out-implib,{stem}.lib"]
    subprocess.run([compiler, *words], input=b"void OrtGetApiBase(void) {}", check=True)
    names = {"QnnHtp.dll", "libQnnHtpV73Skel.so", "onnxruntime_providers_qnn.dll"}
    for name in names:
        (libraries / name).touch()
    roots = {"ONNXRUNTIME_ROOT": libraries.parent, "QNN_ROOT": libraries}
    flags = "-Wall -Werror"
    folder = installed(
        result.output, "windows-arm64", CMAKE_C_COMPILER=compiler, CMAKE_C_FLAGS=flags, **roots
    )
    assert {path.name for path in folder.iterdir()} == {
        *("verify.exe", "model", "onnxruntime.dll"),
        *names,
    }
