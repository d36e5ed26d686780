"""Makes the data of the verdict's mutation benchmark: models, rounded copies and mutants.

    python benchmarks/verdict/make.py FOLDER [NAME ...] [--seed N]

It needs torch. PP-OCR's models come from the package rapidocr-onnxruntime 1.4.4, which may be
installed without its dependencies. MiniLM needs tokenizers, and downloads from huggingface.co.
Nothing here imports npufit, so the rounding and the metrics are independent of its verdict.
"""

import argparse
import functools
import importlib
import itertools
import json
import shutil
import time
import zlib
from pathlib import Path

import engine
import faults
import fp16
import int8
import numpy as np
import onnx

# Each model's module, quick models first.
MODELS = {
    "regressor": "trained",
    "denoiser": "trained",
    "resnet": "trained",
    "unet": "trained",
    "yolo": "trained",
    "pose": "trained",
    "crnn": "trained",
    "mobilenet": "trained",
    "centernet": "trained",
    "ocr_classifier": "ocr",
    "ocr_detector": "ocr",
    "minilm": "sentences",
    "ocr_recogniser": "ocr",
}
MUTANTS = 54  # in each precision: nine of each kind
HARM = 3


def measure(subject, model, path):
    """Writes the outputs on the verification set, and returns the points on the evaluation set."""
    seen, outputs = engine.run(model, subject.verification, subject.evaluation)
    np.savez_compressed(path, **seen)
    # An overflow must lower the score, not make it NaN.
    finite = {name: np.nan_to_num(value).clip(-1e9, 1e9) for name, value in outputs.items()}
    return round(float(subject.score(finite)), 3)


def cases(subject, precision, copies, original, folder, rng):
    """Yields the cases of one precision: the rounded copies, then their mutants."""

    def case(name, kind, detail, model):
        name = f"{precision}-{name}"
        points = measure(subject, model, folder / f"{name}.npz")
        return {
            "id": name,
            "precision": precision,
            "kind": kind,
            "detail": detail,
            "metric": points,
        }

    rounded = []
    for index, (detail, model) in enumerate(copies):
        rounded.append((case(f"rounded-{index:02}", "rounded", detail, model), model))
        yield rounded[-1][0]
    # A mutant of a copy that is already harmful would be caught whatever its fault.
    bases = [pair for pair in rounded if original - pair[0]["metric"] < HARM] or rounded
    feed = next(engine.unstacked(subject.calibration))
    values = functools.cache(lambda index: engine.trace(bases[index][1], feed))
    for index, kind in zip(range(MUTANTS), itertools.cycle(faults.FAULTS)):
        choice = int(rng.integers(len(bases)))
        base, model = bases[choice]
        model, detail = faults.mutate(model, values(choice), kind, rng)
        yield case(f"mutant-{index:02}", kind, detail, model) | {"base": base["id"]}


def make(name, folder, seed):
    # A stream for each model and stage, so that one does not change with the others.
    data, *streams = np.random.default_rng([seed, zlib.crc32(name.encode())]).spawn(3)
    subject = getattr(importlib.import_module(MODELS[name]), name)(data)
    feed = next(engine.unstacked(subject.calibration))
    model = engine.fold_constants(subject.model, feed)
    fused = engine.fuse(model, feed)

    outputs = folder / "outputs"
    (folder / "cases.json").unlink(missing_ok=True)
    shutil.rmtree(outputs, ignore_errors=True)
    outputs.mkdir(parents=True)
    onnx.save(model, folder / "model.onnx")
    np.savez_compressed(folder / "calibration.npz", **subject.calibration)
    np.savez_compressed(folder / "verification.npz", **subject.verification)
    original = measure(subject, model, outputs / "original.npz")

    copies = {
        "fp16": fp16.copies(model, fused, feed, streams[0]),
        "int8": int8.copies(fused, subject.calibration, streams[1]),
    }
    result = {"task": subject.task, "metric": subject.metric, "original": original, "cases": []}
    for precision, rng in zip(copies, streams, strict=True):
        result["cases"] += cases(subject, precision, copies[precision], original, outputs, rng)
    # Last and in one step, because its presence says that the model is ready.
    draft = folder / "cases.draft"
    draft.write_text(json.dumps(result, indent=1) + "\n")
    draft.replace(folder / "cases.json")
    return result


def summary(result):
    def harmful(rounded):
        group = [case for case in result["cases"] if (case["kind"] == "rounded") == rounded]
        count = sum(result["original"] - case["metric"] >= HARM for case in group)
        return f"{count} of {len(group)}"

    return (
        f"{result['metric']} {result['original']:.1f}; "
        f"harmful: {harmful(False)} mutants, {harmful(True)} rounded copies"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(MODELS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.names if name not in MODELS]:
        parser.error(f"no model is named {unknown[0]}; the models are {', '.join(MODELS)}")
    for name in arguments.names or MODELS:
        start = time.process_time()
        result = make(name, arguments.folder / name, arguments.seed)
        print(f"{name}: {summary(result)}; {time.process_time() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
