"""From a published file to results in two commands: how many of the original's sure ones are found.

    python benchmarks/pictures.py MODELS SAMPLES PHOTOS [--target cpu] [--count 100] [NAME ...]

MODELS holds the files that CASES names. SAMPLES and PHOTOS are two folders of photographs, for the
build and for the test. Lines and pages of text are drawn here. The original's results come from
the plain pipelines below, which share no code with npufit. They need opencv-python-headless.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
from PIL import Image, ImageDraw, ImageFont

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
IMAGENET = "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
PADDLE = "--mean 127.5 --std 127.5 --channel-order bgr"
WORDS = "gate north 42 price Exit 7:30 River bakery OPEN km/h 2024 Hotel valid 9.95 stop".split()  # noqa: SIM905


def engine(file):
    """From one input to the list of outputs, by the file's own framework."""
    if file.suffix == ".onnx":
        session = onnxruntime.InferenceSession(file)
        return lambda x: session.run(None, {session.get_inputs()[0].name: np.float32(x[None])})
    import tensorflow

    interpreter = tensorflow.lite.Interpreter(str(file))
    interpreter.allocate_tensors()

    def run(x):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.float32(x[None]))
        interpreter.invoke()
        return [interpreter.get_tensor(own["index"]) for own in interpreter.get_output_details()]

    return run


