"""`npufit sweep` of 10 generated models, on a scheduler whose workers share no folder.

python benchmarks/sweep.py [--target rk3588,sm8650,cpu] [--only-speed] [--core-each]

It times one worker and two, kills one of two midway, and compares each sweep with single builds.
Each run starts with empty caches. With --core-each, a worker and its builds are held to one core.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import psutil
from distributed import Client

ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu")
NETWORK = """
<ir_version: 8, opset_import: ["" : 17]>
net (float[1, 3, 32, 32] x) => (float[1, 10] y) {{
    a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, first)
    b = {activation}(a)
    c = Conv<pads = [1, 1, 1, 1]>(b, second)
    d = {join}(b, c)
    e = MaxPool<kernel_shape = [4, 4], strides = [4, 4]>(d)
    f = Flatten(e)
    y = Gemm<transB = 1>(f, last)
}}"""
WEIGHTS = {"first": (16, 3, 3, 3), "second": (16, 16, 3, 3), "last": (10, 256)}
SET_CHILD_SUBREAPER = 36


def make_models(folder):
    random = np.random.default_rng(0)
    for activation, join in product(ACTIVATIONS, ("Add", "Mul")):
        model = onnx.parser.parse_model(NETWORK.format(activation=activation, join=join))
        for name, shape in WEIGHTS.items():
            array = np.float32(random.normal(size=shape) / np.sqrt(np.prod(shape[1:])))
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        onnx.save(model, file := folder / f"{activation}{join}.onnx")
        yield file


def start(folder, *words):
    """A process with a working folder, a cache and temporary files of its own."""
    folder.mkdir(parents=True)
    own = {"NPUFIT_CACHE": str(folder / "cache"), "TMPDIR": str(folder)}
    with (folder / "out").open("w") as out, (folder / "log").open("w") as log:
        command = [sys.executable, "-m", *words]
        return subprocess.Popen(command, cwd=folder, env=os.environ | own, stdout=out, stderr=log)


def facts(result, bundle, error, seconds):
    """What a build gave. The answers that it stored stand for the vendor's file."""
    files = json.loads((bundle / "manifest.json").read_text())["files"] if result["ok"] else {}
    same = {name: file for name, file in files.items() if name.endswith((".onnx", ".npz"))}
    return result["ok"], result["verified"], result["layers"], error, seconds, [*files], same


def single(folder, model, target):
    start(folder, "npufit", "build", model, "--target", target, "-o", "bundle", "--json").wait()
    result = json.loads((folder / "out").read_text())
    built = [comparison for comparison in result["comparisons"] if comparison["subject"] == "built"]
    error = max((output["error"] for c in built for output in c["outputs"]), default=None)
    seconds = result["estimate"] and result["estimate"]["seconds"]
    return facts(result, folder / "bundle", error, seconds)


def clocks():
    """Wall time, the CPU time of this process and all below it, and that of all others."""
    times, me, own = psutil.cpu_times(), psutil.Process(), 0.0
    for process in (me, *me.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            own += sum(process.cpu_times()[:4])
    busy = times.user + times.nice + times.system + times.steal
    return np.array([time.perf_counter(), own, busy - own])


def sweep(folder, models, targets, cores, count, kill=False):
    """Returns its seconds, and the facts of each row."""

    def dask(name, *words):
        local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        process = stack.enter_context(start(folder / name, "dask", *words, *local))
        stack.callback(process.terminate)
        return process

    with ExitStack() as stack:
        file, output = folder / "scheduler.json", folder / "user" / "results"
        dask("scheduler", "scheduler", "--port", "0", "--scheduler-file", file)
        with Client(scheduler_file=str(file)) as client:
            address = client.scheduler.address
            words = "worker", address, "--no-nanny", "--nthreads", "1"
            workers = [dask(f"worker-{number}", *words) for number in range(count)]
            for worker, core in zip(workers, cores, strict=False):
                os.sched_setaffinity(worker.pid, {core})  # before it starts any thread
            client.wait_for_workers(count, timeout=60)
        words = "--target", ",".join(targets), "--scheduler", address, "-o", output
        began = clocks()
        user = start(folder / "user", "npufit", "sweep", *models, *words)
        while kill and user.poll() is None:
            half = len([*output.glob("*/*/manifest.json")]) >= len(models) * len(targets) / 2
            if half and [*(folder / "worker-0").glob("npufit-*/made")]:  # it is in a build
                workers[0].kill()
                break
            time.sleep(0.05)
        user.wait()
        seconds, own, others = clocks() - began
    again = (folder / "user" / "log").read_text().count("its task starts again")
    rows = json.loads((output / "sweep.json").read_text())["rows"]
    verified = sum(row["verified"] for row in rows)
    print(
        f"{folder.name}: {seconds:.1f} s (CPU {own:.1f} s), {verified} of {len(rows)} verified, "
        f"{again} started again; other programs took {others / seconds:.2f} cores",
        flush=True,
    )
    return seconds, [
        facts(row, output / str(row["bundle"]), row["error"], row["estimated_seconds"])
        for row in rows
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="rk3588,sm8650,cpu")
    parser.add_argument("--only-speed", action="store_true")
    parser.add_argument("--core-each", action="store_true")
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0)) * options.core_each
    ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans count as our load too
    with tempfile.TemporaryDirectory() as scratch:
        root, targets = Path(scratch), options.target.split(",")
        models = [*make_models(root)]
        runs = {"two workers": sweep(root / "two workers", models, targets, cores, 2)}
        runs["one worker"] = sweep(root / "one worker", models, targets, cores, 1)
        ratio = runs["one worker"][0] / runs["two workers"][0]
        print(f"two workers are {ratio:.2f} times as fast as one", flush=True)
        if options.only_speed:
            return 0
        runs["one killed"] = sweep(root / "one killed", models, targets, cores, 2, kill=True)
        cells = [*product(models, targets)]
        singles = [single(root / f"{path.stem}-{target}", path, target) for path, target in cells]
    for name, (_, rows) in runs.items():
        unequal = [trio for trio in zip(cells, rows, singles, strict=True) if trio[1] != trio[2]]
        print(f"{name}: {len(rows) - len(unequal)} of {len(rows)} rows equal the single builds")
        for (model, target), row, wanted in unequal:
            print(f"  {model.name} for {target}\n    sweep:  {row}\n    single: {wanted}")
    return any(rows != singles for _, rows in runs.values())


if __name__ == "__main__":
    sys.exit(main())
