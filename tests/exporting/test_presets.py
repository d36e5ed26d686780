"""From an export's presets to the folder that goes to the board."""

import shutil
import subprocess

import numpy as np
import pytest

import npufit
from npufit.exporting.presets import SYSTEMS as PRESETS
from npufit.profiles.load import usable_profiles
from npufit.runtime.plugins import vendors

from c_projects import ON_BOARD, SYSTEMS, Project, application, installed
from chips import build_library
from detectors import red_finder
from graphs import small_net

pytestmark = [
    pytest.mark.board("cmake", "aarch64-linux-gnu-gcc", "arm-linux-gnueabihf-gcc", "qemu-arm"),
    pytest.mark.filterwarnings("ignore:this ran"),
]
PICTURES = {"x": np.random.default_rng(0).uniform(0, 1, (4, 1, 3, 8, 8))}


@pytest.fixture
def export(save, tmp_path):
    def export(target):
        path = save(small_net(), "net.onnx")
        bundle = npufit.build(path, target, tmp_path / "b", inputs=PICTURES).bundle
        return npufit.export(bundle, tmp_path / "c").output

    return export


def on_a_board(folder, system):
    """It leaves nothing of the project but the installed folder."""
    board = folder.parents[2] / "board"
    shutil.move(folder, board)
    shutil.rmtree(folder.parents[1])
    done = Project(board, system).run("model", 0, program="./verify")
    assert (done.returncode, "agrees (" in done.stdout) == (0, True), done.stdout + done.stderr
    return sorted(file.name for file in board.glob("lib/*"))


@pytest.mark.rknn
@pytest.mark.parametrize(
    ("target", "library", "preset", "system"),
    [
        ("rk3588", "rknnrt", "linux-aarch64", "aarch64"),
        ("rk3588", "rknnrt", "linux-armhf", "armhf"),
        ("rv1106", "rknnmrt", "linux-armhf-uclibc", "armhf"),
    ],
)
def test_a_preset_builds_all_that_a_board_needs(
    export, chip, tmp_path, target, library, preset, system
):
    project, compiler = export(target), SYSTEMS[system][0]
    variables = {"RKNN_ROOT": build_library(library, tmp_path / "sdk", compiler)}
    if target == "rv1106":  # we do not have its compiler
        readme = (project / "README.md").read_text()
        assert ("uclibcgnueabihf-gcc" in readme, "aarch64" in readme) == (True, False)
        with pytest.raises(AssertionError, match="not found in the PATH"):
            installed(project, preset, CMAKE_C_COMPILER="absent-gcc")
        variables["CMAKE_C_COMPILER"] = compiler
    folder = installed(project, preset, **variables)
    assert "-O3" in (folder.parent / "CMakeFiles/net_model.dir/flags.make").read_text()
    shutil.rmtree(tmp_path / "sdk")
    assert on_a_board(folder, system) == [f"lib{library}.so"]


def test_export_gives_the_commands_for_the_boards_system(export, atc, cli, tmp_path):
    project = export("ascend310p")
    said = " ".join(cli("export", tmp_path / "b", "-o", project).out.split())
    assert "cmake --preset linux-aarch64 -DACL_ROOT=FOLDER && cmake --build --preset" in said
    assert "cmake -B" not in said
    assert "cmake --preset linux-aarch64 -DACL_ROOT=FOLDER\n" in (project / "README.md").read_text()


def test_a_library_of_the_boards_system_is_not_copied(export, atc, chip, tmp_path, monkeypatch):
    """CANN's library for cross-compiling is an empty one."""
    sdk = build_library("ascendcl", tmp_path / "sdk", SYSTEMS["aarch64"][0])
    folder = installed(export("ascend310p"), "linux-aarch64", ACL_ROOT=sdk)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(sdk / "lib"))
    assert on_a_board(folder, "aarch64") == []


def test_a_static_program_is_installed(export, tmp_path):
    project = export("cpu")
    npufit.export(tmp_path / "b", project, plain_c=True)
    folder = installed(project, "linux-armhf", CMAKE_EXE_LINKER_FLAGS="-static")
    assert on_a_board(folder, "armhf") == []


def test_a_cross_build_installs_predict_with_the_libraries_for_pictures(save, tmp_path):
    """CMAKE_SYSTEM_NAME makes it one, though the compiler is the PC's."""
    bundle = npufit.build(save(red_finder()), "cpu", tmp_path / "b", std=255).bundle
    project = npufit.export(bundle, tmp_path / "c").output
    folder = installed(project, "native", CMAKE_SYSTEM_NAME="Linux", ONNXRUNTIME_ROOT=ON_BOARD)
    loaded = subprocess.check_output(["ldd", folder / "predict"], text=True)
    for name in ("jpeg", "png", "z.so"):
        assert f"=> {folder}/lib/lib{name}" in loaded


def test_the_native_preset_and_a_second_export(export, tmp_path):
    project = export("cpu")
    listed = subprocess.check_output(["cmake", "--list-presets"], cwd=project, text=True)
    assert all(f'"{name}"' in listed for name in PRESETS)
    folder = installed(project, "native", ONNXRUNTIME_ROOT=ON_BOARD)
    shutil.copytree(folder, copy := tmp_path / "copy" / "build" / "install", symlinks=True)
    assert "libonnxruntime.so.1" in on_a_board(copy, "host")

    npufit.export(tmp_path / "b", project)
    assert not folder.exists()
    app = application(tmp_path / "app", "int main(void) { return 0; }", project, sanitize=False)
    assert "file(INSTALL" not in (app.folder / "build/net_model/cmake_install.cmake").read_text()


def test_android_takes_the_ndks_toolchain_and_the_layout_of_an_aar(export, tmp_path, monkeypatch):
    """We have no NDK. Its file here names the PC's compiler."""
    toolchain = tmp_path / "ndk" / "build" / "cmake" / "android.toolchain.cmake"
    toolchain.parent.mkdir(parents=True)
    toolchain.write_text('set(CMAKE_SYSTEM_NAME Linux)\nset(NDK_WAS_READ ON CACHE BOOL "")\n')
    monkeypatch.setenv("ANDROID_NDK_HOME", str(tmp_path / "ndk"))
    (aar := tmp_path / "aar").joinpath("jni").mkdir(parents=True)
    (aar / "headers").symlink_to(ON_BOARD / "include/onnxruntime/core/session")
    (aar / "jni" / "arm64-v8a").symlink_to(ON_BOARD / "lib")
    folder = installed(export("cpu"), "android-arm64", ONNXRUNTIME_ROOT=aar)
    assert "NDK_WAS_READ:BOOL=ON" in (folder.parent / "CMakeCache.txt").read_text()
    assert (folder / "lib" / "libonnxruntime.so").exists()


def test_each_chip_has_presets_for_its_own_systems():
    systems = {
        name: vendors()[profile.backend].systems(profile.chip)
        for name, profile in usable_profiles().items()
        if profile.backend in vendors()
    }
    assert all(names and {*names} <= PRESETS.keys() for names in systems.values()), systems
    usual = [systems[name][0] for name in ("x5", "rv1106", "cv181x", "sm8650")]
    assert usual == ["linux-aarch64", "linux-armhf-uclibc", "linux-riscv64-musl", "android-arm64"]
