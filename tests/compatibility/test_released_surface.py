"""All that commit 9d7565f offered still works. Adding to it is free.

tests/released/surface.json is its record. If a test here fails, change the code, not the record.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest

import npufit

import surface

RELEASED = Path(__file__).parents[1] / "released"
RECORD = json.loads((RELEASED / "surface.json").read_text())
NET = RELEASED / "models" / "net.onnx"
SLOW = ("build tuned", "bench")


def assert_takes_the_same_calls(old, new):
    positional = [each for each in old if each[1] != "KEYWORD_ONLY"]
    assert [each[:2] for each in new[: len(positional)]] == [each[:2] for each in positional]
    defaults = {name: default for name, _, default in new}
    for name, _, default in old:
        assert name in defaults
        assert default in (None, defaults.pop(name)), f"the default of {name} has changed"
    assert None not in defaults.values(), "a new parameter needs a default"


def test_the_public_names():
    assert {*RECORD["names"]["all"]} <= {*npufit.__all__}
    assert all(hasattr(npufit, name) for name in RECORD["names"]["all"])
    assert issubclass(npufit.NpufitError, Exception)


@pytest.mark.parametrize("name", RECORD["functions"])
def test_a_function_keeps_its_keywords_and_defaults(name):
    assert_takes_the_same_calls(
        RECORD["functions"][name], surface.parameters(getattr(npufit, name))
    )


@pytest.mark.parametrize("name", RECORD["fields"])
def test_a_result_keeps_its_fields(name):
    assert not {*RECORD["fields"][name]} - {*surface.result_fields(getattr(npufit, name))}


def test_a_loaded_bundle_keeps_its_members():
    with npufit.load(RELEASED / "onnxruntime-fp32") as model:
        members = surface.members(model)
    for name, parameters in RECORD["loaded"].items():
        assert_takes_the_same_calls(parameters or [], members[name] or [])
    assert all(hasattr(model.inputs[0], name) for name in RECORD["names"]["input_fields"])


def test_each_flag_reaches_the_same_keyword_with_the_same_value():
    for line, old in RECORD["lines"].items():
        new = surface.call_for(line)
        assert old.items() <= new.items(), line
        new.pop("json", None)
        function = getattr(npufit, new.pop("function"))
        assert new.keys() <= {name for name, *_ in surface.parameters(function)}, line


def test_version(cli, capfd):
    with pytest.raises(SystemExit, match="0"):
        cli("--version")
    assert capfd.readouterr().out == f"npufit {npufit.__version__}\n"


@pytest.mark.parametrize(
    "name",
    [
        *(
            pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW))
            for name in surface.COMMANDS
        ),
        *(pytest.param(name, marks=pytest.mark.rknn) for name in surface.VENDOR_COMMANDS),
    ],
)
def test_a_command_keeps_its_exit_status_and_its_json(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    old = RECORD["json"][name]
    new = surface.outcome((surface.COMMANDS | surface.VENDOR_COMMANDS)[name])
    assert new["status"] == old["status"]
    assert not old["keys"].keys() - new["keys"].keys()
    for path, types in old["keys"].items():
        # With no type, the value was null, as that of a toolchain that is not installed.
        assert not types or {*new["keys"][path]} <= {*types}, path


def test_each_variable_has_a_test_below():
    tested = {"HOME", "RKNN_PYTHON", "HORIZON_PYTHON", "CACHE", "TIMEOUT"}
    assert {f"NPUFIT_{name}" for name in tested} == {*RECORD["variables"]["all"]}


def test_npufit_home_holds_a_toolchain_that_the_release_installed(no_toolkit, tmp_path):
    for name in ("rknn-2.5.0", "horizon-1.24.3"):
        (folder := tmp_path / "home" / "sdk" / name).joinpath("bin").mkdir(parents=True)
        (folder / "bin" / "python").symlink_to(sys.executable)
        (folder / "npufit-complete").touch()
    found = {each.name: each.python for each in npufit.sdk_list().sdks if each.installed}
    assert all(found[name].is_relative_to(tmp_path / "home") for name in ("rknn", "horizon"))


@pytest.mark.parametrize(
    ("variable", "target"), [("NPUFIT_RKNN_PYTHON", "rk3588"), ("NPUFIT_HORIZON_PYTHON", "x5")]
)
def test_a_variable_names_the_toolchains_python(tmp_path, monkeypatch, variable, target):
    monkeypatch.setenv(variable, str(tmp_path / "absent"))
    with pytest.raises(npufit.NpufitError, match=f"{variable} is .*absent"):
        npufit.check(NET, target, compiler=True)


@pytest.mark.rknn
def test_npufit_cache_holds_the_compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUFIT_CACHE", str(tmp_path))
    assert npufit.check(NET, "rk3588", compiler=True).ok
    assert any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.rknn
def test_npufit_timeout_limits_a_compile(cli, monkeypatch):
    monkeypatch.setenv("NPUFIT_TIMEOUT", "0.001")
    outcome = cli("check", NET, "--target", "rk3588", "--compiler", "--json")
    assert (outcome.status != 0, "NPUFIT_TIMEOUT" in outcome.out) == (True, True)
