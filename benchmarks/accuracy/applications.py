"""int8 builds of four published models, each judged by its own result on unseen data.

    python benchmarks/accuracy/applications.py faces TARGET DETECTOR.tflite SAMPLES PHOTOS
    python benchmarks/accuracy/applications.py mesh TARGET MESH.tflite CROPS NEW_CROPS TAIL.onnx
    python benchmarks/accuracy/applications.py sentences TARGET MINILM.onnx SENTENCES
    python benchmarks/accuracy/applications.py speech TARGET SILERO.onnx SAMPLE.wav OTHER.wav

examples/faces makes the crops and the tail. It needs opencv-python-headless and tokenizers.
"""

import json
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

import npufit
from npufit.report.as_json import to_json

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "benchmarks"), str(ROOT / "examples/silero")]
CALIBRATED, JUDGED, TOKENS = 64, 200, 128
# Of MediaPipe's 468 points, the corners of each eye.
EYES = [33, 133], [362, 263]


def files_of(folder):
    return sorted(Path(folder).iterdir())


def overlap(box, other):
    shared = np.prod(np.maximum(np.minimum(box, other)[2:] - np.maximum(box, other)[:2], 0))
    return shared / (np.prod(box[2:] - box[:2]) + np.prod(other[2:] - other[:2]) - shared)


def faces(build, file, samples, photos):
    import cv2
    from pictures import engine, face

    original, overlaps, false = engine(Path(file)), [], 0
    with build(file, inputs=samples, mean=127.5, std=127.5, resize="letterbox") as model:
        for photo in files_of(photos):
            result = model.predict(photo)
            sides, found = [result["width"], result["height"]] * 2, result["detections"]
            wanted = [np.clip(box, 0, sides) for box, _ in face(original, cv2.imread(str(photo)))]
            for box in wanted:
                overlaps.append(max([0, *(overlap(box, np.array(d["box"])) for d in found)]))
            false += max(sum(own["score"] > 0.8 for own in found) - len(wanted), 0)
    found = [own for own in overlaps if own >= 0.5]
    return {"sure": len(overlaps), "found": len(found), "overlap": np.mean(found), "false": false}


def mesh(build, file, crops, new_crops, tail):
    from pictures import engine

    original, moves = engine(Path(file)), []
    with build(file, inputs=crops, std=255, decode=tail) as model:
        for crop in files_of(new_crops):
            pixels = np.asarray(Image.open(crop), np.float32) / 255
            wanted, got = (
                max(outputs, key=np.size).reshape(-1, 3)[:, :2]
                for outputs in (
                    original(pixels),
                    model.run({model.inputs[0].name: pixels[None]}).values(),
                )
            )
            eyes = np.linalg.norm(wanted[EYES[0]].mean(0) - wanted[EYES[1]].mean(0))
            moves.append(np.linalg.norm(got - wanted, axis=1).mean() / eyes)
    return {"faces": len(moves), "median move over the eye distance": np.median(moves)}


def sentences(build, file, table):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer.enable_padding(length=TOKENS)
    tokenizer.enable_truncation(TOKENS)
    lines = [line.split("\t")[0] for line in Path(table).read_text().splitlines()]
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    samples = [
        {name: np.array([getattr(tokens, field)]) for name, field in fields.items()}
        for tokens in tokenizer.encode_batch(lines[: CALIBRATED + JUDGED])
    ]
    original, cosines = onnxruntime.InferenceSession(file), []
    with build(file, inputs=samples[:CALIBRATED]) as model:
        for sample in samples[CALIBRATED:]:
            both = original.run(None, sample)[0], next(iter(model.run(sample).values()))
            wanted, got = (own[sample["attention_mask"] > 0].mean(0) for own in both)
            cosines.append(wanted @ got / np.linalg.norm(wanted) / np.linalg.norm(got))
    return {"mean cosine": np.mean(cosines), "least cosine": np.min(cosines)}


def speech(build, file, sample, other):
    import segments

    original, steps = onnxruntime.InferenceSession(file), segments.steps_of(other)
    state, rate, wanted = np.zeros((2, 1, 128), np.float32), np.array(segments.RATE), []
    for step in steps:
        chance, state = original.run(None, {"input": step, "state": state, "sr": rate})
        wanted.append(chance.item())
    inputs = [{"input": step} for step in segments.steps_of(sample)]
    with build(file, inputs=inputs, constants={"sr": rate}, state={"state": "stateN"}) as model:
        stream = model.stream()
        got = [stream.run({"input": step})["output"].item() for step in steps]
    wanted, got = (np.reshape([*segments.segments(own)], (-1, 2)) for own in (wanted, got))
    same = (np.abs(wanted[:, None] - got).max(2) <= 0.1).any(1)
    times = np.arange(len(steps)) * segments.STEP / segments.RATE
    first, second = (np.searchsorted(own.ravel(), times, "right") % 2 for own in (wanted, got))
    near = (np.abs(times[:, None] - wanted.ravel()) <= 0.1).any(1)
    return {"segments": len(wanted), "same": same.sum(), "time": np.mean((first == second) | near)}


def main(kind, target, *paths):
    def build(file, **options):
        if target == "x5":  # O3 takes minutes, and changes no answer
            options["vendor_options"] = {"optimize_level": "O1"}
        result = npufit.build(file, target, Path(folder, "bundle"), precision="int8", **options)
        facts = json.loads(to_json(result))
        keys = ("verified", "layers", "npu_share", "parts", "int8", "notices")
        print(json.dumps({key: facts[key] for key in keys}), flush=True)
        if not result.bundle:
            sys.exit("\n".join(finding.message for finding in result.findings))
        return npufit.load(result.bundle)

    warnings.simplefilter("ignore")
    logging.basicConfig(level=logging.INFO, format="%(relativeCreated)7d %(message)s")
    with tempfile.TemporaryDirectory() as folder:
        facts = {own.__name__: own for own in (faces, mesh, sentences, speech)}[kind](build, *paths)
    print(json.dumps({key: round(float(value), 4) for key, value in facts.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
