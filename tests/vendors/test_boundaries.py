"""What is particular to a vendor stays in its folder, and loads only when it is needed."""

import ast
import re
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import npufit
from npufit.backends.protocol import get_backend
from npufit.profiles.load import load_profile
from npufit.runtime import plugins

from graphs import small_net

PACKAGE = Path(npufit.__file__).parent
FOLDERS = sorted(path.parent.name for path in PACKAGE.glob("vendors/*/__init__.py"))
# Companies and tools. Folders, engines, chips and toolchains come from the vendors themselves.
OTHER_NAMES = ("bpu", "cann", "d-robotics", "hbdk", "huawei", "msaccucmp", "rknnlite", "rknpu")
# Underscores and capitals part words too, as in rknn_executor and RknnExecutor.
WORD_EDGE = r"(?:(?<![A-Za-z0-9])|(?![A-Za-z0-9])|(?<=[a-z])(?=[A-Z])|(?=[A-Z][a-z]))"


def vendors_names():
    names = {*FOLDERS, *OTHER_NAMES}
    for vendor in plugins.vendors().values():
        if vendor.profiles.is_relative_to(PACKAGE):
            profiles = map(load_profile, vendor.profiles.glob("*/*.toml"))
            names |= {name for profile in profiles for name in (profile.name, profile.chip)}
            names |= {vendor.engine, get_backend(vendor.engine).toolchain}
    return names


def without_help_texts(source):
    rest = source
    for node in ast.walk(ast.parse(source)):
        pairs = zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ()
        for key, value in pairs:
            if isinstance(key, ast.Constant) and key.value == "help":
                rest = rest.replace(ast.get_source_segment(source, value), "")
    return rest


def test_no_source_file_outside_vendors_names_one():
    names = "|".join(map(re.escape, vendors_names()))
    pattern = re.compile(rf"{WORD_EDGE}(?i:{names}){WORD_EDGE}")
    assert all(map(pattern.search, ["_rknn_x", "OnRknnBoard", "RK3588", "j5", "Horizon's"]))
    named = {
        str(path.relative_to(PACKAGE)): found
        for path in PACKAGE.rglob("*.py")
        if not path.is_relative_to(PACKAGE / "vendors")
        and (found := pattern.findall(without_help_texts(path.read_text(encoding="utf-8"))))
    }
    assert named == {}


def test_each_folder_has_its_entry_point():
    declared = {point.name: point.value for point in entry_points(group=plugins.GROUP)}
    wanted = {name: f"npufit.vendors.{name}:VENDOR" for name in FOLDERS}
    assert wanted.items() <= declared.items(), "add it to pyproject.toml, and install npufit again"


def test_a_copy_of_npufit_without_metadata_finds_its_own_vendors(monkeypatch):
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [])
    assert len(plugins.vendors.__wrapped__()) == len(FOLDERS)


def modules_after(program):
    program = f"import sys, npufit.runtime.plugins; {program}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_finding_the_vendors_needs_numpy_alone():
    modules = modules_after(
        "from npufit.runtime import plugins; from npufit.runtime.manifest import Settings; "
        "[vendor.on_board(Settings('chip', 'fp16')) for vendor in plugins.vendors().values()]"
    )
    assert "npufit.vendors.rockchip.board" in modules
    heavy = {
        "onnx",
        "onnx_ir",
        "onnxruntime",
        "platformdirs",
        "pydantic",
        "rich",
        "npufit.backends",
    }
    assert not heavy & modules


@pytest.mark.slow
def test_check_imports_no_compiler_and_one_backend(save):
    modules = modules_after(f"npufit.check({str(save(small_net()))!r}, 'rk3588')")
    loaded = {name for name in modules if re.search(r"\.vendors\.\w+\.(backend|compiler)$", name)}
    assert loaded == {"npufit.vendors.rockchip.backend"}
