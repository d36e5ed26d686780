import itertools
import json
import logging
import os
import shutil
import sys
from dataclasses import dataclass

import onnx
import pytest

import npufit
from npufit.cli.main import main

from c_projects import ON_BOARD
from chips import STAND_INS, Chip

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

TOOLCHAINS = ("horizon", "qualcomm", "rknn", "sophgo")
ATC = """#!{python}
import os, re, sys
options = dict(word[2:].split("=", 1) for word in sys.argv[1:])
model = open(options["model"], "rb").read()
if not re.fullmatch("[A-Za-z0-9./_\\u4e00-\\u9fa5-]+", os.path.realpath(options["model"])):
    sys.exit("ATC run failed\\nE10001: The path of --model has a letter that is not allowed.")
for shape in options["input_shape"].split(";") if "input_shape" in options else ():
    if ":" not in shape:
        sys.exit("ATC run failed\\nE10002: --input_shape is not valid.")
if options.get("enable_compress_weight", "true") not in ("true", "false"):
    sys.exit("ATC run failed\\nE10005: --enable_compress_weight is true or false.")
if b"refuse" in model:
    code = os.environ.get("STAND_IN_CODE", "EZ3003")
    cause = "\\n    Possible Cause: " + "The operator is not supported. " * 12
    sys.exit(f"ATC run failed\\n{{code}}: No kernel is found for [refuse], optype [Erf].{{cause}}")
open(options["output"] + ".om", "w").write(" ".join(sys.argv[2:]))
print("ATC run success, welcome to the next use.")
"""


def pytest_runtest_setup(item):
    for name in filter(item.get_closest_marker, TOOLCHAINS):
        if not any(sdk.installed for sdk in npufit.sdk_list().sdks if sdk.name == name):
            stop = pytest.fail if os.environ.get("CI") else pytest.skip
            needs = ", which needs micromamba or conda" if name in ("horizon", "sophgo") else ""
            stop(f"the toolchain is not installed: run `npufit sdk install {name}`{needs}")
    for mark in item.iter_markers("board"):
        missing = [arg for arg in mark.args if not shutil.which(arg)]
        if missing or not ON_BOARD.is_dir():
            stop = pytest.fail if os.environ.get("CI") else pytest.skip
            stop(f"install {missing[0]}" if missing else "run `make .venv/board`")


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path_factory, monkeypatch):
    """Each test meets the real compiler, not another test's results."""
    monkeypatch.setenv("NPUFIT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def no_toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUFIT_HOME", str(tmp_path / "home"))
    for name in TOOLCHAINS:
        monkeypatch.delenv(f"NPUFIT_{name.upper()}_PYTHON", raising=False)


@pytest.fixture
def atc(tmp_path, monkeypatch):
    """No atc is to be had, so this script answers as its documents say."""
    script = tmp_path / "atc"
    script.write_text(ATC.format(python=sys.executable))
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    return script


@pytest.fixture
def chip(tmp_path, monkeypatch):
    chip = Chip(tmp_path)
    monkeypatch.setenv("STAND_IN_CHIP", chip.address)
    yield chip
    chip.close()


@pytest.fixture
def install(chip, monkeypatch):
    """Makes this process a board, with a vendor's stand-in as its library."""
    for name in ("_nameToLevel", "_levelToName"):
        monkeypatch.setattr(logging, name, dict(getattr(logging, name)))

    def install(vendor):
        monkeypatch.syspath_prepend(STAND_INS)
        monkeypatch.syspath_prepend(STAND_INS / vendor)

    yield install
    for name in ("acl", "rknnlite", "rknnlite.api"):
        sys.modules.pop(name, None)


@pytest.fixture
def save(tmp_path):
    numbers = itertools.count()

    def save(model, name=None, **options):
        path = tmp_path / (name or f"model{next(numbers)}.onnx")
        onnx.save(model, path, **options)
        return path

    return save


@pytest.fixture
def fix(save):
    """Fits a model without the compiler. Returns the original's path and the result."""

    def fix(model, target="rk3588", **options):
        path = save(model)
        output = path.with_suffix(".fixed.onnx")
        return path, npufit.fix(path, target, output, **{"compiler": False, **options})

    return fix


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    def cli(*words):
        capfd.readouterr()
        status = main([str(word) for word in words])
        return Outcome(status, *capfd.readouterr())

    return cli
