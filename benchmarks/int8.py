"""Accuracy and speed of `npufit quantize`, beside onnxruntime's defaults and NNCF.

    python benchmarks/int8.py resnet.onnx PHOTOS
    python benchmarks/int8.py minilm.onnx

The models are from export_pretrained.py. PHOTOS is a clone of EliSchwartz/imagenet-sample-images,
which has one photograph for each class. The sentences are from Python's own manual. Each tool
calibrates on the same 100 samples and is judged on others. The peers are the extra `benchmarks`.
"""

import logging
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
from PIL import Image, ImageOps

import npufit
from npufit.runtime.onnxruntime_executor import open_session


class Photographs:
    measure, transformer = "top-1", False

    def __init__(self, folder):
        samples = [self._read(file) for file in sorted(Path(folder).glob("n*.JPEG"))]
        self._classes = [index for index in range(len(samples)) if index % 10]
        self.calibration, self.tests = samples[::10], [samples[each] for each in self._classes]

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
        chosen = [
            self._read(each) for each in np.random.default_rng(0).permutation(sentences)[:200]
        ]
        self.calibration, self.tests = chosen[:100], chosen[100:]

    def _read(self, sentence):
        tokens = self._tokenizer.encode(str(sentence))
        rows = {"input_ids": tokens.ids, "token_type_ids": tokens.type_ids}
        rows["attention_mask"] = tokens.attention_mask
        return {name: np.array([row]) for name, row in rows.items()}

    def score(self, outputs, originals):
        masks = np.concatenate([each["attention_mask"] for each in self.tests])
        ours, theirs = (
            np.einsum("st,stc->sc", masks, np.concatenate(each)) for each in (outputs, originals)
        )
        cosines = (
            (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
        )
        return f"least {cosines.min():.4f}, mean {cosines.mean():.4f}"


def with_npufit(source, result, task):
    made = npufit.quantize(source, task.calibration, result)
    print(made.int8, *made.findings, sep="\n", file=sys.stderr)


def with_onnxruntime(source, result, task):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    samples = iter(task.calibration)

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    quantize_static(onnx.load(source), result, Reader())


def with_nncf(source, result, task):
    import nncf

    kind = nncf.ModelType.TRANSFORMER if task.transformer else None
    data = nncf.Dataset(task.calibration)
    onnx.save(nncf.quantize(onnx.load(source), data, subset_size=100, model_type=kind), result)


def seconds(session, sample):
    start = time.perf_counter()
    session.run(None, sample)
    return time.perf_counter() - start


logging.disable(logging.WARNING)
TOOLS = {"npufit": with_npufit, "onnxruntime": with_onnxruntime, "NNCF": with_nncf}
source, task = Path(sys.argv[1]), Photographs(sys.argv[2]) if sys.argv[2:] else Sentences()
sessions = {"float": open_session(source, optimise=True, threads=1)}
with tempfile.TemporaryDirectory() as scratch:
    for name, quantize in TOOLS.items():
        quantize(source, Path(scratch) / f"{name}.onnx", task)
        sessions[name] = open_session(Path(scratch) / f"{name}.onnx", optimise=True, threads=1)
outputs = {
    name: [session.run(None, each)[0] for each in task.tests] for name, session in sessions.items()
}
turns = [{name: seconds(each, task.tests[0]) for name, each in sessions.items()} for _ in range(60)]
print(f"{len(task.tests)} samples: {task.measure}, and the speed as a ratio to float on one thread")
for name in sessions:
    ratio = statistics.median(turn["float"] / turn[name] for turn in turns)
    print(f"{name:12} {task.score(outputs[name], outputs['float'])}  {ratio:.2f}")
