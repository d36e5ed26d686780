"""A cold `npufit build` for rk3588, against a plain script for rknn-toolkit2, in turns.

python benchmarks/build_speed.py MODEL.onnx [--samples 3] [--turns 5]

Both get the same samples. The script builds the model in fp16, exports it and simulates them.
The toolkit refuses opsets past 19, so the script gets the file from `npufit fix`, which is not
timed. Times are of whole process trees.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from npufit.backends import sdk
from npufit.vendors.rockchip.recipe import RECIPE

PLAIN = """
import sys
import numpy as np
from rknn.api import RKNN

rknn = RKNN()
rknn.config(target_platform="rk3588")
assert rknn.load_onnx(sys.argv[1]) == 0
assert rknn.build(do_quantization=False) == 0
assert rknn.export_rknn("model.rknn") == 0
assert rknn.init_runtime() == 0
for file in sys.argv[2:]:
    arrays = list(np.load(file).values())
    assert rknn.inference(arrays, data_format=["nchw"] * len(arrays))
"""


def write_samples(model, count, folder):
    random, graph = np.random.default_rng(0), onnx.load(model, load_external_data=False).graph
    shapes = {s.name: [d.dim_value for d in s.type.tensor_type.shape.dim] for s in graph.input}
    for number in range(count):
        arrays = {name: np.float32(random.normal(size=shape)) for name, shape in shapes.items()}
        np.savez(file := folder / f"{number}.npz", **arrays)
        yield file


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def seconds(command):
    """Wall time and CPU time, in a new folder with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"NPUFIT_CACHE": str(Path(folder, "cache"))}
        wall, cpu = time.perf_counter(), cpu_seconds()
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return time.perf_counter() - wall, cpu_seconds() - cpu


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=lambda path: Path(path).absolute())
parser.add_argument("--samples", type=int, default=3, help="as many as `build` draws by itself")
parser.add_argument("--turns", type=int, default=5)
options = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    (folder := Path(scratch, "samples")).mkdir()
    samples = [*write_samples(options.model, options.samples, folder)]
    npufit, job = [sys.executable, "-m", "npufit"], [options.model, "--target", "rk3588"]
    seconds([*npufit, "fix", *job, "--no-compiler", "-o", fixed := Path(scratch, "fixed.onnx")])
    commands = {
        "npufit": [*npufit, "build", *job, "--inputs", folder, "-o", "bundle"],
        "script": [sdk.require(RECIPE, None).python, "-c", PLAIN, fixed, *samples],
    }
    turns = []
    for turn in range(options.turns):
        times = {name: seconds(commands[name]) for name in sorted(commands, reverse=bool(turn % 2))}
        turns.append(np.divide(times["npufit"], times["script"]))
        said = (f"{name} {times[name][0]:.1f} s (CPU {times[name][1]:.1f} s)" for name in commands)
        print(", ".join(said), flush=True)
for name, ratios in zip(("wall", "CPU"), np.transpose(turns), strict=True):
    middle = statistics.median(ratios)
    print(f"{name} time: median ratio {middle:.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")
