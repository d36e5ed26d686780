"""Accuracy and speed in int8 on one thread: npufit beside NNCF and onnxruntime's quantizers.

    python benchmarks/int8.py resnet.onnx PHOTOS [--tune 60] [--every 3]
    python benchmarks/int8.py minilm.onnx

The models are from export_pretrained.py. PHOTOS is a clone of EliSchwartz/imagenet-sample-images,
which has one photograph for each class. The sentences are from Python's own manual. Each tool
calibrates on the same 100 samples and is judged on others. The peers are the extra `benchmarks`.
"""

import argparse
import logging
import os
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("NNCF_CI", "1")  # its switch for telemetry

import nncf
import numpy as np
import onnx
import openvino
from engines import in_onnxruntime, in_openvino
from onnxruntime.quantization import CalibrationDataReader, quantize_dynamic, quantize_static
from PIL import Image, ImageOps
from timing import in_turns, peak

import npufit
from npufit.graph.work import count_operations
from npufit.job.job import Job
from npufit.options import Options


class Photographs:
    measure, transformer = "top-1", False

    def __init__(self, folder, every):
        samples = [self._read(file) for file in sorted(Path(folder).glob("n*.JPEG"))]
        self._classes = [index for index in range(len(samples)) if index % 10][::every]
        self.calibration, self.tests = samples[::10], [samples[label] for label in self._classes]

    def _read(self, file):
        picture = ImageOps.fit(Image.open(file).convert("RGB"), (256, 256)).crop((16, 16, 240, 240))
        values = (np.asarray(picture) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return {"pixel_values": values.transpose(2, 0, 1)[None].astype(np.float32, order="C")}

    def score(self, outputs, _):
        return f"{np.mean(np.concatenate(outputs).argmax(axis=1) == self._classes):.2%}"


class Sentences:
    measure, transformer = "the embedding's cosine", True

    def __init__(self):
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        self._tokenizer.enable_padding(length=128)
        prose = " ".join(" ".join(topics.values()).split())
        sentences = sorted({*re.findall(r"(?<=\. )[A-Z][a-z ,-]{30,200}\.", prose)})
        chosen = [self._read(s) for s in np.random.default_rng(0).permutation(sentences)[:200]]
        self.calibration, self.tests = chosen[:100], chosen[100:]

    def _read(self, sentence):
        tokens = self._tokenizer.encode(str(sentence))
        rows = {"input_ids": tokens.ids, "token_type_ids": tokens.type_ids}
        rows["attention_mask"] = tokens.attention_mask
        return {name: np.array([row]) for name, row in rows.items()}

    def score(self, outputs, originals):
        masks = np.concatenate([test["attention_mask"] for test in self.tests])
        ours, theirs = (
            np.einsum("st,stc->sc", masks, np.concatenate(array)) for array in (outputs, originals)
        )
        cosines = (
            (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
        )
        return f"least {cosines.min():.4f}, mean {cosines.mean():.4f}"


def tuned(source, result, task, seconds):
    options = {"precision": "int8", "inputs": task.calibration, "tune": seconds, "threads": 1}
    made = npufit.build(source, "cpu", result, **options)
    print(made.int8, *made.findings, *made.tuning.candidates, sep="\n", file=sys.stderr)
    print(f"{made.tuning.reason}; its form is {made.int8.form!r}")
    bundle = npufit.load(made.bundle)
    return lambda sample: [*bundle.run(sample).values()]


def with_npufit(source, result, task):
    return in_onnxruntime(npufit.quantize(source, task.calibration, result).output)


def with_nncf(source, result, task):
    kind = nncf.ModelType.TRANSFORMER if task.transformer else None
    model, data = openvino.Core().read_model(source), nncf.Dataset(task.calibration)
    return in_openvino(nncf.quantize(model, data, subset_size=100, model_type=kind))


def static(source, result, task):
    samples = iter(task.calibration)

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    quantize_static(onnx.load(source), result, Reader())
    return in_onnxruntime(result)


def dynamic(source, result, task, **options):
    model = onnx.load(source)
    del model.graph.value_info[:]  # it turns a Gemm's weights, and then fails on their old shape
    quantize_dynamic(model, result, **options)
    return in_onnxruntime(result)


def answers(run, samples):
    return [[array.copy() for array in run(sample)] for sample in samples]


def keeps_budget(run, reference):
    """npufit's verdict, on the samples that a build verifies on."""
    names = reference.answers[0].outputs
    results = [dict(zip(names, answer, strict=True)) for answer in answers(run, reference.samples)]
    return reference.compare(results, "onnxruntime", "int8", "built", "binary").agrees


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("photos", nargs="?")
    parser.add_argument("--tune", type=float, default=60)
    parser.add_argument("--every", type=int, default=1, help="judge on one photograph in so many")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    source = arguments.model
    task = Photographs(arguments.photos, arguments.every) if arguments.photos else Sentences()
    tools = {
        "npufit build --tune": partial(tuned, seconds=arguments.tune),
        "npufit quantize, in onnxruntime": with_npufit,
        "NNCF, in OpenVINO": with_nncf,
        "onnxruntime, static": static,
        "onnxruntime, dynamic": dynamic,
        # Its manual's advice for processors without VNNI.
        "onnxruntime, dynamic in 7 bits": partial(dynamic, per_channel=True, reduce_range=True),
    }
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["NPUFIT_CACHE"] = str(scratch / "cache")
        runs = {"fp32, onnxruntime": in_onnxruntime(source), "fp32, OpenVINO": in_openvino(source)}
        for number, (label, make) in enumerate(tools.items()):
            runs[label] = make(source, scratch / f"{number}.onnx", task)
        most = peak(scratch, precision="int8")
        times = in_turns({label: partial(run, task.tests[0]) for label, run in runs.items()}, 60)
    job = Job(source, "cpu", Options().updated(inputs=task.calibration, precision="int8"))
    job.run_original()
    operations, originals = count_operations(job.source.simplified.graph), None
    best = min(times["fp32, onnxruntime"], times["fp32, OpenVINO"])
    print(f"{task.measure} on {len(task.tests)} samples; int8 peak: {most / 1e9:.0f} GOP/s")
    for label, run in runs.items():
        outputs = [answer[0] for answer in answers(run, task.tests)]
        originals, seconds = originals or outputs, times[label]
        print(
            f"{label:32} {task.score(outputs, originals)}; "
            f"{'keeps' if keeps_budget(run, job.reference) else 'is over'} the budget; "
            f"{seconds * 1e3:.1f} ms, {best / seconds:.2f} of the best in fp32, "
            f"{operations / seconds / most:.0%} of the int8 peak; "
            f"the bundle is {seconds / times['npufit build --tune']:.2f} times as fast",
            flush=True,
        )


if __name__ == "__main__":
    main()
