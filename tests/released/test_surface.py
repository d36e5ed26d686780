"""All that a release offered still works. Adding to it is free.

Each release's surface.json is its record. If a test here fails, change the code, not the record.
"""

import json
import sys

import pytest

import npufit

import surface

RECORDS = {path.name: json.loads((path / "surface.json").read_text()) for path in surface.RELEASES}
NET = surface.RELEASES[0] / "models" / "net.onnx"
MARKS = {
    **dict.fromkeys(("build tuned", "bench", "sweep"), pytest.mark.slow),
    **dict.fromkeys(("check compiler", "reduce", "probe", "build compiled"), pytest.mark.rknn),
}


@pytest.fixture(params=RECORDS)
def record(request):
    return RECORDS[request.param]


@pytest.fixture
def among_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(surface.copy_files(tmp_path / "released"))


def assert_takes_the_same_calls(old, new):
    positional = [param for param in old if param[1] != "KEYWORD_ONLY"]
    assert [param[:2] for param in new[: len(positional)]] == [param[:2] for param in positional]
    defaults = {name: default for name, _, default in new}
    for name, _, default in old:
        assert name in defaults
        assert default in (None, defaults.pop(name)), f"the default of {name} has changed"
    assert None not in defaults.values(), "a new parameter needs a default"


def test_the_public_names(record):
    assert {*record["names"]["all"]} <= {*npufit.__all__}
    assert all(hasattr(npufit, name) for name in record["names"]["all"])
    assert issubclass(npufit.NpufitError, Exception)


def in_each_record(section):
    return [
        pytest.param(name, old, id=f"{commit}-{name}")
        for commit, record in RECORDS.items()
        for name, old in record[section].items()
    ]


@pytest.mark.parametrize(("name", "old"), in_each_record("functions"))
def test_a_function_keeps_its_keywords_and_defaults(name, old):
    assert_takes_the_same_calls(old, surface.parameters(getattr(npufit, name)))


@pytest.mark.parametrize(("name", "old"), in_each_record("fields"))
def test_a_result_keeps_its_fields(name, old):
    assert not {*old} - {*surface.result_fields(getattr(npufit, name))}


def test_a_loaded_bundle_its_stream_and_a_pool_keep_their_members(record, among_the_files):
    for kind, members in surface.objects().items():
        for name, parameters in record.get(kind, {}).items():
            assert_takes_the_same_calls(parameters or [], members[name] or [])
    with npufit.load("onnxruntime-fp32") as model:
        assert all(hasattr(model.inputs[0], name) for name in record["names"]["input_fields"])


def test_each_flag_reaches_the_same_keyword_with_the_same_value(record):
    for line, old in record["lines"].items():
        new = surface.call_for(line)
        assert old.items() <= new.items(), line
        new = {key: value for key, value in new.items() if key not in ("json", "verbose")}
        function = getattr(npufit, new.pop("function"))
        assert new.keys() <= {name for name, *_ in surface.parameters(function)}, line


def test_version(cli, capfd):
    with pytest.raises(SystemExit, match="0"):
        cli("--version")
    assert capfd.readouterr().out == f"npufit {npufit.__version__}\n"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, ())) for name in surface.COMMANDS]
)
def test_a_command_keeps_its_exit_status_and_its_json(among_the_files, name):
    new = surface.outcome(surface.COMMANDS[name])
    first = RECORDS["9d7565f"]["json"]
    for old in (RECORDS["dd7deea"]["json"][name], *([first[name]] if name in first else [])):
        assert new["status"] == old["status"]
        assert not old["keys"].keys() - new["keys"].keys()
        for path, types in old["keys"].items():
            # With no type, the value was null, as that of a toolchain that is not installed.
            assert not types or {*new["keys"][path]} <= {*types}, path


def test_each_variable_has_a_test(record):
    """Below, or for NPUFIT_BOARD_PYTHON in tests/remote/test_boards.py."""
    pythons = {f"{name}_PYTHON" for name in ("RKNN", "HORIZON", "QUALCOMM", "SOPHGO", "BOARD")}
    tested = {f"NPUFIT_{name}" for name in ("HOME", "CACHE", "TIMEOUT", *pythons)}
    assert {*record["variables"]["all"]} <= tested


def test_npufit_home_holds_a_toolchain_that_the_release_installed(no_toolkit, tmp_path):
    versions = {"rknn": "2.5.0", "horizon": "1.24.3", "qualcomm": "2.7.0", "sophgo": "1.30.2"}
    for name in map("-".join, versions.items()):
        (folder := tmp_path / "home" / "sdk" / name).joinpath("bin").mkdir(parents=True)
        (folder / "bin" / "python").symlink_to(sys.executable)
        (folder / "npufit-complete").touch()
    found = {sdk.name: sdk.python for sdk in npufit.sdk_list().sdks if sdk.installed}
    assert all(found[name].is_relative_to(tmp_path / "home") for name in versions)


@pytest.mark.parametrize(
    ("variable", "target"),
    [
        ("NPUFIT_RKNN_PYTHON", "rk3588"),
        ("NPUFIT_HORIZON_PYTHON", "x5"),
        ("NPUFIT_QUALCOMM_PYTHON", "sm8650"),
        ("NPUFIT_SOPHGO_PYTHON", "bm1684x"),
    ],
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
    assert (outcome.status, "NPUFIT_TIMEOUT" in outcome.out) == (1, True)
