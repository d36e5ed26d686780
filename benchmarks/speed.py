"""Tuned cpu bundles against each engine on the original, in turns in one process.

    python benchmarks/speed.py FOLDER [--threads 1] [--tune 120] [--only face,start]
                               [--released CHECKOUT]

A model NAME.onnx that FOLDER lacks is generated, or exported from its pretrained weights.
NAME-int8 is that model in int8, on seeded samples. CHECKOUT is an earlier npufit, whose tuned
bundle of the face network then takes its turns too.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

import numpy as np
import onnx
from engines import in_onnxruntime, in_openvino
from timing import in_turns, peak

import npufit
from npufit.analysis.random_samples import seeded_samples
from npufit.graph.io import load_model
from npufit.graph.simplifying.simplify import simplify
from npufit.graph.work import count_operations

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "models"))
from graphs import eye_conv, unfold
from networks import face_net

GENERATED = {
    "face": face_net,
    "unfold": lambda: unfold((16, 1, 319, 319), (127, 127), (8, 8)),
    "patches": lambda: eye_conv(319, 127, 8),
}
PRETRAINED = ("mobilenet", "efficientnet", "resnet", "minilm", "dinov2")
BARE = {
    "onnxruntime": """import onnxruntime as o
s = o.SessionOptions(); s.intra_op_num_threads = 1
o.InferenceSession("model.onnx", s).run(None, feeds)""",
    "openvino": """import openvino as o
settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
o.Core().compile_model("model.onnx", "CPU", settings)(feeds)""",
    "tvm": """import tvm; from tvm.runtime.vm import VirtualMachine as V
V(tvm.runtime.load_module("./model.so"), tvm.cpu())["main"](tvm.runtime.tensor(feeds["x"]))""",
}


def model_path(folder, name):
    path = folder / f"{name}.onnx"
    if not path.exists() and name in GENERATED:
        onnx.save(GENERATED[name](), path)
    elif not path.exists():
        script = Path(__file__).with_name("export_pretrained.py")
        subprocess.run([sys.executable, script, folder, name], check=True)
    return path


def in_pytorch(path, feeds, threads):
    """The face network's four operators, as PyTorch's own calls."""
    import torch
    from torch.nn import functional

    torch.set_num_threads(threads)
    graph = onnx.load(path).graph
    known = {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in graph.initializer}
    known |= {name: torch.tensor(array) for name, array in feeds.items()}
    calls = {
        "Conv": lambda x, w, b=None, strides=1, pads=(0, 0), group=1, **_: functional.conv2d(
            x, w, b, strides, pads[:2], 1, group
        ),
        "PRelu": lambda x, slope: functional.prelu(x, slope.ravel()),
        "Add": torch.add,
        "Reshape": lambda x, shape, **_: x.reshape(shape.tolist()),
    }
    steps = [
        (
            calls[n.op_type],
            [*n.input],
            n.output[0],
            {a.name: onnx.helper.get_attribute_value(a) for a in n.attribute},
        )
        for n in graph.node
    ]

    @torch.inference_mode()
    def run():
        tensors = dict(known)
        for call, inputs, output, attributes in steps:
            tensors[output] = call(*map(tensors.get, inputs), **attributes)
        return tensors[output]

    return run


def released_bundle(checkout, path, folder, threads, tune):
    words = ["build", path, "--target=cpu", f"--tune={tune}", f"--threads={threads}", "-o", folder]
    own = os.environ | {"PYTHONPATH": str(checkout / "src")}
    subprocess.run([sys.executable, "-m", "npufit", *words], env=own, check=True)
    return npufit.load(folder)


def compare(label, path, scratch, threads, tune, released):
    model = load_model(path).model
    simplify(model)
    (feeds,) = seeded_samples(model.graph, 1)
    precision = "int8" if label.endswith("-int8") else "fp32"
    options = {"inputs": seeded_samples(model.graph, 40)} if precision == "int8" else {}
    if path.stem == "face":  # with random weights, its output would be taken for classes
        options["task"] = "embedding"
    result = npufit.build(
        path, "cpu", scratch / label, threads=threads, tune=tune, precision=precision, **options
    )
    error = max(output.error for output in result.comparisons[-1].outputs)
    with npufit.load(result.bundle) as bundle:
        runs = {
            "npufit": lambda: bundle.run(feeds),
            "onnxruntime": partial(in_onnxruntime(path, threads), feeds),
            "openvino": partial(in_openvino(path, threads), feeds),
        }
        if path.stem == "face":
            runs["pytorch"] = in_pytorch(path, feeds, threads)
        if label == "face" and released:
            earlier = released_bundle(released, path, scratch / "released", threads, tune)
            runs["released"] = lambda: earlier.run(feeds)
        if path.stem in ("unfold", "patches"):
            source = max(bundle.run(feeds).values(), key=np.size).copy()
            target = source.copy()
            runs["memcpy"] = lambda: np.copyto(target, source)
        times = in_turns(runs)
    ours = times.pop("npufit")
    ratios = ", ".join(f"{name} {seconds / ours:.2f}" for name, seconds in times.items())
    most = peak(scratch, threads, precision)
    share = count_operations(model.graph) / ours / most
    work = "" if "memcpy" in times else f"; {share:.0%} of the peak of {most / 1e9:.0f} G/s"
    print(f"{label}: {ours * 1e3:.3g} ms, error {error:.1g}; speed against {ratios}{work}")
    print(f"  {result.tuning.reason}, after {result.tuning.seconds:.0f} s")
    for candidate in result.tuning.candidates[:4]:
        print(
            f"    {candidate.engine}, {candidate.form}: {candidate.seconds}, {candidate.outcome}",
            flush=True,
        )


def start_up(path, scratch):
    for engine, bare in BARE.items():
        folder = npufit.build(path, "cpu", scratch / engine, engine=engine, threads=1).bundle
        start = "import numpy; feeds = dict(numpy.load('sample.npz'))\n"
        scripts = {"npufit": "import npufit; npufit.load('.').run(feeds)", "bare": bare}
        runs = {
            name: partial(
                subprocess.run, [sys.executable, "-c", start + script], cwd=folder, check=True
            )
            for name, script in scripts.items()
        }
        times = in_turns(runs, 8)
        print(f"first result in {engine}: {times['npufit'] / times['bare']:.2f} of a bare script's")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tune", type=float, default=120)
    parser.add_argument("--only", default=",".join([*GENERATED, "face-int8", *PRETRAINED, "start"]))
    parser.add_argument("--released", type=Path)
    arguments = parser.parse_args()
    folder, threads = arguments.folder, arguments.threads
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for label in arguments.only.split(","):
            os.environ["NPUFIT_CACHE"] = str(scratch / f"cache-{label}")
            path = model_path(folder, "face" if label == "start" else label.removesuffix("-int8"))
            if label == "start":
                start_up(path, scratch)
            else:
                compare(label, path, scratch, threads, arguments.tune, arguments.released)


if __name__ == "__main__":
    main()