def letterbox(pixels, side, fill, centred=True):
    """The square, and the function that takes its boxes back."""
    scale = side / max(pixels.shape[:2])
    height, width = (round(size * scale) for size in pixels.shape[:2])
    left, top = ((side - width) // 2, (side - height) // 2) if centred else (0, 0)
    square = np.full((side, side, 3), fill, np.uint8)
    square[top : top + height, left : left + width] = cv2.resize(pixels, (width, height))
    return square, lambda boxes: (boxes - [left, top, left, top]) / scale


def corners(centres, sizes):
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def sure_boxes(boxes, scores, least, overlap):
    best, classes = scores.max(1), scores.argmax(1)
    sized = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    kept = cv2.dnn.NMSBoxesBatched(sized.tolist(), best.tolist(), classes.tolist(), least, overlap)
    return [(boxes[row], classes[row]) for row in kept]


def face(run, bgr):
    square, back = letterbox(bgr[..., ::-1], 128, 0)
    rows, logits = (output[0] for output in run(square / 127.5 - 1))
    anchors = [
        ((x + 0.5) * 128 / cells, (y + 0.5) * 128 / cells)
        for cells, count in ((16, 2), (8, 6))
        for y in range(cells)
        for x in range(cells)
        for _ in range(count)
    ]
    scores = 1 / (1 + np.exp(-np.clip(logits, -80, 80)))
    return sure_boxes(back(corners(rows[:, :2] + anchors, rows[:, 2:4])), scores, 0.7, 0.3)


def yolov8(run, bgr):
    square, back = letterbox(bgr[..., ::-1], 320, 114)
    rows = run(square / 255)[0][0].T
    return sure_boxes(back(corners(rows[:, :2], rows[:, 2:4]) * 320), rows[:, 4:84], 0.5, 0.7)


def yolox(run, bgr):
    square, back = letterbox(bgr, 416, 114, centred=False)
    rows = run(square.transpose(2, 0, 1))[0][0]
    cells = np.array([(x, y, s) for s in (8, 16, 32) for y, x in np.ndindex(416 // s, 416 // s)])
    boxes = corners(rows[:, :2] + cells[:, :2], np.exp(rows[:, 2:4])) * cells[:, 2:]
    return sure_boxes(back(boxes), rows[:, 4:5] * rows[:, 5:], 0.5, 0.45)


def softmax(logits):
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def detr(run, bgr):
    picture = Image.fromarray(bgr[..., ::-1]).resize((320, 320), Image.Resampling.BILINEAR)
    logits, rows = run(((np.asarray(picture) / 255 - MEAN) / STD).transpose(2, 0, 1))[:2]
    boxes = corners(rows[0, :, :2], rows[0, :, 2:]) * np.tile(bgr.shape[1::-1], 2)
    return sure_boxes(boxes, softmax(logits[0])[:, :-1], 0.7, 1.0)


def fastest_det(run, bgr):
    rows = run(cv2.resize(bgr, (352, 352)).transpose(2, 0, 1) / 255)[0][0].reshape(85, -1).T
    cells = np.array([(x, y) for y, x in np.ndindex(22, 22)])
    boxes = corners((cells + np.tanh(rows[:, 1:3])) / 22, 1 / (1 + np.exp(-rows[:, 3:5])))
    scores = rows[:, :1] ** 0.6 * rows[:, 5:] ** 0.4
    return sure_boxes(boxes * np.tile(bgr.shape[1::-1], 2), scores, 0.8, 0.35)


def write_fastest_det_tail(path):
    """It is of no family that npufit knows."""
    body = """<ir_version: 8, opset_import: ["": 17]>
    tail (float[1,85,22,22] "758") => (float[1,484,4] boxes, float[1,484,80] scores)
    <int64[3] flat = {1, 85, 484}, int64[4] parts = {1, 2, 2, 80}, float stride = {16},
     float half = {176}, float first = {0.6}, float second = {0.4}> {
        maps = Reshape("758", flat)  rows = Transpose<perm = [0, 2, 1]>(maps)
        any, offsets, sizes, classes = Split<axis = 2>(rows, parts)
        moves = Tanh(offsets)  at = Add(moves, cells)  centres = Mul(at, stride)
        shares = Sigmoid(sizes)  halves = Mul(shares, half)
        low = Sub(centres, halves)  high = Add(centres, halves)  boxes = Concat<axis = 2>(low, high)
        a = Pow(any, first)  b = Pow(classes, second)  scores = Mul(a, b)
    }"""
    tail, cells = onnx.parser.parse_model(body), [(x, y) for y, x in np.ndindex(22, 22)]
    tail.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(cells), "cells"))
    onnx.save(tail, path)


def classifier(run, bgr):
    """As timm's own transform."""
    scale = 256 / min(bgr.shape[:2])
    height, width = (int(size * scale) for size in bgr.shape[:2])
    pixels = np.asarray(
        Image.fromarray(bgr[..., ::-1]).resize((width, height), Image.Resampling.BICUBIC)
    )
    top, left = round((height - 224) / 2), round((width - 224) / 2)
    crop = pixels[top : top + 224, left : left + 224] / 255
    scores = softmax(run(((crop - MEAN) / STD).transpose(2, 0, 1))[0][0])
    return [int(scores.argmax())] * bool(scores.max() >= 0.6)


def recogniser(run, bgr, characters):
    width = min(int(np.ceil(48 * bgr.shape[1] / bgr.shape[0])), 320)
    line = np.zeros((48, 320, 3))
    line[:, :width] = cv2.resize(bgr, (width, 48)) / 127.5 - 1
    steps = run(line.transpose(2, 0, 1))[0][0]
    best = steps.argmax(1)
    kept = (best != 0) & (best != np.append(0, best[:-1]))
    text = "".join(["", *characters, " "][token] for token in best[kept])
    return [text] * bool(kept.any() and steps.max(1)[kept].min() >= 0.7)


def text_regions(run, bgr):
    pixels = cv2.resize(bgr, (480, 320)) / 127.5 - 1
    scores = cv2.resize(run(pixels.transpose(2, 0, 1))[0][0, 0], bgr.shape[1::-1])
    count, regions = cv2.connectedComponents(np.uint8(scores > 0.3))
    areas = [regions == number for number in range(1, count)]
    return [area for area in areas if scores[area].mean() >= 0.7 and area.sum() > 20]


def is_found(wanted, result):
    if "text" in result:
        return wanted == result["text"]
    if "classes" in result:
        return wanted == result["classes"][0]["class"]
    if mask := result.get("mask"):
        return np.repeat(mask["values"], mask["lengths"])[wanted.ravel()].mean() >= 0.8
    box = np.clip(wanted[0], 0, [result["width"], result["height"]] * 2)
    for other in (np.array(d["box"]) for d in result["detections"] if d["class"] == wanted[1]):
        shared = np.prod(np.maximum(np.minimum(box, other)[2:] - np.maximum(box, other)[:2], 0))
        if shared >= 0.7 * (np.prod(box[2:] - box[:2]) + np.prod(other[2:] - other[:2]) - shared):
            return True
    return False


def draw_text(folder, count, rows, seed):
    random = np.random.default_rng(seed)
    folder.mkdir()
    for number in range(count):
        font = ImageFont.load_default(size := int(random.integers(22, 40)))
        lines = [" ".join(random.choice(WORDS, random.integers(1, 3))) for _ in range(rows)]
        sides = (600, 400) if rows > 1 else (int(font.getlength(lines[0])) + 16, size * 3 // 2)
        picture = Image.new("RGB", sides, tuple(random.integers(170, 256, 3).tolist()))
        for row, line in enumerate(lines):
            place = (int(random.integers(10, 300)), 20 + 90 * row) if rows > 1 else (8, size // 8)
            ImageDraw.Draw(picture).text(
                place, line, tuple(random.integers(90, size=3).tolist()), font
            )
        picture.save(folder / f"{number:03}.jpg")
    return folder


# The file, the options of `build`, the plain pipeline, and the lines of text in a drawn picture.
CASES = {
    "face": (
        "face_detection_short_range.tflite",
        "--mean 127.5 --std 127.5 --resize letterbox",
        face,
        0,
    ),
    "yolov8": ("yolov8n_int8.tflite", "--std 255 --resize letterbox", yolov8, 0),
    "yolox": ("yolox_nano.onnx", "--std 1 --channel-order bgr --resize letterbox", yolox, 0),
    "detr": ("detr.onnx", IMAGENET, detr, 0),
    "own-tail": (
        "fastestdet.onnx",
        "--std 255 --channel-order bgr --decode {tail} --threshold 0.65 --overlap 0.35",
        fastest_det,
        0,
    ),
    "classifier": ("mobilenet.onnx", f"{IMAGENET} --resize crop:0.875", classifier, 0),
    "ocr-rec": (
        "ch_PP-OCRv4_rec_infer.onnx",
        f"--shape x=1,3,48,320 {PADDLE} --resize letterbox",
        recogniser,
        1,
    ),
    "ocr-det": (
        "ch_PP-OCRv4_det_infer.onnx",
        f"--shape x=1,3,320,480 {PADDLE} --threshold 0.3",
        text_regions,
        4,
    ),
}


def npufit(*words):
    command = [sys.executable, "-m", "npufit", *map(str, words), "--json"]
    return json.loads(subprocess.run(command, capture_output=True).stdout)


def measure(name, given, scratch):
    (file, options, plain, rows), start = CASES[name], time.monotonic()
    model, bundle, samples, photos = (
        given.models / file,
        scratch / "bundle",
        given.samples,
        given.photos,
    )
    if rows:
        samples, photos = (
            draw_text(scratch / str(seed), count, rows, seed)
            for seed, count in enumerate((4, given.count))
        )
    write_fastest_det_tail(scratch / "tail.onnx")
    options = options.format(tail=scratch / "tail.onnx").split()
    built = npufit(
        "build", model, "--target", given.target, "--inputs", samples, "-o", bundle, *options
    )
    row = {"model": name, "target": given.target, "build_seconds": round(time.monotonic() - start)}
    if not built["ok"]:
        return row | {"failed": built.get("error") or [f["message"] for f in built["findings"]]}
    row["parts"] = [part["device"] for part in built["parts"]]
    row["cpu_layers_in_npu_parts"] = sum(f["verdict"] == "cpu" for f in built["findings"])
    files = sorted(photos.iterdir())[: given.count]
    (listing := scratch / "photos.txt").write_text("\n".join(str(f.resolve()) for f in files))
    drawing = ["--draw", given.draw / f"{name}-{given.target}"] if given.draw else []
    results = npufit("predict", bundle, "--inputs", listing, *drawing)["results"]
    run, more, found = engine(model), [], []
    if plain is recogniser:
        more = [{p.key: p.value for p in onnx.load(model).metadata_props}["character"].splitlines()]
    for photo, result in zip(files, results, strict=True):
        sure = plain(run, cv2.imread(str(photo)), *more)
        found += ["error" not in result and bool(is_found(wanted, result)) for wanted in sure]
    errors = sum("error" in result for result in results)
    return row | {"pictures": len(files), "errors": errors, "sure": len(found), "found": sum(found)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for folder in ("models", "samples", "photos"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--draw", type=Path)
    given = parser.parse_intermixed_args()
    for name in given.names or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(measure(name, given, Path(scratch))), flush=True)
