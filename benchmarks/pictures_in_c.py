"""Whether the exported `predict` gives Python's detections, picture by picture.

    python benchmarks/pictures_in_c.py BUNDLE PHOTOS [--count 100] [-D NAME=VALUE ...]

A bundle for `cpu` or Sophgo runs with the real library. One for rv1106 runs under qemu with the
tests' stand-in, which computes in Rockchip's simulator. Give CMake a libjpeg and a libpng for
armhf with -D.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

import npufit
from npufit.backends import sdk
from npufit.runtime.manifest import read_manifest
from npufit.vendors.sophgo.recipe import RECIPE as SOPHGO

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))

from c_projects import SYSTEMS, cmake
from chips import STAND_INS, Chip, build_library


def project_of(bundle, scratch, variables):
    folder, root = npufit.export(bundle, scratch / "c").output, scratch / "sdk"
    engines = {part.engine for part in read_manifest(bundle).parts}
    if "rknn" in engines:
        build_library("rknnmrt", root, SYSTEMS["armhf"][0])
        return cmake(folder, "armhf", RKNN_ROOT=root, **variables)
    if "sophgo" in engines:
        libraries = next(sdk.require(SOPHGO, None).python.parents[1].glob("lib/*/*/tpu_mlir/lib"))
        root.mkdir()
        (root / "include").symlink_to(STAND_INS / "c" / "include")
        (root / "lib").symlink_to(libraries)
        return cmake(folder, sanitize=False, SOPHGO_ROOT=root)
    return cmake(folder, sanitize=False)


def numbers(result, key):
    return np.ravel([found.get(key, ()) for found in result["detections"]])


def measure(bundle, files, scratch, variables):
    project = project_of(bundle, scratch, variables)
    command = [*SYSTEMS[project.system][1], "build/predict", "model", *files, "--json"]
    with closing(Chip(bundle.parent)) as chip:
        places = {"STAND_IN_CHIP": chip.address, "LD_LIBRARY_PATH": str(scratch / "sdk" / "lib")}
        done = subprocess.run(
            command, cwd=project.folder, env=os.environ | places, stdout=subprocess.PIPE, check=True
        )
    in_python = npufit.predict(bundle, files).results
    pairs = list(zip(json.loads(done.stdout)["results"], in_python, strict=True))
    alike = [pair for pair in pairs if np.array_equal(*(numbers(own, "class") for own in pair))]
    gaps = {
        f"largest_{key}_gap": max(
            np.abs(numbers(c, key) - numbers(python, key)).max(initial=0) for c, python in alike
        )
        for key in ("box", "keypoints", "score")
    }
    found = sum(len(result["detections"]) for result in in_python)
    return {"pictures": len(pairs), "with_the_same_classes": len(alike), "detections": found} | gaps


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("bundle", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("-D", dest="variables", action="append", default=[])
    given = parser.parse_args()
    photos = sorted(given.photos.resolve().iterdir())[: given.count]
    variables = dict(pair.split("=", 1) for pair in given.variables)
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(given.bundle.resolve(), photos, Path(scratch), variables)))
