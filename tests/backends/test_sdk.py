import logging
import sys
import zipfile
from dataclasses import replace

import pytest

import npufit
from npufit.backends import sdk

pytestmark = pytest.mark.usefixtures("no_toolkit")


@pytest.fixture
def recipe(tmp_path):
    """A toolchain of one small wheel, so that real pip installs it with no index."""
    wheel = tmp_path / "toy-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("toy.py", "")
        archive.writestr(
            "toy-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: toy\nVersion: 1.0"
        )
        archive.writestr("toy-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("toy-1.0.dist-info/RECORD", "")
    here = f"{sys.version_info.major}.{sys.version_info.minor}"
    return sdk.Recipe(
        "toy",
        "toy",
        ["1.0"],
        [here],
        "Toy's, 1 KB.",
        lambda _: [["--no-index", str(wheel)]],
        "import toy",
        "print('1.0')",
    )


@pytest.mark.slow
def test_an_interrupted_installation_is_not_used_and_restarts(recipe, caplog):
    caplog.set_level(logging.INFO, "npufit")
    with pytest.raises(npufit.NpufitError, match="failed"):
        sdk.install(replace(recipe, installs=lambda _: [["--no-index", "absent.whl"]]), None)
    assert caplog.messages[0].startswith("Toy's, 1 KB.")
    assert sdk.find(recipe, None) is None

    made = sdk.install(recipe, None)
    assert sdk.find(recipe, None) == made
    caplog.clear()
    assert sdk.install(recipe, None) == made
    assert caplog.messages == []


def test_horizon_says_how_to_get_micromamba(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    outcome = cli("sdk", "install", "horizon")
    assert outcome.status == 2
    assert "needs micromamba or conda" in outcome.err


def test_list_without_a_toolkit(cli):
    assert not any(sdk["installed"] for sdk in cli("sdk", "list", "--json").json["sdks"])


def test_a_named_interpreter_without_the_toolkit(cli, monkeypatch):
    monkeypatch.setenv("NPUFIT_RKNN_PYTHON", sys.executable)
    outcome = cli("sdk", "list")
    assert outcome.status == 2
    assert "NPUFIT_RKNN_PYTHON" in outcome.err


@pytest.mark.parametrize("words", [["rkn"], ["rknn", "--toolkit", "9.9"]])
def test_what_cannot_be_installed(cli, words):
    outcome = cli("sdk", "install", *words)
    assert outcome.status == 2
    assert "Choose from" in outcome.err
