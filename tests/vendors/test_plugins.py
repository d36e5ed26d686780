"""A vendor in another package: examples/npufit-toy, as a wheel that pip installs offline."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tomlkit

from graphs import normal_inputs, of, run, small_net

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "npufit-toy"
pytestmark = pytest.mark.slow


def install(site, name, files, entry_points):
    """Writes the wheel itself, as a build backend would have to be downloaded."""
    info = f"{name}-1.0.dist-info"
    points = "".join(f"{key} = {value}\n" for key, value in entry_points.items())
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[npufit.vendors]\n{points}",
        f"{info}/RECORD": "",
    }
    wheel = site.parent / f"{name}-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    options = ["--no-index", "--no-deps", "--disable-pip-version-check", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, wheel], check=True)
    return site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    sources = [path for path in EXAMPLE.glob("npufit_toy/**/*") if path.suffix in (".py", ".toml")]
    files = {source.relative_to(EXAMPLE).as_posix(): source.read_text() for source in sources}
    project = tomlkit.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    site = tmp_path_factory.mktemp("toy") / "site"
    return install(site, "npufit_toy", files, project["entry-points"]["npufit.vendors"])


def python_with(site, *words):
    paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *map(str, words)],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )


def npufit_with(site, *words):
    return python_with(site, "-m", "npufit", *words)


def test_check_build_and_run(site, save, cli, tmp_path):
    path = save(
        of("a = Conv(x, w) [odd] b = Atan(a) y = Relu(b)", (1, 16, 64, 64), w=(8, 16, 3, 3))
    )
    checked = npufit_with(site, "check", path, "--target", "toy1", "--json")
    (finding,) = json.loads(checked.stdout)["findings"]
    assert (checked.returncode, finding["nodes"], finding["verdict"]) == (1, ["odd"], "refused")

    built = npufit_with(site, "build", path, "--target", "toy1", "-o", bundle := tmp_path / "b")
    assert built.returncode == 0, built.stdout + built.stderr
    assert "ran in toysim" in " ".join(built.stdout.split())
    parts = json.loads((bundle / "manifest.json").read_text())["parts"]
    assert [(part["file"], part["engine"]) for part in parts] == [
        ("part0.toy", "toy"),
        ("part1.onnx", "onnxruntime"),
    ]

    np.savez(tmp_path / "in.npz", **(feeds := normal_inputs(path)))
    words = ("run", bundle, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert json.loads(npufit_with(site, *words, "--json").stdout)["engine"] == "toysim"
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], run(path, feeds)["y"], atol=1e-4)

    without = cli(*words)
    assert (without.status, "Install its vendor's plug-in" in without.err) == (2, True)


def test_fix_knows_its_suffix(site, save, tmp_path):
    words = ("fix", save(small_net()), "--target", "toy1", "-o", tmp_path / "fitted.toy")
    assert "writes an ONNX file" in npufit_with(site, *words).stderr


def test_a_cache_key_follows_its_code(site, tmp_path):
    copy = shutil.copytree(site, tmp_path / "site")
    words = ("-c", "from npufit.backends.cache import key_of; print(key_of([], []))")
    before = python_with(copy, *words).stdout
    with (copy / "npufit_toy" / "backend.py").open("a") as file:
        file.write("FIXED = True\n")
    assert python_with(copy, *words).stdout not in ("", before)


def test_the_contract_test_finds_it(site, tmp_path):
    contract = ROOT / "tests" / "backends" / "test_contract.py"
    options = ["-k", "toy1", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner"]
    done = python_with(site, "-m", "pytest", contract, *options)
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout


def test_a_bad_profile_is_named_and_the_other_targets_work(site, save, tmp_path):
    profiles = shutil.copytree(site, tmp_path / "site") / "npufit_toy" / "profiles"
    (good,) = profiles.glob("toy1/*.toml")
    bad = {
        "cut": "format = ",
        "typo": "colour = 1\n" + good.read_text(),
        "alien": good.read_text().replace('backend = "toy"', 'backend = "tyo"'),
    }
    for name, text in bad.items():
        (profiles / name).mkdir()
        (profiles / name / good.name).write_text(text)
    for words in (["targets"], ["check", save(small_net()), "--target", "all"]):
        done = npufit_with(tmp_path / "site", *words)
        assert (done.returncode, "toy1" in done.stdout, "rk3588" in done.stdout) == (0, True, True)
        assert all(f"the target {name} is left out" in done.stderr for name in bad)


def test_a_measure_whose_code_is_taken_is_named(site, tmp_path):
    package = shutil.copytree(site, tmp_path / "site") / "npufit_toy"
    (package / "measures.py").write_text(
        "from npufit.profiles.measure import Measure\n"
        "OWN = {'old': Measure('NF112', 'its age', len), 'new': Measure('TOY1', 'its mood', len)}\n"
    )
    with (package / "__init__.py").open("a") as file:
        file.write("VENDOR.measures = 'npufit_toy.measures:OWN'\n")
    done = npufit_with(tmp_path / "site", "explain")
    assert (done.returncode, "its mood" in done.stdout, "its age" in done.stdout) == (
        0,
        True,
        False,
    )
    assert "measure old needs another code" in done.stderr


def test_a_broken_plugin_is_named_and_the_others_work(save, tmp_path):
    files = {
        "broken.py": "import its_missing_runtime",
        "twin.py": "from npufit.vendors.rockchip import VENDOR",
    }
    points = {"broken": "broken:VENDOR", "twin": "twin:VENDOR", "odd": "math:pi"}
    site = install(tmp_path / "site", "broken", files, points)
    done = npufit_with(site, "check", save(small_net()), "--target", "rk3588")
    said = " ".join(done.stderr.split())
    assert done.returncode == 0
    assert all(word in said for word in ("its_missing_runtime", "engine 'rknn'", "not an instance"))
