"""How the time and memory of `check`, `fix` and `quantize` grow, and `fix` beside onnxsim.

    python benchmarks/scale.py nodes              from 2,000 to 20,000 nodes
    python benchmarks/scale.py quantize           from 200 to 2,000 nodes, in processor time
    python benchmarks/scale.py peer MODEL ...     against onnxsim, on three samples each
    python benchmarks/scale.py large              a model of 2.5 GB

Each figure is of a whole process: the least time of three runs (one for `quantize`), and their
highest peak.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

NPUFIT = [sys.executable, "-m", "npufit"]
# Started from this process, a child would count this one's memory as its own peak.
METER = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(os.waitstatus_to_exitcode(status), usage.ru_maxrss, usage.ru_utime + usage.ru_stime)"""


def measure(*command, runs=3, processor_time=False):
    """Seconds and megabytes."""
    seconds, peaks = [], []
    for _ in range(runs):
        start = time.perf_counter()
        said = subprocess.check_output([sys.executable, "-c", METER, *map(os.fspath, command)])
        status, kilobytes, busy = map(float, said.split())
        seconds.append(busy if processor_time else time.perf_counter() - start)
        assert status in (0, 1), command
        peaks.append(kilobytes * 1024 / 1e6)
    return min(seconds), max(peaks)


def fix(model, runs=3):
    (output := scratch / "fixed.onnx").unlink(missing_ok=True)
    words = ["fix", model, "--target", "rk3588", "--no-compiler", "-o", output]
    figures = measure(*NPUFIT, *words, runs=runs)
    assert output.exists()
    return figures


def save(nodes, weights, shape, **options):
    ends = "t0", nodes[-1].output[0]
    edges = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)] for name in ends]
    graph = helper.make_graph(nodes, "chain", *edges, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, scratch / "chain.onnx", **options)
    return scratch / "chain.onnx"


def chain(count):
    """Blocks of ten nodes, with a channel shuffle to rewrite and a constant to fold in each."""
    random, nodes = np.random.default_rng(0), []
    shapes = {"five": [1, 2, 8, 4, 4], "four": [1, 16, 4, 4]}
    weights = [numpy_helper.from_array(np.array(sizes), name) for name, sizes in shapes.items()]
    for n in range(count // 10):
        arrays = {f"w{n}": random.normal(0, 0.1, (16, 8, 1, 1)), f"k{n}": np.array(0.25)}
        weights += [numpy_helper.from_array(a.astype("f"), name) for name, a in arrays.items()]
        nodes += [
            helper.make_node("Conv", [f"t{n}", f"w{n}"], [f"a{n}"], group=2),
            helper.make_node("Reshape", [f"a{n}", "five"], [f"b{n}"]),
            helper.make_node("Transpose", [f"b{n}"], [f"c{n}"], perm=[0, 2, 1, 3, 4]),
            helper.make_node("Reshape", [f"c{n}", "four"], [f"d{n}"]),
            helper.make_node("Tanh", [f"d{n}"], [f"e{n}"]),
            helper.make_node("Sqrt", [f"k{n}"], [f"f{n}"]),
            helper.make_node("Mul", [f"e{n}", f"f{n}"], [f"g{n}"]),
            helper.make_node("Add", [f"g{n}", "t0"], [f"h{n}"]),
            helper.make_node("Identity", [f"h{n}"], [f"i{n}"]),
            helper.make_node("Relu", [f"i{n}"], [f"t{n + 1}"]),
        ]
    return save(nodes, weights, [1, 16, 4, 4])


def nodes():
    for name, job in {
        "check": lambda model: measure(*NPUFIT, "check", model, "--target", "rk3588"),
        "fix": fix,
    }.items():
        (few, low), (many, high) = job(chain(2_000)), job(chain(20_000))
        print(
            f"{name}: time x{many / few:.1f}, memory x{high / low:.1f} ({few:.1f} s, {low:.0f} MB)"
        )


def quantize():
    def seconds(count):
        (output := scratch / "int8.onnx").unlink(missing_ok=True)
        words = ["quantize", chain(count), "--inputs", scratch / "samples.npz", "-o", output]
        busy, _ = measure(*NPUFIT, *words, runs=1, processor_time=True)
        assert output.exists()
        return busy

    samples = np.random.default_rng(0).standard_normal((32, 1, 16, 4, 4), np.float32)
    np.savez(scratch / "samples.npz", t0=samples)
    few, many = seconds(200), seconds(2_000)
    print(f"quantize: time x{many / few:.1f} ({few:.1f} s, {many:.1f} s)")


def peer(*models):
    for model in map(Path, models):
        size = sum(file.stat().st_size for file in model.parent.glob(f"{model.name}*")) / 1e6
        theirs, _ = measure(sys.executable, "-m", "onnxsim", model, scratch / "simple.onnx", "3")
        ours, peak = fix(model)
        print(
            f"{model.stem}: {ours / theirs:.2f} of onnxsim's time ({ours:.1f} s); "
            f"peak {peak:.0f} MB, allowed {4 * size + 500:.0f}"
        )


def large(width=4096, layers=38):
    random, nodes, weights = np.random.default_rng(0), [], []
    for n in range(layers):
        matrix = random.standard_normal((width, width), np.float32) * np.float32(width**-0.5)
        weights.append(numpy_helper.from_array(matrix, f"w{n}"))
        onnx.external_data_helper.set_external_data(weights[-1], "chain.data")
        onnx.external_data_helper.save_external_data(weights[-1], str(scratch))
        weights[-1].ClearField("raw_data")
        nodes.append(helper.make_node("MatMul", [f"t{n}", f"w{n}"], [f"a{n}"]))
        nodes.append(helper.make_node("Softsign", [f"a{n}"], [f"t{n + 1}"]))
    seconds, peak = fix(save(nodes, weights, [1, 8, width]), runs=1)
    size = (scratch / "chain.data").stat().st_size / 1e6
    print(f"{size:.0f} MB: fix takes {seconds:.0f} s, and peaks at {peak / size:.1f} times that")


with tempfile.TemporaryDirectory() as folder:
    scratch = Path(folder)
    jobs = {"nodes": nodes, "quantize": quantize, "peer": peer, "large": large}
    jobs[sys.argv[1]](*sys.argv[2:])
