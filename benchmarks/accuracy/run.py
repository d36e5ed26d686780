"""The accuracy of int8 builds on samples that they have not seen, beside the vendor's own ways.

    python benchmarks/accuracy/run.py FOLDER [NAME ...] [--target rk3588] [--only npufit,plain]

FOLDER is from make.py. `plain` is the vendor's quantizer on the model as npufit fits it. `best`
is that with the vendor's most accurate method, and `once` times the plain build. `nncf` runs in
OpenVINO. A build's processor time includes its compiler.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import psutil

import npufit

WITH_IMITATION = Path(__file__).with_name("with_imitation.py")
VENDOR_ALONE = Path(__file__).with_name("vendor_alone.py")
BEST = {
    "rk": {"quantized_algorithm": "mmse"},
    "rv": {"quantized_algorithm": "mmse"},
    "x5": {"calibration_type": "default"},
    "bm": {"asymmetric": True},
}


def samples_of(file, count=None):
    arrays = dict(np.load(file))
    count = count or len(next(iter(arrays.values())))
    return [{name: array[at : at + 1] for name, array in arrays.items()} for at in range(count)]


def answers_of(file, samples):
    options = onnxruntime.SessionOptions()  # its fusions would round in another way
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(Path(file), options)
    types = {own.name: own.type[7:-1].replace("float", "float32") for own in session.get_inputs()}
    feeds = ({name: own[name].astype(types[name]) for name in types} for own in samples)
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def accuracy(wanted, got):
    """The signal-to-noise ratio of the centred logits, and the share of top classes that change."""
    wanted, got = (logits - logits.mean(1, keepdims=True) for logits in (wanted, got))
    ratio = np.square(wanted).sum() / np.square(got - wanted).sum()
    changed = np.mean(wanted.argmax(1) != got.argmax(1))
    return {"dB": round(10 * float(np.log10(ratio)), 1), "changed": round(float(changed), 3)}


def timed(command):
    """Its JSON, and the seconds of all its processes. A compiler's server outlives its parent."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryDirectory() as cache:
        cold = os.environ | {"NPUFIT_CACHE": cache}
        process, times = psutil.Popen(command, stdout=output, env=cold), {}
        while process.poll() is None:
            try:
                for member in (process, *process.children(recursive=True)):
                    times[member.pid] = sum(member.cpu_times()[:2])
                process.wait(1)
            except (psutil.NoSuchProcess, psutil.TimeoutExpired):
                pass
        output.seek(0)
        return json.load(output), round(sum(times.values()))


def by_vendor(stem, target, way, samples, wanted, options):
    """The way `once` simulates one sample, so that its time is that of the build."""
    fitted, answers = Path(f"{stem}-{target}-fitted.onnx"), Path(f"{stem}-{target}-{way}.npy")
    if not fitted.exists():
        given = {"precision": "int8", "inputs": f"{stem}-calibration.npz", "compiler": False}
        npufit.fix(f"{stem}.onnx", target, fitted, **given)
    answers.unlink(missing_ok=True)
    os.environ.setdefault("NPUFIT_TIMEOUT", "7200")  # mmse takes far longer than any other build
    options = json.dumps((BEST.get(target[:2], {}) if way == "best" else {}) | options)
    count = 1 if way == "once" else len(samples)
    words = [fitted, target, stem, str(count), answers, options]
    facts, seconds = timed([sys.executable, VENDOR_ALONE, *words])
    if way == "once" or not answers.exists():
        return {"seconds": seconds} | facts
    return accuracy(wanted, np.load(answers)) | {"seconds": seconds}


def by_npufit(stem, target, samples, wanted, options):
    bundle = Path(f"{stem}-{target}-npufit")
    words = [f"{stem}.onnx", f"--target={target}", "--precision=int8", f"--output={bundle}"]
    words += [f"--inputs={stem}-calibration.npz", "--json"]
    words += [f"--vendor-option={key}={value}" for key, value in options.items()]
    (imitation := Path(f"{bundle}-imitation.onnx")).unlink(missing_ok=True)
    result, seconds = timed([sys.executable, WITH_IMITATION, imitation, "build", *words])
    Path(f"{bundle}.json").write_text(json.dumps(result))
    facts = {"seconds": seconds, "verified": result["verified"], "layers": result["layers"]}
    facts |= {"tried": (result["int8"] or {}).get("tried"), "parts": len(result["parts"])}
    if not result["bundle"]:
        return facts | {"findings": [finding["message"] for finding in result["findings"]]}
    facts["estimated_ms"] = round(1e3 * (result["estimate"] or {}).get("seconds", 0), 2)
    if imitation.exists():
        facts["imitation"] = accuracy(wanted, answers_of(imitation, samples))
    with npufit.load(bundle) as model:
        got = [next(iter(model.run(sample).values())).copy() for sample in samples]
    return accuracy(wanted, np.concatenate(got)) | facts


def with_nncf(stem, samples, wanted):
    os.environ.setdefault("NNCF_CI", "1")  # its switch for telemetry
    import nncf
    import openvino

    core, calibration = openvino.Core(), samples_of(f"{stem}-calibration.npz")
    model = core.read_model(f"{stem}.onnx")
    attends = any(node.get_type_name() == "Softmax" for node in model.get_ops())
    kind = nncf.ModelType.TRANSFORMER if attends else None
    run = core.compile_model(
        nncf.quantize(model, nncf.Dataset(calibration), model_type=kind), "CPU"
    )
    return accuracy(wanted, np.concatenate([run(sample)[0].copy() for sample in samples]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", default="rk3588")
    parser.add_argument("--only", default="npufit,once,plain,best,nncf")
    parser.add_argument("--count", type=int, help="of the samples to judge on")
    parser.add_argument("--vendor-option", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    options = dict(pair.split("=", 1) for pair in given.vendor_option)
    for name in given.names or sorted(
        path.name.removesuffix("-test.npz") for path in given.folder.glob("*-test.npz")
    ):
        stem = given.folder / name
        samples = samples_of(f"{stem}-test.npz", given.count)
        wanted = answers_of(f"{stem}.onnx", samples)
        for way in given.only.split(","):
            if way == "npufit":
                facts = by_npufit(stem, given.target, samples, wanted, options)
            elif way == "nncf":
                facts = with_nncf(stem, samples, wanted)
            else:
                facts = by_vendor(stem, given.target, way, samples, wanted, options)
            print(json.dumps({"model": name, "way": way, **facts}), flush=True)


if __name__ == "__main__":
    main()
