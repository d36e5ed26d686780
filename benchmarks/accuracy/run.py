"""The accuracy of int8 builds on samples that they have not seen, beside the vendor's own ways.

    python benchmarks/accuracy/run.py FOLDER [NAME ...] [--target rk3588] [--only npufit,plain]

FOLDER is from make.py. `plain` is the vendor's quantizer on the model as npufit fits it. `best`
is that with the vendor's most accurate method. `nncf` runs in OpenVINO. A build's processor time
includes its compiler.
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

ONLY_THE_VENDOR = ["--no-repair", "--tolerance=1e6"]
BEST = {
    "rk": ["--vendor-option=quantized_algorithm=mmse"],
    "rv": ["--vendor-option=quantized_algorithm=mmse"],
    "x5": ["--vendor-option=calibration_type=default"],
    "bm": ["--vendor-option=asymmetric=true"],
}


def samples_of(file, count=None):
    arrays = dict(np.load(file))
    count = count or len(next(iter(arrays.values())))
    return [{name: array[at : at + 1] for name, array in arrays.items()} for at in range(count)]


def accuracy(wanted, got):
    """The signal-to-noise ratio of the centred logits, and the share of top classes that change."""
    wanted, got = (logits - logits.mean(1, keepdims=True) for logits in (wanted, got))
    ratio = np.square(wanted).sum() / np.square(got - wanted).sum()
    changed = np.mean(wanted.argmax(1) != got.argmax(1))
    return {"dB": round(10 * float(np.log10(ratio)), 1), "changed": round(float(changed), 3)}


def timed(command):
    """Its JSON, and the seconds of all its processes. A compiler's server outlives its parent."""
    with tempfile.TemporaryFile() as output:
        process, times = psutil.Popen(command, stdout=output), {}
        while process.poll() is None:
            try:
                for member in (process, *process.children(recursive=True)):
                    times[member.pid] = sum(member.cpu_times()[:2])
                process.wait(1)
            except (psutil.NoSuchProcess, psutil.TimeoutExpired):
                pass
        output.seek(0)
        return json.load(output), round(sum(times.values()))


def built(stem, target, options, samples):
    bundle = Path(f"{stem}-{target}-{'vendor' if options else 'npufit'}")
    words = [
        f"{stem}.onnx",
        f"--target={target}",
        "--precision=int8",
        f"--output={bundle}",
        *options,
    ]
    words += [f"--inputs={stem}-calibration.npz", "--json"]
    result, seconds = timed([sys.executable, "-m", "npufit", "build", *words])
    Path(f"{bundle}.json").write_text(json.dumps(result))
    facts = {"seconds": seconds, "verified": result["verified"], "layers": result["layers"]}
    facts |= {"tried": (result["int8"] or {}).get("tried"), "parts": len(result["parts"])}
    if not result["bundle"]:
        return facts, None
    facts["estimated_ms"] = round(1e3 * (result["estimate"] or {}).get("seconds", 0), 2)
    with npufit.load(bundle) as model:
        return facts, [next(iter(model.run(sample).values())).copy() for sample in samples]


def with_nncf(stem, samples):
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
    return {}, [run(sample)[0].copy() for sample in samples]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", default="rk3588")
    parser.add_argument("--only", default="npufit,plain,best,nncf")
    parser.add_argument("--count", type=int, help="of the samples to judge on")
    given = parser.parse_args()
    ways = {"npufit": [], "plain": ONLY_THE_VENDOR}
    ways["best"] = [*ONLY_THE_VENDOR, *BEST.get(given.target[:2], ())]
    for name in given.names or sorted(path.stem for path in given.folder.glob("*.onnx")):
        stem = given.folder / name
        samples = samples_of(f"{stem}-test.npz", given.count)
        session = onnxruntime.InferenceSession(f"{stem}.onnx")
        wanted = np.concatenate([session.run(None, sample)[0] for sample in samples])
        for way in given.only.split(","):
            facts, got = (
                built(stem, given.target, ways[way], samples)
                if way in ways
                else with_nncf(stem, samples)
            )
            scores = accuracy(wanted, np.concatenate(got)) if got else {"dB": None}
            print(json.dumps({"model": name, "way": way, **scores, **facts}), flush=True)


if __name__ == "__main__":
    main()
